//! A store that answers from the history, late, out of order and sometimes badly.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, IF_MATCH, IF_NONE_MATCH, LAST_MODIFIED, RANGE};
use http::{HeaderName, StatusCode};
use tokio::time::sleep;

use super::history::{Content, Effect, LARGEST, Stamp};
use super::{World, one_in, pick};
use crate::s3::xml::Element;
use crate::s3::{Body, ByteRange, ContentRange, Error, Operation, Request, Response, header};
use crate::upstream::{Failure, Upstream};

/// Names the write's place in the history, which says what it does.
pub const WRITE: HeaderName = HeaderName::from_static("x-model-write");
pub const LABEL: HeaderName = HeaderName::from_static("x-amz-meta-label");
/// Within the time for which the proxy expects a lost write.
const LATEST_LANDING_MS: u64 = 200_000;

#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    pub ignores_conditions: bool,
    pub ignores_range: bool,
    pub longest_delay_ms: u64,
    /// Each chance of a fault is taken once in this many times.
    pub fault_odds: Option<u32>,
    /// Every chance is taken for two seconds in eight, which outlasts the retries.
    pub has_outages: bool,
}

pub struct Store(pub Arc<World>);

#[async_trait]
impl Upstream for Store {
    async fn send(&self, request: Request) -> Result<Response, Failure> {
        self.travel().await;
        let answer = match request.operation {
            _ if !request.is_read() => self.write(request).await,
            _ if self.fails() => pick([Err(lost()), Ok(refusal(500)), Ok(refusal(503))]),
            Operation::GetObject | Operation::HeadObject => Ok(self.read(&request)),
            _ => Ok(self.list(&request)),
        };
        self.travel().await;
        answer
    }
}

impl Store {
    fn fails(&self) -> bool {
        let is_down = self.0.quirks.has_outages && self.0.history.lock().stamp().time.as_secs() % 8 >= 6;
        !self.0.is_calm.load(Relaxed) && (is_down || self.0.quirks.fault_odds.is_some_and(one_in))
    }

    fn delay(&self) -> Duration {
        let straggles = self.fails() && one_in(8);
        let longest = if straggles {
            20_000
        } else {
            pick([0, 1, 1]) * self.0.quirks.longest_delay_ms
        };
        Duration::from_millis(fastrand::u64(..=longest))
    }

    async fn travel(&self) {
        super::pause(self.delay()).await;
    }

    fn read(&self, request: &Request) -> Response {
        let (quirks, mut history) = (self.0.quirks, self.0.history.lock());
        let (state, now) = (history.current(self.0.key_number(request.name.key())), history.stamp());
        let is_head = request.operation == Operation::HeadObject;
        let refuse = |error: Error| {
            error
                .into_response()
                .map(|body| if is_head { Body::Empty } else { body })
        };
        let Some(content) = state.content else {
            return refuse(Error::no_such_key());
        };
        let names_it = |name| {
            let etag = header(&request.headers, name).filter(|_| !quirks.ignores_conditions)?;
            Some(Content::of_etag(etag) == Some(content))
        };
        if names_it(IF_MATCH) == Some(false) {
            return refuse(Error::precondition_failed());
        }
        let http_date = |time| httpdate::fmt_http_date(date(time));
        let head = http::Response::builder().header(ETAG, content.etag());
        let mut head = head
            .header(LAST_MODIFIED, http_date(state.modified))
            .header(DATE, http_date(now.time));
        if names_it(IF_NONE_MATCH) == Some(true) {
            return head.status(304).body(Body::Empty).unwrap();
        }
        let mut span = 0..content.size;
        if let Some(range) = header(&request.headers, RANGE).filter(|_| !quirks.ignores_range) {
            let Some(part) = ByteRange::parse(range).unwrap().resolve(content.size) else {
                return refuse(Error::invalid_range());
            };
            span = part.clone();
            head = head.status(206).header(
                CONTENT_RANGE,
                ContentRange {
                    span: part,
                    size: content.size,
                }
                .to_string(),
            );
        }
        let head = head
            .header(LABEL, state.label)
            .header(CONTENT_LENGTH, span.end - span.start);
        head.body(if is_head {
            Body::Empty
        } else {
            self.trickle(content.bytes(span))
        })
        .unwrap()
    }

