//! The disk tier: a log of blocks in segment files, with its index in memory. `docs/disk.md` describes it.
//!
//! Nothing here fails a request or waits for the disk without a limit. Whatever goes wrong is a miss.

mod eviction;
mod faults;
mod folder;
mod format;
mod index;
mod queue;
mod segments;
#[cfg(test)]
mod tests;
mod writer;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use async_trait::async_trait;
use bytes::Bytes;
use foldhash::HashMap;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use self::faults::{Fault, Faults};
use self::folder::Folder;
use self::format::{Key, Record};
use self::index::{Found, Index, within_block};
use self::queue::Queue;
use self::writer::Writer;
use super::address::{Addresses, ContentId, Keeper, Scheme};
use super::policy::Clock;
use crate::config;
use crate::metrics::Metrics;

/// How long a start waits for the state file. After that the tier starts empty, when the disk answers.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a start waits for the index. The rest is loaded while requests are served.
const LOAD_TIMEOUT: Duration = Duration::from_secs(3);
/// Any upstream is quicker than this.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// While a read hangs, no other is tried for this long.
const REST: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 60 } else { 5 });
const CATCH_UP: Duration = Duration::from_millis(3);
/// Enough to keep an NVMe disk busy, and the most threads that a hanging disk can hold.
const CONCURRENT_READS: usize = 64;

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
    read_permits: Arc<Semaphore>,
    /// Reads that timed out and have not returned.
    hanging_reads: Arc<AtomicUsize>,
    /// Until when no read is tried while one hangs, in the clock's seconds.
    rest_until: AtomicU64,
    can_read_cached: AtomicBool,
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
            read_permits: Arc::new(Semaphore::new(CONCURRENT_READS)),
            hanging_reads: Arc::default(),
            rest_until: AtomicU64::new(0),
            can_read_cached: AtomicBool::new(true),
        };
        let ((tell_attached, attached), (tell_loaded, loaded)) = (sync_channel(0), sync_channel(1));
        let writer = Writer::new(shared.clone(), *capacity);
        let thread = std::thread::Builder::new().name("disk-writer".into());
        thread.spawn(|| writer.run(tell_attached, tell_loaded)).context("cannot start the disk tier's thread")?;
        let path = path.display();
        match answer(attached, patience).await {
            Ok(()) => _ = answer(loaded, LOAD_TIMEOUT).await,
            Err(error) if error.kind() == ErrorKind::TimedOut => shared.faults.report(Fault::Timeout, error),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("cache.disk_path: another process is using {path}; give each its own folder")
            }
            Err(error) => bail!("cache.disk_path: cannot use {path} as a folder: {error}"),
        }
        let scheme = shared.scheme.get_or_init(|| Arc::new(ArcSwap::from_pointee(Scheme::new()))).clone();
        Ok((disk, Addresses::kept(scheme, shared)))
    }

    /// The stored bytes inside `within`, in order, with one span for each block.
    pub fn spans(&self, id: ContentId, within: Range<u64>) -> Vec<Range<u64>> {
        if self.is_resting() { Vec::new() } else { self.shared.index.spans(id, within) }
    }

    /// Whether any version of the name holds the byte `at`, or any byte.
    pub fn has_name(&self, name: u64, at: Option<u64>) -> bool {
        !self.is_resting() && self.shared.index.has_name(name, at)
    }

    /// Reads a span of one block if that needs no wait for the disk. After `None`, try [`Self::read`].
    pub fn read_cached(&self, id: ContentId, span: Range<u64>) -> Option<Vec<u8>> {
        let Shared { index, folder, data_files, .. } = &*self.shared;
        let data = match index.find(id, &span)? {
            Found::Queued(data) => data.to_vec(),
            Found::InSegment(..) if !self.can_read_cached.load(Relaxed) => return None,
            Found::InSegment(segment, record) => {
                let files = data_files.load();
                let file = files.get(&segment)?;
                let read =
                    record.read(within_block(record.key, &span), |slices, at| folder.read_cached_at(file, slices, at));
                if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
                    self.can_read_cached.store(false, Relaxed);
                }
                read.ok()?
            }
        };
        Some(self.served(id, span.start, data))
    }

    /// Reads a span of one block. `None` is a miss. The kernel loads `soon` meanwhile, for [`Self::read_cached`].
    pub async fn read(&self, id: ContentId, span: Range<u64>, soon: Vec<Range<u64>>) -> Option<Vec<u8>> {
        let data = match self.shared.index.find(id, &span)? {
            Found::Queued(data) => data.to_vec(),
            Found::InSegment(segment, record) => {
                self.read_in_time(segment, record, within_block(record.key, &span), soon).await?
            }
        };
        Some(self.served(id, span.start, data))
    }

    /// Queues a block, which can be read at once, or drops it if the disk is behind. It must not cross a multiple of
    /// 256 KiB in its object. A prized one is kept before those that were read earlier, even if it is here already.
    pub fn write(&self, id: ContentId, offset: u64, data: Bytes, is_prized: bool) {
        let Shared { index, queue, faults, clock, .. } = &*self.shared;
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

    /// Lets a bulk load go at the disk's pace, with room for all that it has in flight.
    pub async fn wait_for_room(&self) {
        _ = timeout(WRITE_TIMEOUT, self.shared.queue.room(queue::MAX_BYTES / 8)).await;
    }

    /// Pauses a fetch while the queue is nearly full. That is enough for a writer that only lacks a core, and leaves a
    /// connection most of its speed if the disk is slow.
    pub async fn let_writer_catch_up(&self) {
        const NEARLY_FULL: usize = queue::MAX_BYTES / 4 * 3;
        if self.shared.queue.bytes() > NEARLY_FULL {
            _ = timeout(CATCH_UP, self.shared.queue.room(NEARLY_FULL)).await;
        }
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

    async fn read_in_time(
        &self,
        segment: u32,
        record: Record,
        wanted: Range<usize>,
        soon: Vec<Range<u64>>,
    ) -> Option<Vec<u8>> {
        if self.is_resting() {
            return None;
        }
        // A disk that is merely busy frees its permits soon. If it hangs, those who hold them say so.
        let permit = timeout(READ_TIMEOUT, self.read_permits.clone().acquire_owned()).await.ok()?.ok()?;
        if self.is_resting() {
            return None;
        }
        let shared = self.shared.clone();
        let mut read = spawn_blocking(move || {
            let _held_until_the_disk_answers = permit;
            shared.load_ahead(record.key.id, soon);
            shared.read(segment, record, wanted)
        });
        if let Ok(joined) = timeout(READ_TIMEOUT, &mut read).await {
            return joined.ok()?;
        }
        self.shared.faults.report(Fault::Timeout, format_args!("a read took more than {READ_TIMEOUT:?}"));
        self.rest_until.store(u64::from(self.shared.clock.seconds()) + REST.as_secs(), Relaxed);
        let hanging = self.hanging_reads.clone();
        hanging.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            _ = read.await;
            hanging.fetch_sub(1, Relaxed);
        });
        None
    }

    fn is_resting(&self) -> bool {
        match self.hanging_reads.load(Relaxed) {
            0 => false,
            CONCURRENT_READS.. => true,
            _ => u64::from(self.shared.clock.seconds()) < self.rest_until.load(Relaxed),
        }
    }

    fn served(&self, id: ContentId, offset: u64, data: Vec<u8>) -> Vec<u8> {
        self.shared.index.touch(id, offset, data.len() as u32, self.shared.clock.now());
        data
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shared.queue.close();
    }
}

