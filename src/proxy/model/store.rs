//! A store that answers from the history, late, out of order and sometimes badly.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, IF_MATCH, IF_NONE_MATCH, LAST_MODIFIED, RANGE};
use http::{HeaderName, StatusCode};
use http_body_util::BodyExt;

use super::content::{Content, LARGEST};
use super::history::{Effect, History, Principal, Right, Sent, Served, Stamp, State};
use super::random::{one_in, pick};
use super::settings::BUCKET;
use super::world::{Lag, World};
use crate::cache::span::STRIPE;
use crate::s3::{Body, ByteRange, ContentRange, Error, Operation, Request, Response, header};
use crate::upstream::{Failure, Upstream};

/// Carries a write's index in the history, where the store looks up what the write does.
pub const WRITE: HeaderName = HeaderName::from_static("x-model-write");
pub const LABEL: HeaderName = HeaderName::from_static("x-amz-meta-label");
pub const PAYER: HeaderName = HeaderName::from_static("x-amz-request-payer");
/// A write whose answer was lost lands within this time, which is shorter than the proxy's fence for such a write.
const LATEST_LANDING_MS: u64 = 200_000;

/// The number is that of the node that asks.
pub struct Store(pub Arc<World>, pub usize);

#[async_trait]
impl Upstream for Store {
    async fn send(&self, request: Request) -> Result<Response, Failure> {
        self.travel().await;
        let answer = if !request.is_read() {
            self.write(request).await
        } else if self.fails() {
            pick([Err(lost()), Ok(refusal(500)), Ok(refusal(503))])
        } else {
            Ok(self.answer(&request))
        };
        self.travel().await;
        answer
    }

    fn principal(&self) -> Option<String> {
        Some("model".into())
    }
}

impl Store {
    fn fails(&self) -> bool {
        if self.0.is_calm.load(Relaxed) {
            return false;
        }
        let is_down = self.0.quirks.has_outages && self.0.history.lock().stamp().time.as_secs() % 8 >= 6;
        is_down || self.0.quirks.fault_odds.is_some_and(one_in)
    }

    async fn travel(&self) {
        let longest = if self.fails() && one_in(8) {
            20_000
        } else {
            pick([0, self.0.quirks.longest_delay_ms])
        };
        self.0.pause(Duration::from_millis(fastrand::u64(..=longest))).await;
    }

    fn answer(&self, request: &Request) -> Response {
        let mut history = self.0.history.lock();
        let now = history.stamp();
        let key = self.0.key_number(request.name.key());
        let answer = match (request.operation, key) {
            (Operation::GetObject | Operation::HeadObject, Some(key)) => self.read(request, key, &history),
            (Operation::GetObject | Operation::HeadObject, None) => Err(self.refuse_unknown(request, &history)),
            (Operation::ListObjects | Operation::ListObjectsV2, _) => self.list(request, &history, now),
            (other, _) => panic!("no client asked for {other:?}"),
        };
        let mut response = answer.unwrap_or_else(Error::into_response);
        if request.operation == Operation::HeadObject {
            *response.body_mut() = Body::Empty;
        }
        let today = httpdate::fmt_http_date(date(now.time));
        response.headers_mut().insert(DATE, today.parse().unwrap());
        if key.is_none() && !request.name.key().is_empty() {
            return response;
        }
        self.note_served(&mut history, request, key, response)
    }

    pub fn note_served(
        &self,
        history: &mut History,
        request: &Request,
        key: Option<usize>,
        mut response: Response,
    ) -> Response {
        let at = history.stamp();
        let sent = nothing_sent_yet(request, &response);
        if sent.is_some() {
            response = response.map(|body| self.count_sent(body, history.served.len()));
        }
        history.served.push(Served {
            node: self.1,
            at,
            principal: principal_of(request),
            method: request.method.clone(),
            key,
            range: range_of(request),
            status: response.status().as_u16(),
            is_prefetch: request.is_prefetch,
            sent,
        });
        response
    }

