//! Turns a span of one version into a body.
//!
//! The reader takes each block from memory, from the disk, from a fill that is under way, or from a new fill, in that
//! order. Before each block it arranges fills for the bytes ahead, as far as its `Window` reaches.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tokio::time::Instant;

use super::fill::{self, Fill, FillBudget};
use super::found::{Found, reader_memory};
use super::pinned::PinnedVersion;
use super::requester::Asker;
use super::tuning::READER_ATTEMPTS;
use super::window::{Extent, Window};
use super::{ranges, records};
use crate::cache::base::budget::{Lease, Priority};
use crate::cache::base::local_wait::wait_locally;
use crate::cache::base::span::{self, STRIPE, Span};
use crate::cache::blocks::block::{Block, Owner, Source};
use crate::cache::blocks::map::Slot;
use crate::cache::blocks::pending::{FillError, FillStatus, Interest, Pending};
use crate::cache::disk::{Chunks, Cursor, DiskRead};
use crate::cache::names::lookup::Lookup;
use crate::s3::{Body, Error, is_outage};

/// A fill that brings bytes which the reader has yet to come to.
struct Awaited {
    end: u64,
    interest: Interest,
    /// This reader launched the fill, so its failure is final. Another reader's fill may fail for lack of rights that
    /// this reader has.
    is_own: bool,
}

pub struct Reader {
    object: PinnedVersion,
    /// What is still to be read.
    rest: Span,
    /// Fills have been arranged up to here.
    arranged: u64,
    awaited: Vec<Awaited>,
    /// What the reader's lookup is bringing. Waiting for those blocks does not count as sharing another's fetch.
    brought: Span,
    /// Held so that the fill of the read's second stripe goes on until the reader gets there.
    _second_lookup: Option<Arc<Lookup>>,
    lease: Arc<Lease>,
    window: Window,
    cursor: Cursor,
    /// The read is longer than a stripe, so it counts among those that share the memory for read-ahead.
    is_long: bool,
}

impl Reader {
    /// Takes the reader's memory and launches its first fills.
    pub async fn admit(found: Found, span: Span, extent: Extent) -> Result<Self, Error> {
        let cache = found.object.handle.cache();
        let lease = match found.lease {
            Some(lease) => lease,
            None => cache
                .admit(reader_memory(&span), found.object.handle.caller())
                .await?
                .into(),
        };
        let is_long = span::length(&span) > STRIPE;
        cache.long_readers.fetch_add(is_long.into(), Relaxed);
        let brought = found.interest.map(|held| Awaited {
            end: found.brought.end,
            interest: Interest::new(&held.0),
            is_own: false,
        });
        let mut reader = Self {
            cursor: Cursor::new(found.object.blocks().id, found.object.size(), &span),
            object: found.object,
            arranged: span.start,
            window: Window::new(span.start, extent),
            rest: span,
            awaited: brought.into_iter().collect(),
            brought: found.brought,
            _second_lookup: found.second_lookup,
            lease,
            is_long,
        };
        reader.read_ahead();
        Ok(reader)
    }

    /// Waits for the first answer that this read depends on, so that most failures come before the response's head.
    ///
    /// `Abandoned` means that no answer applied to this reader, so the read has to start over with a lookup of its own.
    pub async fn first_answer(&mut self) -> Result<(), FillError> {
        let began = Instant::now();
        for attempt in 0..READER_ATTEMPTS {
            if attempt > 0 {
                self.awaited.clear();
                self.arranged = self.rest.start;
                self.read_ahead();
            }
            if self.wait_for_a_fill().await? {
                self.window.waited(self.rest.start, began.elapsed());
                return Ok(());
            }
        }
        Err(FillError::Abandoned)
    }