impl Shared {
    /// Blocks. A block that cannot be read leaves the index.
    fn read(&self, segment: u32, record: Record, wanted: Range<usize>) -> Option<Vec<u8>> {
        let file = self.data_files.load().get(&segment)?.clone();
        let read = record.read(wanted, |slices, position| self.folder.read_at(&file, slices, position));
        read.inspect_err(|error| {
            self.index.remove(record.key, segment);
            self.faults.report(Fault::of(error), format_args!("segment {segment:08x}: {error}"));
        })
        .ok()
    }

    /// Blocks only to queue the reads. Blocks that lie side by side in a file take one.
    fn load_ahead(&self, id: ContentId, spans: Vec<Range<u64>>) {
        let mut extents = Vec::<(u32, Range<u64>)>::new();
        for span in spans.into_iter().flat_map(|span| self.index.spans(id, span)) {
            let Some(Found::InSegment(segment, record)) = self.index.find(id, &span) else { continue };
            let extent = record.extent(&within_block(record.key, &span));
            match extents.last_mut() {
                Some((same, last)) if *same == segment && last.end == extent.start => last.end = extent.end,
                _ => extents.push((segment, extent)),
            }
        }
        let files = self.data_files.load_full();
        for (segment, extent) in extents {
            files.get(&segment).inspect(|file| self.folder.load_ahead(file, extent));
        }
    }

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
    spawn_blocking(move || from.recv_timeout(patience)).await?.map_err(|error| match error {
        RecvTimeoutError::Timeout => io::Error::new(ErrorKind::TimedOut, format!("no answer within {patience:?}")),
        RecvTimeoutError::Disconnected => io::Error::other("the disk tier is closed or far behind"),
    })?
}