    /// In a few pieces with pauses between them, and perhaps cut short.
    fn trickle(&self, data: Bytes) -> Body {
        let next = |(store, mut rest): (Self, Bytes)| async move {
            if rest.is_empty() {
                return Ok(None);
            }
            store.travel().await;
            if store.fails() {
                return Err(lost().error);
            }
            let piece = rest.split_to(pick([rest.len(), fastrand::usize(1..=rest.len())]));
            Ok(Some((piece, (store, rest))))
        };
        Body::from_stream(stream::try_unfold((Self(self.0.clone()), data), next))
    }

    fn list(&self, request: &Request) -> Response {
        let (prefix, history) = (request.query.get("prefix").unwrap_or_default(), self.0.history.lock());
        let page = Element::new("ListBucketResult")
            .with_text("Name", super::BUCKET)
            .with_text("Prefix", prefix);
        let mut page = page.with_text("IsTruncated", false);
        for (number, key) in self
            .0
            .keys
            .iter()
            .enumerate()
            .filter(|(_, key)| key.starts_with(prefix))
        {
            let state = history.current(number);
            let Some(content) = state.content else { continue };
            let object = Element::new("Contents")
                .with_text("Key", key)
                .with_text("ETag", content.etag());
            let modified = humantime::format_rfc3339_millis(date(state.modified));
            page = page.with(
                object
                    .with_text("Size", content.size)
                    .with_text("LastModified", modified),
            );
        }
        Response::new(self.trickle(page.to_document().into()))
    }

    async fn write(&self, request: Request) -> Result<Response, Failure> {
        let number: usize = header(&request.headers, WRITE).unwrap().parse().unwrap();
        let body = request.payload.body.read_all(LARGEST as usize).await?;
        let (effect, is_refused) = {
            let mut history = self.0.history.lock();
            let now = history.stamp();
            let write = &mut history.writes[number];
            assert_eq!(
                std::mem::replace(&mut write.received, now),
                Stamp::NEVER,
                "a write was sent twice"
            );
            let (effect, key) = (write.effect, write.keys[0]);
            (
                effect,
                request.headers.contains_key(IF_NONE_MATCH) && history.current(key).content.is_some(),
            )
        };
        if is_refused {
            return Ok(Error::precondition_failed().into_response());
        }
        let mut head = http::Response::builder();
        if let (Operation::PutObject, Effect::Store(content)) = (request.operation, effect) {
            assert!(
                body == content.bytes(0..content.size),
                "an upload arrived with other bytes"
            );
            head = head.header(ETAG, content.etag());
        }
        if matches!(
            request.operation,
            Operation::CopyObject | Operation::CompleteMultipartUpload
        ) && !one_in(3)
        {
            return Ok(head.body(self.finish_within_the_body(number)).unwrap());
        }
        if self.fails() || self.fails() {
            self.land_sometime(number);
            return pick([Err(lost()), Ok(refusal(500)), Ok(refusal(504))]);
        }
        self.0.history.lock().land(number);
        Ok(head.header(CONTENT_LENGTH, 0).body(Body::Empty).unwrap())
    }

    /// S3 answers a long write with 200 at once, and tells its outcome later.
    fn finish_within_the_body(&self, write: usize) -> Body {
        let store = Self(self.0.clone());
        Body::from_stream(stream::once(async move {
            store.travel().await;
            if store.fails() {
                store.land_sometime(write);
                return pick([
                    Err(lost().error),
                    Ok(" <Error><Code>InternalError</Code></Error>".into()),
                ]);
            }
            store.0.history.lock().land(write);
            store.travel().await;
            Ok(" <Result/>".into())
        }))
    }

    /// Now, later or never.
    fn land_sometime(&self, write: usize) {
        let world = self.0.clone();
        match fastrand::u8(..4) {
            0 => {}
            1 => world.history.lock().land(write),
            _ => drop(tokio::spawn(async move {
                sleep(Duration::from_millis(fastrand::u64(
                    ..pick([100, 5000, LATEST_LANDING_MS]),
                )))
                .await;
                world.history.lock().land(write);
            })),
        }
    }
}

fn date(time: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000) + time
}

fn lost() -> Failure {
    Failure::unknown_outcome(Error::unavailable("The connection broke."))
}

fn refusal(status: u16) -> Response {
    Error::new(
        StatusCode::from_u16(status).unwrap(),
        "InternalError",
        "The store failed.",
    )
    .into_response()
}
