//! The bytes of a lookup that are left to a shared cache.

use std::sync::Arc;

use super::name_ref::NameRef;
use super::ranges;
use super::shared_cache::{EarlyGet, Link, SharedCache};
use crate::cache::names::lookup::LookupKind;
use crate::cache::names::state::State;
use crate::s3::ByteRange;

pub struct SharedRange {
    pub cache: Arc<SharedCache>,
    range: ByteRange,
}

impl SharedRange {
    /// `None` if the store is to be asked for the bytes.
    pub fn of(name: &NameRef, state: &State, kind: &LookupKind) -> Option<Self> {
        let LookupKind::Bytes(mut range) = *kind else {
            return None;
        };
        let head = state.last_head().map(|cached| &cached.head);
        let cache = name.shared_cache(head)?.clone();
        // Between two runs there is no load balancer that needs to know the stripe.
        if cache.link != Link::Local {
            let likely_size = name.likely_size.map(u64::from).or(head.map(|head| head.version.size));
            range = ranges::for_shared_cache(range, likely_size)?;
        }
        Some(Self { cache, range })
    }

    /// Asks for the bytes at once, beside the lookup. A key with an identity of its own has to wait for the store's word
    /// instead. Otherwise it could make the shared cache fetch, with that cache's rights, what the key may not read.
    pub fn get_early(&self, name: &NameRef, is_prefetch: bool) -> Option<EarlyGet> {
        if name.terms().has_identity() && self.cache.link != Link::Local {
            return None;
        }
        let (store, name, range) = (name.requester.origin.upstream.clone(), name.clone(), self.range);
        let offset = if let ByteRange::Between(first, _) = range {
            first
        } else {
            0
        };
        let request = move || {
            let mut request = name.requester.object_request(&name.entry, Some(range));
            request.is_prefetch = is_prefetch;
            request
        };
        Some(self.cache.get_early(store, request, offset))
    }
}
