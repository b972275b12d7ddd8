//! The versions that recent listings named, at eight bytes a name. They revalidate objects in bulk.
//!
//! Each key belongs to the latest page that spanned it, so an older page never confirms what a newer one contradicted.
//! A name that its page lacks is simply not confirmed, since listings can lag.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::SystemTime;

use parking_lot::RwLock;

use super::access::Terms;
use super::lru;
use super::tuning::{PAGES_DIVISOR, TIME_TO_IDLE};
use crate::cache::base::budget::{Budget, Lease, Use};
use crate::cache::base::time::{Exchange, Moment};
use crate::s3::{Head, Listed, Listing, Name, Version};

/// The struct, its place in moka, and its interval, which may be the only one of its bucket.
const PAGE_OVERHEAD: usize = 1024;
/// A sweep is due once as many buckets and intervals were added as the last sweep left, and this many more.
const SWEEP_SLACK: usize = 256;

/// Which part of a bucket a listing asked for.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub prefix: String,
    pub delimiter: Option<String>,
}

#[derive(Debug)]
pub struct Page {
    pub scope: Scope,
    pub first: String,
    pub exchange: Exchange,
    /// A hash of the name, version and date of each object, sorted.
    fingerprints: Box<[u64]>,
    /// How many single revalidations the page has saved.
    pub uses: AtomicU32,
    pub is_renewing: AtomicBool,
    /// The page was fetched as a trial (see `demand`), so its savings earn the next trial.
    pub is_trial: AtomicBool,
    weight: u32,
    _charge: Lease,
}

impl Page {
    fn names(&self, fingerprint: u64) -> bool {
        self.fingerprints.binary_search(&fingerprint).is_ok()
    }

    fn names_with_any_date(&self, fingerprint: u64) -> bool {
        let found = self
            .fingerprints
            .binary_search_by_key(&(fingerprint >> 32), |each| each >> 32);
        found.is_ok()
    }
}

/// The keys from the interval's key in `by_first` up to `last` belong to one page, which moka may have evicted.
#[derive(Clone, Debug)]
struct Interval {
    last: String,
    /// The page's key in moka. Newer pages may cut an interval into parts, which then share it.
    page: Arc<u64>,
    answered: Moment,
}

#[derive(Debug, Default)]
struct Intervals {
    by_first: BTreeMap<String, Interval>,
    /// The latest answer among the evicted pages whose intervals were dropped. A listing that was sent before then may
    /// have overlapped one of those pages, and can no longer be compared with it, so that listing confirms nothing.
    cleaned: Moment,
}

/// The listings of one bucket on one set of terms.
#[derive(Debug, Default)]
pub struct Bucket {
    intervals: RwLock<Intervals>,
}

pub struct ListedVersions {
    /// By the hash of the bucket's name and the terms. A bucket is swept away once it has no page and no listing under
    /// way, so the limit on pages also limits this map.
    buckets: RwLock<HashMap<u64, Arc<Bucket>>>,
    additions_until_sweep: AtomicUsize,
    pages: lru::ByNumber<Arc<Page>>,
    /// SipHash with a secret key, so that no writer can choose two versions with one fingerprint, and no
    /// client two buckets with one hash.
    hasher: RandomState,
    next_id: AtomicU64,
    budget: Arc<Budget>,
}

impl ListedVersions {
    pub fn new(budget: Arc<Budget>) -> Self {
        let pages = lru::weighted(budget.capacity() / PAGES_DIVISOR, |_, page: &Arc<Page>| {
            page.weight.into()
        })
        .time_to_idle(TIME_TO_IDLE)
        .build_with_hasher(Default::default());
        Self {
            buckets: RwLock::default(),
            additions_until_sweep: SWEEP_SLACK.into(),
            pages,
            hasher: RandomState::new(),
            next_id: AtomicU64::new(0),
            budget,
        }
    }

    /// Call this before sending a listing, and hold the result. That keeps a sweep from dropping the bucket, and with
    /// it the knowledge of other listings that overlap this one in time.
    pub fn bucket(&self, name: &Name, terms: &Terms) -> Arc<Bucket> {
        if let Some(bucket) = self.existing_bucket(name, terms) {
            return bucket;
        }
        self.count_addition();
        let id = self.bucket_id(name, terms);
        self.buckets.write().entry(id).or_default().clone()
    }

