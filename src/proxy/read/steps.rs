//! The life of a GET or HEAD.

use std::time::Duration;

use http::StatusCode;

use super::failure::{self, Unserved};
use super::request::{ReadRequest, asked_by};
use crate::cache::{self, LookupError, LookupOptions, NameRef};
use crate::proxy::event::{Answer, Asked, Event};
use crate::proxy::outcome::{Bypass, Outcome};
use crate::proxy::shared::Proxy;
use crate::s3::{Request, Response};

/// How often a read starts over before it is left to the upstream.
const STARTS: u32 = 3;

impl Proxy {
    pub(in crate::proxy) async fn read(&self, request: Request) -> (Response, Event) {
        // The steps below fill the event in as they learn more. Until then it describes a read that failed.
        let mut event = Event::new(request.name.clone(), Asked::Other, Answer::Other, Outcome::Miss);
        // 1. What is asked, and may the cache answer it?
        let served = match self.parse(&request) {
            Ok((name, read)) => {
                event.asked = read.asked();
                self.read_cached(name, &read, &mut event).await
            }
            Err(unserved) => {
                event.asked = asked_by(&request);
                Err(unserved)
            }
        };
        let mut response = match served {
            Ok(response) => response,
            Err(Unserved::Failed(error)) => {
                event.answer = Answer::Other;
                event.outcome = Outcome::Miss;
                error.into_response()
            }
            Err(Unserved::Bypass(why)) => Box::pin(self.bypass(request, why, &mut event)).await,
            Err(Unserved::StartOver) => Box::pin(self.bypass(request, Bypass::Changing, &mut event)).await,
        };
        event.outcome.label(&mut response);
        (response, event)
    }

    fn parse<'a>(&self, request: &'a Request) -> Result<(NameRef, ReadRequest<'a>), Unserved> {
        let read = ReadRequest::of(request)?;
        let name = read.name_ref(self.requester(request, read.terms.clone())?, &request.name)?;
        Ok((name, read))
    }

    pub(super) async fn read_cached(
        &self,
        name: NameRef,
        read: &ReadRequest<'_>,
        event: &mut Event,
    ) -> Result<Response, Unserved> {
        let options = read.lookup_options(&name)?;
        // 2. A hit: the catalog's confirmation is young enough, and the bytes are in memory.
        let name = match cache::fresh(name, &options) {
            Ok((object, age)) => match self.serve_at_once(&object, read, age, event) {
                Some(response) => return Ok(response),
                None => object.handle,
            },
            Err(name) => name,
        };
        // Boxed, so that a hit does not pay for the size of this future.
        Box::pin(self.miss(name, read, options, event)).await
    }

    async fn miss(
        &self,
        mut name: NameRef,
        read: &ReadRequest<'_>,
        mut options: LookupOptions<'_>,
        event: &mut Event,
    ) -> Result<Response, Unserved> {
        if name.is_uncacheable() {
            return Err(Bypass::Uncacheable.into());
        }
        // The prefetcher may widen the lookup's range to the index around the client's bytes.
        if let Some(prefetcher) = self.prefetcher_for(&name)
            && read.version_id.is_none()
        {
            if self.cache.shared_cache().is_some() {
                let size = prefetcher.listed_size(name.name());
                name = name.with_likely_size(size);
            }
            options.range = prefetcher.before_lookup(&name, read.bytes());
        }
        for _ in 0..STARTS {
            // 3. Find the version: on disk, in a listing, or by one request that also brings the first missing bytes.
            let found = match cache::find(&name, &options).await {
                Ok(found) => found,
                Err(error) => return self.answer_without_version(&name, read, &options, error, event).await,
            };
            // 4. Check the conditions and the range against it, and stream its blocks as fills bring them.
            match self.serve(found, read, options.max_age, event).await {
                Err(Unserved::StartOver) => options.max_age = Duration::ZERO,
                other => return other,
            }
            event.answer = Answer::Other;
        }
        Err(Unserved::StartOver)
    }

    /// The lookup found no version. The client gets stale data where that is allowed, or else the store's own error.
    async fn answer_without_version(
        &self,
        name: &NameRef,
        read: &ReadRequest<'_>,
        options: &LookupOptions<'_>,
        error: LookupError,
        event: &mut Event,
    ) -> Result<Response, Unserved> {
        if let Some(stale) = failure::stale(name, read, options, &error) {
            let response = self.serve(stale, read, Duration::MAX, event).await?;
            event.outcome = Outcome::Stale;
            return Ok(response);
        }
        if let Some(response) = failure::stale_not_found(name, read, &error) {
            event.answer = Answer::Missing;
            event.outcome = Outcome::Stale;
            return Ok(response);
        }
        event.outcome = match error {
            LookupError::Missing(_) => Outcome::Hit,
            _ => Outcome::Miss,
        };
        if let LookupError::Refused(reply) | LookupError::Missing(reply) = &error
            && reply.status() == StatusCode::NOT_FOUND
        {
            event.answer = Answer::Missing;
            event.evidence.has_changed_outside = event.outcome != Outcome::Hit && name.has_changed_outside();
            self.report(name, event);
        }
        failure::answer(error, read)
    }
}
