//! What all requests share: the tiers, the catalog and the rules.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;

use super::long_listing::parked::Parked;
use super::shared_cache::{Link, SharedCache};
use crate::cache::base::budget::{Lease, Priority, Use};
use crate::cache::base::local_wait::wait_locally;
use crate::cache::base::time::{SharedMoment, Timeline};
use crate::cache::blocks::block::Source;
use crate::cache::names::access::Directories;
use crate::cache::names::archived::Archived;
use crate::cache::names::catalog::Catalog;
use crate::cache::names::demand::Demand;
use crate::cache::names::listed::ListedVersions;
use crate::cache::names::listings::Listings;
use crate::cache::names::rules::{Basis, Limits, Rules};
use crate::cache::policy::estimate::Estimator;
use crate::cache::tiers::disk_tier::DiskTier;
use crate::cache::tiers::hybrid::Tiers;
use crate::config::{Config, Rule};
use crate::metrics::Metrics;
use crate::s3::{Caller, Error, Head, Name};
use crate::upstream::Upstream;

pub struct Cache {
    pub(super) tiers: Tiers,
    pub(super) catalog: Catalog,
    pub(super) directories: Directories,
    pub(super) demand: Demand,
    pub(super) listed: ListedVersions,
    pub(super) listings: Listings,
    /// `None` if prefetching is off.
    pub(super) long_listings: Option<Arc<Parked>>,
    pub(super) archived: Archived,
    pub(super) rules: ArcSwap<Rules>,
    pub(super) time: Timeline,
    /// When the rules last changed. The rules decide what is kept of a listing, so no listing that was asked for under
    /// the old rules is relied on.
    pub(super) listings_barrier: SharedMoment,
    pub(super) estimator: Estimator,
    /// How many readers are long enough to read ahead. They share the memory for read-ahead equally.
    pub(super) long_readers: AtomicU64,
    /// A random number that is stored in each record, to tell this process's records from those of earlier ones.
    pub(super) process_tag: u64,
    pub(super) disk_is_encrypted: bool,
    shared_cache: OnceLock<Arc<SharedCache>>,
    metrics: Arc<Metrics>,
}

impl Cache {
    pub async fn open(config: &Config, metrics: Arc<Metrics>) -> anyhow::Result<Arc<Self>> {
        let mut disk = None;
        if let Some(settings) = &config.cache.disk {
            disk = Some(DiskTier::open(settings, metrics.clone()).await?);
        }
        Self::over(disk, config, metrics)
    }

    /// Two caches may lie over one disk tier, provided that they never read the same name of the same store.
    pub fn over(disk: Option<DiskTier>, config: &Config, metrics: Arc<Metrics>) -> anyhow::Result<Arc<Self>> {
        let tiers = Tiers::new(config.cache.memory, disk, &metrics);
        let disk = config.cache.disk_capacity();
        for (tier, capacity) in [("memory", config.cache.memory), ("disk", disk)] {
            metrics
                .cache_capacity_bytes
                .with_label_values(&[tier])
                .set(capacity.cast_signed());
        }
        tiers.admission.set_key_count(config.auth.keys.len());
        let budget = &tiers.memory.budget;
        Ok(Arc::new(Self {
            catalog: Catalog::new(budget.clone()),
            directories: Directories::new(budget.clone()),
            demand: Demand::new(budget.clone()),
            listed: ListedVersions::new(budget.clone()),
            listings: Listings::new(config.cache.memory),
            long_listings: config.prefetch.enabled.then(Arc::default),
            archived: Archived::default(),
            rules: ArcSwap::from_pointee(Rules::new(config)?),
            time: Timeline::default(),
            listings_barrier: SharedMoment::default(),
            estimator: Estimator::for_tiers(config.cache.memory, disk),
            long_readers: AtomicU64::new(0),
            process_tag: fastrand::u64(..),
            disk_is_encrypted: config.cache.disk_is_encrypted,
            shared_cache: OnceLock::new(),
            tiers,
            metrics,
        }))
    }

    /// Only the first call has an effect.
    pub fn use_shared_cache(&self, upstream: Arc<dyn Upstream>, link: Link) {
        self.shared_cache
            .get_or_init(|| SharedCache::new(upstream, link, &self.metrics));
    }

    pub fn shared_cache(&self) -> Option<&Arc<SharedCache>> {
        self.shared_cache.get()
    }

    pub fn disk_tier(&self) -> Option<DiskTier> {
        self.tiers.disk_tier()
    }

    pub fn reload(&self, config: &Config) {
        self.tiers.admission.set_key_count(config.auth.keys.len());
        let rules = self.rules.load();
        let successor = rules.succeeded_by(config);
        let has_changed = !successor.say_the_same_as(&rules);
        self.rules.store(Arc::new(successor));
        if has_changed {
            self.listings_barrier.advance(self.time.mark());
        }
    }

    pub fn limits(&self, name: &Name) -> Limits {
        let rules = self.rules.load();
        rules.limits(rules.verdict(name))
    }

