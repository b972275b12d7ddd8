//! A *fill* downloads missing blocks of one version, and publishes each block to readers as soon as it is complete.
//!
//! The aim is that each byte is fetched once, however many readers want it, and that no reader's slowness or departure
//! holds up another. So a fill belongs to no reader: it is a task of its own, and readers only register an `Interest`.
//!
//! 1. It *claims* its blocks, by marking their slots in the version's `BlockMap` as coming. A reader who finds such a
//!    slot waits for it, and sends no request.
//! 2. It gets a body: a lookup's ([`Fill::adopt`]), or that of a GET with `If-Match` ([`Fill::claim`]). If there is a
//!    shared cache, that is asked before the store.
//! 3. For each block, it finds memory, downloads the bytes and publishes them. `download.rs` resumes a body that
//!    breaks, and `write_batch.rs` copies the blocks to the disk.
//! 4. If it ends early, it withdraws its remaining claims and tells the waiting readers why, with a `FillError`.
//!
//! A fill that is ahead of its readers needs spare memory for each block. Without any, it stops reading its body, and
//! TCP pauses the store. A block that a reader is waiting for needs none, since that reader was admitted with room for
//! it. A fill that has been paused for ten seconds gives up. It also stops when its last reader has left, unless it is
//! a prefetch or nearly done.
//!
//! For example, reader A wants the first 2 MiB of a known version, and nothing is cached:
//!
//! | At | What happens |
//! |---|---|
//! | 0 ms | A's fill claims eight blocks of 256 KiB, and sends `Range: bytes=0-2097151` with `If-Match`. |
//! | 10 ms | Reader B wants the second MiB. It finds those four blocks claimed, and registers its interest. |
//! | 30 ms | The answer has the right ETag. A's response can begin, and a block is published every 3 ms. |
//! | 36 ms | A hangs up after two blocks. The fill goes on, because B is still interested. |
//! | 40 ms | The body breaks at 800 KiB. After a pause, the fill asks for `bytes=819200-2097151`. |
//!
//! Had that request got a 412, the fill would have dropped the version from the catalog, and B would have got
//! `FillError::Changed`. Had B left at 36 ms too, the fill would have closed its connection with six blocks unread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;
use tokio::time::{Instant, sleep};

use super::download::{Download, Progress, Start};
use super::pinned::PinnedVersion;
use super::tuning::{CONNECTION_MEMORY, LONGEST_PAUSE, URGENT_FOR, WORTH_FINISHING};
use super::write_batch::WriteBatch;
use crate::cache::base::budget::{Lease, Priority};
use crate::cache::base::buffers;
use crate::cache::base::span::{self, BLOCK, Span};
use crate::cache::blocks::block::{Block, Owner, Source};
use crate::cache::blocks::pending::{Demand, FillError, FillStatus, Interest, Pending, Stage};

/// The memory that a fill of this many bytes needs for itself: the block being filled, and its connection's buffer.
pub fn weight(bytes: u64) -> u64 {
    bytes.min(BLOCK) + bytes.min(CONNECTION_MEMORY)
}

pub struct FillBudget {
    /// `ReadAhead` if a reader wants these bytes, or else `Prefetch`.
    pub priority: Priority,
    /// Covers the fill's [`weight`]. It is only held, so that the memory is released when the fill ends.
    pub _own: Arc<Lease>,
    /// Covers all of the fill's blocks in advance. Without it, the fill finds memory for one block at a time.
    pub blocks: Option<Lease>,
}

impl FillBudget {
    pub fn for_reader(own: Arc<Lease>) -> Self {
        Self {
            priority: Priority::ReadAhead,
            _own: own,
            blocks: None,
        }
    }
}

pub struct Fill {
    object: PinnedVersion,
    /// The blocks that are claimed and not yet published, in order. Cached spans may lie between them.
    claimed: VecDeque<Arc<Pending>>,
    /// What the fill and its readers see of each other.
    status: Arc<FillStatus>,
    budget: FillBudget,
    download: Download,
    /// What the readers of the remaining blocks are told when the fill is dropped.
    ending: FillError,
    launched: Instant,
}

