//! From an upstream's settings to its store, behind all the layers.

use std::sync::Arc;

use anyhow::Context;

use super::layers::{mount, with_layers};
use super::{Upstream, bridge, s3};
use crate::config::{self, Store};
use crate::metrics::Metrics;

/// Builds an upstream with all its layers. Nothing is sent until it is asked.
pub async fn connect(settings: &config::Upstream, metrics: &Metrics) -> anyhow::Result<Arc<dyn Upstream>> {
    connect_with(settings, None, metrics).await
}

/// An S3 store that uses the AWS credential chain takes its keys from `chain`, if given, and fetches none of its own.
pub async fn connect_with(
    settings: &config::Upstream,
    chain: Option<Arc<s3::Renewing>>,
    metrics: &Metrics,
) -> anyhow::Result<Arc<dyn Upstream>> {
    let store = open(settings, chain)
        .await
        .with_context(|| format!("upstreams.{}", settings.name))?;
    Ok(mount::wrap(with_layers(store, &settings.name, metrics), settings))
}

/// It has no layers. The store is there to fall back on, so the cache itself decides when to ask again or give up.
pub fn connect_shared_cache(settings: &config::Upstream) -> anyhow::Result<Arc<dyn Upstream>> {
    Ok(Arc::new(s3::Client::new(settings, None).context("shared_cache")?))
}

async fn open(settings: &config::Upstream, chain: Option<Arc<s3::Renewing>>) -> anyhow::Result<Arc<dyn Upstream>> {
    match settings.store {
        Store::S3 => Ok(Arc::new(s3::Client::new(settings, chain)?)),
        _ => bridge::open(settings).await,
    }
}
