//! Reads that go around the cache.

use std::time::Duration;

use http_body_util::BodyExt;

use crate::cache::{NameRef, Terms, limit_age};
use crate::proxy::outcome::Outcome;
use crate::proxy::shared::Proxy;
use crate::s3::{Body, Error, Request, Response};

/// Why a read is relayed uncached. Each is a label of `bypassed_total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bypass {
    CustomerKey,
    /// The version `null`, which a write replaces, or any version while a write to its name may land.
    Version,
    Part,
    /// `response-*` overrides, and parameters that S3 does not define.
    Query,
    /// A range or a condition about which stores disagree.
    Range,
    Condition,
    /// A header that only one kind of store defines.
    Header,
    /// The answer needs the store's CORS headers.
    Origin,
    Rule,
    /// `no-store`, an archived object, or a weak or missing ETag.
    Uncacheable,
    /// The cache's own HEAD was refused, and only a GET gets the reason.
    Refused,
    /// Each time that the read started over, the object changed again or a fetch that it shared was refused.
    Changing,
}

impl Bypass {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::CustomerKey => "customer_key",
            Self::Version => "version_id",
            Self::Part => "part_number",
            Self::Query => "query",
            Self::Range => "range",
            Self::Condition => "condition",
            Self::Header => "header",
            Self::Origin => "origin",
            Self::Rule => "rule",
            Self::Uncacheable => "uncacheable",
            Self::Refused => "refused",
            Self::Changing => "changing",
        }
    }
}

impl Proxy {
    pub(super) async fn bypass(&self, request: Request, why: Bypass) -> (Response, Outcome) {
        self.metrics.bypassed.with_label_values(&[why.as_str()]).inc();
        let answer = self.relay_read(request).await;
        (answer.unwrap_or_else(Error::into_response), Outcome::Bypass)
    }

    async fn relay_read(&self, mut request: Request) -> Result<Response, Error> {
        let is_current = !request.query.has("versionId") && request.store_specific_header().is_none();
        let name = NameRef::new(self.requester(&request, Terms::of(&request))?, &request.name);
        // Nothing here knows how old a relayed answer is, so a cache further up must revalidate it.
        limit_age(&mut request, Duration::ZERO);
        let caller = request.caller.clone();
        let response = self.relay(request).await?;
        if is_current {
            name.relayed(response.status(), response.headers());
        }
        if !response.status().is_success() {
            return Ok(response);
        }
        let response = self.admit_relayed(response, caller.as_ref()).await?;
        let cache = self.cache.clone();
        let count = move |frame: &http_body::Frame<bytes::Bytes>| {
            cache.count_relayed(frame.data_ref().map_or(0, |data| data.len() as u64));
        };
        Ok(response.map(|body| Body::new(body.inspect_frame(count))))
    }
}
