//! Where the objects live. Every store, and every layer before one, answers S3 requests through one trait.

mod health;
mod hedge;
mod metered;
mod outline;
mod resume;
mod retry;
mod s3;
#[cfg(test)]
mod scripted;
mod via;

pub mod bridge;
#[cfg(test)]
pub mod conformance;
mod mount;
pub mod patience;

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;

use crate::config::{self, Store};
use crate::metrics::Metrics;
use crate::s3::{Error, Request, Response};
pub use health::{Health, HealthReport, HealthStatus, LastError};
pub use retry::backoff;
pub use s3::shed_endpoint_variable;
pub use via::is_own_request;

/// Builds an upstream with all its layers. Nothing is sent until it is asked.
pub async fn connect(settings: &config::Upstream, metrics: &Metrics) -> anyhow::Result<Arc<dyn Upstream>> {
    let store = open(settings)
        .await
        .with_context(|| format!("upstreams.{}", settings.name))?;
    Ok(mount::wrap(with_layers(store, &settings.name, metrics), settings))
}

async fn open(settings: &config::Upstream) -> anyhow::Result<Arc<dyn Upstream>> {
    match settings.store {
        Store::S3 => Ok(Arc::new(s3::Client::new(settings)?)),
        _ => bridge::open(settings).await,
    }
}

/// Puts retries, hedging and metering before a store.
pub fn with_layers(store: Arc<dyn Upstream>, name: &str, metrics: &Metrics) -> Arc<dyn Upstream> {
    let sent_again = |kind| metrics.upstream_retries.with_label_values(&[name, kind]);
    let metered = Arc::new(metered::Metered::new(store, name, metrics));
    let hedged = Arc::new(hedge::Hedged::new(metered, sent_again("hedge")));
    Arc::new(retry::Retrying::new(hedged, sent_again("retry")))
}

#[async_trait]
pub trait Upstream: Send + Sync {
    /// Answers as S3 would: a refusal is `Ok`, with its status and XML. A write is never sent twice.
    ///
    /// The future may be dropped at any time, and a body that cannot be finished ends in an error.
    async fn send(&self, request: Request) -> Result<Response, Failure>;

    /// `None` for a store without its layers. A layer passes on that of its store.
    fn health(&self) -> Option<&Health> {
        None
    }

    /// Whether the store has just said SlowDown, so that nothing should be sent that no client waits for.
    fn is_throttled(&self) -> bool {
        self.health().is_some_and(Health::is_throttled)
    }

    /// Names the proxy's own credentials for this store, and holds no secret. `None` until they have been fetched.
    fn principal(&self) -> Option<String> {
        Some(String::new())
    }
}

/// There is no answer from the store.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub struct Failure {
    /// What to tell the client. If the request's own body failed, this is that body's error.
    pub error: Error,
    /// The store may have the whole request, so a write may have landed, or may still.
    pub may_land: bool,
}

impl Failure {
    pub fn unknown_outcome(error: Error) -> Self {
        Self { error, may_land: true }
    }
}

/// The store cannot have acted on the request.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, may_land: false }
    }
}
