//! A name in the cache, and one version of it: what the proxy holds while it serves a request.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{ETAG, LAST_MODIFIED};
use http::{HeaderMap, StatusCode};

use crate::cache::Cache;
use crate::cache::base::budget::Lease;
use crate::cache::base::span::{self, Span};
use crate::cache::base::time::Moment;
use crate::cache::blocks::block::{Lost, Source};
use crate::cache::blocks::map::BlockMap;
use crate::cache::fetch::fill::{self, Fill, FillBudget};
use crate::cache::fetch::lookup;
use crate::cache::fetch::origin::{Bytestream, Origin, Terms};
use crate::cache::names::rules::Limits;
use crate::cache::names::state::{CachedHead, Entry, Exchange};
use crate::cache::tiers::Tiers;
use crate::s3::{Head, Name, Version};

/// How long the prefetcher waits for a client to come to what it guessed.
const FOLLOW: Duration = Duration::from_secs(30);

/// A name, its upstream, and the terms on which a client asks for it.
#[derive(Clone)]
pub struct NameRef {
    pub(in crate::cache) cache: Arc<Cache>,
    pub(in crate::cache) origin: Arc<Origin>,
    pub(in crate::cache) entry: Arc<Entry>,
    pub(in crate::cache) terms: Terms,
    pub(in crate::cache) is_prized: bool,
}

impl NameRef {
    pub fn name(&self) -> &Name {
        &self.entry.name
    }

    /// Another name of the same upstream, on the same terms.
    pub fn sibling(&self, name: &Name) -> Self {
        self.cache.handle(&self.origin, name, self.terms.clone())
    }

    /// What is fetched through this handle is kept before anything that was read earlier.
    pub fn prized(self) -> Self {
        Self {
            is_prized: true,
            ..self
        }
    }

    pub fn has_replicas(&self) -> bool {
        !self.origin.replicas.is_empty()
    }

    pub fn at(self, known: Arc<CachedHead>) -> PinnedVersion {
        PinnedVersion { handle: self, known }
    }

    /// The rules' verdict, which is matched once and then remembered, and whether the object proved uncacheable.
    pub fn limits(&self) -> (Limits, bool) {
        let rules = self.cache.rules.load();
        let state = self.entry.state.read();
        let (remembered, is_uncacheable) = (state.limits, state.is_uncacheable);
        drop(state);
        if let Some((_, limits)) = remembered.filter(|(generation, _)| *generation == rules.generation) {
            return (limits, is_uncacheable);
        }
        let limits = rules.limits(self.name());
        self.entry.state.write().limits = Some((rules.generation, limits));
        (limits, is_uncacheable)
    }

    /// Has hits on this name reported to the prefetcher for a while. Other hits skip it, and its lock.
    pub fn follow(&self) {
        self.entry.followed_until.store(self.cache.time.now().after(FOLLOW));
    }

    pub fn is_followed(&self) -> bool {
        let until = self.entry.followed_until.load();
        let is_followed = until != Moment::default() && self.cache.time.now() < until;
        if !is_followed && until != Moment::default() {
            self.entry.followed_until.store(Moment::default());
        }
        is_followed
    }

    /// Room for work that is only a guess, if there is some to spare.
    pub fn spare(&self, bytes: u64) -> Option<[Lease; 2]> {
        let memory = &self.cache.tiers.memory;
        Some([memory.lease_prefetch(bytes)?, memory.displace(bytes)])
    }

    /// The version last heard of, however long ago.
    pub fn last_known(&self) -> Option<PinnedVersion> {
        self.entry
            .state
            .read()
            .known
            .clone()
            .map(|known| self.clone().at(known))
    }

    /// The version and its age, for a reader who cannot reach the upstream.
    pub fn stale(&self, max_age: Duration) -> Option<(Arc<CachedHead>, Duration)> {
        let now = self.cache.time.now();
        let state = self.entry.state.read();
        state
            .confirmed(&self.terms)
            .map(|(known, at)| (known.clone(), now.since(at)))
            .filter(|(_, age)| *age <= max_age)
    }

    /// Notes that a HEAD or a listing named the object to a client, which excuses one suffix read.
    pub fn name_to_client(&self, at: Moment) {
        self.entry.state.write().name_to_client(at);
    }

    pub fn take_excuse(&self) -> bool {
        self.entry.state.write().take_excuse(self.cache.time.mark())
    }

    /// Takes in what a listing said of the object.
    pub fn listed(&self, version: Option<&Version>, modified: Option<SystemTime>, exchange: Exchange) {
        let mut state = self.entry.state.write();
        match state
            .known
            .as_ref()
            .filter(|known| Some(&known.head.version) == version && known.head.modified == modified)
        {
            Some(known) if known.terms == self.terms => state.confirm(exchange),
            Some(_) => {}
            None => state.doubt(exchange.answered),
        }
    }

    /// Takes in the answer to a read that went around the cache. It confirms nothing, but may show a change.
    pub fn relayed(&self, status: StatusCode, reply: &HeaderMap) {
        let mut state = self.entry.state.write();
        if state.is_uncacheable {
            state.is_uncacheable = Version::of_reply(status, reply)
                .and_then(|(found, _)| Head::new(found, reply))
                .is_none();
        }
        let stands = |known: &Arc<CachedHead>| {
            [ETAG, LAST_MODIFIED]
                .iter()
                .all(|name| known.head.get(name) == reply.get(name))
        };
        let tells = status.is_success() || matches!(status, StatusCode::NOT_FOUND | StatusCode::NOT_MODIFIED);
        let refuses = matches!(
            status,
            StatusCode::PRECONDITION_FAILED | StatusCode::RANGE_NOT_SATISFIABLE
        );
        if (tells || refuses) && !state.known.as_ref().is_some_and(stands) {
            state.doubt(self.cache.time.mark());
        }
    }

