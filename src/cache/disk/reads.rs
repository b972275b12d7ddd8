//! Three ways to read a block: from the page cache at once, through it on a thread, and around it on a thread.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::faults::Fault;
use super::format::Record;
use super::index::{Found, within_block};
use super::staging::Buffers;
use super::{Disk, Shared};
use crate::cache::base::address::ContentId;

/// Any upstream is quicker than this.
pub const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// While a read hangs, no other is tried for this long.
const REST: Duration = Duration::from_secs(30);
/// Enough to keep an NVMe disk busy, and the most threads that a hanging disk can hold.
const CONCURRENT_READS: usize = 32;

pub struct Reads {
    permits: Arc<Semaphore>,
    /// Reads that timed out and have not returned.
    hanging: Arc<AtomicUsize>,
    /// Until when no read is tried while one hangs, in the clock's seconds.
    rest_until: AtomicU64,
    can_read_cached: AtomicBool,
    can_read_direct: AtomicBool,
    buffers: Buffers,
}

impl Reads {
    pub fn new() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(CONCURRENT_READS)),
            hanging: Arc::default(),
            rest_until: AtomicU64::new(0),
            can_read_cached: AtomicBool::new(true),
            can_read_direct: AtomicBool::new(true),
            buffers: Buffers::default(),
        }
    }
}

impl Disk {
    /// Reads a span of one block if that needs no wait for the disk. After `None`, try [`Self::read`].
    pub fn read_cached(&self, id: ContentId, span: Range<u64>) -> Option<Vec<u8>> {
        let Shared {
            index,
            folder,
            data_files,
            ..
        } = &*self.shared;
        let data = match index.find(id, &span)? {
            Found::Queued(data) => data.to_vec(),
            Found::InSegment(..) if !self.reads.can_read_cached.load(Relaxed) => return None,
            Found::InSegment(segment, record) => {
                let files = data_files.load();
                let file = files.get(&segment)?;
                let read = record.read(within_block(record.key, &span), |slices, at| {
                    folder.read_cached_at(file, slices, at)
                });
                if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
                    self.reads.can_read_cached.store(false, Relaxed);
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
                let file = self.shared.data_files.load().get(&segment)?.clone();
                let ahead = self.shared.extents(id, soon);
                let read_at = move |Shared { folder, .. }: &Shared, space: &mut [u8], position| {
                    ahead
                        .into_iter()
                        .for_each(|(file, extent)| folder.load_ahead(&file, extent));
                    folder.read_at(&file, &mut [IoSliceMut::new(space)], position)
                };
                let read = self.read_on_thread(record, &span, read_at).await?;
                read.inspect_err(|error| self.shared.give_up(segment, record, error))
                    .ok()?
            }
        };
        Some(self.served(id, span.start, data))
    }

    /// Whether the page cache is known to lack the block that holds `span`, and can be gone around.
    pub fn is_cold(&self, id: ContentId, span: &Range<u64>) -> bool {
        let Shared {
            index,
            folder,
            data_files,
            ..
        } = &*self.shared;
        let Some(Found::InSegment(segment, record)) = index.find(id, span) else {
            return false;
        };
        let probe = |file| folder.read_cached_at(file, &mut [IoSliceMut::new(&mut [0])], record.middle());
        let would_block = |file| probe(file).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.reads.can_read_cached.load(Relaxed)
            && self.reads.can_read_direct.load(Relaxed)
            && data_files
                .load()
                .get(&segment)
                .map(Arc::as_ref)
                .is_some_and(would_block)
    }