    pub fn existing_bucket(&self, name: &Name, terms: &Terms) -> Option<Arc<Bucket>> {
        let id = self.bucket_id(name, terms);
        self.buckets.read().get(&id).cloned()
    }

    /// The page that named this version of the object.
    pub fn page_naming(&self, bucket: &Bucket, name: &Name, head: &Head) -> Option<Arc<Page>> {
        let id = *bucket.intervals.read().last_up_to(name.key())?.page;
        let page = self.pages.get(&id)?;
        page.names(self.fingerprint(name, &head.version, head.modified))
            .then_some(page)
    }

    /// Whether a page spans the name and lacks this version, so that the object probably has other bytes by now.
    pub fn casts_doubt_on(&self, bucket: &Bucket, name: &Name, version: &Version) -> bool {
        let intervals = bucket.intervals.read();
        let spanning = intervals
            .last_up_to(name.key())
            .filter(|each| name.key() <= each.last.as_str());
        let page = spanning.and_then(|interval| self.pages.get(&*interval.page));
        page.is_some_and(|page| !page.names_with_any_date(self.fingerprint(name, version, None)))
    }

    /// If `key` lies in a gap between pages, the last key in front of the gap, provided that its page is from `oldest`
    /// or later.
    pub fn covered_until(&self, bucket: &Bucket, key: &str, oldest: Moment) -> Option<String> {
        let interval = bucket.intervals.read().last_up_to(key)?.clone();
        let page = self.pages.get(&*interval.page)?;
        (page.exchange.true_at >= oldest && interval.last.as_str() < key).then_some(interval.last)
    }

    /// Takes in a listing. Returns the last page made of it, which is the only one unless the listing has a delimiter.
    ///
    /// A listing with a delimiter says nothing of what its subdirectories hold, so their keys must stay with the pages
    /// that have them. Each group of objects between two subdirectories therefore becomes a page of its own.
    pub fn insert(&self, bucket: &Bucket, scope: Scope, listing: &Listing, exchange: Exchange) -> Option<Arc<Page>> {
        let mut page = None;
        for group in listing.contiguous_groups() {
            page = self.insert_group(bucket, scope.clone(), group, exchange);
            self.count_addition();
        }
        page
    }

    /// `objects` are sorted by key.
    fn insert_group(&self, bucket: &Bucket, scope: Scope, objects: &[Listed], exchange: Exchange) -> Option<Arc<Page>> {
        let first = objects.first()?.name.key();
        let last = objects.last()?.name.key();
        let mut intervals = bucket.intervals.write();
        let overlapped = intervals.take(first, last);

        // Of two listings that overlapped in time, either may be the newer: only what both say is believed.
        let rivals = overlapped
            .iter()
            .filter(|(_, interval)| interval.answered > exchange.sent);
        let rivals: Vec<_> = rivals
            .map(|(first, each)| (first.as_str()..=&each.last, self.pages.get(&*each.page)))
            .collect();
        let mut fingerprints = Vec::with_capacity(objects.len());
        for listed in objects {
            let Some(version) = &listed.version else { continue };
            let fingerprint = self.fingerprint(&listed.name, version, listed.modified);
            let mut spanning = rivals.iter().filter(|(keys, _)| keys.contains(&listed.name.key()));
            let is_agreed = spanning.all(|(_, page)| page.as_ref().is_some_and(|page| page.names(fingerprint)));
            if is_agreed && exchange.sent > intervals.cleaned {
                fingerprints.push(fingerprint);
            }
        }
        fingerprints.sort_unstable();
        // A rival that spans all these keys has named each version that is left. If it was sent later, its time holds
        // for them too, so that a slow answer does not make the knowledge older than it was.
        let spanning_all = rivals
            .iter()
            .filter(|(keys, _)| keys.contains(&first) && keys.contains(&last));
        let exchanges = spanning_all.filter_map(|(_, page)| Some(page.as_ref()?.exchange));
        let latest = exchanges
            .chain([exchange])
            .max_by_key(|each| each.true_at)
            .unwrap_or(exchange);

        let weight = PAGE_OVERHEAD + 8 * fingerprints.len() + 3 * (first.len() + last.len());
        let page = Arc::new(Page {
            scope,
            first: first.to_owned(),
            exchange: latest,
            fingerprints: fingerprints.into(),
            uses: AtomicU32::new(0),
            is_renewing: AtomicBool::new(false),
            is_trial: AtomicBool::new(false),
            weight: weight as u32,
            _charge: self.budget.charge(Use::Catalog, weight as u64),
        });
        let id = self.next_id.fetch_add(1, Relaxed);
        self.pages.insert(id, page.clone());
        let mut interval = Interval {
            last: last.to_owned(),
            page: Arc::new(id),
            answered: exchange.answered,
        };
        for (_, old) in overlapped {
            interval.answered.advance(old.answered);
            if let Some(without_keys) = Arc::into_inner(old.page) {
                self.pages.invalidate(&without_keys);
            }
        }
        intervals.by_first.insert(first.to_owned(), interval);
        Some(page)
    }

