//! The versions that recent listings named, at eight bytes a name. They revalidate objects in bulk.
//!
//! Each key belongs to the latest page that spanned it, so an older page never confirms what a newer one contradicted.
//! A name that its page lacks is simply not confirmed, since listings can lag.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, SystemTime};

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::{Mutex, RwLock};

use super::access::Terms;
use crate::cache::base::budget::{Budget, Lease, Use};
use crate::cache::base::time::{Exchange, Moment};
use crate::s3::{Head, Listing, Name, Version};

/// A LIST is priced like this many GETs.
const LIST_PRICE: usize = 12;
/// Pages that go unused raise the price, up to this.
const HIGHEST_PRICE: usize = 64 * LIST_PRICE;
const PAGES_SHARE: u64 = 8;
const PAGE_OVERHEAD: usize = 512;
const MAX_BUCKETS: u64 = 256;
const TIME_TO_IDLE: Duration = Duration::from_secs(3600);

/// Which part of a bucket a listing asked for.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub prefix: String,
    pub delimiter: Option<String>,
}

#[derive(Debug)]
pub struct Page {
    id: u64,
    pub scope: Scope,
    pub first: String,
    pub exchange: Exchange,
    /// Sorted.
    fingerprints: Box<[u64]>,
    /// How many single revalidations it has saved.
    pub uses: AtomicU32,
    pub is_renewing: AtomicBool,
    weight: u32,
    _charge: Lease,
}

impl Page {
    fn names(&self, fingerprint: u64) -> bool {
        self.fingerprints.binary_search(&fingerprint).is_ok()
    }
}

/// The keys from its place in the map to `last` belong to one page, which moka may have evicted.
#[derive(Clone, Debug)]
struct Interval {
    last: String,
    page: u64,
    answered: Moment,
}

#[derive(Debug, Default)]
struct Intervals {
    by_first: BTreeMap<String, Interval>,
    clean_at: usize,
    /// When the intervals of evicted pages were dropped. A page from before may have been overtaken by one of them.
    cleaned: Moment,
}

/// Single revalidations, counted until a listing would be cheaper.
#[derive(Debug, Default)]
pub struct Demand {
    keys: Vec<String>,
    since: Moment,
    surcharge: usize,
    /// A page that was fetched for this demand. Its use shows whether that was worthwhile.
    pub trial: Option<Arc<Page>>,
    pub paused_until: Moment,
}

impl Demand {
    /// Gives the keys, sorted, once enough were revalidated within one `max_age`.
    pub fn note(&mut self, key: &str, now: Moment, max_age: Duration) -> Option<Vec<String>> {
        if now < self.paused_until {
            return None;
        }
        if self.keys.is_empty() || now.since(self.since) > max_age {
            self.keys.clear();
            self.since = now;
        }
        if let Some(trial) = self.trial.take_if(|trial| now.since(trial.exchange.sent) > max_age) {
            let has_paid = trial.uses.load(Relaxed) as usize >= LIST_PRICE;
            self.surcharge = if has_paid {
                0
            } else {
                (2 * self.surcharge + LIST_PRICE).min(HIGHEST_PRICE)
            };
        }
        if let Err(place) = self.keys.binary_search_by(|each| each.as_str().cmp(key)) {
            self.keys.insert(place, key.to_owned());
        }
        (self.keys.len() >= LIST_PRICE + self.surcharge).then(|| std::mem::take(&mut self.keys))
    }
}

/// The listings of one bucket on one set of terms.
#[derive(Debug, Default)]
pub struct Bucket {
    intervals: RwLock<Intervals>,
    pub demand: Mutex<Demand>,
}

pub struct ListedVersions {
    buckets: Cache<(String, Terms), Arc<Bucket>>,
    pages: Cache<u64, Arc<Page>, foldhash::fast::RandomState>,
    /// SipHash with a secret key, so that no writer can choose two versions with one fingerprint.
    hasher: RandomState,
    next_id: AtomicU64,
    budget: Arc<Budget>,
}

impl ListedVersions {
    pub fn new(budget: Arc<Budget>) -> Self {
        let pages = Cache::builder()
            .max_capacity(budget.capacity() / PAGES_SHARE)
            .weigher(|_, page: &Arc<Page>| page.weight)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(TIME_TO_IDLE)
            .build_with_hasher(Default::default());
        let buckets = Cache::builder()
            .max_capacity(MAX_BUCKETS)
            .eviction_policy(EvictionPolicy::lru())
            .build();
        Self {
            buckets,
            pages,
            hasher: RandomState::new(),
            next_id: AtomicU64::new(0),
            budget,
        }
    }

