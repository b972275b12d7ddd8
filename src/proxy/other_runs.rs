//! Serves the reads of a user's other runs from the disk tier that this run holds.
//!
//! Another run may have another store and other credentials. So it names its store, and what is not cached is fetched
//! through that run itself. This run's credentials are never used for it.

use std::sync::Arc;

use super::event::{Answer, Asked, Event};
use super::outcome::Outcome;
use super::shared::Proxy;
use crate::cache::{self, Asker, Cache, DiskTier, Origin, Requester, Terms};
use crate::config::{self, Config};
use crate::metrics::Metrics;
use crate::s3::{Error, Request, Response};
use crate::upstream::Upstream;

/// A catalog knows an object by its name alone, so each store needs a cache of its own over the one disk tier.
const MOST_STORES: u64 = 4;
/// Each of those gets this part of `cache.memory`. It only passes bytes on, and the asking run keeps them in memory.
const MEMORY_DIVISOR: u64 = 8;
const LEAST_MEMORY: u64 = 32 << 20;
/// What the store has allowed another run is kept under this identity, so that it says nothing about this run's clients.
const IDENTITY: &str = "another run";

pub struct OtherRuns {
    disk: DiskTier,
    /// The proxy's own cache lies over `disk`, and serves those who name one of its stores. That is not so for a proxy
    /// that has taken the tier over from a run that ended.
    is_proxys_disk: bool,
    config: Config,
    by_store: moka::sync::Cache<String, Arc<Cache>>,
    /// Kept apart, so that this run's report is about its own job.
    metrics: Arc<Metrics>,
}

impl OtherRuns {
    /// Opens the tier of `disk`, unless `proxy` has done so.
    pub async fn open(proxy: &Proxy, config: &Config, disk: &config::Disk) -> anyhow::Result<Self> {
        let metrics = Arc::new(Metrics::new()?);
        let mut config = config.clone();
        config.cache.memory = (config.cache.memory / MEMORY_DIVISOR).max(LEAST_MEMORY);
        config.prefetch.enabled = false;
        let proxys = proxy.cache.disk_tier();
        Ok(Self {
            is_proxys_disk: proxys.is_some(),
            disk: match proxys {
                Some(tier) => tier,
                None => DiskTier::open(disk, proxy.metrics.clone()).await?,
            },
            config,
            by_store: moka::sync::Cache::builder()
                .max_capacity(MOST_STORES)
                .eviction_policy(moka::policy::EvictionPolicy::lru())
                .build(),
            metrics,
        })
    }

    /// `store` is what [`Proxy::store_of`] gave in the asking run, and `through` leads to that run.
    pub async fn read(
        &self,
        proxy: &Proxy,
        store: &str,
        through: Arc<dyn Upstream>,
        request: Request,
    ) -> Result<Response, Error> {
        let cache = if self.is_proxys_disk && proxy.store_of(&request.name).is_ok_and(|own| own == store) {
            proxy.cache.clone()
        } else {
            let open = || Cache::over(Some(self.disk.clone()), &self.config, self.metrics.clone());
            let opened = self.by_store.try_get_with_by_ref(store, open);
            opened.map_err(|error| Error::internal(error.to_string()))?
        };
        let origin = Arc::new(Origin {
            upstream: through,
            identity: store.to_owned(),
            lists_from_any_key: false,
            replicas: Vec::new(),
            replica_reads: self.metrics.upstream_retries.with_label_values(&[IDENTITY, "replica"]),
        });
        let terms = Terms::new(Some(IDENTITY.into()), &request.headers);
        let requester = Requester::new(&cache, &origin, terms, None).on_behalf_of(Asker::Run);
        let mut unused = Event::new(request.name.clone(), Asked::Other, Answer::Other, Outcome::Miss);
        proxy.read_stripe(requester, request, &mut unused).await
    }

    pub async fn purge(&self, proxy: &Proxy, prefix: &str) -> Result<(), Error> {
        self.by_store.invalidate_all();
        let stored = if self.is_proxys_disk {
            proxy.cache.purge(prefix).await
        } else {
            self.disk.purge(prefix).await
        };
        stored.map_err(|error| Error::internal(format!("The purge could not be stored: {error}.")))
    }

    /// Like [`Self::purge`], and frees the space on disk.
    pub async fn clear(&self, proxy: &Proxy, prefix: &str) -> Result<(), Error> {
        let cleared = cache::clear(&self.disk, prefix).await;
        self.purge(proxy, prefix).await?;
        cleared.map_err(|error| Error::internal(error.to_string()))
    }

    pub async fn contents(&self) -> cache::Contents {
        cache::contents(&self.disk).await
    }

    /// Flushes the disk tier, unless that is the proxy's to do.
    pub async fn close(&self) {
        if !self.is_proxys_disk {
            self.disk.close().await;
        }
    }
}
