//! The request that shows whether a store works while no client asks it anything.
//!
//! A policy may allow the proxy nothing but a few prefixes, so a request of our own choice could be refused by a store
//! that works well. The probe therefore repeats, as cheaply as it can, a read that a client has caused.

use std::sync::Arc;

use http::Method;
use parking_lot::Mutex;

use crate::config;
use crate::s3::{Caller, Name, Operation, Query, Request};

/// A read that can be repeated.
#[derive(Clone)]
pub struct Target {
    /// An object, or the bucket of a listing.
    name: Name,
    /// The prefix, if the read is a listing.
    prefix: Option<String>,
    caller: Option<Arc<Caller>>,
}

/// The latest read that the store allowed or, until there is one, the latest that it did not.
#[derive(Default)]
pub struct LatestRead(Mutex<Option<(Target, bool)>>);

impl Target {
    pub fn of(request: &Request) -> Option<Self> {
        let prefix = match request.operation {
            Operation::GetObject | Operation::HeadObject => None,
            Operation::ListObjects | Operation::ListObjectsV2 => Some(request.query.get("prefix").unwrap_or_default()),
            _ => return None,
        };
        Some(Self {
            name: request.name.clone(),
            prefix: prefix.map(str::to_owned),
            caller: request.caller.clone(),
        })
    }

    /// The root of an upstream that serves one bucket.
    fn root_of(settings: &config::Upstream) -> Option<Self> {
        let bucket = settings.real_bucket.as_ref().or(settings.bucket.as_ref())?;
        Some(Self {
            name: Name::new(bucket, "").ok()?,
            prefix: Some(settings.prefix.clone()),
            caller: None,
        })
    }

    fn into_request(self) -> Request {
        let mut request = Request::new(Operation::HeadObject, Method::HEAD, self.name);
        request.caller = self.caller;
        if let Some(prefix) = self.prefix {
            request.operation = Operation::ListObjectsV2;
            request.method = Method::GET;
            request.query = Query::listing(&prefix);
            request.query.set("max-keys", "1");
        }
        request
    }
}

impl LatestRead {
    pub fn note(&self, target: Target, is_allowed: bool) {
        let mut latest = self.0.lock();
        if is_allowed || !matches!(*latest, Some((_, true))) {
            *latest = Some((target, is_allowed));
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
