//! Three ways to read a block: from the page cache at once, through it on a thread, and around it on a thread.
//!
//! On a system without `RWF_NOWAIT` or `O_DIRECT`, all reads go through the page cache.
//!
//! Threads do the reading, because io_uring took no less CPU when both were measured with fio.

use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::breaker::{Breaker, CONCURRENT_READS};
use super::format::{Chunks, Location};
use super::index::{Found, within_block};
use super::shared::Shared;
use super::staging::{Buffers, Staged};
use super::threads::Threads;
use crate::cache::base::address::ContentId;
use crate::cache::base::span::Span;

/// The most blocks that one call reads. Five cover any 1 MiB, aligned or not. Longer reads were no faster, and take
/// more memory for each reader.
pub const MERGED_BLOCKS: usize = 5;
/// What a read of several blocks takes of [`CONCURRENT_READS`].
const MERGED_PERMITS: u32 = 4;

/// The buffers for single and for merged reads. At most 9 MiB and 15 MiB of them are kept spare.
static BUFFERS: Buffers = Buffers::new(1, CONCURRENT_READS as usize);
static MERGED_BUFFERS: Buffers = Buffers::new(MERGED_BLOCKS, 12);

/// A span of one block in a segment.
#[derive(Clone)]
pub struct Piece {
    pub span: Span,
    segment: u32,
    location: Location,
}

impl Piece {
    fn extent(&self) -> Range<u64> {
        self.location.extent(&within_block(self.location.key, &self.span))
    }

    pub fn is_followed_by(&self, next: &Self) -> bool {
        self.segment == next.segment && self.extent().end == next.extent().start
    }
}

/// What pieces that lie side by side take of their file.
fn extent_of(adjacent: &[Piece]) -> Range<u64> {
    adjacent[0].extent().start..adjacent[adjacent.len() - 1].extent().end
}

/// The memory that a read of these adjacent pieces takes.
pub fn memory_for(adjacent: &[Piece]) -> u64 {
    cost_of(adjacent).0.size as u64
}

/// The pool of buffers that a read of these adjacent pieces uses, and how many of the breaker's permits it takes.
fn cost_of(adjacent: &[Piece]) -> (&'static Buffers, u32) {
    match adjacent.len() {
        1 => (&BUFFERS, 1),
        _ => (&MERGED_BUFFERS, MERGED_PERMITS),
    }
}

/// The reads of one drive's log.
pub struct Reads {
    shared: Arc<Shared>,
    pub breaker: Arc<Breaker>,
    pub threads: Threads,
    can_read_cached: AtomicBool,
    can_read_direct: AtomicBool,
}

impl Reads {
    pub fn new(shared: Arc<Shared>, threads: Threads, drives: usize) -> Self {
        Self {
            breaker: Breaker::new(shared.faults.clone(), drives),
            shared,
            threads,
            can_read_cached: AtomicBool::new(true),
            can_read_direct: AtomicBool::new(true),
        }
    }

    /// The stored bytes inside `within`, in order, with one span for each block.
    pub fn spans(&self, id: ContentId, within: Span) -> Vec<Span> {
        if self.breaker.is_open() {
            return Vec::new();
        }
        self.shared.index.spans(id, within)
    }

    /// `None` unless one block in a segment holds all of `span`.
    pub fn piece(&self, id: ContentId, span: Span) -> Option<Piece> {
        match self.shared.index.find(id, &span)? {
            Found::InSegment(segment, location) => Some(Piece {
                span,
                segment,
                location,
            }),
            Found::Queued(_) => None,
        }
    }