    pub fn basis(&self, name: &Name) -> Basis {
        self.rules.load().basis(name)
    }

    /// The store encrypts such an object with a key of its owner's, so it must not lie on a plain disk.
    pub fn keeps_off_disk(&self, head: &Head) -> bool {
        head.is_under_kms && !self.disk_is_encrypted
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.rules.load().longest_first().to_vec()
    }

    /// Withdraws the confirmation of every name that starts with `prefix`, and the listings that cover any.
    pub fn invalidate_all(&self, prefix: &str) {
        // The fence is marked before the catalog is walked. A name that enters the catalog meanwhile either inherits
        // the mark or is met by the walk.
        self.catalog.fences().outdate(prefix, self.time.mark());
        self.catalog
            .for_each(prefix, |entry| entry.update(|state| state.invalidate(self.time.mark())));
    }

    /// Forgets every name that starts with `prefix`, and its bytes.
    pub async fn purge(&self, prefix: &str) -> std::io::Result<()> {
        self.tiers.addresses.purge(prefix);
        self.catalog.fences().outdate(prefix, self.time.mark());
        self.catalog.for_each(prefix, |entry| {
            entry.update(|state| {
                if let Some((disk, blocks)) = self.tiers.disk.as_ref().zip(state.blocks()) {
                    disk.forget_name(blocks.id.name, None);
                }
                state.replace_blocks(None);
                state.forget(self.time.mark());
            });
        });
        self.tiers.memory.sweep();
        match &self.tiers.disk {
            Some(disk) => disk.save().await,
            None => Ok(()),
        }
    }

    /// Memory for a request's own buffers; `None` if the proxy is full.
    pub fn lease(&self, bytes: u64) -> Option<Lease> {
        self.tiers.admission.try_lease(Priority::Request, bytes)
    }

    /// Like [`Self::lease`], after a short wait in the admission queue if need be.
    pub async fn admit(&self, bytes: u64, caller: Option<&Arc<Caller>>) -> Result<Lease, Error> {
        let key = caller.map(|caller| caller.name.as_str());
        let lease = wait_locally(self.tiers.admission.admit(bytes, key)).await;
        lease.ok_or_else(Error::slow_down)
    }

    /// Keeps a response's bytes on the budget until a client, however slow, has taken them.
    pub(super) fn hold(&self, data: Vec<u8>, purpose: Use) -> bytes::Bytes {
        self.tiers.memory.charge(purpose, data.capacity() as u64).cover(data)
    }

    pub fn count_relayed(&self, bytes: u64) {
        self.tiers.count_served(Source::Upstream, bytes);
    }

    /// Counts the whole process against the bound on memory, except for the disk tier's index.
    pub fn bound_process_memory(self: &Arc<Self>) {
        self.tiers.memory.budget.waste.measure_process();
        let cache = Arc::downgrade(self);
        tokio::spawn(async move {
            while let Some(cache) = cache.upgrade()
                && let Some(disk) = &cache.tiers.disk
            {
                cache.tiers.memory.budget.waste.set_exempt(disk.index_bytes());
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        });
    }

    pub fn update_gauges(&self) {
        self.catalog.expire_idle();
        self.listed.expire_idle();
        self.listings.expire_idle();
        let disk = self.tiers.disk.as_ref().map_or(0, |disk| disk.bytes());
        for (tier, bytes) in [("memory", self.tiers.memory.bytes()), ("disk", disk)] {
            self.metrics
                .cache_bytes
                .with_label_values(&[tier])
                .set(bytes.cast_signed());
        }
        for (size, ratio) in self.estimator.ratios() {
            self.metrics.estimated_hit_ratio.with_label_values(&[size]).set(ratio);
        }
    }

    pub async fn close(&self) {
        if let Some(disk) = &self.tiers.disk {
            disk.close().await;
        }
    }

    /// What requests and blocks ahead of readers hold. It returns to zero when all is quiet.
    #[cfg(test)]
    pub fn bytes_in_transit(&self) -> u64 {
        self.tiers.memory.sweep();
        self.tiers.memory.budget.used(Use::Work) + self.tiers.memory.budget.used(Use::Ahead)
    }

    /// Does what a shortage of memory would, since moka does not follow a paused clock.
    #[cfg(test)]
    pub fn evict_names(&self) {
        self.catalog.evict_all();
    }

    /// Does what a long silence of their clients would.
    #[cfg(test)]
    pub fn end_long_listings(&self) {
        if let Some(parked) = &self.long_listings {
            parked.clear();
        }
    }

    #[cfg(test)]
    pub fn evict_blocks(&self) {
        self.tiers.memory.evict(u64::MAX / 2);
    }

    /// Lets a few marks fill the fences, as a flood of writes would.
    #[cfg(test)]
    pub fn shrink_fences(&self, bytes: u64) {
        self.catalog.fences().set_capacity(bytes);
    }
}
