//! What all operations share.

use std::sync::Arc;

use http::header::CONTENT_LENGTH;

use super::event::Event;
use super::prefetch::{Ending, Prefetcher, Tracer};
use super::route::Routes;
use super::uploads::Uploads;
use crate::cache::{Asker, Basis, Cache, Lease, Limits, Link, NameRef, Requester, SharedCacheReport, Terms};
use crate::config::{Config, Rule};
use crate::metrics::Metrics;
use crate::s3::{Body, Caller, Error, Name, Request, Response, header, holding};
use crate::upstream::Upstream;

/// The memory that a relayed body holds while its client stalls: both connections' buffers, and one piece.
const RELAYED: u64 = 512 << 10;

pub struct Proxy {
    pub(super) routes: Arc<Routes>,
    pub(super) cache: Arc<Cache>,
    pub(super) prefetcher: Option<Arc<Prefetcher>>,
    pub(super) tracer: Option<Arc<Tracer>>,
    pub(super) uploads: Uploads,
    pub(super) metrics: Arc<Metrics>,
    pub(super) listens_with_tls: bool,
}

impl Proxy {
    /// `upstreams` are those of `config.upstreams`, in the same order.
    pub async fn new(
        config: &Config,
        upstreams: Vec<Arc<dyn Upstream>>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        let routes = Arc::new(Routes::new(&config.upstreams, &upstreams, &metrics));
        let cache = Cache::open(config, metrics.clone()).await?;
        let prefetcher = config.prefetch.enabled.then(|| Prefetcher::new(&config.cache));
        let mut tracer = None;
        if let (Some(prefetcher), Some(place)) = (&prefetcher, &config.prefetch.trace) {
            tracer = Some(Tracer::open(config, place, prefetcher, &routes, &cache).await?);
        }
        Ok(Arc::new(Self {
            routes,
            cache,
            prefetcher,
            tracer,
            uploads: Uploads::default(),
            metrics,
            listens_with_tls: config.server.tls.is_some(),
        }))
    }

    /// Has bytes asked of `upstream` before the store. Call it before [`Self::start`], so that a trace uses it too.
    pub fn use_shared_cache(&self, upstream: Arc<dyn Upstream>, link: Link) {
        self.cache.use_shared_cache(upstream, link);
    }

    pub fn shared_cache_report(&self) -> Option<SharedCacheReport> {
        self.cache.shared_cache().map(|shared| shared.report())
    }

    /// Tells the store that holds `name` from any other, in every process alike.
    pub fn store_of(&self, name: &Name) -> Result<&str, Error> {
        Ok(&self.routes.find(name)?.origin.identity)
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
        if let Some(shared) = self.cache.shared_cache() {
            shared.purge(prefix).await?;
        }
        stored.map_err(|error| Error::internal(format!("The purge holds now, but may not after a restart: {error}.")))
    }

    /// Shrinks the cache if the whole process would otherwise break the bound on memory.
    pub fn bound_process_memory(&self) {
        self.cache.bound_process_memory();
    }

    /// Brings the gauges up to date, before metrics are gathered.
    pub fn update_gauges(&self) {
        self.cache.update_gauges();
    }

    /// The ages that the settings allow for a name.
    pub fn limits(&self, name: &Name) -> Limits {
        self.cache.limits(name)
    }

    /// Which of the settings give a name its [`Self::limits`].
    pub fn basis(&self, name: &Name) -> Basis {
        self.cache.basis(name)
    }

    /// The running rules, longest pattern first.
    pub fn rules(&self) -> Vec<Rule> {
        self.cache.rules()
    }

    /// Starts what runs in the background, once the proxy is sure to serve.
    pub fn start(&self) {
        if let Some(tracer) = &self.tracer {
            tracer.start();
        }
    }

    pub async fn save_trace(&self, ending: Ending) {
        if let Some(tracer) = &self.tracer {
            tracer.save(ending).await;
        }
    }

    /// Flushes the disk tier.
    pub async fn close(&self) {
        self.cache.close().await;
    }

    /// Tells the trace and the prefetcher of a read or a client's listing. `reader` is the event's name, on the
    /// client's terms.
    ///
    /// A read is reported as soon as its version is known, so that prefetches travel beside its own bytes. The read
    /// can still fail after that. If its object changes, the read starts over and is reported again.
    pub(super) fn report(&self, reader: &NameRef, event: &Event) {
        let Some(prefetcher) = self.prefetcher_for(reader) else {
            return;
        };
        let is_replayed = match &self.tracer {
            Some(tracer) => tracer.observe(reader, event),
            None => false,
        };
        prefetcher.observe(reader, event, is_replayed);
    }

    /// Another cache that asks this one predicts for itself.
    pub(super) fn prefetcher_for(&self, reader: &NameRef) -> Option<&Arc<Prefetcher>> {
        self.prefetcher.as_ref().filter(|_| reader.asker() == Asker::Client)
    }

    /// Sends a request to its store, around the cache.
    pub async fn relay(&self, request: Request) -> Result<Response, Error> {
        let upstream = &self.routes.find(&request.name)?.origin.upstream;
        upstream.send(request).await.map_err(|failure| failure.error)
    }

    /// Takes memory for an answer that streams an object's bytes, until its body ends.
    pub(super) async fn admit_relayed(
        &self,
        response: Response,
        caller: Option<&Arc<Caller>>,
    ) -> Result<Response, Error> {
        // The connection takes a whole body at once, and itself pays for what its client leaves unread.
        if !matches!(response.body(), Body::Streaming(_)) {
            return Ok(response);
        }
        let length = header(response.headers(), CONTENT_LENGTH).and_then(|length| length.parse().ok());
        let lease = self.cache.admit(length.unwrap_or(RELAYED).min(RELAYED), caller).await?;
        Ok(response.map(|body| Body::new(holding(body, lease))))
    }

    /// For what the cache sends on behalf of this request.
    pub(super) fn requester(&self, request: &Request, terms: Terms) -> Result<Requester, Error> {
        self.requester_for(&request.name, terms, request.caller.clone())
    }

    pub(super) fn requester_for(
        &self,
        name: &Name,
        terms: Terms,
        caller: Option<Arc<Caller>>,
    ) -> Result<Requester, Error> {
        Ok(Requester::new(
            &self.cache,
            &self.routes.find(name)?.origin,
            terms,
            caller,
        ))
    }
}
