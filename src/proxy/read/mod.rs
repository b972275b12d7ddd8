//! The life of a GET or HEAD: find the version, check the conditions and the range against it, serve its blocks.

mod request;
mod respond;

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_LENGTH, ETAG};
use http_body_util::BodyExt;

use self::request::{Bypass, ReadRequest};
use super::Proxy;
use super::outcome::Outcome;
use crate::cache::span::{self, Span};
use crate::cache::{self, Answer, Found, Limits, LookupOptions, Lost, NameRef, PinnedVersion, Reader};
use crate::s3::{Body, ByteRange, Error, Request, Response, Verdict, header, is_outage};

/// How often a read starts over because the object changed, before it is left to the upstream.
const STARTS: u32 = 3;
/// A long read is surveyed in pieces, to label it without walking all of its blocks.
const SURVEY: u64 = 256 << 20;
/// What lies between the upstream and a stalled client of a relayed read: both connections' buffers, and a piece.
const RELAYED: u64 = 512 << 10;

type Served = (Response, Outcome);

/// Why the cache gave no answer.
enum Unserved {
    Bypass(Bypass),
    Failed(Error),
    /// The version is gone, or would refuse the request. Either calls for the upstream's word first.
    StartOver,
}

/// What a version makes of a request.
enum Selection {
    Bytes(Span),
    NotModified,
    Refusal(Error),
    Disputed(Bypass),
}

impl Proxy {
    pub(super) async fn read(self: &Arc<Self>, request: Request) -> Result<Served, Error> {
        let origin = &self.routes.find(&request.name)?.origin;
        let why = match ReadRequest::of(&request) {
            Ok(ask) => {
                match self
                    .read_cached(self.cache.handle(origin, &request.name, ask.terms.clone()), &ask)
                    .await
                {
                    Ok(served) => return Ok(served),
                    Err(Unserved::Failed(error)) => return Err(error),
                    Err(Unserved::Bypass(why)) => why,
                    Err(Unserved::StartOver) => Bypass::Changing,
                }
            }
            Err(why) => why,
        };
        Ok((
            Box::pin(self.bypass(request, why))
                .await
                .unwrap_or_else(Error::into_response),
            Outcome::Bypass,
        ))
    }

    async fn read_cached(self: &Arc<Self>, handle: NameRef, ask: &ReadRequest<'_>) -> Result<Served, Unserved> {
        let limits = match handle.limits() {
            (Limits { cache: false, .. }, _) => return Err(Unserved::Bypass(Bypass::Rule)),
            (_, true) => return Err(Unserved::Bypass(Bypass::Uncacheable)),
            (limits, false) => limits,
        };
        let max_age = allowed_age(&handle, ask, &limits);
        let handle = match handle.fresh(max_age) {
            Some((known, age)) => {
                let object = handle.at(known);
                if let Some(response) = self.hit(&object, ask, age) {
                    return Ok((response, Outcome::Hit));
                }
                object.handle
            }
            None => handle,
        };
        // Boxed, so that a hit does not pay for the size of this future.
        Box::pin(self.miss(handle, ask, max_age, limits)).await
    }

    /// The whole answer, if it is all in memory: no task, no channel and no copy.
    fn hit(self: &Arc<Self>, object: &PinnedVersion, ask: &ReadRequest<'_>, age: Duration) -> Option<Response> {
        let Selection::Bytes(span) = select(object, ask) else {
            return None;
        };
        let body = if ask.is_head {
            Body::Empty
        } else {
            cache::try_from_memory(object, &span)?
        };
        self.notify_prefetcher(object, ask, &span, Outcome::Hit);
        Some(self.answer(object, ask, &span, age, body))
    }

    async fn miss(
        self: &Arc<Self>,
        handle: NameRef,
        ask: &ReadRequest<'_>,
        mut max_age: Duration,
        limits: Limits,
    ) -> Result<Served, Unserved> {
        let range = self
            .prefetcher
            .as_ref()
            .map_or(ask.bytes(), |prefetcher| prefetcher.opening(&handle, ask.bytes()));
        for _ in 0..STARTS {
            let found = match handle
                .find(LookupOptions {
                    max_age,
                    range,
                    is_prefetch: false,
                    via: &ask.via,
                })
                .await
            {
                Ok(found) => found,
                Err(answer) => {
                    let Some(found) = stale(&handle, ask, &answer, max_age, limits.stale_if_error) else {
                        return refusal(answer, ask);
                    };
                    return Ok((self.serve(found, ask, false).await?.0, Outcome::Stale));
                }
            };
            match self.serve(found, ask, max_age.is_zero()).await {
                Err(Unserved::StartOver) => max_age = Duration::ZERO,
                other => return other,
            }
        }
        Err(Unserved::StartOver)
    }

