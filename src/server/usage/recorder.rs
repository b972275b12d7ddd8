//! What is left of a request: its id, its metrics and its line in the access log.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::{CONTENT_LENGTH, IF_MATCH, IF_NONE_MATCH};
use http::{HeaderName, HeaderValue, Method, StatusCode};
use http_body::Body as _;
use prometheus::{Histogram, IntCounter};
use tokio::time::Instant;

use super::cause::Cause;
use super::clock::Waited;
use super::entry::{Content, Entry, KeyCounters, Lesson};
use super::ledger::Ledger;
use super::timed::{TimedBody, TimedHead};
use crate::cache::{is_commit_log, poll_and_classify};
use crate::config::Log;
use crate::metrics::Metrics;
use crate::proxy::{Event, Outcome};
use crate::s3::{Body, Error, Name, Operation, Request, Response, header, is_about_a_missing_bucket};

static REQUEST_ID: HeaderName = HeaderName::from_static("x-amz-request-id");
/// Of an error's code, which the store chooses.
const LONGEST_CODE: usize = 64;

pub struct Recorder {
    pub ledger: Arc<Ledger>,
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
pub struct Visit {
    began: Instant,
    is_logged: bool,
    request: Option<Parsed>,
    /// A request that is refused has no event, so the access log takes its name from here. Set only for that log.
    name: Option<Name>,
    key: Option<Arc<KeyCounters>>,
    waited: Waited,
}

#[derive(Clone, Copy)]
struct Parsed {
    operation: Operation,
    is_head: bool,
    is_conditional_write: bool,
    cause: Cause,
}

impl Visit {
    /// `is_logged` says whether it gets a line in the access log.
    pub fn begin(is_logged: bool) -> Self {
        Self {
            began: Instant::now(),
            is_logged,
            request: None,
            name: None,
            key: None,
            waited: Waited::default(),
        }
    }

    pub fn note_request(&mut self, request: &Request) {
        self.request = Some(Parsed {
            operation: request.operation,
            is_head: request.method == Method::HEAD,
            is_conditional_write: request.operation.changes_object()
                && [IF_MATCH, IF_NONE_MATCH]
                    .iter()
                    .any(|name| request.headers.contains_key(name)),
            cause: Cause::of_operation(request.operation, &request.method),
        });
        if self.is_logged {
            self.name = Some(request.name.clone());
        }
    }

    pub fn note_key(&mut self, key: Arc<KeyCounters>) {
        self.key = Some(key);
    }

    fn operation(&self) -> Option<Operation> {
        self.request.map(|request| request.operation)
    }
}

/// Whether a status tells of trouble. Clients expect a 304, a 404, a lost race and a range past the end.
pub fn is_failure(status: u16) -> bool {
    status >= 300 && !matches!(status, 304 | 404 | 409 | 412 | 416)
}

/// The error's code, if the response tells of trouble. A 404 does so only if the whole bucket is missing.
fn failure_in(response: &Response) -> Option<String> {
    let status = response.status();
    let body: &[u8] = match response.body() {
        Body::Whole(body) => body,
        _ => b"",
    };
    let lacks_bucket = status == StatusCode::NOT_FOUND && is_about_a_missing_bucket(body);
    if !is_failure(status.as_u16()) && !lacks_bucket {
        return None;
    }
    Some(
        Error::from_reply(status, body)
            .code
            .chars()
            .take(LONGEST_CODE)
            .collect(),
    )
}

impl Recorder {
    pub fn new(metrics: Arc<Metrics>, log: &Log) -> Self {
        let hits = [
            (Operation::GetObject, StatusCode::PARTIAL_CONTENT),
            (Operation::GetObject, StatusCode::OK),
            (Operation::HeadObject, StatusCode::OK),
        ];
        let resolve = |operation, status| Series::of(&metrics, Some(operation), status, Some(Outcome::Hit));
        Self {
            hits: hits.map(|(operation, status)| (operation, status, resolve(operation, status))),
            ledger: Arc::new(Ledger::new(&metrics)),
            logs_access: log.access.into(),
            metrics,
        }
    }

    pub fn reload(&self, log: &Log) {
        self.logs_access.store(log.access, Relaxed);
    }

    pub fn count_connections(&self, open: usize) {
        self.metrics.connections.set(open as i64);
    }

    /// Counts a request that was refused without being parsed.
    pub fn count_unread(&self, status: StatusCode) {
        Series::of(&self.metrics, None, status, None).count.inc();
        self.ledger.note_failure(format!("a request got {status}"));
    }

    pub fn logs_access(&self) -> bool {
        self.logs_access.load(Relaxed)
    }