    /// Reads spans of one block each, all at once and around the page cache, which takes more CPU to fill than the rest
    /// of a hit. One page of the first is left there, so that it is not cold if it is soon read again.
    pub async fn read_cold(&self, id: ContentId, spans: &[Range<u64>]) -> Vec<Option<Vec<u8>>> {
        let read = async |(position, span): (usize, &Range<u64>)| {
            let error = match self.read_direct(id, span, position == 0).await? {
                Ok(data) => return Some(self.served(id, span.start, data)),
                Err(error) => error,
            };
            if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) {
                self.reads.can_read_direct.store(false, Relaxed);
            }
            // The usual way reports a fault, if it is one.
            self.read(id, span.clone(), Vec::new()).await
        };
        join_all(spans.iter().enumerate().map(read)).await
    }

    /// `None` if the block is gone, or the disk too slow.
    pub(super) async fn read_direct(
        &self,
        id: ContentId,
        span: &Range<u64>,
        leaves_a_page: bool,
    ) -> Option<io::Result<Vec<u8>>> {
        let (segment, record) = match self.shared.index.find(id, span)? {
            Found::Queued(data) => return Some(Ok(data.to_vec())),
            Found::InSegment(segment, record) => (segment, record),
        };
        let read_at = move |Shared { folder, data_files, .. }: &Shared, space: &mut [u8], position| {
            if let Some(file) = data_files.load().get(&segment).filter(|_| leaves_a_page) {
                folder.load_ahead(file, record.middle()..record.middle() + 1);
            }
            folder.read_direct_at(segment, space, position)
        };
        self.read_on_thread(record, span, read_at).await
    }

    /// `None` if the disk is too slow.
    async fn read_on_thread(
        &self,
        record: Record,
        span: &Range<u64>,
        read_at: impl FnOnce(&Shared, &mut [u8], u64) -> io::Result<usize> + Send + 'static,
    ) -> Option<io::Result<Vec<u8>>> {
        let (wanted, permit) = (within_block(record.key, span), self.permit().await?);
        let (buffer, extent) = (self.reads.buffers.take(), record.extent(&wanted));
        let fill = move |shared: &Shared| buffer.fill(extent, |space, position| read_at(shared, space, position));
        Some(self.in_time(permit, fill).await?.and_then(|buffer| {
            let data = record.extract(wanted, buffer.bytes());
            self.reads.buffers.give_back(buffer);
            data.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "a block is cut short or fails its checksum"))
        }))
    }

    async fn permit(&self) -> Option<OwnedSemaphorePermit> {
        if self.is_resting() {
            return None;
        }
        // A disk that is merely busy frees its permits soon. If it hangs, those who hold them say so.
        let permit = timeout(READ_TIMEOUT, self.reads.permits.clone().acquire_owned())
            .await
            .ok()?
            .ok()?;
        (!self.is_resting()).then_some(permit)
    }

    async fn in_time<T: Send + 'static>(
        &self,
        permit: OwnedSemaphorePermit,
        read: impl FnOnce(&Shared) -> T + Send + 'static,
    ) -> Option<T> {
        let shared = self.shared.clone();
        let mut read = spawn_blocking(move || {
            let _held_until_the_disk_answers = permit;
            read(&shared)
        });
        if let Ok(joined) = timeout(READ_TIMEOUT, &mut read).await {
            return joined.ok();
        }
        self.shared
            .faults
            .report(Fault::Timeout, format_args!("a read took more than {READ_TIMEOUT:?}"));
        self.reads
            .rest_until
            .store(u64::from(self.shared.clock.seconds()) + REST.as_secs(), Relaxed);
        let hanging = self.reads.hanging.clone();
        hanging.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            _ = read.await;
            hanging.fetch_sub(1, Relaxed);
        });
        None
    }

    pub(super) fn is_resting(&self) -> bool {
        match self.reads.hanging.load(Relaxed) {
            0 => false,
            CONCURRENT_READS.. => true,
            _ => u64::from(self.shared.clock.seconds()) < self.reads.rest_until.load(Relaxed),
        }
    }

    fn served(&self, id: ContentId, offset: u64, data: Vec<u8>) -> Vec<u8> {
        self.shared
            .index
            .touch(id, offset, data.len() as u32, self.shared.clock.now());
        data
    }
}

impl Shared {
    /// Blocks. A block that cannot be read leaves the index.
    pub(super) fn read(&self, segment: u32, record: Record, wanted: Range<usize>) -> Option<Vec<u8>> {
        let file = self.data_files.load().get(&segment)?.clone();
        let read = record.read(wanted, |slices, position| self.folder.read_at(&file, slices, position));
        read.inspect_err(|error| self.give_up(segment, record, error)).ok()
    }

    fn give_up(&self, segment: u32, record: Record, error: &io::Error) {
        self.index.remove(record.key, segment);
        self.faults
            .report(Fault::of(error), format_args!("segment {segment:08x}: {error}"));
    }

    /// Where `spans` are stored. Blocks that lie side by side in a file share an extent.
    fn extents(&self, id: ContentId, spans: Vec<Range<u64>>) -> Vec<(Arc<File>, Range<u64>)> {
        let mut extents = Vec::<(u32, Range<u64>)>::new();
        for span in spans.into_iter().flat_map(|span| self.index.spans(id, span)) {
            let Some(Found::InSegment(segment, record)) = self.index.find(id, &span) else {
                continue;
            };
            let extent = record.extent(&within_block(record.key, &span));
            match extents.last_mut() {
                Some((same, last)) if *same == segment && last.end == extent.start => last.end = extent.end,
                _ => extents.push((segment, extent)),
            }
        }
        let files = self.data_files.load();
        extents
            .into_iter()
            .filter_map(|(segment, extent)| Some((files.get(&segment)?.clone(), extent)))
            .collect()
    }
}