impl Fill {
    /// Claims missing blocks of `span`, for a request of the fill's own. `None` if others have claimed them all.
    pub fn claim(object: &PinnedVersion, span: &Span, budget: FillBudget) -> Option<Self> {
        // A lookup chooses its bytes under the name's lock. Holding that lock keeps the two from choosing the same.
        let state = object.handle.entry.read();
        Self::new(
            object,
            state.not_in_lookups(span, object.size()).first()?,
            budget,
            Start::Request,
        )
    }

    /// Claims the missing blocks of `span`, which a lookup was to bring. `None` if none is missing.
    pub fn adopt(object: &PinnedVersion, span: &Span, start: Start, budget: FillBudget) -> Option<Self> {
        let span = match &start {
            Start::Body(stream) => span::overlap(span, &stream.span),
            Start::Early(_) | Start::Request => span.clone(),
        };
        Self::new(object, &span, budget, start)
    }

    fn new(object: &PinnedVersion, span: &Span, budget: FillBudget, start: Start) -> Option<Self> {
        let status = FillStatus::new(budget.priority);
        // An open body brings all of `span` anyway, and a prefetch reads across cached bytes on purpose. A reader's
        // fill takes only the first gap, so that it downloads nothing twice.
        let takes_every_gap = !matches!(start, Start::Request) || status.is_prefetch;
        let most_gaps = if takes_every_gap { usize::MAX } else { 1 };
        let claimed = VecDeque::from(object.blocks().claim(span, most_gaps, &status));
        if claimed.is_empty() {
            return None;
        }
        Some(Self {
            object: object.clone(),
            claimed,
            download: Download::new(object.clone(), status.is_prefetch, start),
            status,
            budget,
            ending: FillError::Abandoned,
            launched: Instant::now(),
        })
    }

    /// From the first block that is still to come to the last.
    pub fn span(&self) -> Span {
        let ends = self.claimed.front().zip(self.claimed.back());
        ends.map_or(0..0, |(first, last)| first.span.start..last.span.end)
    }

    /// Starts the fill's task. The caller holds the result for as long as it wants the bytes.
    pub fn launch(self) -> Interest {
        let interest = Interest::new(&self.status);
        tokio::spawn(self.fetch_or_give_up());
        interest
    }

    async fn fetch_or_give_up(mut self) {
        let mut unwritten = WriteBatch::new(self.object.clone());
        let Err(why) = self.fetch_all(&mut unwritten).await else {
            return;
        };
        tracing::debug!(name = ?self.object.name(), ?why, "a fill ended early");
        self.tell_catalog(&why);
        self.ending = why;
        // Dropping the fill wakes its readers. That comes first, so that they do not wait for the disk.
        drop(self);
        unwritten.flush().await;
    }

    async fn fetch_all(&mut self, unwritten: &mut WriteBatch) -> Result<(), FillError> {
        self.download.connect(&self.span()).await?;
        self.status.stage.send_replace(Stage::Answered);
        while let Some(pending) = self.claimed.front().cloned() {
            if self.stops_without_readers() && self.status.demand.borrow().readers == 0 {
                return Err(FillError::Abandoned);
            }
            let owner = self.find_memory(&pending.span, unwritten).await?;
            let data = self.download_block(&pending.span, unwritten).await?;
            self.publish(&pending, data, owner, unwritten);
            unwritten.pace(self.claimed.len()).await;
        }
        self.download.close().await;
        Ok(())
    }

    fn stops_without_readers(&self) -> bool {
        !self.status.is_prefetch && span::length(&self.span()) > WORTH_FINISHING
    }