    /// Waits for one of the fills that the reader depends on. False if the reader has to arrange its fills anew.
    async fn wait_for_a_fill(&mut self) -> Result<bool, FillError> {
        // The reader's own fill is the best evidence. Of the others, one that is still asking has the latest news.
        let own = self.awaited.iter().find(|awaited| awaited.is_own);
        let unanswered = || self.awaited.iter().find(|awaited| !awaited.interest.0.is_answered());
        let Some(chosen) = own.or_else(unanswered).or(self.awaited.first()) else {
            let arranged = self.rest.start..self.arranged.min(self.rest.end);
            if self.object.lacking(&arranged) == 0 {
                return Ok(true);
            }
            // Bytes are missing although the reader has no fill. Either a lookup is bringing them, or another reader
            // claimed them just after this one had looked for fills to join.
            self.wait_for_lookups(&arranged).await;
            return Ok(false);
        };
        let is_own = chosen.is_own;
        let fill = chosen.interest.0.clone();
        match fill.answered().await {
            Ok(()) => Ok(true),
            Err(FillError::Abandoned) => Ok(false),
            // A prefetch is not retried, so the reader's own request may still succeed.
            Err(FillError::Failed(_)) if fill.is_prefetch => Ok(false),
            // The store refused another reader, who may have other rights.
            Err(FillError::Failed(error)) if !is_own && !is_outage(error.status) => Err(FillError::Abandoned),
            Err(why) => Err(why),
        }
    }

    pub fn into_body(self) -> Body {
        Body::from_stream(futures_util::stream::try_unfold(self, async |mut reader| {
            let Some((block, source)) = reader.next_block().await? else {
                return Ok(None);
            };
            let data = reader.object.serve(&block, &reader.rest, source);
            reader.rest.start += data.len() as u64;
            Ok(Some((data, reader)))
        }))
    }

    /// Reads to the end only to warm the cache, no faster than the disk takes the blocks.
    pub async fn load(mut self) -> Result<(), Error> {
        while let Some((block, _)) = self.next_block().await? {
            let tiers = self.object.tiers();
            let map = self.object.blocks();
            block.first_read();
            block.usage.mark_warmed(tiers.memory.clock.now());
            tiers.memory.make_evictable(map, &block);
            self.rest.start = block.span().end;
            if let Some(disk) = &tiers.disk {
                disk.wait_for_writer().await;
                // The disk may still lack the block: it may have been in memory before, or have met a full queue.
                if !records::store(&self.object.handle, map, Some(&block)) {
                    tiers.persist(map, &block);
                }
            }
        }
        Ok(())
    }

    /// Reads the bytes for the proxy's own use. They count as neither served nor used.
    pub(super) async fn peek(mut self) -> Result<Bytes, Error> {
        let mut data = Vec::with_capacity(span::length(&self.rest) as usize);
        while let Some((block, _)) = self.next_block().await? {
            data.extend_from_slice(&block.slice(&span::overlap(&self.rest, &block.span())));
            self.rest.start = block.span().end;
        }
        Ok(data.into())
    }

