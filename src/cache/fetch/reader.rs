//! Turns a span of one version into a body: from memory, from disk, from a flight under way, or from a new one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::cache::PinnedVersion;
use crate::cache::base::budget::Lease;
use crate::cache::base::span::{self, BLOCK, GRAIN, RUN, Span};
use crate::cache::blocks::block::{Block, Lost, Progress, Source};
use crate::cache::blocks::map::Slot;
use crate::cache::disk::Disk;
use crate::cache::fetch::fill::{self, Fill, FillBudget};
use crate::s3::{Body, Error, is_outage};

/// How far a long read fetches ahead of its client: four runs are under way while one is being read.
const WINDOW: u64 = 5 * RUN;
/// How far it has the kernel load ahead from the disk, which takes a queue of several reads to reach its speed.
const DISK_WINDOW: u64 = 8 * BLOCK;
/// The blocks that it reads ahead around the page cache. Each takes a thread, and more gained nothing.
const COLD_AHEAD: usize = 4;
/// A slow client gets a shorter window: what it takes in this time, and a run. More might be evicted before it is read.
const LEAD: Duration = Duration::from_secs(1);
/// A longer hit is streamed, so that a stalled client keeps no more from being evicted than any other reader.
const LARGEST_GRAB: u64 = READER;
/// The most that an admitted reader holds: one flight, and the blocks in its connection's buffer.
const READER: u64 = 1 << 20;
/// How often a reader asks anew for one block.
const ATTEMPTS: u32 = 8;

/// The body, if all of `span` is in memory. It takes no lease, as it allocates no block.
pub fn try_from_memory(object: &PinnedVersion, span: &Span) -> Option<Body> {
    let (tiers, content) = (object.tiers(), object.content());
    if span.is_empty() {
        return Some(Body::Empty);
    }
    let Slot::Here(first) = content.slot_at(span.start)? else {
        return None;
    };
    if first.span().end >= span.end {
        return Some(Body::Whole(tiers.serve(content, &first, span, false)));
    }
    if span::length(span) > LARGEST_GRAB {
        return None;
    }
    let (mut blocks, mut end) = (vec![first.clone()], first.span().end);
    for slot in content.slots_in(&(end..span.end)) {
        let Slot::Here(block) = slot else { return None };
        (block.start == end).then(|| end = block.span().end)?;
        blocks.push(block);
    }
    (end >= span.end).then(|| {
        Body::from_pieces(
            blocks
                .iter()
                .map(|block| tiers.serve(content, block, span, false))
                .collect(),
        )
    })
}

pub struct Reader {
    object: PinnedVersion,
    /// What is still to be read.
    rest: Span,
    /// Flights have been arranged up to here.
    planned: u64,
    /// The flights that this reader launched and has not passed, with where each ends.
    own: Vec<(u64, Arc<Progress>)>,
    /// The span that its own look-up brought, for telling that from blocks that it shares.
    brought: Span,
    lease: Arc<Lease>,
    /// Its first offset, and when it would have begun had it never waited for the upstream.
    began: (u64, Instant),
    /// The page cache held part of a block, so this data is read again and again, and is worth a place there.
    is_rereading: bool,
}

impl Reader {
    /// Takes the reader's memory and launches its first flights.
    pub async fn admit(object: PinnedVersion, span: Span, brought: Span) -> Result<Self, Error> {
        let lease = Arc::new(
            object
                .cache()
                .admit((2 * span::length(&span) + 2 * GRAIN).min(READER))
                .await?,
        );
        let began = (span.start, Instant::now());
        let (planned, own) = (span.start, Vec::new());
        let mut reader = Self {
            object,
            planned,
            rest: span,
            own,
            brought,
            lease,
            began,
            is_rereading: false,
        };
        reader.plan();
        Ok(reader)
    }

    /// Waits for the first answer that this read depends on, so that most failures come before the response's head.
    pub async fn first_answer(&mut self) -> Result<(), Lost> {
        for tries in 1.. {
            let Some(progress) = self.first_flight() else { break };
            match progress.answered().await {
                // Another's flight may have been refused on other terms than ours.
                Err(Lost::Failed(error)) if self.own.is_empty() && !is_outage(error.status) && tries < ATTEMPTS => {
                    self.planned = self.rest.start;
                    self.plan();
                }
                Err(why @ (Lost::Changed | Lost::Failed(_))) => return Err(why),
                Err(Lost::Dropped) | Ok(()) => break,
            }
        }
        self.began.1 = Instant::now();
        Ok(())
    }

