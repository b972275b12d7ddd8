//! What is the same for every store. From the outside in: mount, resume, retry and hedge, metering.

mod hedge;
mod metered;
pub mod mount;
mod probe;
mod resume;
mod retry;
#[cfg(test)]
mod scripted;

use std::sync::Arc;

pub use self::metered::PROBE;
use super::Upstream;
use crate::metrics::Metrics;

/// Puts all layers but the mount in front of a store.
pub fn with_layers(store: Arc<dyn Upstream>, name: &str, metrics: &Metrics) -> Arc<dyn Upstream> {
    let sent_again = |kind| metrics.upstream_retries.with_label_values(&[name, kind]);
    let metered = Arc::new(metered::Metered::new(store, name, metrics));
    let retrying = Arc::new(retry::Retrying::new(metered, sent_again("retry"), sent_again("hedge")));
    Arc::new(resume::Resuming::new(retrying, sent_again("retry")))
}