    /// Reads the start of `rest`, up to its block's end at most, if that needs no wait for the disk.
    pub fn read_cached(&self, id: ContentId, rest: &Span) -> Option<Chunks> {
        let (span, found) = self.shared.index.find_start(id, rest)?;
        let chunks = match found {
            Found::Queued(data) => Chunks {
                start: span.start,
                data: data.to_vec().into(),
            },
            Found::InSegment(..) if !self.can_read_cached.load(Relaxed) => return None,
            Found::InSegment(segment, location) => {
                let files = self.shared.data_files.load();
                let file = files.get(&segment)?;
                let read = location.read(within_block(location.key, &span), |slices, position| {
                    self.shared.directory.read_cached_at(file, slices, position)
                });
                if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
                    self.can_read_cached.store(false, Relaxed);
                }
                read.ok()?
            }
        };
        self.count_hit(id, &chunks);
        Some(chunks)
    }

    /// Reads through the page cache, and reports a fault. The kernel loads `soon` meanwhile, for [`Self::read_cached`].
    pub async fn read(&self, piece: &Piece, soon: Vec<Piece>) -> Option<Chunks> {
        let file = self.shared.data_file(piece.segment)?;
        let read_at = move |shared: &Shared, space: &mut [u8], position| {
            for adjacent in soon.chunk_by(Piece::is_followed_by) {
                if let Some(file) = shared.data_file(adjacent[0].segment) {
                    shared.directory.load_ahead(&file, extent_of(adjacent));
                }
            }
            shared.directory.read_at(&file, &mut [IoSliceMut::new(space)], position)
        };
        let staged = self.stage(std::slice::from_ref(piece), read_at).await?;
        staged
            .and_then(|staged| self.check(piece, &staged))
            .inspect_err(|error| self.shared.give_up(piece.segment, piece.location, error))
            .ok()
    }

    /// Whether the page cache is known to lack the piece's block, and can be gone around.
    pub fn is_cold(&self, piece: &Piece) -> bool {
        if !self.can_read_cached.load(Relaxed) || !self.can_read_direct.load(Relaxed) {
            return false;
        }
        let files = self.shared.data_files.load();
        let Some(file) = files.get(&piece.segment) else {
            return false;
        };
        let directory = &self.shared.directory;
        let probe = directory.read_cached_at(file, &mut [IoSliceMut::new(&mut [0])], piece.location.middle());
        probe.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Reads pieces that lie side by side around the page cache. `None` if the disk is too slow. With `leaves_marker`,
    /// the page cache gets the one page that [`Self::is_cold`] looks for.
    pub async fn read_direct(&self, adjacent: &[Piece], leaves_marker: bool) -> Option<io::Result<Staged>> {
        let segment = adjacent[0].segment;
        let marker = adjacent[0].location.middle();
        let read_at = move |shared: &Shared, space: &mut [u8], position| {
            if leaves_marker && let Some(file) = shared.data_file(segment) {
                shared.directory.load_ahead(&file, marker..marker + 1);
            }
            shared.directory.read_direct_at(segment, space, position)
        };
        Some(self.stage(adjacent, read_at).await?.inspect_err(|error| {
            if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) {
                self.can_read_direct.store(false, Relaxed);
            }
        }))
    }

    /// Copies a piece out of the bytes that were read, if it passes its checksums.
    pub fn check(&self, piece: &Piece, staged: &Staged) -> io::Result<Chunks> {
        let Piece { span, location, .. } = piece;
        let chunks = location.read(within_block(location.key, span), |slices, position| {
            staged.read_at(slices, position)
        })?;
        self.count_hit(location.key.id, &chunks);
        Ok(chunks)
    }

    /// Reads pieces that lie side by side, on a thread. `None` if the disk is too slow.
    async fn stage(
        &self,
        adjacent: &[Piece],
        read_at: impl FnOnce(&Shared, &mut [u8], u64) -> io::Result<usize> + Send + 'static,
    ) -> Option<io::Result<Staged>> {
        let (buffers, permits) = cost_of(adjacent);
        let start = |permit| {
            let shared = self.shared.clone();
            let buffer = buffers.take();
            let extent = extent_of(adjacent);
            self.threads.run(move || {
                let _held_until_the_disk_answers = permit;
                buffer.fill(extent, |space, position| read_at(&shared, space, position))
            })
        };
        self.breaker.run(permits, start).await
    }

    fn count_hit(&self, id: ContentId, chunks: &Chunks) {
        let shared = &self.shared;
        let length = chunks.data.as_ref().len();
        shared.index.touch(id, chunks.start, length as u32, shared.clock.now());
    }
}
