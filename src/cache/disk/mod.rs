//! The disk tier: a log of blocks in segment files, with its index in memory. `docs/disk.md` describes it.
//!
//! Nothing here fails a request or waits for the disk without a limit. Whatever goes wrong is a miss.

mod eviction;
mod faults;
mod folder;
mod format;
mod index;
mod queue;
mod reads;
mod segments;
mod staging;
#[cfg(test)]
mod tests;
mod writer;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use async_trait::async_trait;
use bytes::Bytes;
use foldhash::HashMap;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use self::faults::{Fault, Faults};
use self::folder::Folder;
use self::format::Key;
use self::index::Index;
use self::queue::Queue;
use self::reads::Reads;
use self::writer::Writer;
use super::base::address::{Addresses, ContentId, Keeper, Scheme};
use super::policy::Clock;
use crate::config;
use crate::metrics::Metrics;

/// How long a start waits for the state file. After that the tier starts empty, when the disk answers.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a start waits for the index. The rest is loaded while requests are served.
const LOAD_TIMEOUT: Duration = Duration::from_secs(3);
const WRITE_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 60 } else { 5 });
/// How long fetches go at the writer's pace once it falls behind: enough for a burst, or a hiccup of the filesystem.
const CATCH_UP: Duration = Duration::from_secs(1);
/// The most that a block waits after that, which leaves a connection most of its speed if the disk is slow.
const SHORT_PAUSE: Duration = Duration::from_millis(3);

/// What readers and the writer thread both use.
struct Shared {
    folder: Folder,
    index: Index,
    queue: Queue,
    faults: Faults,
    clock: Clock,
    /// Set from the state file, or anew if that cannot be read in time.
    scheme: OnceLock<Arc<ArcSwap<Scheme>>>,
    data_files: ArcSwap<HashMap<u32, Arc<File>>>,
    allocated: AtomicU64,
}

pub struct Disk {
    shared: Arc<Shared>,
    capacity: u64,
    reads: Reads,
}

impl Disk {
    /// Fails if the path cannot be a folder or another process owns it. A faulty disk is no reason.
    pub async fn open(config: &config::Disk, metrics: Arc<Metrics>) -> anyhow::Result<(Self, Addresses)> {
        Self::open_folder(Folder::new(&config.path), config, &metrics, ATTACH_TIMEOUT).await
    }

