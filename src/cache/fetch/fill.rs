//! A flight fetches a run of adjacent blocks, and publishes each as it arrives.
//!
//! It is a task of its own with no leader, so a reader that leaves cancels nothing that others share.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::time::Instant;

use super::lookup;
use crate::cache::PinnedVersion;
use crate::cache::base::budget::Lease;
use crate::cache::base::buffers;
use crate::cache::base::span::{self, BLOCK, Span};
use crate::cache::blocks::block::{Block, Lost, Pending, Progress, Source, Stage};
use crate::cache::fetch::origin::Bytestream;
use crate::cache::tiers::memory::PATIENCE;
use crate::s3::Error;
use crate::upstream::backoff;

/// A connection's buffer, beside the block being filled.
const CONNECTION: u64 = 128 << 10;
/// How often a broken body is resumed for one block.
const RESUMES: u32 = 3;
/// With no room and no reader for this long, a flight gives its connection up.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const ROOM_POLL: Duration = Duration::from_millis(20);

/// The memory that a flight of this many bytes needs for itself.
pub fn weight(bytes: u64) -> u64 {
    bytes.min(BLOCK) + bytes.min(CONNECTION)
}

pub enum FillBudget {
    /// A reader wants these bytes. The lease covers the flight itself; blocks find room as they come.
    Read(#[expect(dead_code, reason = "held until the flight ends")] Arc<Lease>),
    /// The lease covers the flight and all of its blocks.
    Guess(Lease),
}

pub struct Fill {
    object: PinnedVersion,
    blocks: VecDeque<Arc<Pending>>,
    progress: Arc<Progress>,
    fare: FillBudget,
    stream: Option<Bytestream>,
    /// Taken from `stream`, and not yet in a block. It starts at `stream.span.start`.
    piece: Bytes,
    /// Who is asked first for the next body: the one after the last that broke.
    first_turn: usize,
    ending: Lost,
    launched: Instant,
}

impl Fill {
    /// Claims the first gap of `span`; `None` if there is none.
    pub fn claim(object: &PinnedVersion, span: &Span, fare: FillBudget) -> Option<Self> {
        // Held while claiming, since a look-up chooses its bytes under this lock.
        let state = object.handle.entry.state.read();
        Self::new(
            object,
            lookup::unpromised(&state, span, object.size()).first()?,
            fare,
            None,
        )
    }

    /// Claims what is missing of `span`, from a body that is open already.
    pub fn adopt(object: &PinnedVersion, span: &Span, stream: Bytestream, fare: FillBudget) -> Option<Self> {
        Self::new(object, &span::overlap(span, &stream.span), fare, Some(stream))
    }

    fn new(object: &PinnedVersion, span: &Span, fare: FillBudget, stream: Option<Bytestream>) -> Option<Self> {
        let progress = Progress::new();
        let blocks = VecDeque::from(object.content().claim(span, stream.is_none(), &progress));
        let (object, piece, ending, launched) = (object.clone(), Bytes::new(), Lost::Dropped, Instant::now());
        let has_blocks = !blocks.is_empty();
        has_blocks.then(|| Self {
            object,
            blocks,
            progress,
            fare,
            stream,
            piece,
            first_turn: 0,
            ending,
            launched,
        })
    }

    /// From its first block to its last.
    pub fn span(&self) -> Span {
        self.blocks
            .front()
            .zip(self.blocks.back())
            .map_or(0..0, |(first, last)| first.span.start..last.span.end)
    }

    pub fn launch(self) -> Arc<Progress> {
        let progress = self.progress.clone();
        tokio::spawn(self.run());
        progress
    }

    pub async fn run(mut self) {
        self.fly().await.unwrap_or_else(|why| self.give_up(why));
    }

    fn give_up(&mut self, why: Lost) {
        tracing::debug!(name = ?self.object.name(), ?why, "a fetch ended early");
        if matches!(why, Lost::Changed) {
            self.object.outdate();
        }
        self.ending = why;
    }

    async fn fly(&mut self) -> Result<(), Lost> {
        if self.stream.is_none() {
            self.stream = Some(self.object.fetch(&self.span(), 0).await?);
        }
        self.progress.state.send_replace(Stage::Answered);
        while let Some(pending) = self.blocks.front().cloned() {
            let ahead = self.find_room(&pending.span).await?;
            let data = self.download(&pending.span).await?;
            self.land(&pending, data, ahead);
            // Between blocks, so that the disk holds back no bytes that have arrived.
            if let Some(disk) = self.object.tiers().disk.as_ref().filter(|_| !self.blocks.is_empty()) {
                disk.let_writer_catch_up().await;
            }
        }
        // Seeing the body's end frees its connection for the next request.
        if let Some(mut stream) = self.stream.take().filter(|stream| stream.span.is_empty()) {
            let _ = stream.body.next_piece().await;
        }
        Ok(())
    }

