//! What all operations share.

use std::sync::Arc;

use super::prefetch::Prefetcher;
use super::route::Routes;
use crate::cache::{Cache, Lease, Limits, Requester, Terms};
use crate::config::Config;
use crate::metrics::Metrics;
use crate::s3::{Error, Name, Request, Response};
use crate::upstream::Upstream;

/// The copy of an upload is in memory until the upstream names its ETag.
const LARGEST_COPY: u64 = 128 << 20;
/// What the disk tier's queue takes at once.
const LARGEST_COPY_FOR_DISK: u64 = 24 << 20;

pub struct Proxy {
    pub(super) routes: Arc<Routes>,
    pub(super) cache: Arc<Cache>,
    pub(super) prefetcher: Option<Arc<Prefetcher>>,
    /// The largest upload that is kept for later reads.
    pub(super) write_through: u64,
    pub(super) metrics: Arc<Metrics>,
}

impl Proxy {
    /// `upstreams` are those of `config.upstreams`, in the same order.
    pub async fn new(
        config: &Config,
        upstreams: Vec<Arc<dyn Upstream>>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            routes: Arc::new(Routes::new(&config.upstreams, &upstreams, &metrics)),
            cache: Cache::open(config, metrics.clone()).await?,
            prefetcher: config.prefetch.enabled.then(Arc::default),
            write_through: write_through_limit(config),
            metrics,
        }))
    }

    /// Takes new rules and ages. Upstreams and sizes stay as they were at the start.
    pub fn reload(&self, config: &Config) {
        self.cache.reload(config);
    }

    /// Memory for a request's own buffers; `None` if the proxy is full.
    pub fn lease(&self, bytes: u64) -> Option<Lease> {
        self.cache.lease(bytes)
    }

    /// Forgets every `BUCKET/KEY` that starts with `prefix`.
    pub async fn purge(&self, prefix: &str) -> Result<(), Error> {
        let stored = self.cache.purge(prefix).await;
        stored.map_err(|error| Error::internal(format!("The purge holds now, but may not after a restart: {error}.")))
    }

    /// Brings the gauges up to date, before metrics are gathered.
    pub fn update_gauges(&self) {
        self.cache.update_gauges();
    }

    /// The ages that the settings allow for a name.
    pub fn limits(&self, name: &Name) -> Limits {
        self.cache.limits(name)
    }

    /// Starts what runs in the background, once the proxy is sure to serve.
    pub fn start(&self) {}

    /// Flushes the disk tier.
    pub async fn close(&self) {
        self.cache.close().await;
    }

    pub(super) async fn relay(&self, request: Request) -> Result<Response, Error> {
        let upstream = &self.routes.find(&request.name)?.origin.upstream;
        upstream.send(request).await.map_err(|failure| failure.error)
    }

    /// For what the cache sends on behalf of this request.
    pub(super) fn requester(&self, request: &Request, terms: Terms) -> Result<Requester, Error> {
        let origin = &self.routes.find(&request.name)?.origin;
        Ok(Requester::new(&self.cache, origin, terms, request.caller.clone()))
    }
}

/// An eighth of a tier, which is its window for what is new.
fn write_through_limit(config: &Config) -> u64 {
    if !config.prefetch.enabled {
        return 0;
    }
    let disk = config
        .cache
        .disk
        .as_ref()
        .map_or(0, |disk| (disk.capacity / 8).min(LARGEST_COPY_FOR_DISK));
    (config.cache.memory / 8).min(LARGEST_COPY).max(disk)
}