    async fn open_folder(
        folder: Folder,
        config::Disk { path, capacity }: &config::Disk,
        metrics: &Metrics,
        patience: Duration,
    ) -> anyhow::Result<(Self, Addresses)> {
        let shared = Arc::new(Shared {
            folder,
            index: Index::new(),
            queue: Queue::default(),
            faults: Faults::new(path.clone(), metrics),
            clock: Clock::new(*capacity),
            scheme: OnceLock::new(),
            data_files: ArcSwap::default(),
            allocated: AtomicU64::new(0),
        });
        let disk = Self {
            shared: shared.clone(),
            capacity: *capacity,
            reads: Reads::new(),
        };
        let ((tell_attached, attached), (tell_loaded, loaded)) = (sync_channel(0), sync_channel(1));
        let writer = Writer::new(shared.clone(), *capacity);
        let thread = std::thread::Builder::new().name("disk-writer".into());
        thread
            .spawn(|| writer.run(tell_attached, tell_loaded))
            .context("cannot start the disk tier's thread")?;
        let path = path.display();
        match answer(attached, patience).await {
            Ok(()) => _ = answer(loaded, LOAD_TIMEOUT).await,
            Err(error) if error.kind() == ErrorKind::TimedOut => shared.faults.report(Fault::Timeout, error),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("cache.disk_path: another process is using {path}; give each its own folder")
            }
            Err(error) => bail!("cache.disk_path: cannot use {path} as a folder: {error}"),
        }
        let scheme = shared
            .scheme
            .get_or_init(|| Arc::new(ArcSwap::from_pointee(Scheme::new())))
            .clone();
        Ok((disk, Addresses::kept(scheme, shared)))
    }

    /// The stored bytes inside `within`, in order, with one span for each block.
    pub fn spans(&self, id: ContentId, within: Range<u64>) -> Vec<Range<u64>> {
        if self.is_resting() {
            Vec::new()
        } else {
            self.shared.index.spans(id, within)
        }
    }

    /// Whether any version of the name holds the byte `at`, or any byte.
    pub fn has_name(&self, name: u64, at: Option<u64>) -> bool {
        !self.is_resting() && self.shared.index.has_name(name, at)
    }

    /// Queues a block, which can be read at once, or drops it if the disk is behind. It must not cross a multiple of
    /// 256 KiB in its object. A prized one is kept before those that were read earlier, even if it is here already.
    pub fn write(&self, id: ContentId, offset: u64, data: Bytes, is_prized: bool) {
        let Shared {
            index,
            queue,
            faults,
            clock,
            ..
        } = &*self.shared;
        let (key, mut dropped) = (Key { id, offset }, 0);
        if !key.fits(data.len() as u64) {
            return faults.count_dropped(data.len());
        }
        index.enqueue(key, data, clock.now(), is_prized, |key, length| {
            dropped = if queue.push(key, length) { 0 } else { length };
            dropped == 0
        });
        if dropped > 0 {
            faults.count_dropped(dropped);
        }
        if queue.is_stalled() {
            faults.report(Fault::Timeout, "a write has not returned");
        }
    }

    /// Lets a bulk load go at the disk's pace.
    pub async fn wait_for_room(&self) {
        _ = timeout(WRITE_TIMEOUT, self.shared.queue.room(queue::NEARLY_EMPTY)).await;
    }

    /// Pauses a fetch while the queue is nearly full.
    pub async fn let_writer_catch_up(&self) {
        let Some(behind) = self.shared.queue.behind_for() else {
            return;
        };
        _ = timeout(
            CATCH_UP.saturating_sub(behind).max(SHORT_PAUSE),
            self.shared.queue.room(queue::NEARLY_FULL),
        )
        .await;
    }

    /// Notes that the block at `offset` was read from memory.
    pub fn touch(&self, id: ContentId, offset: u64) {
        self.shared.index.touch(id, offset, u32::MAX, self.shared.clock.now());
    }

    /// Gives up the name's versions but `keep`, so that their space is taken back first.
    pub fn forget_name(&self, name: u64, keep: Option<ContentId>) {
        self.shared.index.forget_name(name, keep);
    }

    /// What the files take up, and what is on its way to them.
    pub fn bytes(&self) -> u64 {
        (self.shared.allocated.load(Relaxed) + self.shared.queue.bytes() as u64).min(self.capacity)
    }

    /// Writes what is queued, and gives up the folder.
    pub async fn close(&self) {
        let closed = self.shared.queue.close();
        if let Err(error) = answer(closed, WRITE_TIMEOUT).await
            && error.kind() == ErrorKind::TimedOut
        {
            self.shared.faults.report(Fault::Timeout, error);
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shared.queue.close();
    }
}

impl Shared {
    /// Only the writer calls this.
    fn publish(&self, segment: u32, file: Option<Arc<File>>) {
        let mut files = HashMap::clone(&self.data_files.load());
        match file {
            Some(file) => files.insert(segment, file),
            None => files.remove(&segment),
        };
        self.data_files.store(Arc::new(files));
    }
}

#[async_trait]
impl Keeper for Shared {
    async fn save(&self) -> io::Result<()> {
        answer(self.queue.ask_to_save(), WRITE_TIMEOUT).await
    }
}

/// Waits for the writer by the real clock, on which it runs.
async fn answer(from: Receiver<io::Result<()>>, patience: Duration) -> io::Result<()> {
    spawn_blocking(move || from.recv_timeout(patience))
        .await?
        .map_err(|error| match error {
            RecvTimeoutError::Timeout => io::Error::new(ErrorKind::TimedOut, format!("no answer within {patience:?}")),
            RecvTimeoutError::Disconnected => io::Error::other("the disk tier is closed or far behind"),
        })?
}
