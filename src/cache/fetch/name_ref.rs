//! A name's entry in the catalog, held on behalf of one requester.
//!
//! A `NameRef` only gives access to the entry. The jobs that are done with one are functions and types of other files,
//! which `mod.rs` lists.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use super::address::Address;
use super::requester::{Asker, Requester};
use super::shared::Cache;
use super::shared_cache::SharedCache;
use super::tuning::{CHANGING_FOR_AGES, LONGEST_CHANGING};
use crate::cache::base::span::BLOCK;
use crate::cache::base::time::{Exchange, Moment};
use crate::cache::names::access::{Directory, Terms};
use crate::cache::names::catalog::Entry;
use crate::cache::names::commit_logs::is_commit_log;
use crate::cache::names::openings::{NamedBy, OpenedBy, Opening};
use crate::cache::names::rules::Limits;
use crate::cache::names::state::State;
use crate::cache::tiers::hybrid::Tiers;
use crate::s3::{Caller, Head, Name};

#[derive(Clone)]
pub struct NameRef {
    pub(super) requester: Requester,
    pub(super) entry: Arc<Entry>,
    /// Set by `warm`. The tiers keep what is fetched through this handle in preference to what was read earlier.
    pub(super) is_warming: bool,
    /// The size that a listing or a table's log has given, which tells where a suffix probably lies.
    pub(super) likely_size: Option<NonZeroU64>,
}

impl NameRef {
    pub fn new(requester: Requester, name: &Name) -> Self {
        let entry = requester.cache.catalog.entry(name);
        Self {
            requester,
            entry,
            is_warming: false,
            likely_size: None,
        }
    }

    /// Only for a name that the catalog has already.
    pub(super) fn existing(requester: &Requester, name: &Name) -> Option<Self> {
        let entry = requester.cache.catalog.get(name, None)?;
        Some(Self {
            requester: requester.clone(),
            entry,
            is_warming: false,
            likely_size: None,
        })
    }

    /// One version of a name. `None` while a write to the name may land, since that may delete the version.
    pub fn of_version(requester: Requester, name: &Name, id: &str) -> Option<Self> {
        let cache = &requester.cache;
        let entry = cache.catalog.version(name, id, cache.time.mark())?;
        Some(Self {
            requester,
            entry,
            is_warming: false,
            likely_size: None,
        })
    }

    pub fn for_warming(self) -> Self {
        Self {
            is_warming: true,
            ..self
        }
    }

    pub fn with_likely_size(self, size: Option<u64>) -> Self {
        let likely_size = size.and_then(NonZeroU64::new);
        Self { likely_size, ..self }
    }

    /// Another name of the same upstream on the same terms, if the key's paths cover it.
    pub fn sibling(&self, name: &Name) -> Option<Self> {
        if !self.requester.may_reach(name) {
            return None;
        }
        Some(Self::new(self.requester.clone(), name))
    }

    pub fn name(&self) -> &Name {
        &self.entry.name
    }

    pub fn caller(&self) -> Option<&Arc<Caller>> {
        self.requester.caller.as_ref()
    }

    pub fn asker(&self) -> Asker {
        self.requester.asker
    }

    /// The cache to ask for this object's bytes before the store. `head` is what is known of the object.
    pub(super) fn shared_cache(&self, head: Option<&Head>) -> Option<&Arc<SharedCache>> {
        let shared = self.cache().shared_cache()?;
        let is_wanted = self.asker() == Asker::Client && head.is_none_or(|head| shared.may_carry(head));
        // A commit log's files are often looked for before they exist, and all but its checkpoints are tiny.
        let is_small_log = is_commit_log(self.name().key()) && head.is_none_or(|head| head.version.size <= BLOCK);
        (is_wanted && !is_small_log && shared.is_worth_asking(self.name())).then_some(shared)
    }

    pub fn limits(&self) -> Limits {
        self.entry.limits(&self.cache().rules.load())
    }

    pub fn has_replicas(&self) -> bool {
        !self.requester.origin.replicas.is_empty()
    }

    pub fn is_uncacheable(&self) -> bool {
        self.entry.read().is_uncacheable()
    }

    /// Whether the name was seen to change around the proxy at any time since it came into the catalog.
    pub fn has_changed_outside(&self) -> bool {
        self.entry.read().changed_outside() != Moment::NEVER
    }

    /// Whether the name changed around the proxy so recently that it may change again within the `allowed` age.
    pub fn is_changing(&self, allowed: Duration) -> bool {
        let changed = self.entry.read().changed_outside();
        let changing_for = allowed.saturating_mul(CHANGING_FOR_AGES).min(LONGEST_CHANGING);
        changed != Moment::NEVER && self.cache().time.now().since(changed) < changing_for
    }

    /// Notes that a HEAD or a listing has told a client of the object. That was the client's opening, so its next read
    /// of the object's start, and of its end, count as ordinary range reads.
    pub fn name_to_client(&self, by: NamedBy, at: Moment) {
        self.entry.update(|state| state.openings.named_to_client(by, at));
    }

    /// Notes a read of the object's start or end, and tells whether the read counts as opening the object.
    pub fn opens(&self, kind: Opening) -> bool {
        self.entry
            .update(|state| state.openings.note_read(kind, self.cache().time.mark()))
            == OpenedBy::ThisRead
    }

    /// Applies an event to the name's state. If the event outdates the name's record on disk, the record is removed.
    pub(super) fn update<R>(&self, event: impl FnOnce(&mut State) -> R) -> R {
        self.entry.update(|state| {
            let revision = state.revision();
            let result = event(state);
            if state.revision() != revision
                && let Some(disk) = &self.tiers().disk
            {
                // A drive that hangs, or is still loading, may hold a record that cannot be found now. So the removal
                // is queued without looking for one.
                disk.remove_record(self.address().name_key());
            }
            result
        })
    }

    /// Notes that the store refused a read on this requester's terms.
    pub(super) fn refused(&self) {
        let directory = self.directory();
        self.update(|state| state.refused(&directory, self.cache().time.mark()));
        self.retain();
    }

    /// Gives up the name's bytes in both tiers. If the reason is an answer of the store, `exchange` says when that was
    /// true, and bytes that may be newer than the answer are kept.
    pub(super) fn retire_bytes(&self, state: &mut State, exchange: Option<Exchange>) {
        if exchange.is_some_and(|exchange| !state.is_superseded_by(exchange, None)) {
            return;
        }
        if let Some(blocks) = state.blocks() {
            self.tiers().memory.evict_first(blocks);
        }
        state.replace_blocks(None);
        if let Some(disk) = &self.tiers().disk {
            disk.forget_name(self.address().name_key(), None);
        }
    }

    /// Keeps the entry in the catalog although it may have no block in memory.
    pub(super) fn retain(&self) {
        self.cache().catalog.retain(&self.entry);
    }

    pub(super) fn address(&self) -> Address<'_> {
        Address {
            requester: &self.requester,
            entry: &self.entry,
        }
    }

    pub(super) fn directory(&self) -> Arc<Directory> {
        self.cache().directories.of(self.name(), self.terms())
    }

    pub fn terms(&self) -> &Terms {
        &self.requester.terms
    }

    pub(super) fn cache(&self) -> &Cache {
        &self.requester.cache
    }

    pub(super) fn tiers(&self) -> &Tiers {
        &self.requester.cache.tiers
    }
}
