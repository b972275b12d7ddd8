//! What each operation means: which upstream it goes to, and what the cache does about it.

mod buckets;
mod busiest;
mod list;
#[cfg(test)]
mod model;
mod outcome;
mod prefetch;
mod read;
mod route;
mod write;

use std::sync::Arc;

use crate::cache::{Answer, Cache, Lease, LookupOptions, Reader, Terms};
use crate::config::Config;
use crate::metrics::Metrics;
use crate::s3::{ByteRange, Error, Name, Operation, Request, Response};
use crate::upstream::Upstream;

pub use list::Lister;
pub use outcome::Outcome;

use self::busiest::Busiest;
use self::prefetch::Prefetcher;
use self::route::Routes;

pub struct Proxy {
    routes: Routes,
    cache: Arc<Cache>,
    prefetcher: Option<Arc<Prefetcher>>,
    /// The largest upload that is kept for later reads.
    write_through: u64,
    busiest: Busiest,
    metrics: Arc<Metrics>,
}

impl Proxy {
    /// `upstreams` are those of `config.upstreams`, in the same order.
    pub async fn new(
        config: &Config,
        upstreams: Vec<Arc<dyn Upstream>>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            routes: Routes::new(&config.upstreams, &upstreams, &metrics),
            cache: Cache::open(config, metrics.clone()).await?,
            prefetcher: config.prefetch.enabled.then(Arc::default),
            write_through: write::through::limit(config),
            busiest: Busiest::default(),
            metrics,
        }))
    }

    /// Answers an authorised request. Object reads have an outcome.
    pub async fn handle(self: &Arc<Self>, request: Request) -> (Response, Option<Outcome>) {
        if !matches!(request.operation, Operation::GetObject | Operation::HeadObject) {
            return (
                Box::pin(self.dispatch(request))
                    .await
                    .unwrap_or_else(Error::into_response),
                None,
            );
        }
        let (mut response, outcome) = self
            .read(request)
            .await
            .unwrap_or_else(|error| (error.into_response(), Outcome::Miss));
        outcome.label(&mut response);
        (response, Some(outcome))
    }

    async fn dispatch(self: &Arc<Self>, request: Request) -> Result<Response, Error> {
        match request.operation {
            Operation::ListObjects | Operation::ListObjectsV2 | Operation::ListObjectVersions => {
                self.list(request, Lister::Client).await
            }
            Operation::ListBuckets => self.list_buckets(request).await,
            Operation::DeleteObjects => self.write(request).await,
            Operation::UploadPartCopy => self.send_write(request).await.map_err(|failure| failure.error),
            operation if operation.changes_object() => self.write(request).await,
            _ => self.relay(request).await,
        }
    }

    async fn relay(&self, request: Request) -> Result<Response, Error> {
        self.routes
            .find(&request.name)?
            .origin
            .upstream
            .send(request)
            .await
            .map_err(|failure| failure.error)
    }

    /// Takes new rules and ages. Upstreams and sizes stay as they were at the start.
    pub fn reload(&self, config: &Config) {
        self.cache.reload(config);
    }

    /// Room for a request's own buffers; `None` if the proxy is full.
    pub fn lease(&self, bytes: u64) -> Option<Lease> {
        self.cache.lease(bytes)
    }

    /// Forgets every `BUCKET/KEY` that starts with `prefix`.
    pub async fn purge(&self, prefix: &str) -> Result<(), Error> {
        let stored = self.cache.purge(prefix).await;
        stored.map_err(|error| Error::internal(format!("The purge holds now, but may not after a restart: {error}.")))
    }

    /// Loads a whole object, and gives its size. One that may not be cached counts as empty.
    pub async fn warm(&self, name: Name) -> Result<u64, Error> {
        let handle = self
            .cache
            .handle(&self.routes.find(&name)?.origin, &name, Terms::default())
            .prized();
        let (limits, _) = handle.limits();
        if !limits.cache {
            return Ok(0);
        }
        let want = LookupOptions {
            max_age: limits.range_max_age,
            range: Some(ByteRange::From(0)),
            ..LookupOptions::default()
        };
        let found = match handle.find(want).await {
            Ok(found) => found,
            Err(Answer::Refused(reply)) => return Err(Error::from_reply(reply.status(), reply.body())),
            Err(Answer::Failed(error)) => return Err(error),
            Err(Answer::NoRoom) => return Err(Error::slow_down()),
            Err(_) => return Ok(0),
        };
        let size = found.object.size();
        Reader::admit(found.object, 0..size, found.brought)
            .await?
            .load()
            .await
            .map(|()| size)
    }

    /// Brings the gauges up to date, before metrics are gathered.
    pub fn update_gauges(&self) {
        self.cache.update_gauges();
    }

    /// The folders that served most, with an estimate of their bytes.
    pub fn busiest_prefixes(&self) -> Vec<(String, u64)> {
        self.busiest.top()
    }

    /// Flushes the disk tier.
    pub async fn close(&self) {
        self.cache.close().await;
    }
}
