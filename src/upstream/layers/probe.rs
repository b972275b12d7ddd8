//! The request that shows whether a store works while no client asks it anything.
//!
//! A policy may allow the proxy nothing but a few prefixes, so a request of our own choice could be refused by a store
//! that works well. The probe therefore repeats, as cheaply as it can, a read that a client has caused.

use std::sync::Arc;

use http::header::RANGE;
use http::{HeaderValue, Method};
use parking_lot::Mutex;

use crate::config;
use crate::s3::{Caller, Name, Operation, Query, Request};

/// A read that can be repeated.
#[derive(Clone)]
pub struct Target {
    kind: Kind,
    /// An object, or the bucket of a listing.
    name: Name,
    caller: Option<Arc<Caller>>,
}

#[derive(Clone, PartialEq, Eq)]
enum Kind {
    Get,
    Head,
    /// Of this prefix.
    Listing(String),
}

/// The latest of the reads that tell most, and whether the store allowed it.
#[derive(Default)]
pub struct LatestRead(Mutex<Option<(Target, bool)>>);

impl Target {
    pub fn of(request: &Request) -> Option<Self> {
        let kind = match request.operation {
            // The right to read a version says nothing of the right to read the current one.
            _ if request.query.has("versionId") => return None,
            Operation::GetObject => Kind::Get,
            Operation::HeadObject => Kind::Head,
            Operation::ListObjects | Operation::ListObjectsV2 => {
                Kind::Listing(request.query.get("prefix").unwrap_or_default().to_owned())
            }
            _ => return None,
        };
        Some(Self {
            kind,
            name: request.name.clone(),
            caller: request.caller.clone(),
        })
    }

    /// The root of an upstream that serves one bucket.
    fn root_of(settings: &config::Upstream) -> Option<Self> {
        let bucket = settings.real_bucket.as_ref().or(settings.bucket.as_ref())?;
        Some(Self {
            name: Name::new(bucket, "").ok()?,
            kind: Kind::Listing(settings.prefix.clone()),
            caller: None,
        })
    }

    fn into_request(self) -> Request {
        let mut request = Request::new(Operation::GetObject, Method::GET, self.name);
        request.caller = self.caller;
        match self.kind {
            Kind::Get => _ = request.headers.insert(RANGE, HeaderValue::from_static("bytes=0-0")),
            Kind::Head => (request.operation, request.method) = (Operation::HeadObject, Method::HEAD),
            Kind::Listing(prefix) => {
                request.operation = Operation::ListObjectsV2;
                request.query = Query::listing(&prefix);
                request.query.set("max-keys", "1");
            }
        }
        request
    }
}

impl LatestRead {
    /// A GET tells more than a HEAD or a listing, which a store may allow although it refuses all bytes. And a read that
    /// was allowed tells more than one that was not, whose name may simply be forbidden.
    pub fn note(&self, target: Target, is_allowed: bool) {
        let rank = |(target, is_allowed): &(Target, bool)| (target.kind == Kind::Get, *is_allowed);
        let read = (target, is_allowed);
        let mut latest = self.0.lock();
        if latest.as_ref().is_none_or(|earlier| rank(earlier) <= rank(&read)) {
            *latest = Some(read);
        }
    }

    /// The probe, and whether it repeats a read. If it does not, a refusal says nothing about what clients may do.
    pub fn probe(&self, settings: &config::Upstream) -> (Request, bool) {
        if let Some((target, _)) = self.0.lock().clone() {
            return (target.into_request(), true);
        }
        let list_buckets = || Request::new(Operation::ListBuckets, Method::GET, Name::service());
        let request = Target::root_of(settings).map_or_else(list_buckets, Target::into_request);
        (request, false)
    }
}
