//! Three ways to read a block: from the page cache at once, through it on a thread, and around it on a thread.
//!
//! A long read that the page cache lacks goes around it with `O_DIRECT`, because filling the page cache costs more CPU
//! than the rest of a hit. It leaves one page there as a marker. A read that finds the marker goes through the page
//! cache, so data that is read again settles in spare RAM. Without `RWF_NOWAIT` or `O_DIRECT`, all reads go through it.

use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;

use super::breaker::{Breaker, CONCURRENT_READS};
use super::format::{BLOCK, Chunks, Location};
use super::index::{Found, within_block};
use super::shared::Shared;
use super::staging::Buffers;
use crate::cache::base::address::ContentId;
use crate::cache::base::span::{self, Span};

/// How far the kernel loads ahead of a long read. A disk takes a queue of several reads to reach its speed.
const READ_AHEAD: u64 = 8 * BLOCK;
/// The most blocks that are read around the page cache at once. More gained nothing.
const DIRECT_BLOCKS: usize = 5;
/// What a read of several blocks takes of [`CONCURRENT_READS`], which bounds the large buffers in use.
const MERGED_PERMITS: u32 = 4;

/// 9 MiB and 10 MiB at most.
static BUFFERS: Buffers = Buffers::new(1, CONCURRENT_READS as usize);
static MERGED_BUFFERS: Buffers = Buffers::new(DIRECT_BLOCKS, (CONCURRENT_READS / MERGED_PERMITS) as usize);

/// What the disk has learned about one reader.
#[derive(Default)]
pub struct ReadPattern {
    /// The page cache held part of a block, so this data is read again and again, and is worth a place there.
    is_rereading: bool,
}

pub enum DiskRead<Lease> {
    /// The disk does not have the byte, or the caller does.
    Absent,
    /// This span has to be fetched, although a disk that is merely too busy goes on listing it.
    Failed(Span),
    /// The page cache had it.
    Cached(Chunks),
    Hit {
        start: u64,
        data: Vec<u8>,
        /// Later blocks that were read with it, each with its start.
        ahead: Vec<(u64, Vec<u8>, Lease)>,
    },
}

/// A span of one block in a segment.
#[derive(Clone)]
struct Piece {
    segment: u32,
    location: Location,
    /// Counted from the block's start.
    wanted: Range<usize>,
}

impl Piece {
    fn new(segment: u32, location: Location, span: &Span) -> Self {
        Self {
            segment,
            location,
            wanted: within_block(location.key, span),
        }
    }

    fn extent(&self) -> Range<u64> {
        self.location.extent(&self.wanted)
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        self.segment == next.segment && self.extent().end == next.extent().start
    }
}

/// What pieces that lie side by side take of their file.
fn extent_of(run: &[Piece]) -> Range<u64> {
    run[0].extent().start..run[run.len() - 1].extent().end
}

/// The reads of one drive's log.
pub struct Reads {
    shared: Arc<Shared>,
    pub breaker: Breaker,
    can_read_cached: AtomicBool,
    can_read_direct: AtomicBool,
}

impl Reads {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            breaker: Breaker::new(),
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

