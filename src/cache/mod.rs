//! The cache, in two halves.
//!
//! *Blocks* are addressed by version, so they are never wrong and nothing invalidates them: `content`, `memory`,
//! `disk`, filled by `flight` and served by `reader`. Only *name → version* goes stale: `catalog` and `entry` hold it,
//! `lookup` and `probe` find it, and `freshness` says for how long it may be relied on.

mod base;
mod blocks;
mod disk;
mod fetch;
mod names;
mod policy;
mod tiers;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

pub use base::budget::Lease;
pub use base::span;
pub use base::time::Moment;
pub use blocks::block::{Lost, Source};
pub use fetch::lookup::{Found, LookupOptions};
pub use fetch::name_ref::{Fence, NameRef, PinnedVersion};
pub use fetch::origin::{Origin, Replica, Terms};
pub use fetch::probe::Answer;
pub use fetch::reader::{Reader, try_from_memory};
pub use names::rules::{Limits, is_commit_log};
pub use names::state::Exchange;

use self::base::time::Timeline;
use self::names::catalog::Catalog;
use self::names::rules::Rules;
use self::policy::estimate::Estimator;
use self::tiers::Tiers;
use crate::config::Config;
use crate::metrics::Metrics;
use crate::s3::{Error, Name};

/// A burst of readers is let in as earlier ones finish; only a lasting shortage is refused.
const ADMISSION_TRIES: u32 = 50;
const ADMISSION_PAUSE: Duration = Duration::from_millis(10);

pub struct Cache {
    tiers: Tiers,
    catalog: Catalog,
    rules: ArcSwap<Rules>,
    time: Timeline,
    last_listing: parking_lot::Mutex<Moment>,
    estimator: Estimator,
    metrics: Arc<Metrics>,
}

impl Cache {
    pub async fn open(config: &Config, metrics: Arc<Metrics>) -> anyhow::Result<Arc<Self>> {
        let tiers = Tiers::open(&config.cache, &metrics).await?;
        let disk = config.cache.disk.as_ref().map_or(0, |disk| disk.capacity);
        for (tier, capacity) in [("memory", config.cache.memory), ("disk", disk)] {
            metrics
                .cache_capacity_bytes
                .with_label_values(&[tier])
                .set(capacity.cast_signed());
        }
        Ok(Arc::new(Self {
            catalog: Catalog::new(tiers.memory.budget.clone()),
            rules: ArcSwap::from_pointee(Rules::new(config)?),
            time: Timeline::default(),
            last_listing: Default::default(),
            estimator: Estimator::new(config.cache.memory.max(disk)),
            tiers,
            metrics,
        }))
    }

    pub fn reload(&self, config: &Config) {
        let rules = self.rules.load();
        self.rules.store(Arc::new(rules.succeeded_by(config)));
    }

    pub fn handle(self: &Arc<Self>, origin: &Arc<Origin>, name: &Name, terms: Terms) -> NameRef {
        NameRef {
            cache: self.clone(),
            origin: origin.clone(),
            entry: self.catalog.entry(name),
            terms,
            is_prized: false,
        }
    }

    /// Like [`Self::handle`], but only for a name that the catalog has already.
    pub fn existing(self: &Arc<Self>, origin: &Arc<Origin>, name: &Name, terms: &Terms) -> Option<NameRef> {
        let entry = self.catalog.get(name)?;
        Some(NameRef {
            cache: self.clone(),
            origin: origin.clone(),
            entry,
            terms: terms.clone(),
            is_prized: false,
        })
    }

    /// A moment later than everything that has happened so far.
    pub fn mark(&self) -> Moment {
        self.time.mark()
    }

    /// A listing also opens names that are not cached here, so a cache further up must not answer from before it.
    pub fn note_listing(&self) {
        let mut last = self.last_listing.lock();
        *last = self.time.mark();
    }

    /// Withdraws the confirmation of every name that starts with `prefix`.
    pub fn doubt_all(&self, prefix: &str) {
        self.catalog
            .for_each(prefix, |entry| entry.state.write().doubt(self.time.mark()));
    }

    /// Forgets every name that starts with `prefix`, and its bytes.
    pub async fn purge(&self, prefix: &str) -> std::io::Result<()> {
        let storing = self.tiers.addresses.purge(prefix);
        self.catalog.for_each(prefix, |entry| {
            let mut state = entry.state.write();
            state
                .known
                .iter()
                .for_each(|known| self.tiers.retire(known.content.id.name));
            state.forget(self.time.mark());
        });
        self.tiers.memory.sweep();
        storing.await
    }

    /// Room for a request's own buffers; `None` if the proxy is full.
    pub fn lease(&self, bytes: u64) -> Option<Lease> {
        self.tiers.memory.lease(bytes)
    }

    /// Like [`Self::lease`], after a short wait if need be.
    pub async fn admit(&self, bytes: u64) -> Result<Lease, Error> {
        for _ in 0..ADMISSION_TRIES {
            match self.lease(bytes) {
                Some(lease) => return Ok(lease),
                None => tokio::time::sleep(ADMISSION_PAUSE).await,
            }
        }
        Err(Error::slow_down())
    }

    /// Keeps a response's bytes on the budget until a client, however slow, has taken them.
    pub fn hold(&self, data: Vec<u8>) -> bytes::Bytes {
        let charge = self
            .tiers
            .memory
            .budget
            .charge(base::budget::Use::Work, data.capacity() as u64);
        charge.cover(data)
    }

    pub fn count_relayed(&self, bytes: u64) {
        self.tiers.count_served(Source::Upstream, bytes);
    }

    pub fn update_gauges(&self) {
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
        self.tiers.memory.budget.used(base::budget::Use::Work) + self.tiers.memory.budget.used(base::budget::Use::Ahead)
    }
}