    pub fn expire_idle(&self) {
        self.pages.run_pending_tasks();
    }

    /// The caller must hold no lock of a bucket, since a sweep may be due.
    fn count_addition(&self) {
        // Only one thread finds zero: the count then wraps around to its maximum, until the sweep has ended.
        if self.additions_until_sweep.fetch_sub(1, Relaxed) == 0 {
            self.additions_until_sweep.store(self.sweep() + SWEEP_SLACK, Relaxed);
        }
    }

    /// Drops the intervals of evicted pages, and the buckets that nothing needs. Gives how many intervals are left.
    fn sweep(&self) -> usize {
        let buckets = Vec::from_iter(self.buckets.read().values().cloned());
        let mut left = 0;
        for bucket in buckets {
            let mut intervals = bucket.intervals.write();
            let evicted = intervals
                .by_first
                .extract_if(.., |_, interval| !self.pages.contains_key(&*interval.page));
            let latest = evicted.map(|(_, interval)| interval.answered).max();
            intervals.cleaned.advance(latest.unwrap_or_default());
            left += intervals.by_first.len();
        }
        self.buckets
            .write()
            .retain(|_, bucket| Arc::strong_count(bucket) > 1 || !bucket.intervals.read().by_first.is_empty());
        left
    }

    fn bucket_id(&self, name: &Name, terms: &Terms) -> u64 {
        self.hasher.hash_one((name.bucket(), terms))
    }

    /// The upper half hashes the name, the ETag and the size. The lower half adds the date, so a search can ignore it.
    fn fingerprint(&self, name: &Name, version: &Version, modified: Option<SystemTime>) -> u64 {
        let of_version = self.hasher.hash_one((name.as_str(), &version.etag, version.size));
        of_version >> 32 << 32 | self.hasher.hash_one((of_version, modified)) >> 32
    }
}

impl Intervals {
    /// The interval that holds `key` or, if that is in a gap, the one before the gap.
    fn last_up_to(&self, key: &str) -> Option<&Interval> {
        let (_, interval) = self.by_first.range::<str, _>((Unbounded, Included(key))).next_back()?;
        Some(interval)
    }

    /// Frees the keys from `first` to `last`, and returns the intervals that held some of them.
    fn take(&mut self, first: &str, last: &str) -> Vec<(String, Interval)> {
        let mut taken: Vec<_> = self
            .by_first
            .extract_if(first.to_owned()..=last.to_owned(), |_, _| true)
            .collect();
        if let Some((start, before)) = self.by_first.range_mut(..first.to_owned()).next_back()
            && before.last.as_str() >= first
        {
            taken.insert(0, (start.clone(), before.clone()));
            before.last = first.to_owned();
        }
        if let Some((_, beyond)) = taken.last().filter(|(_, interval)| interval.last.as_str() > last) {
            self.by_first
                .entry(format!("{last}\0"))
                .or_insert_with(|| beyond.clone());
        }
        taken
    }
}
