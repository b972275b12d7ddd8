//! From an upstream's settings to its store, behind all the layers.

use std::sync::Arc;

use anyhow::Context;

use super::layers::{mount, with_layers};
use super::{Upstream, bridge, s3};
use crate::config::{self, Store};
use crate::metrics::Metrics;

/// Builds an upstream with all its layers. Nothing is sent until it is asked.
pub async fn connect(settings: &config::Upstream, metrics: &Metrics) -> anyhow::Result<Arc<dyn Upstream>> {
    let store = open(settings)
        .await
        .with_context(|| format!("upstreams.{}", settings.name))?;
    Ok(mount::wrap(with_layers(store, &settings.name, metrics), settings))
}

async fn open(settings: &config::Upstream) -> anyhow::Result<Arc<dyn Upstream>> {
    match settings.store {
        Store::S3 => Ok(Arc::new(s3::Client::new(settings).await?)),
        _ => bridge::open(settings).await,
    }
}