    /// Adds each piece of `body` that the proxy takes to the history's answer with this number.
    fn count_sent(&self, body: Body, served: usize) -> Body {
        let world = self.0.clone();
        Body::from_stream(body.into_data_stream().inspect_ok(move |piece| {
            let mut history = world.history.lock();
            history.served[served].sent.as_mut().unwrap().span.end += piece.len() as u64;
        }))
    }

    /// The proxy may predict a name that was never written.
    fn refuse_unknown(&self, request: &Request, history: &History) -> Error {
        let directory = request.name.key().trim_end_matches(|letter| letter != '/');
        if history.is_denied(principal_of(request), &Right::ReadDirectory(directory.into())) {
            Error::access_denied("Access Denied")
        } else {
            Error::no_such_key()
        }
    }

    fn read(&self, request: &Request, key: usize, history: &History) -> Result<Response, Error> {
        // Only a read that goes around the cache is sent with its client's range. A suffix can lie anywhere.
        match range_of(request) {
            Some(ByteRange::Between(first, last)) if request.is_fill => {
                assert_eq!(first / STRIPE, last / STRIPE, "a fetch crosses a stripe boundary");
            }
            Some(ByteRange::From(_)) => assert!(!request.is_fill, "a fetch has no end"),
            _ => {}
        }
        let quirks = self.0.quirks;
        let is_denied = |right| history.is_denied(principal_of(request), right);
        if quirks.changes_rights && self.0.rights_to_read(key).iter().any(is_denied) {
            return Err(Error::access_denied("Access Denied"));
        }
        let state = history.current(key);
        let content = state.content.ok_or_else(Error::no_such_key)?;
        let names_it = |name| {
            if quirks.ignores_conditions {
                return None;
            }
            let etag = header(&request.headers, name)?;
            Some(Content::of_etag(etag) == Some(content))
        };
        if names_it(IF_MATCH) == Some(false) {
            return Err(Error::precondition_failed());
        }
        let mut head = http::Response::builder()
            .header(ETAG, content.etag())
            .header(LAST_MODIFIED, httpdate::fmt_http_date(date(state.modified)));
        if names_it(IF_NONE_MATCH) == Some(true) {
            return Ok(head.status(304).body(Body::Empty).unwrap());
        }
        let size = content.size;
        let mut span = 0..size;
        if !quirks.ignores_range
            && let Some(range) = range_of(request)
        {
            span = range.resolve(size).ok_or_else(Error::invalid_range)?;
            let span = span.clone();
            head = head
                .status(206)
                .header(CONTENT_RANGE, ContentRange { span, size }.to_string());
        }
        let head = head
            .header(LABEL, state.label)
            .header(CONTENT_LENGTH, span.end - span.start);
        Ok(head.body(self.trickle(content.bytes(span))).unwrap())
    }