    fn first_flight(&self) -> Option<Arc<Progress>> {
        let shared = || {
            self.object
                .content()
                .slots_in(&(self.rest.start..self.planned))
                .into_iter()
                .find_map(|slot| match slot {
                    Slot::Coming(pending) => Some(pending.progress.clone()),
                    Slot::Here(_) => None,
                })
        };
        self.own.first().map(|(_, own)| own.clone()).or_else(shared)
    }

    pub fn into_body(self) -> Body {
        Body::from_stream(futures_util::stream::try_unfold(self, async |mut reader| {
            let Some((block, has_waited)) = reader.next_block().await? else {
                return Ok(None);
            };
            let data = reader
                .object
                .tiers()
                .serve(reader.object.content(), &block, &reader.rest, has_waited);
            reader.rest.start += data.len() as u64;
            Ok(Some((data, reader)))
        }))
    }

    /// Reads to the end for the cache's sake alone, no faster than the disk takes it.
    pub async fn load(mut self) -> Result<(), Error> {
        while let Some((block, _)) = self.next_block().await? {
            let (tiers, content) = (self.object.tiers(), self.object.content());
            block.first_read();
            block.usage.prize(tiers.memory.clock.now());
            tiers.memory.end_wait(content, &block);
            self.rest.start = block.span().end;
            if let Some(disk) = &tiers.disk {
                disk.wait_for_room().await;
                // It may be another's block, or the disk's queue may have had no room when it came.
                tiers.persist(content, &block);
            }
        }
        Ok(())
    }

    /// The bytes, which count as neither served nor used.
    pub async fn peek(mut self) -> Result<Bytes, Error> {
        let mut data = Vec::with_capacity(span::length(&self.rest) as usize);
        while let Some((block, _)) = self.next_block().await? {
            data.extend_from_slice(&block.slice(&span::overlap(&self.rest, &block.span())));
            self.rest.start = block.span().end;
        }
        Ok(data.into())
    }