    /// The name no longer has the version that was known. Its bytes go too, unless the news may be the older.
    pub(in crate::cache) fn lose(&self, exchange: Exchange) {
        let mut state = self.entry.state.write();
        let is_certain = state.is_superseded_by(exchange);
        state.forget(exchange.answered);
        drop(state);
        if is_certain {
            self.cache.tiers.retire(self.name_key());
        }
    }

    pub(in crate::cache) fn name_key(&self) -> u64 {
        self.cache.tiers.addresses.name_key(&self.origin.identity, self.name())
    }

    /// Stops anything from being relied on under this name until the fence is dropped.
    pub fn fence(self) -> Fence {
        self.entry.state.write().begin_write();
        Fence {
            handle: self,
            may_still_land: true,
        }
    }
}

/// A write in progress. Dropped without a verdict, it counts as one that may still land.
pub struct Fence {
    handle: NameRef,
    may_still_land: bool,
}

impl Fence {
    /// The upstream has answered, or cannot have acted.
    pub fn settle(&mut self) {
        self.may_still_land = false;
    }

    /// The write replaced or removed the object's bytes.
    pub fn retire_bytes(&self) {
        self.handle.cache.tiers.retire(self.handle.name_key());
    }

    /// Keeps what the write stored, as blocks of `version`. The next read still asks which version is current.
    pub fn keep_bytes(&self, version: &Version, blocks: Vec<Vec<u8>>) {
        let NameRef {
            cache, origin, entry, ..
        } = &self.handle;
        let id = cache.tiers.addresses.content_id(&origin.identity, &entry.name, version);
        let content = cache.tiers.content(id, version.size, true);
        for (span, data) in span::blocks(0..version.size).zip(blocks) {
            cache.tiers.persist(
                &content,
                &cache.tiers.offer(&content, span.start, data, Source::Memory, None),
            );
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let mut state = self.handle.entry.state.write();
        state.end_write(self.may_still_land, self.handle.cache.time.mark());
    }
}

/// One version of an object. Every byte read through it belongs to that version.
#[derive(Clone)]
pub struct PinnedVersion {
    pub handle: NameRef,
    known: Arc<CachedHead>,
}

impl PinnedVersion {
    pub fn name(&self) -> &Name {
        self.handle.name()
    }

    pub fn head(&self) -> &Head {
        &self.known.head
    }

    pub fn size(&self) -> u64 {
        self.known.head.version.size
    }

    /// How many bytes of `span` no tier has yet.
    pub fn lacking(&self, span: &Span) -> u64 {
        self.tiers().lacking(self.content(), span)
    }

    /// Whether every byte of `span` is in a tier or on its way.
    pub fn expects(&self, span: &Span) -> bool {
        self.tiers().gaps(self.content(), span).is_empty()
    }

    /// The parts of `span` that are in no tier, and that neither a flight nor a look-up is bringing.
    pub(in crate::cache) fn gaps(&self, span: &Span) -> Vec<Span> {
        let unpromised = lookup::unpromised(&self.handle.entry.state.read(), span, self.size());
        unpromised
            .iter()
            .flat_map(|part| self.tiers().gaps(self.content(), part))
            .collect()
    }

    /// Fetches what is missing of one run on a guess, and waits for it. False if there was no spare room.
    pub async fn prefetch(&self, run: &Span) -> bool {
        for gap in self.gaps(&span::overlap(run, &(0..self.size()))) {
            let bytes = span::length(&gap);
            let Some(lease) = self.tiers().memory.lease_prefetch(bytes + fill::weight(bytes)) else {
                return false;
            };
            if let Some(flight) = Fill::claim(self, &gap, FillBudget::Guess(lease)) {
                flight.run().await;
            }
        }
        true
    }

    /// Tells the estimator of hit ratios about a client's read.
    pub fn note_read(&self, span: &Span) {
        self.cache()
            .estimator
            .record(self.content().id, span.clone(), self.size());
    }

    pub(in crate::cache) fn cache(&self) -> &Cache {
        &self.handle.cache
    }

    pub(in crate::cache) fn tiers(&self) -> &Tiers {
        &self.handle.cache.tiers
    }

    pub(in crate::cache) fn content(&self) -> &Arc<BlockMap> {
        &self.known.content
    }

    pub(in crate::cache) async fn fetch(&self, span: &Span, first_turn: usize) -> Result<Bytestream, Lost> {
        self.handle
            .origin
            .fetch(self.name(), &self.handle.terms, self.head(), span, first_turn)
            .await
    }

    /// The upstream no longer has this version.
    pub(in crate::cache) fn outdate(&self) {
        let mut state = self.handle.entry.state.write();
        if state
            .known
            .as_ref()
            .is_some_and(|known| known.head.version == self.head().version)
        {
            state.forget(self.cache().time.mark());
            drop(state);
            self.tiers().retire(self.content().id.name);
        }
    }
}
