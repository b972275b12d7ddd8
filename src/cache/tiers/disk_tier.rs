//! An open disk tier, which several caches of one process may lie over.

use std::sync::Arc;

use crate::cache::base::address::Addresses;
use crate::cache::disk::Disk;
use crate::config;
use crate::metrics::Metrics;

#[derive(Clone)]
pub struct DiskTier {
    pub(in crate::cache) disk: Arc<Disk>,
    pub(super) addresses: Addresses,
}

impl DiskTier {
    pub async fn open(settings: &config::Disk, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        let (disk, addresses) = Disk::open(settings, metrics).await?;
        let disk = Arc::new(disk);
        Ok(Self { disk, addresses })
    }

    /// Whether another process has one of the directories open. This blocks until the disk answers.
    pub fn is_in_use(settings: &config::Disk) -> bool {
        Disk::is_in_use(settings)
    }

    /// What the tier's files take up. This blocks until the disk answers.
    pub fn measure(settings: &config::Disk) -> std::io::Result<u64> {
        Disk::measure(settings)
    }

    /// Gives up every `BUCKET/KEY` that starts with `prefix`. A cache over the tier still has its own bytes in memory.
    pub async fn purge(&self, prefix: &str) -> std::io::Result<()> {
        self.addresses.purge(prefix);
        self.disk.save().await
    }

    /// Writes what is queued, and gives up the directories.
    pub async fn close(&self) {
        self.disk.close().await;
    }
}