    /// Decides whose memory holds `block` until it is read: a lease of its own (`Owner::ReadAhead`), or the room of
    /// a reader who is waiting for it (`Owner::Maker`). The fill pauses here until it has one or the other.
    async fn find_memory(&mut self, block: &Span, unwritten: &mut WriteBatch) -> Result<Owner, FillError> {
        let bytes = span::length(block);
        if let Some(lease) = self.budget.blocks.as_mut().and_then(|blocks| blocks.split(bytes)) {
            return Ok(Owner::ReadAhead(lease));
        }
        let priority = if self.launched.elapsed() < URGENT_FOR {
            self.budget.priority
        } else {
            Priority::Prefetch
        };
        let admission = &self.object.tiers().admission;
        if !unwritten.is_empty() {
            if let Some(lease) = admission.try_lease(priority, bytes) {
                return Ok(Owner::ReadAhead(lease));
            }
            // Memory is short, so the unwritten blocks may be evicted during the wait below. The disk gets them first.
            unwritten.flush().await;
        }
        let stops_without_readers = self.stops_without_readers();
        let is_awaited = |demand: &Demand| demand.until > block.start;
        let is_deserted = |demand: &Demand| stops_without_readers && demand.readers == 0;
        let mut demands = self.status.demand.subscribe();
        let readers_decide = async {
            match demands
                .wait_for(|demand| is_awaited(demand) || is_deserted(demand))
                .await
            {
                // The waiting reader's memory covers the block, so the fill holds it without a lease.
                Ok(demand) if is_awaited(&demand) => Ok(Owner::Maker),
                _ => Err(FillError::Abandoned),
            }
        };
        tokio::select! {
            biased;
            lease = admission.lease(priority, bytes) => Ok(Owner::ReadAhead(lease)),
            decision = readers_decide => decision,
            () = sleep(LONGEST_PAUSE) => Err(FillError::Abandoned),
        }
    }

    async fn download_block(&mut self, block: &Span, unwritten: &mut WriteBatch) -> Result<Vec<u8>, FillError> {
        let mut data = buffers::with_capacity(span::length(block) as usize);
        let fill_end = self.span().end;
        while let Progress::ResumeAfter(pause) = self.download.read_block(&mut data, block, fill_end).await? {
            // Resuming may take long, and the unwritten blocks could be evicted meanwhile.
            unwritten.flush().await;
            sleep(pause).await;
        }
        Ok(data)
    }

    fn publish(&mut self, pending: &Pending, data: Vec<u8>, owner: Owner, unwritten: &mut WriteBatch) {
        let tiers = self.object.tiers();
        let map = self.object.blocks();
        // The metrics attribute a block's first read to `source`. A client who reads a prefetched block has a hit.
        let is_copy = self.download.is_from_shared_cache();
        let source = if self.status.is_prefetch {
            Source::Memory
        } else {
            Source::of_fill(is_copy)
        };
        let mut block = Block::new(pending.span.start, data, source, owner, &tiers.memory.budget);
        block.is_copy = is_copy;
        let block = Arc::new(block);
        if self.status.is_prefetch {
            block.prefetched.store(block.data.len() as u32, Relaxed);
            tiers.prefetched.inc_by(block.data.len() as u64);
        }
        // Both tiers favour warmed blocks, so the mark has to be there before either tier is given the block.
        if self.object.handle.is_warming {
            block.usage.mark_warmed(tiers.memory.clock.now());
        }
        // A block can be evicted once it has been read. Once a reader has had to wait for this fill, it may read each
        // block the moment that it is published, so the disk gets the block first.
        let has_been_awaited = self.status.demand.borrow().until > 0;
        let is_last = self.claimed.len() == 1;
        unwritten.add(&block, has_been_awaited || is_last);
        map.publish(pending, &block);
        self.claimed.pop_front();
        tiers.memory.keep(map, &block);
        // The stage has not changed, but sending it wakes the readers who wait for this block.
        self.status.stage.send_replace(Stage::Answered);
    }

    /// A failed request may have shown that the version is gone, or that reading is no longer allowed.
    fn tell_catalog(&self, why: &FillError) {
        let name = &self.object.handle;
        match why {
            FillError::Changed => name.update(|state| {
                // A write through the proxy may have cached the new version's bytes already. Those must stay.
                let has_newer_bytes = state.blocks().is_some_and(|map| map.id != self.object.blocks().id);
                let was_current = state.version_gone(self.object.head(), name.cache().time.mark());
                if was_current && !has_newer_bytes {
                    name.retire_bytes(state, None);
                }
            }),
            FillError::Failed(error) if matches!(error.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                name.refused();
            }
            FillError::Failed(_) | FillError::Abandoned => {}
        }
    }
}

/// However a fill ends, its remaining claims are withdrawn and their readers woken.
impl Drop for Fill {
    fn drop(&mut self) {
        if self.claimed.is_empty() {
            return;
        }
        for pending in &self.claimed {
            self.object.blocks().vacate(&pending.span);
        }
        self.status.stage.send_replace(Stage::Ended(self.ending.clone()));
    }
}
