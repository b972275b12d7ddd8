//! The response for a version that has been found.

use std::time::Duration;

use super::failure::{Served, Unserved};
use super::request::ReadRequest;
use super::respond;
use super::select::{Selection, select};
use crate::cache::span::{self, Span};
use crate::cache::{Extent, FillError, Found, PinnedVersion, Reader};
use crate::proxy::outcome::Outcome;
use crate::proxy::shared::Proxy;
use crate::s3::{Body, Response};

/// A longer read is labelled by this much of it, so that its first byte costs no more.
const CLASSIFIED: u64 = 1 << 30;

impl Proxy {
    /// The whole answer, if no byte of it needs a wait: no task and no channel.
    pub(super) fn serve_at_once(
        &self,
        object: &PinnedVersion,
        read: &ReadRequest<'_>,
        age: Duration,
    ) -> Option<Served> {
        let Selection::Bytes(span) = select(object.head(), read) else {
            return None;
        };
        let body = if read.is_head {
            Body::Empty
        } else {
            object.try_at_once(&span)?
        };
        self.notify_prefetcher(object, read, &span, Outcome::Hit, true);
        Some((self.respond(object, read, &span, age, body), Outcome::Hit))
    }

    pub(super) async fn serve_stale(&self, found: Found, read: &ReadRequest<'_>) -> Result<Served, Unserved> {
        let (response, _) = self.serve(found, read, Duration::MAX).await?;
        Ok((response, Outcome::Stale))
    }

    /// `max_age` is what the lookup allowed.
    pub(super) async fn serve(
        &self,
        mut found: Found,
        read: &ReadRequest<'_>,
        max_age: Duration,
    ) -> Result<Served, Unserved> {
        let (object, age) = (found.object.clone(), found.age);
        let unfetched = if found.asked {
            Outcome::Revalidated
        } else {
            Outcome::Hit
        };
        let is_current = max_age.is_zero() || found.is_current;
        let span = match select(object.head(), read) {
            Selection::Bytes(span) => span,
            Selection::NotModified => return Ok((respond::not_modified(object.head(), age), unfetched)),
            Selection::Refusal(error) if is_current => return Ok((error.into_response(), unfetched)),
            Selection::Refusal(_) => return Err(Unserved::StartOver),
            Selection::Disputed(why) => return Err(why.into()),
        };
        let fetched = if read.is_head {
            None
        } else {
            classify(&object, &span, &found.brought)
        };
        let outcome = fetched.unwrap_or(unfetched);
        self.notify_prefetcher(&object, read, &span, outcome, !max_age.is_zero());

        let request_id = found.request_id.take();
        let body = if read.is_head {
            Body::Empty
        } else if let Some(body) = object.try_at_once(&span) {
            body
        } else {
            // A lookup that brought the first bytes has shown already that the upstream answers for this version.
            let has_answered = is_current && found.brought.contains(&span.start);
            let extent = if read.range.is_some() {
                Extent::of_range(&span, object.size())
            } else {
                Extent::Certain
            };
            let mut reader = Reader::admit(found, span.clone(), extent).await?;
            if !has_answered {
                await_first_answer(&mut reader).await?;
            }
            reader.into_body()
        };
        let mut response = self.respond(&object, read, &span, age, body);
        if let Some(id) = request_id {
            response.headers_mut().insert("x-amz-request-id", id);
        }
        Ok((response, outcome))
    }

    fn respond(
        &self,
        object: &PinnedVersion,
        read: &ReadRequest<'_>,
        span: &Span,
        age: Duration,
        body: Body,
    ) -> Response {
        if read.is_head {
            object.note_head();
        }
        let mut response = respond::object(object.head(), span, read.range.is_some(), age, body);
        if read.wants_checksums {
            object.head().write_checksums_to(response.headers_mut());
        }
        response
    }
}

async fn await_first_answer(reader: &mut Reader) -> Result<(), Unserved> {
    match reader.first_answer().await {
        Ok(()) => Ok(()),
        Err(FillError::Changed | FillError::Abandoned) => Err(Unserved::StartOver),
        Err(FillError::Failed(error)) => Err(error.into()),
    }
}

/// `Miss` or `Partial` if some of `span` has to come from the upstream, or came for this read.
fn classify(object: &PinnedVersion, span: &Span, brought: &Span) -> Option<Outcome> {
    let span = span.start..span.end.min(span.start.saturating_add(CLASSIFIED));
    let others = span::gaps(&span, [brought.clone()]);
    let cached: u64 = others
        .iter()
        .map(|part| span::length(part) - object.lacking(part))
        .sum();
    match cached {
        _ if cached == span::length(&span) => None,
        0 => Some(Outcome::Miss),
        _ => Some(Outcome::Partial),
    }
}
