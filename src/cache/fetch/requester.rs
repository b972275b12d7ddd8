//! On whose behalf the cache asks an upstream, and the requests that it sends for them.

use std::sync::Arc;

use http::Method;
use http::header::RANGE;

use super::origin::Origin;
use super::shared::Cache;
use super::shared_cache::StripeHold;
use crate::cache::names::access::Terms;
use crate::cache::names::catalog::Entry;
use crate::s3::{ByteRange, Caller, Name, Operation, Request};

/// Who wants the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asker {
    Client,
    /// Another proxy, for which this one is the shared cache.
    Peer,
    /// Another run of the same user. Its reads are no part of this proxy's figures.
    Run,
}

#[derive(Clone)]
pub struct Requester {
    pub(super) cache: Arc<Cache>,
    pub(super) origin: Arc<Origin>,
    pub(super) terms: Terms,
    pub(super) caller: Option<Arc<Caller>>,
    pub asker: Asker,
}

impl Requester {
    pub fn new(cache: &Arc<Cache>, origin: &Arc<Origin>, terms: Terms, caller: Option<Arc<Caller>>) -> Self {
        Self {
            cache: cache.clone(),
            origin: origin.clone(),
            terms,
            caller,
            asker: Asker::Client,
        }
    }

    pub fn on_behalf_of(self, asker: Asker) -> Self {
        Self { asker, ..self }
    }

    /// To be held while another cache's request for the stripe at `offset` is being answered.
    pub fn answer_for_stripe(&self, name: &Name, offset: u64) -> Option<StripeHold> {
        Some(self.cache.shared_cache()?.answer_for(name, offset))
    }

    /// Whether the key's paths cover this object, or this prefix of a listing.
    pub(super) fn may_reach(&self, name: &Name) -> bool {
        self.caller.as_ref().is_none_or(|caller| caller.may_reach(name))
    }

    /// Whether the store has just said SlowDown.
    pub(super) fn is_throttled(&self) -> bool {
        self.origin.upstream.is_throttled()
    }

    pub(super) fn request(&self, operation: Operation, method: Method, name: Name) -> Request {
        let mut request = Request::new(operation, method, name);
        self.terms.write_to(&mut request.headers);
        request.caller.clone_from(&self.caller);
        request
    }

    /// A HEAD of the object, or with `range` a GET.
    pub(super) fn object_request(&self, entry: &Entry, range: Option<ByteRange>) -> Request {
        let name = entry.name.clone();
        let mut request = match range {
            Some(_) => self.request(Operation::GetObject, Method::GET, name),
            None => self.request(Operation::HeadObject, Method::HEAD, name),
        };
        if let Some(range) = range
            && let Ok(value) = range.to_string().try_into()
        {
            request.headers.insert(RANGE, value);
        }
        if let Some(version) = &entry.version_id {
            request.query.set("versionId", &version.id);
        }
        request.is_fill = true;
        request
    }
}