    /// Room to hold a block until its reader comes. Without it the flight pauses, and the upstream with it, unless a
    /// reader is waiting: an admitted reader never waits for memory.
    async fn find_room(&mut self, block: &Span) -> Result<Option<Lease>, Lost> {
        if let FillBudget::Guess(lease) = &mut self.fare {
            return Ok(lease.split(span::length(block)));
        }
        let mut demand = self.progress.demand.subscribe();
        let (memory, bytes) = (&self.object.tiers().memory, span::length(block));
        for _ in 0..LONGEST_PAUSE.div_duration_f32(ROOM_POLL) as u32 {
            // A flight that has had to wait is far ahead of its reader, so its blocks are worth no more than others'.
            let is_new = self.launched.elapsed() < PATIENCE / 2;
            let lease = if is_new {
                memory.lease_ahead(bytes)
            } else {
                memory.budget.try_ahead(bytes)
            };
            if lease.is_some() || *demand.borrow_and_update() > block.start {
                return Ok(lease);
            }
            let _ = tokio::time::timeout(ROOM_POLL, demand.changed()).await;
        }
        Err(Lost::Dropped)
    }

    async fn download(&mut self, block: &Span) -> Result<Vec<u8>, Lost> {
        let (mut data, mut resumes) = (buffers::with_capacity(span::length(block) as usize), 0);
        loop {
            let offset = block.start + data.len() as u64;
            if offset == block.end {
                return Ok(data);
            }
            let rest = offset..self.span().end;
            let stream = match &mut self.stream {
                Some(stream) => stream,
                none => none.insert(self.object.fetch(&rest, self.first_turn).await?),
            };
            if self.piece.is_empty() || stream.span.is_empty() {
                let broke = match stream.body.next_piece().await {
                    Ok(Some(piece)) if !stream.span.is_empty() => {
                        self.piece = piece;
                        continue;
                    }
                    Ok(_) => Error::unavailable("The upstream's body ended early."),
                    Err(error) => error,
                };
                self.first_turn = stream.turn + 1;
                (self.stream, self.piece, resumes) = (None, Bytes::new(), resumes + 1);
                if resumes > RESUMES {
                    return Err(Lost::Failed(broke));
                }
                tokio::time::sleep(backoff(resumes)).await;
                continue;
            }
            // Bytes before `offset` are there already, or come from a store that ignores `Range`.
            let is_wanted = stream.span.start == offset;
            let until = if is_wanted { block.end } else { offset }.min(stream.span.end);
            let count = (until - stream.span.start).min(self.piece.len() as u64) as usize;
            if is_wanted {
                data.extend_from_slice(&self.piece[..count]);
            }
            self.piece.advance(count);
            stream.span.start += count as u64;
        }
    }

    fn land(&mut self, pending: &Pending, data: Vec<u8>, ahead: Option<Lease>) {
        let (tiers, content) = (self.object.tiers(), self.object.content());
        let (is_ahead, is_prefetch) = (ahead.is_some(), matches!(self.fare, FillBudget::Guess(_)));
        let source = if is_prefetch { Source::Memory } else { Source::Upstream };
        let block = Arc::new(Block::new(
            pending.span.start,
            data,
            source,
            ahead,
            &tiers.memory.budget,
        ));
        if is_prefetch {
            block.guessed.store(block.data.len() as u32, Relaxed);
            tiers.guessed.inc_by(block.data.len() as u64);
        }
        // Before either tier can judge it: by the time its reader comes, it may have been evicted.
        if self.object.handle.is_prized {
            block.usage.prize(tiers.memory.clock.now());
        }
        tiers.persist(content, &block);
        content.fulfil(pending, &block);
        self.blocks.pop_front();
        tiers.memory.keep(content, &block, is_ahead);
        self.progress.state.send_replace(Stage::Answered);
    }
}

/// However a flight ends, its unkept promises are withdrawn and its readers woken.
impl Drop for Fill {
    fn drop(&mut self) {
        if !self.blocks.is_empty() {
            self.blocks
                .iter()
                .for_each(|pending| self.object.content().vacate(&pending.span));
            self.progress.state.send_replace(Stage::Lost(self.ending.clone()));
        }
    }
}
