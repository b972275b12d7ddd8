//! Counts the requests that go to a store and the bytes that come back, and logs why none do.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::StatusCode;
use http_body::Body as _;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prometheus::{Histogram, IntCounter, IntCounterVec};
use tokio::time::Instant;

use super::retry::SILENCE;
use super::{Failure, Upstream};
use crate::metrics::Metrics;
use crate::s3::{Body, Operation, Request, Response};

/// An outage fails every request, and one line now and then says as much.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Metered {
    store: Arc<dyn Upstream>,
    name: String,
    requests: IntCounterVec,
    bytes: IntCounter,
    duration: Histogram,
    quiet_until: Mutex<Instant>,
}

impl Metered {
    pub fn new(store: Arc<dyn Upstream>, name: &str, metrics: &Metrics) -> Self {
        Self {
            store,
            name: name.to_owned(),
            requests: metrics.upstream_requests.clone(),
            bytes: metrics.upstream_bytes.with_label_values(&[name]),
            duration: metrics.upstream_duration.with_label_values(&[name]),
            quiet_until: Instant::now().into(),
        }
    }

    fn log(&self, why: &str) {
        let (mut quiet_until, now) = (self.quiet_until.lock(), Instant::now());
        if *quiet_until <= now {
            *quiet_until = now + LOG_INTERVAL;
            drop(quiet_until);
            tracing::warn!(upstream = self.name, ?why, "a request to the upstream failed");
        }
    }

    fn count_bytes(&self, body: Body) -> Body {
        if let Body::Streaming(_) = body {
            let bytes = self.bytes.clone();
            let count = move |frame: &http_body::Frame<bytes::Bytes>| {
                bytes.inc_by(frame.data_ref().map_or(0, |data| data.len() as u64));
            };
            return Body::new(body.inspect_frame(count));
        }
        self.bytes.inc_by(body.size_hint().lower());
        body
    }
}

/// Counts on drop, since a request that is given up, such as the loser of a hedge, is paid for too.
struct Sent<'a> {
    meter: &'a Metered,
    operation: Operation,
    start: Instant,
    /// Or why there is none. `None` while the answer is awaited.
    status: Option<Result<StatusCode, &'static str>>,
}

impl Drop for Sent<'_> {
    fn drop(&mut self) {
        let status = self.status.unwrap_or_else(|| {
            if self.start.elapsed() < SILENCE {
                return Err("cancelled");
            }
            self.meter.log("It kept silent.");
            Err("error")
        });
        let status = status.as_ref().map_or_else(|why| *why, StatusCode::as_str);
        self.meter
            .requests
            .with_label_values(&[self.meter.name.as_str(), self.operation.as_str(), status])
            .inc();
    }
}

#[async_trait]
impl Upstream for Metered {
    async fn send(&self, request: Request) -> Result<Response, Failure> {
        let mut sent = Sent {
            meter: self,
            operation: request.operation,
            start: Instant::now(),
            status: None,
        };
        let response = self.store.send(request).await.inspect_err(|Failure { error, .. }| {
            // The others are the client's own: a bad body, or a name that is refused.
            sent.status = Some(Err(if error.status.is_server_error() {
                "error"
            } else {
                "cancelled"
            }));
            if error.status == StatusCode::SERVICE_UNAVAILABLE {
                self.log(&error.message);
            }
        })?;
        self.duration.observe(sent.start.elapsed().as_secs_f64());
        sent.status = Some(Ok(response.status()));
        Ok(response.map(|body| self.count_bytes(body)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::scripted::{Scripted, broken, status, streamed};

    #[tokio::test(start_paused = true)]
    async fn every_try_and_every_byte_counts() {
        let store = Scripted::new(|turn, _| match turn {
            0 => (10, broken()),
            1 => (250, status(503)),
            2 => (3_600_000, status(200)),
            _ => (250, Ok(Response::new(streamed(b"12345", false)))),
        });
        assert_eq!(store.status(Operation::GetObject).await, 503);
        store
            .ask(Operation::GetObject)
            .await
            .unwrap()
            .into_body()
            .read_all(5)
            .await
            .unwrap();
        let metrics = &store.metrics;
        let count = |status| {
            metrics
                .upstream_requests
                .with_label_values(&["test", "GetObject", status])
                .get()
        };
        assert_eq!(
            ["error", "503", "200"].map(count),
            [2, 1, 1],
            "a try that kept silent is an error"
        );
        assert_eq!(metrics.upstream_bytes.with_label_values(&["test"]).get(), 5);
        assert_eq!(
            metrics.upstream_duration.with_label_values(&["test"]).get_sample_sum(),
            0.5
        );
    }

    #[tokio::test(start_paused = true)]
    async fn what_a_client_causes_is_no_error() {
        let store = Scripted::new(|turn, _| match turn {
            0 => (10, Err(crate::s3::Error::bad_request("BadDigest", "No.").into())),
            _ => (2000, status(200)),
        });
        assert!(store.ask(Operation::PutObject).await.is_err());
        assert!(
            tokio::time::timeout(Duration::from_secs(1), store.ask(Operation::PutObject))
                .await
                .is_err()
        );
        assert_eq!(
            store
                .metrics
                .upstream_requests
                .with_label_values(&["test", "PutObject", "cancelled"])
                .get(),
            2
        );
    }
}