    pub fn bucket(&self, name: &Name, terms: &Terms) -> Arc<Bucket> {
        self.buckets
            .get_with((name.bucket().to_owned(), terms.clone()), Arc::default)
    }

    /// The page that named this version of the object.
    pub fn page_naming(&self, bucket: &Bucket, name: &Name, head: &Head) -> Option<Arc<Page>> {
        let (_, interval) = last_up_to(&bucket.intervals.read(), name.key())?;
        let page = self.pages.get(&interval.page)?;
        page.names(self.fingerprint(name, &head.version, head.modified))
            .then_some(page)
    }

    /// The last key before `key` that a page from after `oldest` reaches.
    pub fn covered_until(&self, bucket: &Bucket, key: &str, oldest: Moment) -> Option<String> {
        let (_, interval) = last_up_to(&bucket.intervals.read(), key)?;
        let page = self.pages.get(&interval.page)?;
        (page.exchange.true_at >= oldest && interval.last.as_str() < key).then_some(interval.last)
    }

    pub fn insert(&self, bucket: &Bucket, scope: Scope, listing: &Listing, exchange: Exchange) -> Option<Arc<Page>> {
        let keys = || listing.objects.iter().map(|listed| listed.name.key());
        let (first, last) = keys().min().zip(keys().max())?;
        let mut intervals = bucket.intervals.write();
        let overlapped = intervals.take(first, last);

        // Of two listings that overlapped in time, either may be the newer: only what both say is believed.
        let rivals = overlapped
            .iter()
            .filter(|(_, interval)| interval.answered > exchange.sent);
        let rivals: Vec<_> = rivals
            .map(|(first, each)| (first.as_str()..=&each.last, self.pages.get(&each.page)))
            .collect();
        let mut fingerprints = Vec::with_capacity(listing.objects.len());
        for listed in listing.objects.iter().filter(|_| exchange.sent > intervals.cleaned) {
            let Some(version) = &listed.version else { continue };
            let fingerprint = self.fingerprint(&listed.name, version, listed.modified);
            let mut spanning = rivals.iter().filter(|(keys, _)| keys.contains(&listed.name.key()));
            if spanning.all(|(_, page)| page.as_ref().is_some_and(|page| page.names(fingerprint))) {
                fingerprints.push(fingerprint);
            }
        }
        fingerprints.sort_unstable();

        let weight = PAGE_OVERHEAD + 8 * fingerprints.len() + 3 * (first.len() + last.len());
        let page = Arc::new(Page {
            id: self.next_id.fetch_add(1, Relaxed),
            scope,
            first: first.to_owned(),
            exchange,
            fingerprints: fingerprints.into(),
            uses: AtomicU32::new(0),
            is_renewing: AtomicBool::new(false),
            weight: weight as u32,
            _charge: self.budget.charge(Use::Catalog, weight as u64),
        });
        self.pages.insert(page.id, page.clone());
        let mut interval = Interval {
            last: last.to_owned(),
            page: page.id,
            answered: exchange.answered,
        };
        for (start, old) in &overlapped {
            interval.answered.advance(old.answered);
            if start.as_str() >= first && old.last.as_str() <= last {
                self.pages.invalidate(&old.page);
            }
        }
        intervals.by_first.insert(first.to_owned(), interval);
        if intervals.by_first.len() > intervals.clean_at + 64 {
            self.clean(&mut intervals);
        }
        Some(page)
    }

    pub fn expire_idle(&self) {
        self.pages.run_pending_tasks();
    }

    fn clean(&self, intervals: &mut Intervals) {
        let evicted = intervals
            .by_first
            .extract_if(.., |_, interval| !self.pages.contains_key(&interval.page));
        let latest = evicted.map(|(_, interval)| interval.answered).max();
        intervals.cleaned.advance(latest.unwrap_or_default());
        intervals.clean_at = 2 * intervals.by_first.len();
    }

    fn fingerprint(&self, name: &Name, version: &Version, modified: Option<SystemTime>) -> u64 {
        self.hasher
            .hash_one((name.as_str(), &version.etag, version.size, modified))
    }
}

/// The interval that holds `key` or, if that is in a gap, the one before the gap.
fn last_up_to(intervals: &Intervals, key: &str) -> Option<(String, Interval)> {
    let (first, interval) = intervals
        .by_first
        .range::<str, _>((Unbounded, Included(key)))
        .next_back()?;
    Some((first.clone(), interval.clone()))
}

impl Intervals {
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