    /// Awaits the proxy's answer, and notes in `visit` how long that waited for the upstream. Time in which
    /// `awaits_client` is true does not count, since the upstream is then waiting for the client's upload itself.
    pub async fn time<T>(
        &self,
        visit: &mut Visit,
        mut answer: Pin<&mut impl Future<Output = T>>,
        awaits_client: impl Fn() -> bool,
    ) -> T {
        let cause = visit.request.map_or(Cause::Bypass, |request| request.cause);
        let mut head = TimedHead::new(&self.ledger, cause, visit.key.as_ref());
        let answer = poll_fn(|cx| {
            let (polled, awaits_upstream) = poll_and_classify(|| answer.as_mut().poll(cx));
            head.set_waiting(awaits_upstream && !awaits_client());
            polled
        })
        .await;
        visit.waited = head.finish();
        answer
    }

    /// Also gives the response a request id, unless the upstream has.
    pub fn end(&self, visit: Visit, response: &mut Response, event: Option<Event>, peer: SocketAddr) {
        if let Ok(entry) = response.headers_mut().try_entry(&REQUEST_ID) {
            let _ = entry.or_try_insert_with(new_request_id);
        }
        let elapsed = visit.began.elapsed();
        let outcome = event.as_ref().and_then(Event::read_outcome);
        self.count(visit.operation(), response.status(), outcome, elapsed);
        if let Some(code) = failure_in(response) {
            let operation = visit.operation().map_or("a request", Operation::as_str);
            let status = response.status().as_u16();
            self.ledger.note_failure(format!("{operation} got {status} {code}"));
        } else if outcome.is_some() {
            self.ledger.read_times.record(elapsed);
        }
        if visit.is_logged {
            tracing::info!(
                target: "nearside::access",
                request_id = header(response.headers(), &REQUEST_ID),
                %peer,
                key = visit.key.as_ref().map(|key| &key.name),
                operation = operation_label(visit.operation()),
                name = visit.name.as_ref().map(Name::as_str),
                status = response.status().as_u16(),
                cache = cache_label(outcome),
                bypass = event.as_ref().and_then(Event::bypass).map(|why| why.as_str()),
                length = content_length(response),
                seconds = elapsed.as_secs_f64(),
            );
        }
        if let Some(request) = visit.request
            && let Some(event) = event
        {
            let mut entry = self.entry(request, event, response.status(), visit.waited);
            entry.key = visit.key;
            self.book(entry, request, response.body_mut(), outcome);
        }
    }

    fn count(&self, operation: Option<Operation>, status: StatusCode, outcome: Option<Outcome>, elapsed: Duration) {
        if outcome == Some(Outcome::Hit) {
            for (usual_operation, usual_status, series) in &self.hits {
                if operation == Some(*usual_operation) && status == *usual_status {
                    return series.add(elapsed.as_secs_f64());
                }
            }
        }
        Series::of(&self.metrics, operation, status, outcome).add(elapsed.as_secs_f64());
    }

    fn entry(&self, request: Parsed, event: Event, status: StatusCode, waited: Waited) -> Entry {
        let ledger = &self.ledger;
        let cause = match event.read_outcome() {
            _ if event.outcome == Outcome::Hit && waited.own.is_zero() => None,
            Some(outcome) => Some(Cause::of_read(outcome, status)),
            None => Some(request.cause),
        };
        let mut lesson = Lesson::of(&event, status, &ledger.versions, |name| {
            ledger.note_change(name.as_str())
        });
        lesson.is_write = request.operation.changes_object();
        lesson.is_contested_write = request.is_conditional_write || lesson.is_write && is_commit_log(event.name.key());
        let content = match request.operation {
            _ if !status.is_success() => Content::Error,
            Operation::GetObject => Content::Object,
            _ => Content::Document,
        };
        Entry {
            name: event.name,
            key: None,
            cause,
            content,
            // A request that the proxy turned away has saved the upstream nothing.
            requests: u64::from(status != StatusCode::SERVICE_UNAVAILABLE),
            bytes: 0,
            waited,
            lesson,
        }
    }

    /// A streaming body is booked as the client takes it, and anything else at once.
    fn book(&self, mut entry: Entry, request: Parsed, body: &mut Body, outcome: Option<Outcome>) {
        if request.is_head {
            self.ledger.book(&mut entry);
        } else if let Body::Streaming(_) = body {
            let stream = std::mem::take(body);
            *body = Body::new(TimedBody::new(stream, self.ledger.clone(), entry, cache_label(outcome)));
        } else {
            entry.bytes = body.size_hint().lower();
            self.ledger.book(&mut entry);
        }
    }
}

fn content_length(response: &Response) -> Option<u64> {
    header(response.headers(), CONTENT_LENGTH)?.parse().ok()
}

impl Series {
    fn of(metrics: &Metrics, operation: Option<Operation>, status: StatusCode, outcome: Option<Outcome>) -> Self {
        let operation = operation_label(operation);
        let cache = cache_label(outcome);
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