    /// `is_confirmed`: the upstream named this version after the request arrived.
    async fn serve(
        self: &Arc<Self>,
        found: Found,
        ask: &ReadRequest<'_>,
        is_confirmed: bool,
    ) -> Result<Served, Unserved> {
        let Found {
            object,
            age,
            asked,
            brought,
            request_id,
        } = found;
        let unfetched = if asked { Outcome::Revalidated } else { Outcome::Hit };
        let is_confirmed = is_confirmed || asked && age.is_zero();
        let span = match select(&object, ask) {
            Selection::Bytes(span) => span,
            Selection::NotModified => return Ok((respond::not_modified(object.head(), age), unfetched)),
            Selection::Refusal(error) if is_confirmed => return Ok((error.into_response(), unfetched)),
            Selection::Refusal(_) => return Err(Unserved::StartOver),
            Selection::Disputed(why) => return Err(Unserved::Bypass(why)),
        };
        let fetched = if ask.is_head {
            None
        } else {
            classify(&object, &span, &brought)
        };
        self.notify_prefetcher(&object, ask, &span, fetched.unwrap_or(unfetched));
        let body = if ask.is_head {
            Body::Empty
        } else {
            body(&object, &span, brought, is_confirmed).await?
        };
        let mut response = self.answer(&object, ask, &span, age, body);
        response
            .headers_mut()
            .extend(request_id.map(|id| (http::HeaderName::from_static("x-amz-request-id"), id)));
        Ok((response, fetched.unwrap_or(unfetched)))
    }

    fn notify_prefetcher(&self, object: &PinnedVersion, ask: &ReadRequest<'_>, span: &Span, outcome: Outcome) {
        match &self.prefetcher {
            Some(prefetcher) if ask.is_head => prefetcher.headed(object, outcome),
            Some(prefetcher) => prefetcher.read(object, span, outcome),
            None => {}
        }
    }

    fn answer(
        self: &Arc<Self>,
        object: &PinnedVersion,
        ask: &ReadRequest<'_>,
        span: &Span,
        age: Duration,
        body: Body,
    ) -> Response {
        if ask.is_head {
            object.handle.name_to_client(self.cache.mark());
        } else {
            object.note_read(span);
            self.busiest.note(object.name(), span::length(span));
        }
        respond::object(object.head(), span, ask.range.is_some(), age, body)
    }

    async fn bypass(self: &Arc<Self>, request: Request, why: Bypass) -> Result<Response, Error> {
        self.metrics.bypassed.with_label_values(&[why.as_str()]).inc();
        let (name, origin) = (request.name.clone(), &self.routes.find(&request.name)?.origin);
        let is_current = !request.query.has("versionId");
        let response = self.relay(request).await?;
        if let Some(handle) = self
            .cache
            .existing(origin, &name, &Default::default())
            .filter(|_| is_current)
        {
            handle.relayed(response.status(), response.headers());
        }
        if !response.status().is_success() {
            return Ok(response);
        }
        let length = header(response.headers(), CONTENT_LENGTH).and_then(|length| length.parse().ok());
        let lease = match response.body() {
            Body::Streaming(_) => Some(self.cache.admit(length.unwrap_or(RELAYED).min(RELAYED)).await?),
            // The connection takes it at once, and pays for what its client leaves unread.
            Body::Empty | Body::Whole(_) => None,
        };
        let cache = self.cache.clone();
        let count = move |frame: &http_body::Frame<bytes::Bytes>| {
            let _held_until_the_body_ends = &lease;
            cache.count_relayed(frame.data_ref().map_or(0, |data| data.len() as u64));
        };
        Ok(response.map(|body| Body::new(body.inspect_frame(count))))
    }
}

/// Close-to-open: whatever opens an object relies on `max_age`, and the range reads that follow on `range_max_age`.
fn allowed_age(handle: &NameRef, ask: &ReadRequest<'_>, limits: &Limits) -> Duration {
    let opens = match ask.range {
        None => true,
        Some(ByteRange::Suffix(_)) => !handle.take_excuse(),
        Some(_) => false,
    };
    let allowed = if opens { limits.max_age } else { limits.range_max_age };
    ask.max_age.map_or(allowed, |bound| bound.min(allowed))
}

