//! What is left of a request: its id, its metrics and its line in the access log.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue, StatusCode};
use prometheus::{Histogram, IntCounter};

use crate::metrics::Metrics;
use crate::proxy::Outcome;
use crate::s3::{Name, Operation, Request, Response, header};

static REQUEST_ID: HeaderName = HeaderName::from_static("x-amz-request-id");

pub(super) struct Recorder {
    metrics: Arc<Metrics>,
    logs_access: AtomicBool,
    /// The series that hits count in, resolved once.
    hits: [(Operation, StatusCode, Series); 3],
}

struct Series {
    count: IntCounter,
    duration: Histogram,
}

/// What is known of a request so far.
pub(super) struct Visit {
    began: Instant,
    operation: Option<Operation>,
    /// Only with the access log on.
    details: Option<Box<Details>>,
}

#[derive(Default)]
struct Details {
    name: Option<Name>,
    key: Option<String>,
}

impl Visit {
    pub fn note_request(&mut self, request: &Request) {
        self.operation = Some(request.operation);
        self.details
            .iter_mut()
            .for_each(|details| details.name = Some(request.name.clone()));
    }

    /// The name of the key's table in the settings.
    pub fn note_key(&mut self, key: &str) {
        self.details
            .iter_mut()
            .for_each(|details| details.key = Some(key.to_owned()));
    }
}

impl Recorder {
    pub fn new(metrics: Arc<Metrics>, logs_access: bool) -> Self {
        let hits = [
            (Operation::GetObject, StatusCode::PARTIAL_CONTENT),
            (Operation::GetObject, StatusCode::OK),
            (Operation::HeadObject, StatusCode::OK),
        ];
        let resolve = |operation, status| Series::of(&metrics, Some(operation), status, Some(Outcome::Hit));
        let hits = hits.map(|(operation, status)| (operation, status, resolve(operation, status)));
        Self {
            metrics,
            logs_access: logs_access.into(),
            hits,
        }
    }

    pub fn set_access_log(&self, is_on: bool) {
        self.logs_access.store(is_on, Relaxed);
    }

    pub fn count_connections(&self, open: usize) {
        self.metrics.connections.set(open as i64);
    }

    /// Counts a request that was refused without being parsed.
    pub fn count_unread(&self, status: StatusCode) {
        Series::of(&self.metrics, None, status, None).count.inc();
    }

    pub fn begin(&self) -> Visit {
        Visit {
            began: Instant::now(),
            operation: None,
            details: self.logs_access.load(Relaxed).then(Box::default),
        }
    }

    /// Also gives the response a request id, unless the upstream has.
    pub fn end(&self, visit: Visit, response: &mut Response, outcome: Option<Outcome>, peer: SocketAddr) {
        if let Ok(entry) = response.headers_mut().try_entry(&REQUEST_ID) {
            let _ = entry.or_try_insert_with(new_request_id);
        }
        let (status, seconds) = (response.status(), visit.began.elapsed().as_secs_f64());
        let is_this_hit = |operation, of_status| {
            outcome == Some(Outcome::Hit) && visit.operation == Some(operation) && status == of_status
        };
        match self
            .hits
            .iter()
            .find(|(operation, status, _)| is_this_hit(*operation, *status))
        {
            Some((.., series)) => series.add(seconds),
            None => Series::of(&self.metrics, visit.operation, status, outcome).add(seconds),
        }
        if let Some(details) = visit.details {
            tracing::info!(
                target: "nearside::access",
                request_id = header(response.headers(), &REQUEST_ID),
                %peer,
                key = details.key,
                operation = operation_label(visit.operation),
                name = details.name.as_ref().map(Name::as_str),
                status = status.as_u16(),
                cache = cache_label(outcome),
                length = header(response.headers(), CONTENT_LENGTH).and_then(|text| text.parse::<u64>().ok()),
                seconds,
            );
        }
    }
}

impl Series {
    fn of(metrics: &Metrics, operation: Option<Operation>, status: StatusCode, outcome: Option<Outcome>) -> Self {
        let (operation, cache) = (operation_label(operation), cache_label(outcome));
        Self {
            count: metrics.requests.with_label_values(&[operation, status.as_str(), cache]),
            duration: metrics.request_duration.with_label_values(&[operation, cache]),
        }
    }

    fn add(&self, seconds: f64) {
        self.count.inc();
        self.duration.observe(seconds);
    }
}

fn operation_label(operation: Option<Operation>) -> &'static str {
    operation.map_or("Unknown", Operation::as_str)
}

fn cache_label(outcome: Option<Outcome>) -> &'static str {
    match outcome {
        Some(Outcome::Hit) => "hit",
        Some(Outcome::Revalidated) => "revalidated",
        Some(Outcome::Partial) => "partial",
        Some(Outcome::Miss) => "miss",
        Some(Outcome::Stale) => "stale",
        Some(Outcome::Bypass) => "bypass",
        None => "none",
    }
}

/// Sixteen hex digits, like S3's.
fn new_request_id() -> HeaderValue {
    let bits = fastrand::u64(..);
    let digits: [u8; 16] = std::array::from_fn(|place| b"0123456789ABCDEF"[(bits >> (4 * place)) as usize & 15]);
    HeaderValue::from_bytes(&digits).unwrap_or(HeaderValue::from_static("0"))
}
