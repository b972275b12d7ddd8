//! Counts the requests that go to a store and the bytes that come back, and keeps the store's health.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::Bytes;
use http::StatusCode;
use http_body::{Body as _, Frame, SizeHint};
use prometheus::{Histogram, IntCounter, IntCounterVec};
use tokio::time::Instant;

use super::probe::{LatestRead, Target};
use crate::config;
use crate::metrics::Metrics;
use crate::s3::{Body, Error, Request, Response, is_about_a_missing_bucket, is_outage};
use crate::upstream::backoff::SILENCE;
use crate::upstream::interface::NO_ROLE;
use crate::upstream::{Failure, Health, Upstream};

/// The `operation` label of a request that only tests the store's health.
pub const PROBE: &str = "Probe";
/// More than a listing of one key takes, or of all buckets.
const LONGEST_PROBE: usize = 1 << 20;
/// The errors that are about who signed a request, whatever it asks for.
const CREDENTIAL_ERRORS: [&str; 9] = [
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidSecurity",
    "InvalidToken",
    "InvalidTokenId",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
    "Unauthorized",
];

pub struct Metered {
    store: Arc<dyn Upstream>,
    name: String,
    requests: IntCounterVec,
    bytes: IntCounter,
    key_requests: IntCounterVec,
    key_bytes: IntCounterVec,
    duration: Histogram,
    health: Arc<Health>,
    latest_read: LatestRead,
}

impl Metered {
    pub fn new(store: Arc<dyn Upstream>, name: &str, metrics: &Metrics) -> Self {
        Self {
            store,
            name: name.to_owned(),
            requests: metrics.upstream_requests.clone(),
            bytes: metrics.upstream_bytes.with_label_values(&[name]),
            key_requests: metrics.key_upstream_requests.clone(),
            key_bytes: metrics.key_upstream_bytes.clone(),
            duration: metrics.upstream_duration.with_label_values(&[name]),
            health: Arc::new(Health::new(name)),
            latest_read: LatestRead::default(),
        }
    }

    fn record_failure(&self, error: &Error, sent: &Sent<'_>) {
        if error.code == "SlowDown" {
            self.health.record_throttling();
        }
        // If one key's role cannot be assumed, the store itself may be healthy, so that does not count as its failure.
        let is_about_a_role = sent.has_own_identity && error.code == NO_ROLE;
        if error.status == StatusCode::SERVICE_UNAVAILABLE && !is_about_a_role {
            self.health.record_failure(&error.message);
        }
    }

    /// Updates the store's health. A success whose body is still to come is counted only when that body has ended.
    fn record_answer(&self, response: &Response, sent: &Sent<'_>) {
        let status = response.status();
        if matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
            self.health.record_throttling();
        }
        match (status.as_u16(), response.body()) {
            (200..300, Body::Streaming(_)) => {}
            _ if is_outage(status) && status != StatusCode::NOT_IMPLEMENTED => {
                self.health.record_failure(&format!("The upstream answered {status}."));
            }
            (404, Body::Whole(body)) if is_about_a_missing_bucket(body) => {
                self.record_refusal(&Error::from_reply(status, body), sent);
            }
            (200..300 | 304 | 404 | 409 | 412 | 416, _) => self.health.record_success(Instant::now()),
            (_, Body::Whole(body)) => self.record_refusal(&Error::from_reply(status, body), sent),
            _ => self.record_refusal(&Error::from_reply(status, b""), sent),
        }
    }

    fn record_refusal(&self, Error { status, code, .. }: &Error, sent: &Sent<'_>) {
        let is_denied = status.is_redirection() || matches!(status.as_u16(), 401 | 403 | 404);
        if sent.has_own_identity {
            self.health.record_contact();
        } else if CREDENTIAL_ERRORS.contains(&&**code) {
            let cause = format!("The upstream refuses the proxy's credentials: {code}.");
            self.health.record_refused_credentials(&cause);
        } else if is_denied && sent.is_wanted {
            self.health
                .record_refusal(&format!("{} {code}", status.as_u16()), sent.is_write);
        } else {
            self.health.record_contact();
        }
    }

    /// Sends the request, and counts it under `operation`.
    async fn exchange(&self, request: Request, operation: &'static str, is_wanted: bool) -> Result<Response, Failure> {
        let mut sent = Sent {
            meter: self,
            operation,
            has_own_identity: request.caller.as_ref().is_some_and(|caller| caller.identity.is_some()),
            is_wanted,
            is_write: !request.method.is_safe(),
            start: Instant::now(),
            status: None,
        };
        let answer = self.store.send(request).await;
        match &answer {
            Ok(response) => {
                sent.status = Some(Ok(response.status()));
                self.record_answer(response, &sent);
            }
            Err(failure) => {
                // Other failures are the client's own: a bad body, or a name that is refused.
                let is_error = failure.error.status.is_server_error();
                sent.status = Some(Err(if is_error { "error" } else { "cancelled" }));
                self.record_failure(&failure.error, &sent);
            }
        }
        answer
    }

    fn meter_body(&self, body: Body, status: StatusCode, key_bytes: Option<IntCounter>) -> Body {
        let bytes = ByteCounters {
            upstream: self.bytes.clone(),
            key: key_bytes,
            of_errors: (!status.is_success()).then(|| self.health.clone()),
        };
        if !matches!(body, Body::Streaming(_)) {
            bytes.inc_by(body.size_hint().lower());
            return body;
        }
        Body::new(MeteredBody {
            body,
            bytes,
            health: status.is_success().then(|| self.health.clone()),
            answered: Instant::now(),
        })
    }
}