    /// The block that holds the next byte, and whether the upstream had to be waited for.
    async fn next_block(&mut self) -> Result<Option<(Arc<Block>, bool)>, Error> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let offset = self.rest.start;
        self.own.retain(|(end, _)| *end > offset);
        self.plan();
        let mut failure = Error::unavailable("The object's bytes could not be fetched.");
        for _ in 0..ATTEMPTS {
            let mut slot = self.object.content().slot_at(offset);
            if slot.is_none() {
                slot = self
                    .read_from_disk()
                    .await
                    .map(Slot::Here)
                    .or_else(|| self.fetch_next());
            }
            let pending = match slot {
                Some(Slot::Here(block)) => return Ok(Some((block, false))),
                Some(Slot::Coming(pending)) => pending,
                None => {
                    self.object
                        .handle
                        .settle(&(offset..offset + 1), self.object.size())
                        .await;
                    continue;
                }
            };
            let is_own = self.own.iter().any(|(_, own)| Arc::ptr_eq(own, &pending.progress));
            if !is_own && !self.brought.contains(&offset) {
                self.object.tiers().coalesced.inc();
            }
            let since = Instant::now();
            let landed = pending.wait().await;
            self.began.1 += since.elapsed();
            match landed {
                Ok(block) => return Ok(Some((block, true))),
                Err(Lost::Changed) => return Err(Error::unavailable("The object changed while it was being read.")),
                Err(Lost::Failed(error)) if is_own => return Err(error),
                // Another's flight may have failed on other terms than ours.
                Err(Lost::Failed(error)) => failure = error,
                Err(Lost::Dropped) => {}
            }
        }
        Err(failure)
    }

    /// The next byte's block, if the disk has it. Readers of one block do not share: the read is short.
    async fn read_from_disk(&mut self) -> Option<Arc<Block>> {
        let (tiers, content, offset) = (self.object.tiers(), self.object.content(), self.rest.start);
        let disk = tiers.disk.as_ref()?;
        let next = |reach: u64| {
            span::widen(
                &(offset..self.rest.end.min(offset / BLOCK * BLOCK + reach)),
                content.size,
            )
        };
        let gap = content
            .gaps(&next(BLOCK))
            .into_iter()
            .find(|gap| gap.contains(&offset))?;
        let span = disk
            .spans(content.id, gap)
            .into_iter()
            .find(|span| span.contains(&offset))?;
        let soon = next(DISK_WINDOW);
        let data = if span::length(&soon) >= BLOCK && !self.is_rereading && disk.is_cold(content.id, &span) {
            self.read_cold(disk, &span, &(span.end..soon.end)).await
        } else if let Some(data) = disk.read_cached(content.id, span.clone()) {
            Some(data)
        } else {
            self.is_rereading = true;
            disk.read(content.id, span.clone(), content.gaps(&soon)).await
        };
        // A disk that is merely too busy goes on listing the block, so no other step would fetch it.
        let Some(data) = data else {
            return self.launch(&span).and(None);
        };
        Some(tiers.offer(content, span.start, data, Source::Disk, None))
    }

    /// The bytes of `span`. What the disk has of `soon` comes into memory with them, as far as there is room.
    async fn read_cold(&self, disk: &Disk, span: &Span, soon: &Span) -> Option<Vec<u8>> {
        let (tiers, content) = (self.object.tiers(), self.object.content());
        let stored = content
            .gaps(soon)
            .into_iter()
            .flat_map(|gap| disk.spans(content.id, gap));
        let with_room = |span: Span| tiers.memory.lease_ahead(span::length(&span)).map(|lease| (span, lease));
        let (later, leases): (Vec<_>, Vec<_>) = stored.take(COLD_AHEAD).map_while(with_room).unzip();
        let mut blocks = disk
            .read_cold(content.id, &[std::slice::from_ref(span), &later].concat())
            .await
            .into_iter();
        let first = blocks.next()?;
        for ((span, lease), data) in later.iter().zip(leases).zip(blocks) {
            if let Some(data) = data {
                tiers.offer(content, span.start, data, Source::Disk, Some(lease));
            }
        }
        first
    }

    /// Gets the next byte's block on its way, on the reader's own lease.
    fn fetch_next(&mut self) -> Option<Slot> {
        let object = self.object.clone();
        let (content, offset) = (object.content(), self.rest.start);
        let run = span::first_run(&span::widen(&self.rest, content.size));
        let gap = object.gaps(&run).into_iter().find(|gap| gap.contains(&offset));
        gap.and_then(|gap| self.launch(&gap));
        content.slot_at(offset)
    }

    /// Keeps the window full, a whole run at a time, as far as there is room.
    fn plan(&mut self) {
        let wanted = span::widen(&self.rest, self.object.content().size);
        self.planned = self.planned.max(self.rest.start);
        while self.planned < self.rest.end && self.planned + RUN <= self.rest.start + self.window() {
            let from = if self.planned == self.rest.start {
                wanted.start
            } else {
                self.planned
            };
            let run = span::first_run(&(from..wanted.end));
            let gaps = self.object.gaps(&run);
            self.planned = match gaps.into_iter().find(|gap| !span::overlap(gap, &self.rest).is_empty()) {
                None => run.end,
                // A gap that reaches the run's end may go on beyond it: measure again from its start.
                Some(gap) if gap.start > self.planned && gap.end == run.end && run.end < wanted.end => gap.start,
                Some(gap) => match self.launch(&gap) {
                    Some(end) => end.max(self.planned),
                    None => return,
                },
            };
        }
    }

    fn window(&self) -> u64 {
        let (read, spent) = (self.rest.start - self.began.0, self.began.1.elapsed());
        if spent < LEAD {
            WINDOW
        } else {
            (RUN + (read as f64 * LEAD.div_duration_f64(spent)) as u64).min(WINDOW)
        }
    }

    /// Returns how far the gap is taken care of; `None` if there is no room.
    fn launch(&mut self, gap: &Span) -> Option<u64> {
        let Some(flight) = Fill::claim(&self.object, gap, self.fare(gap)?) else {
            return Some(gap.end);
        };
        let end = flight.span().end;
        self.own.push((end, flight.launch()));
        Some(end)
    }

    /// The flight that brings the next byte runs on the reader's lease; the others need spare room.
    fn fare(&self, span: &Span) -> Option<FillBudget> {
        let spare = || {
            self.object
                .tiers()
                .memory
                .lease_ahead(fill::weight(span::length(span)))
                .map(Arc::new)
        };
        (span.start <= self.rest.start)
            .then(|| self.lease.clone())
            .or_else(spare)
            .map(FillBudget::Read)
    }
}
