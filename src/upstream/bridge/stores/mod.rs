//! The stores behind the bridge.

pub mod cloud;
pub mod file;
pub mod memory;

use std::sync::Arc;

use super::store::Store;
use crate::config;

pub fn open(settings: &config::Upstream) -> anyhow::Result<Arc<dyn Store>> {
    let only_bucket = settings.real_bucket.as_deref().or(settings.bucket.as_deref());
    Ok(match &settings.store {
        config::Store::Memory => Arc::new(memory::Memory::new(only_bucket)),
        config::Store::File(root) => Arc::new(file::Files::new(root, only_bucket)?),
        config::Store::Gcs => Arc::new(cloud::Cloud::new(cloud::Gcs::new(settings)?, &settings.prefix)),
        config::Store::Azure => Arc::new(cloud::Cloud::new(cloud::Azure::new(settings)?, &settings.prefix)),
        config::Store::S3 => anyhow::bail!("S3 needs no bridge"),
    })
}