struct ByteCounters {
    upstream: IntCounter,
    /// That of the access key on whose behalf the request was sent.
    key: Option<IntCounter>,
    /// Set if the body is an error's.
    of_errors: Option<Arc<Health>>,
}

impl ByteCounters {
    fn inc_by(&self, bytes: u64) {
        self.upstream.inc_by(bytes);
        if let Some(key) = &self.key {
            key.inc_by(bytes);
        }
        if let Some(health) = &self.of_errors {
            health.count_error_bytes(bytes);
        }
    }
}

struct MeteredBody {
    body: Body,
    bytes: ByteCounters,
    /// `None` once the store's health has been told how the body ended.
    health: Option<Arc<Health>>,
    answered: Instant,
}

impl http_body::Body for MeteredBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &frame {
            self.bytes.inc_by(frame.data_ref().map_or(0, |data| data.len() as u64));
        }
        if let Some(Err(error)) = &frame
            && let Some(health) = self.health.take()
        {
            health.record_failure(&error.message);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A body that is dropped without having broken counts as a success, whether or not it was read to its end.
impl Drop for MeteredBody {
    fn drop(&mut self) {
        if let Some(health) = &self.health {
            health.record_success(self.answered);
        }
    }
}

/// Counts on drop, since a request that is given up, such as the loser of a hedge, is paid for too.
struct Sent<'a> {
    meter: &'a Metered,
    operation: &'static str,
    /// The request used an access key's own identity, so a refusal says nothing about the proxy's credentials.
    has_own_identity: bool,
    /// A client wants what it asks for. A guess of the proxy's own may well be refused by a store that works.
    is_wanted: bool,
    is_write: bool,
    start: Instant,
    /// The answer's status, or why there was no answer. `None` while the answer is awaited.
    status: Option<Result<StatusCode, &'static str>>,
}

impl Drop for Sent<'_> {
    fn drop(&mut self) {
        let label = match &self.status {
            Some(Ok(status)) => status.as_str(),
            Some(Err(label)) => label,
            None if self.start.elapsed() < SILENCE => "cancelled",
            None => {
                self.meter.health.record_failure("The upstream did not answer.");
                "error"
            }
        };
        self.meter
            .requests
            .with_label_values(&[self.meter.name.as_str(), self.operation, label])
            .inc();
    }
}

#[async_trait]
impl Upstream for Metered {
    fn health(&self) -> Option<&Health> {
        Some(&self.health)
    }

    fn below(&self) -> Option<&dyn Upstream> {
        Some(&*self.store)
    }

    async fn send(&self, request: Request) -> Result<Response, Failure> {
        let key_bytes = request.caller.as_ref().map(|caller| {
            self.key_requests.with_label_values(&[&caller.name]).inc();
            self.key_bytes.with_label_values(&[&caller.name])
        });
        let (operation, is_wanted) = (request.operation.as_str(), !request.is_prefetch);
        let read = Target::of(&request).filter(|_| is_wanted);
        let start = Instant::now();
        let answer = self.exchange(request, operation, is_wanted).await;
        if let Some(read) = read {
            let is_allowed = answer.as_ref().is_ok_and(|response| response.status().is_success());
            self.latest_read.note(read, is_allowed);
        }
        let response = answer?;
        let status = response.status();
        self.duration.observe(start.elapsed().as_secs_f64());
        Ok(response.map(|body| self.meter_body(body, status, key_bytes)))
    }

