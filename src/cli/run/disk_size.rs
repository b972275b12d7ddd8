//! All runs share one disk tier, so the size that one of them gives it concerns the data of the others.

use std::time::Duration;

use bytesize::ByteSize;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::cache::DiskTier;
use crate::config::Disk;
use crate::server::with_stored_sizes;

/// A disk that hangs must not keep a job from starting.
const DISK_TIMEOUT: Duration = Duration::from_secs(1);

/// The size that the last run gave the tier, if it is larger than that of `disk`. A run that names no size keeps it, so
/// that a quick `ls` does not evict a training set.
pub async fn last_if_larger(disk: Option<&Disk>) -> Option<u64> {
    on_disk(disk?, |disk| {
        let last = with_stored_sizes(disk)?.capacity;
        (last > disk.capacity).then_some(last)
    })
    .await
}

pub async fn notice_of_shrinking(disk: Option<&Disk>) -> Option<String> {
    on_disk(disk?, |disk| {
        // A run that finds the tier in use leaves its size alone.
        let bytes = DiskTier::measure(disk)
            .ok()
            .filter(|bytes| *bytes > disk.capacity && !DiskTier::is_in_use(disk))?;
        Some(format!(
            "The cache that all your runs share held {}, and this run cuts it to {} (--disk, or cache.disk). To give \
             one job a small cache of its own, add --disk-path.",
            ByteSize(bytes),
            ByteSize(disk.capacity)
        ))
    })
    .await
}

async fn on_disk<T: Send + 'static>(disk: &Disk, work: fn(&Disk) -> Option<T>) -> Option<T> {
    let disk = disk.clone();
    timeout(DISK_TIMEOUT, spawn_blocking(move || work(&disk)))
        .await
        .ok()?
        .ok()?
}