    /// Reads the block with the first byte of `rest`, in whichever way is cheapest.
    pub async fn read_next<Lease>(
        &self,
        id: ContentId,
        size: u64,
        rest: &Span,
        pattern: &mut ReadPattern,
        missing: impl Fn(&Span) -> Vec<Span>,
        lease: impl Fn(u64) -> Option<Lease>,
    ) -> DiskRead<Lease> {
        let offset = rest.start;
        let next = |reach: u64| span::widen(&(offset..rest.end.min(offset / BLOCK * BLOCK + reach)), size);
        let stored_and_missing = |within: &Span| {
            let gaps = missing(within).into_iter();
            Vec::from_iter(gaps.flat_map(|gap| self.spans(id, gap)))
        };
        let in_block = stored_and_missing(&next(BLOCK));
        let Some(span) = in_block.into_iter().find(|span| span.contains(&offset)) else {
            return DiskRead::Absent;
        };
        let window = next(READ_AHEAD);
        let mut ahead = Vec::new();
        let data = if span::length(&window) >= BLOCK && !pattern.is_rereading && self.is_cold(id, &span) {
            let mut spans = vec![span.clone()];
            let mut leases = Vec::new();
            for later in stored_and_missing(&(span.end..window.end))
                .into_iter()
                .take(DIRECT_BLOCKS - 1)
            {
                let Some(lease) = lease(span::length(&later)) else {
                    break;
                };
                leases.push(lease);
                spans.push(later);
            }
            let mut blocks = self.read_cold(id, &spans).await.into_iter();
            let first = blocks.next().flatten();
            for ((later, lease), data) in spans[1..].iter().zip(leases).zip(blocks) {
                ahead.extend(data.map(|data| (later.start, data, lease)));
            }
            first
        } else if let Some(chunks) = self.read_cached(id, &span) {
            return DiskRead::Cached(chunks);
        } else {
            pattern.is_rereading = true;
            self.read(id, &span, &stored_and_missing(&window)).await
        };
        match data {
            Some(data) => DiskRead::Hit {
                start: span.start,
                data,
                ahead,
            },
            None => DiskRead::Failed(span),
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
        self.count_hit(id, span.start, chunks.data.as_ref());
        Some(chunks)
    }

    /// Reads a span of one block. The kernel loads the spans of `soon` meanwhile, for [`Self::read_cached`].
    pub async fn read(&self, id: ContentId, span: &Span, soon: &[Span]) -> Option<Vec<u8>> {
        let data = match self.shared.index.find(id, span)? {
            Found::Queued(data) => data.to_vec(),
            Found::InSegment(segment, location) => {
                let file = self.shared.data_file(segment)?;
                let ahead = self.pieces(id, soon);
                let read_at = move |shared: &Shared, space: &mut [u8], position| {
                    for run in ahead.chunk_by(Piece::is_followed_by) {
                        if let Some(file) = shared.data_file(run[0].segment) {
                            shared.directory.load_ahead(&file, extent_of(run));
                        }
                    }
                    shared.directory.read_at(&file, &mut [IoSliceMut::new(space)], position)
                };
                let read = self.read_run(&[Piece::new(segment, location, span)], read_at).await?;
                let damaged = || io::Error::new(ErrorKind::InvalidData, "a block is cut short or fails its checksum");
                read.and_then(|mut blocks| blocks.pop().flatten().ok_or_else(damaged))
                    .inspect_err(|error| self.shared.give_up(segment, location, error))
                    .ok()?
            }
        };
        self.count_hit(id, span.start, &data);
        Some(data)
    }

    /// Whether the page cache is known to lack the block that holds `span`, and can be gone around.
    pub fn is_cold(&self, id: ContentId, span: &Span) -> bool {
        if !self.can_read_cached.load(Relaxed) || !self.can_read_direct.load(Relaxed) {
            return false;
        }
        let Some(Found::InSegment(segment, location)) = self.shared.index.find(id, span) else {
            return false;
        };
        let files = self.shared.data_files.load();
        let Some(file) = files.get(&segment) else { return false };
        let directory = &self.shared.directory;
        let probe = directory.read_cached_at(file, &mut [IoSliceMut::new(&mut [0])], location.middle());
        probe.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Reads spans of one block each, all at once and around the page cache.
    pub async fn read_cold(&self, id: ContentId, spans: &[Span]) -> Vec<Option<Vec<u8>>> {
        let Some(mut direct) = self.read_direct(id, spans).await else {
            return vec![None; spans.len()];
        };
        let mut blocks = Vec::with_capacity(spans.len());
        for span in spans {
            blocks.push(match direct.iter().position(|(start, _)| *start == span.start) {
                Some(position) => Some(direct.swap_remove(position).1),
                // The usual way finds a block that is queued, and reports a fault.
                None => self.read(id, span, &[]).await,
            });
        }
        blocks
    }

    /// The blocks that could be read, each with its start; `None` if the disk is too slow. Those that lie side by side
    /// in a file take one thread and one call.
    pub async fn read_direct(&self, id: ContentId, spans: &[Span]) -> Option<Vec<(u64, Vec<u8>)>> {
        let pieces = self.pieces(id, spans);
        let runs = Vec::from_iter(
            pieces
                .chunk_by(Piece::is_followed_by)
                .flat_map(|run| run.chunks(DIRECT_BLOCKS)),
        );
        let mut marker = pieces.first().map(|first| first.location.middle());
        let mut reads = Vec::with_capacity(runs.len());
        for run in &runs {
            let segment = run[0].segment;
            let marker = marker.take();
            reads.push(self.read_run(run, move |shared, space, position| {
                if let Some((marker, file)) = marker.zip(shared.data_file(segment)) {
                    shared.directory.load_ahead(&file, marker..marker + 1);
                }
                shared.directory.read_direct_at(segment, space, position)
            }));
        }
        let mut found = Vec::with_capacity(pieces.len());
        for (run, read) in runs.iter().zip(join_all(reads).await) {
            match read? {
                Ok(blocks) => {
                    for (piece, data) in run.iter().zip(blocks) {
                        let start = piece.location.key.offset + piece.wanted.start as u64;
                        found.extend(data.map(|data| (start, data)));
                    }
                }
                Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                    self.can_read_direct.store(false, Relaxed);
                }
                Err(_) => {}
            }
        }
        for (start, data) in &found {
            self.count_hit(id, *start, data);
        }
        Some(found)
    }

    /// Reads pieces that lie side by side, on a thread. `None` for all if the disk is too slow, and for a damaged one.
    async fn read_run(
        &self,
        run: &[Piece],
        read_at: impl FnOnce(&Shared, &mut [u8], u64) -> io::Result<usize> + Send + 'static,
    ) -> Option<io::Result<Vec<Option<Vec<u8>>>>> {
        let (buffers, permits) = match run.len() {
            1 => (&BUFFERS, 1),
            _ => (&MERGED_BUFFERS, MERGED_PERMITS),
        };
        let extent = extent_of(run);
        let start = |permit| {
            let shared = self.shared.clone();
            let buffer = buffers.take();
            let extent = extent.clone();
            spawn_blocking(move || {
                let _held_until_the_disk_answers = permit;
                buffer.fill(extent, |space, position| read_at(&shared, space, position))
            })
        };
        let filled = self.breaker.run(&self.shared.faults, permits, start).await?.ok()?;
        Some(filled.map(|buffer| {
            let extract = |piece: &Piece| {
                let stored = buffer.bytes().get((piece.extent().start - extent.start) as usize..)?;
                piece.location.extract(piece.wanted.clone(), stored)
            };
            let blocks = run.iter().map(extract).collect();
            buffers.give_back(buffer);
            blocks
        }))
    }

    /// Those of `spans` that are in segments.
    fn pieces(&self, id: ContentId, spans: &[Span]) -> Vec<Piece> {
        let locate = |span: &Span| match self.shared.index.find(id, span)? {
            Found::InSegment(segment, location) => Some(Piece::new(segment, location, span)),
            Found::Queued(_) => None,
        };
        spans.iter().filter_map(locate).collect()
    }

    fn count_hit(&self, id: ContentId, offset: u64, data: &[u8]) {
        let shared = &self.shared;
        shared.index.touch(id, offset, data.len() as u32, shared.clock.now());
        shared.block_hit_bytes.fetch_add(data.len() as u64, Relaxed);
    }
}