    async fn probe(&self, settings: &config::Upstream) {
        let (request, is_wanted) = self.latest_read.probe(settings);
        // A probe that is given up after this long has recorded its own failure: see `Sent`.
        _ = tokio::time::timeout(SILENCE + SILENCE / 10, async {
            let response = self.exchange(request, PROBE, is_wanted).await.ok()?;
            let is_success = response.status().is_success();
            response.into_body().read_all(LONGEST_PROBE).await.ok()?;
            is_success.then(|| self.health.record_success(Instant::now()))
        })
        .await;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::s3::Operation;
    use crate::upstream::HealthStatus;
    use crate::upstream::layers::scripted::{Scripted, broken, status, streamed};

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

    fn report(store: &Scripted) -> crate::upstream::health::HealthReport {
        store.upstream.health().unwrap().report()
    }

    fn refusal(status: StatusCode, code: &'static str) -> Result<Response, Failure> {
        Ok(Error::new(status, code, "No.").into_response())
    }

    #[tokio::test(start_paused = true)]
    async fn the_status_follows_the_latest_answers() {
        use HealthStatus::*;
        let store = Scripted::new(|turn, _| match turn {
            2 => (1, broken()),
            4 => (1, refusal(StatusCode::FORBIDDEN, "InvalidAccessKeyId")),
            5 => (1, status(403)),
            0 | 7..=10 => (1, refusal(StatusCode::FORBIDDEN, "AccessDenied")),
            _ => (1, status(200)),
        });
        assert_eq!(report(&store).status, Unknown);
        for (turn, expected) in [
            Refusing, Working, Failing, Working, Refusing, Refusing, Working, Working, Working, Working, Refusing,
            Working,
        ]
        .into_iter()
        .enumerate()
        {
            // Turn 7 is a refused write, which does not count towards the three refused reads.
            let is_read = (8..=10).contains(&turn);
            store
                .status(if is_read {
                    Operation::GetObject
                } else {
                    Operation::PutObject
                })
                .await;
            assert_eq!(report(&store).status, expected, "turn {turn}");
            if turn == 5 {
                assert!(report(&store).last_error.unwrap().cause.contains("InvalidAccessKeyId"));
            }
        }
        assert_eq!(report(&store).errors, 5);
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_from_before_a_failure_does_not_hide_it() {
        let store = Scripted::new(|turn, _| match turn {
            0 => (1, Ok(Response::new(streamed(b"123", false)))),
            _ => (1, broken()),
        });
        let unread = store.ask(Operation::GetObject).await.unwrap();
        store.status(Operation::PutObject).await;
        drop(unread);
        assert_eq!(report(&store).status, HealthStatus::Failing);
    }

    #[tokio::test(start_paused = true)]
    async fn a_probe_repeats_a_read_and_a_refused_guess_is_no_failure() {
        use HealthStatus::*;
        let store = Scripted::new(|turn, request| match (turn, request.operation) {
            (0, Operation::ListBuckets) => (1, refusal(StatusCode::FORBIDDEN, "AccessDenied")),
            (1 | 3, Operation::GetObject) => (1, status(200)),
            _ => (3_600_000, status(200)),
        });
        let probed = async || {
            store.upstream.probe(&config::Upstream::default()).await;
            report(&store).status
        };
        assert_eq!(probed().await, Unknown);
        store.status(Operation::GetObject).await;
        assert_eq!([probed().await, probed().await], [Failing, Working]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_cuts_every_body_is_failing() {
        let store = Scripted::new(|turn, _| (1, Ok(Response::new(streamed(b"123", turn > 0)))));
        for _ in 0..3 {
            let response = store.ask(Operation::GetObject).await.unwrap();
            let _ = response.into_body().read_all(5).await;
        }
        assert_eq!(report(&store).status, HealthStatus::Failing);
        assert_eq!(report(&store).errors, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn slow_down_holds_for_a_while() {
        let store = Scripted::new(|turn, _| (1, status([500, 503, 200][turn])));
        for is_throttled in [false, true, true] {
            store.status(Operation::PutObject).await;
            assert_eq!(store.upstream.is_throttled(), is_throttled);
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert!(!store.upstream.is_throttled());
    }
}