    /// A body that sends `data` in a few pieces with pauses between them, and may break.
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
        Body::from_stream(stream::try_unfold((Self(self.0.clone(), self.1), data), next))
    }

    fn list(&self, request: &Request, history: &History, now: Stamp) -> Result<Response, Error> {
        if history.is_denied(principal_of(request), &Right::List) {
            return Err(Error::access_denied("Access Denied"));
        }
        let parameter = |name| request.query.get(name).filter(|value| !value.is_empty());
        let prefix = parameter("prefix").unwrap_or_default();
        let token =
            parameter("continuation-token").map(|token| String::from_utf8(hex::decode(token).unwrap()).unwrap());
        let after = token.as_deref().or(parameter("start-after")).or(parameter("marker"));
        let max_keys = parameter("max-keys").map_or(1000, |count| count.parse().unwrap());
        let mut space = self.0.quirks.page_size.min(max_keys);
        let mut page = format!("<ListBucketResult><Name>{BUCKET}</Name><Prefix>{prefix}</Prefix>");
        let mut last = "";
        let mut is_truncated = false;
        for key in self.0.keys_under(prefix, after.unwrap_or_default()) {
            let name = self.0.keys[key].name.as_str();
            let Some(State {
                content: Some(content),
                modified,
                ..
            }) = self.listed_state(&history.states[key], now)
            else {
                continue;
            };
            let slash = parameter("delimiter").and_then(|delimiter| name[prefix.len()..].find(delimiter));
            let directory = slash.map(|slash| &name[..=prefix.len() + slash]);
            if directory.is_some_and(|directory| last.starts_with(directory)) {
                last = name;
                continue;
            }
            if space == 0 {
                is_truncated = true;
                break;
            }
            space -= 1;
            last = name;
            let Content { size, .. } = content;
            let etag = content.etag();
            let modified = humantime::format_rfc3339_millis(date(modified));
            _ = match directory {
                Some(directory) => write!(page, "<CommonPrefixes><Prefix>{directory}</Prefix></CommonPrefixes>"),
                None => write!(
                    page,
                    "<Contents><Key>{name}</Key><LastModified>{modified}</LastModified><ETag>{etag}</ETag>\
                     <Size>{size}</Size><StorageClass>STANDARD</StorageClass></Contents>"
                ),
            };
        }
        if is_truncated && request.operation == Operation::ListObjectsV2 {
            page += &format!("<NextContinuationToken>{}</NextContinuationToken>", hex::encode(last));
        }
        page += &format!("<IsTruncated>{is_truncated}</IsTruncated></ListBucketResult>");
        let world = self.0.clone();
        let end = stream::poll_fn(move |_| {
            world.page_sent.notify_waiters();
            Poll::Ready(None)
        });
        let pieces = self.trickle(page.into()).into_data_stream();
        Ok(Response::new(Body::from_stream(pieces.chain(end))))
    }

    fn listed_state(&self, states: &[State], now: Stamp) -> Option<State> {
        let current = states.last().copied();
        match self.0.quirks.lag {
            Lag::None => current,
            Lag::Omits(lag) => current.filter(|state| state.from < now.before(lag)),
            Lag::Trails(lag) => {
                let then = now.before(lag.mul_f32(fastrand::f32()));
                states.iter().find(|state| state.until > then).copied()
            }
        }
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
            let effect = write.effect;
            let key = write.keys[0];
            let exists = history.current(key).content.is_some();
            (effect, exists && request.headers.contains_key(IF_NONE_MATCH))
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
        let store = Self(self.0.clone(), self.1);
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

    /// Applies a write now, later or never.
    fn land_sometime(&self, write: usize) {
        let world = self.0.clone();
        match fastrand::u8(..4) {
            0 => {}
            1 => world.history.lock().land(write),
            _ => drop(tokio::spawn(async move {
                let delay = fastrand::u64(..pick([100, 5000, LATEST_LANDING_MS]));
                world.pause(Duration::from_millis(delay)).await;
                world.history.lock().land(write);
            })),
        }
    }
}

pub fn date(time: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000) + time
}

/// The empty span at which an answer's body starts, if that body holds an object's bytes.
fn nothing_sent_yet(request: &Request, response: &Response) -> Option<Sent> {
    if request.operation != Operation::GetObject || !response.status().is_success() {
        return None;
    }
    let size = Content::of_etag(header(response.headers(), ETAG)?)?.size;
    let range = header(response.headers(), CONTENT_RANGE).and_then(ContentRange::parse);
    let start = range.map_or(0, |range| range.span.start);
    Some(Sent {
        size,
        span: start..start,
    })
}

fn principal_of(request: &Request) -> Principal {
    if request.caller.is_some() {
        Principal::Team
    } else if request.headers.contains_key(PAYER) {
        Principal::Payer
    } else {
        Principal::Proxy
    }
}

pub fn range_of(request: &Request) -> Option<ByteRange> {
    header(&request.headers, RANGE).map(|range| ByteRange::parse(range).unwrap())
}

pub fn lost() -> Failure {
    Failure::unknown_outcome(Error::unavailable("The connection broke."))
}

pub fn refusal(status: u16) -> Response {
    Error::new(
        StatusCode::from_u16(status).unwrap(),
        "InternalError",
        "The store failed.",
    )
    .into_response()
}
