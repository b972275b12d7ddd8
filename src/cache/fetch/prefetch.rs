//! What the prefetcher may have the cache do. A prefetch uses the same lookups and fills as a read, on the
//! reader's terms, so it can make no answer older and no object more readable.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use tokio::time::timeout;

use super::fill::{self, Fill, FillBudget};
use super::find::find;
use super::found::Found;
use super::listing::Lister;
use super::name_ref::NameRef;
use super::options::LookupOptions;
use super::pinned::PinnedVersion;
use super::reader::Reader;
use super::tuning::{FOLLOW_FOR, PREFETCH_TIMEOUT, REFRESH_AFTER_DIVISOR};
use super::window::Extent;
use super::{bulk, ranges, records};
use crate::cache::base::budget::{Lease, Priority};
use crate::cache::base::span::{self, Span};
use crate::cache::base::time::Moment;
use crate::cache::blocks::map::Slot;
use crate::cache::names::archived::{self, Class};
use crate::cache::names::lookup::LookupError;
use crate::s3::{ByteRange, Listing, Name, Operation, Query};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrefetchError {
    Missing,
    /// Refused, uncacheable, archived, or no answer.
    Failed,
}

/// What the prefetcher and the trace may do with one name. [`NameRef::prefetch`] gives it.
#[derive(Clone, Copy)]
pub struct Prefetch<'a> {
    name: &'a NameRef,
}

// These stand here because `name_ref.rs` may not import the types that are built on it.
impl NameRef {
    /// What the prefetcher and the trace may do with this name.
    pub fn prefetch(&self) -> Prefetch<'_> {
        Prefetch { name: self }
    }

    /// The version last heard of, however long ago.
    pub fn last_known(&self) -> Option<PinnedVersion> {
        let cached = self.entry.read().last_head()?.clone();
        Some(PinnedVersion {
            handle: self.clone(),
            cached,
        })
    }
}

/// Fetching.
impl Prefetch<'_> {
    /// Finds the version, and fetches `range`, if any. Of a range over 8 MiB it waits only for the first stripe.
    pub async fn open(self, range: Option<ByteRange>) -> Result<PinnedVersion, PrefetchError> {
        if !self.name.limits().cache || self.name.is_uncacheable() {
            return Err(PrefetchError::Failed);
        }
        // A head on disk names the object's class too.
        records::restore(self.name).await;
        if self.class() == Class::Unknown {
            self.look_up(None).await?;
        }
        if self.may_be_archived() {
            return Err(PrefetchError::Failed);
        }
        let object = self.look_up(range).await?;
        if let Some(span) = range.and_then(|range| range.resolve(object.size()))
            && let Some(batch) = ranges::prefetch_batches(span).next()
        {
            object.prefetch(&batch).await;
        }
        Ok(object)
    }

    /// Whether the disk has a version from an earlier process, which a listing could confirm together with others.
    pub async fn awaits_confirmation(self) -> bool {
        if self.name.limits().configured_max_age.is_zero() {
            return false;
        }
        records::restore(self.name).await;
        bulk::unconfirmed_head(self.name).is_some()
    }

    async fn look_up(self, range: Option<ByteRange>) -> Result<PinnedVersion, PrefetchError> {
        let limits = self.name.limits();
        let options = LookupOptions {
            // The confirmation should still be good when the client comes.
            max_age: limits.range_max_age / REFRESH_AFTER_DIVISOR,
            missing_max_age: limits.list_max_age,
            limits,
            range,
            is_prefetch: true,
            ..LookupOptions::default()
        };
        match find(self.name, &options).await {
            Ok(found) => Ok(found.object),
            Err(LookupError::Missing(_)) => Err(PrefetchError::Missing),
            Err(LookupError::Refused(reply)) if reply.status() == StatusCode::NOT_FOUND => Err(PrefetchError::Missing),
            Err(_) => Err(PrefetchError::Failed),
        }
    }

    /// Brings a listing of this name's bucket into the cache, if it may be cached.
    pub async fn listing(self, query: &Query) -> Option<Arc<Listing>> {
        let prefix = Name::new(self.name.name().bucket(), query.get("prefix").unwrap_or_default()).ok()?;
        if !is_listing(query) || self.name.cache().rules.load().listing_ages(&prefix).max_age.is_zero() {
            return None;
        }
        self.list(&prefix, query.clone(), Lister::Prefetcher).await
    }

    /// The first page of names under `prefix`, for the prefetcher's own use.
    pub async fn peek_listing(self, prefix: &Name) -> Option<Arc<Listing>> {
        self.list(prefix, Query::listing(prefix.key()), Lister::Background)
            .await
    }

    async fn list(self, prefix: &Name, query: Query, lister: Lister) -> Option<Arc<Listing>> {
        let requester = &self.name.requester;
        if !requester.may_reach(prefix) {
            return None;
        }
        let operation = if query.has("list-type") {
            Operation::ListObjectsV2
        } else {
            Operation::ListObjects
        };
        let mut request = requester.request(operation, Method::GET, Name::new(prefix.bucket(), "").ok()?);
        request.query = query;
        request.is_prefetch = true;
        requester.list(request, lister).await.ok()?.listing
    }

    /// Memory for the prefetcher's own work, if there is some to spare.
    pub fn lease(self, bytes: u64) -> Option<Lease> {
        self.name.tiers().admission.try_lease(Priority::Prefetch, bytes)
    }

    /// Whether the store has just said SlowDown.
    pub fn is_throttled(self) -> bool {
        self.name.requester.is_throttled()
    }
}