fn select(object: &PinnedVersion, ask: &ReadRequest<'_>) -> Selection {
    let (head, size) = (object.head(), object.size());
    let etag = || head.get(&ETAG).and_then(|etag| etag.to_str().ok()).unwrap_or_default();
    let verdict = ask.conditions.map_or(Some(Verdict::Proceed), |conditions| {
        conditions.undisputed(etag(), head.modified)
    });
    match (verdict, ask.range.map_or(Some(0..size), |range| range.resolve(size))) {
        (Some(Verdict::Proceed), Some(span)) => Selection::Bytes(span),
        (Some(Verdict::Proceed), None) if size == 0 => Selection::Disputed(Bypass::Range),
        (Some(Verdict::Proceed), None) => Selection::Refusal(Error::invalid_range()),
        (Some(Verdict::NotModified), Some(_)) => Selection::NotModified,
        (Some(Verdict::Failed), Some(_)) => Selection::Refusal(Error::precondition_failed()),
        _ => Selection::Disputed(Bypass::Condition),
    }
}

async fn body(object: &PinnedVersion, span: &Span, brought: Span, is_confirmed: bool) -> Result<Body, Unserved> {
    if let Some(body) = cache::try_from_memory(object, span) {
        return Ok(body);
    }
    // A look-up that brought the first bytes has shown already that the upstream answers for this version.
    let has_answered = is_confirmed && brought.contains(&span.start);
    let mut reader = Reader::admit(object.clone(), span.clone(), brought)
        .await
        .map_err(Unserved::Failed)?;
    match if has_answered {
        Ok(())
    } else {
        reader.first_answer().await
    } {
        Err(Lost::Changed) => Err(Unserved::StartOver),
        Err(Lost::Failed(error)) => Err(Unserved::Failed(error)),
        Err(Lost::Dropped) | Ok(()) => Ok(reader.into_body()),
    }
}

/// `Miss` or `Partial` if some of `span` has to come from the upstream, or came for this read.
fn classify(object: &PinnedVersion, span: &Span, brought: &Span) -> Option<Outcome> {
    let (mut has_some, mut lacks_some) = (false, !span::overlap(span, brought).is_empty());
    for part in span::gaps(span, [brought.clone()]) {
        for start in part.clone().step_by(SURVEY as usize) {
            let piece = start..part.end.min(start + SURVEY);
            let lacking = object.lacking(&piece);
            (has_some, lacks_some) = (has_some || lacking < span::length(&piece), lacks_some || lacking > 0);
            if has_some && lacks_some {
                return Some(Outcome::Partial);
            }
        }
    }
    lacks_some.then_some(Outcome::Miss)
}

/// The last confirmed version, if the upstream is down and `stale_if_error` covers its age and it can answer
/// without a second wait for that upstream.
fn stale(
    handle: &NameRef,
    ask: &ReadRequest<'_>,
    answer: &Answer,
    max_age: Duration,
    stale_if_error: Duration,
) -> Option<Found> {
    let is_down = match answer {
        Answer::Failed(error) => is_outage(error.status),
        Answer::Refused(reply) => is_outage(reply.status()),
        _ => false,
    };
    let oldest = max_age
        .saturating_add(stale_if_error)
        .min(ask.max_age.unwrap_or(Duration::MAX));
    let (known, age) = handle
        .stale(oldest)
        .filter(|_| is_down && !stale_if_error.is_zero() && !oldest.is_zero())?;
    let object = handle.clone().at(known);
    let can_answer = match select(&object, ask) {
        Selection::Bytes(span) => ask.is_head || handle.has_replicas() || object.lacking(&span) == 0,
        Selection::NotModified => true,
        Selection::Refusal(_) | Selection::Disputed(_) => false,
    };
    can_answer.then_some(Found {
        object,
        age,
        asked: false,
        brought: 0..0,
        request_id: None,
    })
}

fn refusal(answer: Answer, ask: &ReadRequest<'_>) -> Result<Served, Unserved> {
    match answer {
        Answer::Failed(error) => Err(Unserved::Failed(error)),
        Answer::NoRoom => Err(Unserved::Failed(Error::slow_down())),
        Answer::Refused(reply) if ask.is_head || !reply.body().is_empty() => Ok((
            respond::assemble(reply.status(), reply.headers().clone(), reply.body().clone().into()),
            Outcome::Miss,
        )),
        Answer::Refused(reply) if reply.status().is_server_error() => {
            Err(Unserved::Failed(Error::from_reply(reply.status(), &[])))
        }
        Answer::Refused(_) => Err(Unserved::Bypass(Bypass::Refused)),
        Answer::Uncacheable | Answer::Version { .. } => Err(Unserved::Bypass(Bypass::Uncacheable)),
    }
}
