//! The response for a version that has been found.

use std::time::Duration;

use super::failure::Unserved;
use super::request::ReadRequest;
use super::respond;
use super::select::{Selection, select};
use crate::cache::span::{self, Span};
use crate::cache::{Extent, FillError, Found, PinnedVersion, Reader};
use crate::proxy::event::{Answer, Event, Evidence, Served};
use crate::proxy::outcome::Outcome;
use crate::proxy::shared::Proxy;
use crate::s3::{Body, Response};

/// Finding out how much of a read is cached takes time in proportion to its length, and delays its first byte. So only
/// this much of a read decides its `X-Cache`.
const CLASSIFIED: u64 = 1 << 30;

impl Proxy {
    /// The whole answer, if all of its bytes are at hand. This path needs no task and no channel.
    pub(super) fn serve_at_once(
        &self,
        object: &PinnedVersion,
        read: &ReadRequest<'_>,
        age: Duration,
        event: &mut Event,
    ) -> Option<Response> {
        let Selection::Bytes(span) = select(object.head(), read) else {
            return None;
        };
        let body = if read.is_head {
            Body::Empty
        } else {
            object.try_at_once(&span)?
        };
        event.answer = served(object, &span, true);
        event.outcome = Outcome::Hit;
        self.report(&object.handle, event);
        Some(self.respond(object, read, &span, age, body))
    }

    /// `max_age` is what the lookup allowed.
    pub(super) async fn serve(
        &self,
        mut found: Found,
        read: &ReadRequest<'_>,
        max_age: Duration,
        event: &mut Event,
    ) -> Result<Response, Unserved> {
        let object = found.object.clone();
        let age = found.age;
        let is_current = max_age.is_zero() || found.is_current;
        let selection = select(object.head(), read);
        event.outcome = outcome_of(&found, read, &selection);
        if event.outcome != Outcome::Hit {
            event.evidence = evidence_of(&object);
        }
        let span = match selection {
            Selection::Bytes(span) => span,
            Selection::NotModified => return Ok(respond::not_modified(object.head(), age)),
            Selection::Refusal(error) if is_current => return Ok(error.into_response()),
            Selection::Refusal(_) => return Err(Unserved::StartOver),
            Selection::Disputed(why) => return Err(why.into()),
        };
        event.answer = served(&object, &span, !max_age.is_zero());
        self.report(&object.handle, event);

        let request_id = found.request_id.take();
        let body = if read.is_head {
            Body::Empty
        } else if let Some(body) = object.try_at_once(&span) {
            body
        } else {
            // A lookup that brought the first bytes has shown already that the upstream answers for this version.
            let has_answered = is_current && found.has_body && found.brought.contains(&span.start);
            let extent = if read.range.is_some() {
                Extent::of_range(&span, object.size())
            } else {
                Extent::Certain
            };
            let body = stream(found, span.clone(), extent, has_answered).await;
            if let (Err(_), Some(prefetcher)) = (&body, self.prefetcher_for(&object.handle)) {
                prefetcher.read_failed(event);
            }
            body?
        };
        let mut response = self.respond(&object, read, &span, age, body);
        if let Some(id) = request_id {
            response.headers_mut().insert("x-amz-request-id", id);
        }
        Ok(response)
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

/// The body of a read that has to wait for bytes. Unless the upstream `has_answered` for this version already, the
/// response is held back until it has, so that a failure can still be reported with a status.
async fn stream(found: Found, span: Span, extent: Extent, has_answered: bool) -> Result<Body, Unserved> {
    let mut reader = Reader::admit(found, span, extent).await?;
    if has_answered {
        return Ok(reader.into_body());
    }
    match reader.first_answer().await {
        Ok(()) => Ok(reader.into_body()),
        Err(FillError::Changed | FillError::Abandoned) => Err(Unserved::StartOver),
        Err(FillError::Failed(error)) => Err(error.into()),
    }
}

fn served(object: &PinnedVersion, span: &Span, allows_an_age: bool) -> Answer {
    Answer::Object(Served {
        version: object.id(),
        size: object.size(),
        span: span.clone(),
        allows_an_age,
        is_in_archive_class: object.head().is_in_archive_class,
    })
}

fn evidence_of(object: &PinnedVersion) -> Evidence {
    Evidence {
        etag: Some(object.head().version.etag.clone()),
        size: Some(object.size()),
        is_no_store: false,
        has_changed_outside: object.handle.has_changed_outside(),
    }
}

fn outcome_of(found: &Found, read: &ReadRequest<'_>, selection: &Selection) -> Outcome {
    if let Selection::Bytes(span) = selection
        && !read.is_head
        && let Some(fetched) = classify(&found.object, span, &found.brought)
    {
        fetched
    } else if found.asked {
        Outcome::Revalidated
    } else {
        Outcome::Hit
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
    if cached == span::length(&span) {
        None
    } else if cached == 0 {
        Some(Outcome::Miss)
    } else {
        Some(Outcome::Partial)
    }
}