/// Following. Telling the prefetcher of every hit would slow hits down, so it hears only of names that it follows.
impl Prefetch<'_> {
    /// Has hits on this name reported to the prefetcher for a while.
    pub fn follow(self) {
        self.follow_for(FOLLOW_FOR);
    }

    pub fn follow_for(self, time: Duration) {
        let until = self.name.cache().time.now().after(time);
        self.name.entry.followed_until.advance(until);
    }

    pub fn unfollow(self) {
        self.name.entry.followed_until.reset();
    }

    pub fn is_followed(self) -> bool {
        let until = self.name.entry.followed_until.load();
        if until == Moment::NEVER {
            return false;
        }
        let is_followed = self.name.cache().time.now() < until;
        if !is_followed {
            self.unfollow();
        }
        is_followed
    }
}

/// Storage classes. Reading an archived object fails or costs a high fee, so none is prefetched.
impl<'a> Prefetch<'a> {
    /// Whether the object is known to be in an archive class, or lies beside such objects and its own class is unknown.
    pub fn may_be_archived(self) -> bool {
        self.class() != Class::Ordinary
    }

    /// The directory, as `BUCKET/PREFIX`, whose objects are likely to share this one's storage class.
    pub fn neighbourhood(self) -> &'a str {
        archived::neighbourhood(self.name.name())
    }

    /// Whether the store has named the storage class of any object in [`Self::neighbourhood`].
    pub fn is_in_a_seen_neighbourhood(self) -> bool {
        self.name.cache().archived.has_seen_neighbourhood(self.name.name())
    }

    fn class(self) -> Class {
        let state = self.name.entry.read();
        let by_head = state.last_head().map(|cached| cached.head.is_in_archive_class);
        match (by_head, self.name.cache().archived.class_of(self.name.name())) {
            (Some(true), _) => Class::Archive,
            (Some(false), Class::Unknown) => Class::Ordinary,
            (_, class) => class,
        }
    }
}

impl PinnedVersion {
    /// Fetches what is missing of `span`, at most 8 MiB at a time. False if some of it did not come.
    pub async fn prefetch(&self, span: &Span) -> bool {
        if self.head().is_in_archive_class || self.handle.prefetch().class() == Class::Archive {
            return false;
        }
        for batch in ranges::prefetch_batches(span::overlap(span, &(0..self.size()))) {
            for range in self.ranges_to_prefetch(&batch) {
                let Some(budget) = self.prefetch_budget(span::length(&range)).await else {
                    return false;
                };
                // During the wait for memory, readers may have fetched some of the range.
                let left = self.ranges_to_prefetch(&range);
                if let Some(fill) = left.first().and_then(|range| Fill::claim(self, range, budget)) {
                    fill.launch();
                }
            }
            for slot in self.blocks().slots_in(&batch) {
                if let Slot::Coming(pending) = slot
                    && pending.outcome().await.is_err()
                {
                    return false;
                }
            }
        }
        true
    }

    /// Memory for a fill and all of its blocks. A prefetch waits for this before it claims any block, so that no reader
    /// ever waits for a prefetch that is waiting for memory.
    async fn prefetch_budget(&self, bytes: u64) -> Option<FillBudget> {
        let leasing = self
            .tiers()
            .admission
            .lease(Priority::Prefetch, bytes + fill::weight(bytes));
        let mut own = timeout(PREFETCH_TIMEOUT, leasing).await.ok()?;
        Some(FillBudget {
            priority: Priority::Prefetch,
            blocks: own.split(bytes),
            _own: own.into(),
        })
    }

    fn ranges_to_prefetch(&self, span: &Span) -> Vec<Span> {
        // A fill may read across cached bytes, but not across those that a lookup is bringing.
        let parts = self.handle.entry.read().not_in_lookups(span, self.size());
        let ranges_in = |part| ranges::for_prefetch(self.tiers().gaps(self.blocks(), part));
        parts.iter().flat_map(ranges_in).collect()
    }

    /// The bytes of `span`, for the prefetcher's own use.
    pub async fn peek(&self, span: &Span) -> Option<Bytes> {
        if !self.prefetch(span).await {
            return None;
        }
        let mut found = Found::in_catalog(self.clone(), Duration::ZERO);
        found.brought = span.clone();
        Reader::admit(found, span.clone(), Extent::Certain)
            .await
            .ok()?
            .peek()
            .await
            .ok()
    }
}

/// A trace is a file, so it may hold any query. With another parameter, a GET of a bucket is not a listing.
fn is_listing(query: &Query) -> bool {
    #[rustfmt::skip]
    const PARAMETERS: [&str; 9] = [
        "continuation-token", "delimiter", "encoding-type", "fetch-owner", "list-type", "marker", "max-keys", "prefix",
        "start-after",
    ];
    query.iter().all(|(name, _)| PARAMETERS.contains(&name))
}