    /// The block that holds the next byte, with its source if the reader had to wait for a fill.
    async fn next_block(&mut self) -> Result<Option<(Arc<Block>, Option<Source>)>, Error> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let offset = self.rest.start;
        self.awaited.retain(|awaited| awaited.end > offset);
        self.read_ahead();
        let mut failure = Error::unavailable("The object's bytes could not be fetched.");
        for _ in 0..READER_ATTEMPTS {
            let pending = match self.next_slot().await {
                Some(Slot::Here(block)) => return Ok(Some((block, None))),
                Some(Slot::Coming(pending)) => pending,
                None => {
                    self.wait_for_lookups(&(offset..offset + 1)).await;
                    continue;
                }
            };
            let is_own = self.join_fill(&pending);
            if !is_own && !self.brought.contains(&offset) && self.object.handle.asker() != Asker::Run {
                self.object.tiers().coalesced.inc();
            }
            let began = Instant::now();
            let published = pending.wait().await;
            self.window.waited(offset, began.elapsed());
            match published {
                Ok(block) => {
                    let source = Source::of_fill(block.is_copy);
                    return Ok(Some((block, Some(source))));
                }
                Err(FillError::Changed) => {
                    return Err(Error::unavailable("The object changed while it was being read."));
                }
                Err(FillError::Failed(error)) if is_own => return Err(error),
                Err(FillError::Failed(error)) => failure = error,
                Err(FillError::Abandoned) => {}
            }
        }
        Err(failure)
    }

    /// The slot of the next byte. An empty slot is filled from the disk, or claimed by a new fill. `None` if a lookup
    /// is bringing the byte.
    async fn next_slot(&mut self) -> Option<Slot> {
        let offset = self.rest.start;
        if let Some(slot) = self.object.blocks().slot_at(offset) {
            return Some(slot);
        }
        if let Some(block) = wait_locally(self.read_from_disk()).await {
            return Some(Slot::Here(block));
        }
        let stripe = ranges::reader_stripe(&self.rest, offset, self.object.size());
        if let Some(gap) = ranges::first_needed(self.object.gaps(&stripe), &(offset..offset + 1)) {
            self.launch(&gap);
        }
        self.object.blocks().slot_at(offset)
    }

    /// The next byte's block, if the disk has it. A disk read is short, so readers of one block do not share it.
    async fn read_from_disk(&mut self) -> Option<Arc<Block>> {
        let tiers = self.object.tiers();
        let map = self.object.blocks();
        if map.is_in_record.load(Relaxed)
            && let Some(block) = records::read_body(&self.object.handle, map).await
        {
            return Some(block);
        }
        let share = if self.is_long { self.share() } else { 0 };
        match tiers.read_disk(map, &mut self.cursor, self.rest.start, share).await {
            DiskRead::Absent => None,
            DiskRead::Failed(span) => {
                // A disk that is only too busy still lists the block, so it would never count as a gap. Fetch it here.
                self.launch(&span);
                None
            }
            DiskRead::Passing(chunks) => Some(tiers.offer_in_passing(map, chunks)),
            DiskRead::Hit(Chunks { start, data }) => {
                Some(tiers.offer(map, start, data.into_vec(), Source::Disk, Owner::Maker))
            }
        }
    }

    async fn wait_for_lookups(&mut self, wanted: &Span) {
        let lookups: Vec<_> = self.object.handle.entry.read().unrefused_lookups().cloned().collect();
        for lookup in lookups {
            let brought = lookup.brings(self.object.size()).unwrap_or_default();
            if !span::overlap(&brought, wanted).is_empty() {
                let _ = lookup.answer().await;
            }
        }
    }

    /// Fills the window: joins the fills that are under way in it, and launches new ones for its gaps, as far as there
    /// is memory.
    fn read_ahead(&mut self) {
        self.arranged = self.arranged.max(self.rest.start);
        while self.arranged < self.rest.end && self.window.reaches(self.arranged, self.rest.start, self.share()) {
            let stripe = ranges::reader_stripe(&self.rest, self.arranged, self.object.size());
            for slot in self.object.blocks().slots_in(&span::overlap(&stripe, &self.rest)) {
                if let Slot::Coming(pending) = slot {
                    self.join_fill(&pending);
                }
            }
            let Some(gap) = ranges::first_needed(self.object.gaps(&stripe), &self.rest) else {
                self.arranged = stripe.end;
                continue;
            };
            let Some(end) = self.launch(&gap) else { return };
            self.arranged = self.arranged.max(end);
        }
    }

    /// A long reader's part of the memory for read-ahead.
    fn share(&self) -> u64 {
        let cache = self.object.handle.cache();
        cache.tiers.memory.budget.read_ahead_limit() / cache.long_readers.load(Relaxed).max(1)
    }

    /// Keeps the fill of `pending` going until the reader has passed it. True if it is the reader's own.
    fn join_fill(&mut self, pending: &Pending) -> bool {
        let is_same = |fill: &Arc<FillStatus>| Arc::ptr_eq(fill, &pending.fill);
        if let Some(awaited) = self.awaited.iter().find(|awaited| is_same(&awaited.interest.0)) {
            return awaited.is_own;
        }
        self.awaited.push(Awaited {
            end: pending.fill_end,
            interest: Interest::new(&pending.fill),
            is_own: false,
        });
        false
    }

    /// Launches a fill for `gap`, and returns the offset up to which fills now cover it. `None` if there is no memory.
    fn launch(&mut self, gap: &Span) -> Option<u64> {
        // The fill that brings the next byte is covered by the reader's lease; the others need spare memory.
        let lease = if gap.start <= self.rest.start {
            self.lease.clone()
        } else {
            let admission = &self.object.tiers().admission;
            admission
                .try_lease(Priority::ReadAhead, fill::weight(span::length(gap)))?
                .into()
        };
        let Some(fill) = Fill::claim(&self.object, gap, FillBudget::for_reader(lease)) else {
            return Some(gap.end);
        };
        let end = fill.span().end;
        self.awaited.push(Awaited {
            end,
            interest: fill.launch(),
            is_own: true,
        });
        Some(end)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.object
            .handle
            .cache()
            .long_readers
            .fetch_sub(self.is_long.into(), Relaxed);
    }
}
