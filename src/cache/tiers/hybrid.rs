//! Memory over disk: where a version's bytes are, and the account of what is served from them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use prometheus::IntCounter;

use super::admission::Admission;
use super::disk_tier::DiskTier;
use super::memory::Memory;
use crate::cache::base::address::{Addresses, Scheme};
use crate::cache::base::budget::{Lease, Priority, Use};
use crate::cache::base::span::{self, Span};
use crate::cache::blocks::block::{Block, Owner, Source};
use crate::cache::blocks::map::{BlockMap, Slot};
use crate::cache::disk::{Above, Chunks, Cursor, Disk, DiskRead};
use crate::metrics::Metrics;

/// Bytes in the kernel's page cache are nearly as quick to serve as a block in memory, so moving them to memory pays
/// only if they are hot. A full memory tier is therefore offered one such read in this many. Hot blocks soon get their
/// turn.
const OFFERED_IN_PASSING: u8 = 32;

pub struct Tiers {
    pub memory: Arc<Memory>,
    pub admission: Admission,
    pub disk: Option<Arc<Disk>>,
    pub addresses: Addresses,
    served: [IntCounter; 4],
    pub coalesced: IntCounter,
    pub prefetched: IntCounter,
    prefetched_and_used: IntCounter,
}

struct InMemory<'a> {
    map: &'a BlockMap,
    tiers: &'a Tiers,
    share: u64,
}

impl Above for InMemory<'_> {
    fn missing(&self, span: &Span) -> Vec<Span> {
        self.map.gaps(span)
    }

    fn lease(&self, bytes: u64) -> Option<[Lease; 2]> {
        let right = self.tiers.admission.try_lease(Priority::ReadAhead, bytes)?;
        Some([right, self.tiers.memory.charge(Use::Blocks, bytes)])
    }

    fn share(&self) -> u64 {
        self.share
    }
}

impl Tiers {
    pub fn new(memory: u64, disk: Option<DiskTier>, metrics: &Metrics) -> Self {
        let (disk, addresses) = match disk {
            Some(tier) => (Some(tier.disk), tier.addresses),
            None => (None, Addresses::new(Scheme::new())),
        };
        let memory = Arc::new(Memory::new(memory));
        Self {
            admission: Admission::new(memory.clone()),
            memory,
            disk,
            addresses,
            served: ["memory", "disk", "shared", "upstream"]
                .map(|source| metrics.served_bytes.with_label_values(&[source])),
            coalesced: metrics.coalesced.clone(),
            prefetched: metrics.prefetch_bytes.with_label_values(&["fetched"]),
            prefetched_and_used: metrics.prefetch_bytes.with_label_values(&["used"]),
        }
    }

    pub fn disk_tier(&self) -> Option<DiskTier> {
        Some(DiskTier {
            disk: self.disk.clone()?,
            addresses: self.addresses.clone(),
        })
    }

    /// The parts of `span` that are in neither tier, and that no fill is bringing.
    pub fn gaps(&self, map: &BlockMap, span: &Span) -> Vec<Span> {
        self.not_on_disk(map, map.gaps(span))
    }

    /// How many bytes of `span` no tier has yet.
    pub fn lacking(&self, map: &BlockMap, span: &Span) -> u64 {
        let here = map
            .slots_in(span)
            .into_iter()
            .filter(|slot| matches!(slot, Slot::Here(_)));
        let not_in_memory = span::gaps(span, here.map(|slot| slot.span()));
        self.not_on_disk(map, not_in_memory).iter().map(span::length).sum()
    }

    fn not_on_disk(&self, map: &BlockMap, spans: Vec<Span>) -> Vec<Span> {
        let Some(disk) = &self.disk else { return spans };
        if map.is_in_record.load(Relaxed) && disk.has_record(map.id.name) {
            return Vec::new();
        }
        spans
            .iter()
            .flat_map(|span| span::gaps(span, disk.spans(map.id, span.clone())))
            .collect()
    }

    /// The disk, if the bytes of `map` are to be written to it.
    pub fn disk_for(&self, map: &BlockMap) -> Option<&Disk> {
        if map.is_retired() || map.is_memory_only.load(Relaxed) {
            return None;
        }
        self.disk.as_deref()
    }

    /// Copies a block to the disk's log as it arrives. If blocks were written only when memory evicts them, the hottest
    /// would never reach the disk, and a crash would lose those.
    pub fn persist(&self, map: &BlockMap, block: &Block) {
        let Some(disk) = self.disk_for(map) else { return };
        if block.usage.is_warmed() {
            disk.warm_block(map.id, block.start, block.data.clone());
        } else if block.usage.is_unread_write() {
            disk.put_written_block(map.id, block.start, block.data.clone());
        } else {
            disk.put_block(map.id, block.start, block.data.clone());
        }
    }

    /// Adds bytes that no fill had claimed.
    pub fn offer(&self, map: &Arc<BlockMap>, start: u64, data: Vec<u8>, source: Source, owner: Owner) -> Arc<Block> {
        self.offer_block(map, Block::new(start, data, source, owner, &self.memory.budget))
    }

    /// The block with the byte at `offset`, unless memory has it. The reader may take `share` bytes to read ahead.
    pub async fn read_disk(&self, map: &BlockMap, cursor: &mut Cursor, offset: u64, share: u64) -> DiskRead {
        let Some(disk) = &self.disk else {
            return DiskRead::Absent;
        };
        let tiers = self;
        disk.read(cursor, offset, &InMemory { map, tiers, share }).await
    }

    /// The block with the first byte of `rest`, if that needs neither a wait nor admission.
    pub fn read_page_cache(&self, map: &Arc<BlockMap>, rest: &Span) -> Option<Arc<Block>> {
        let disk = self.disk.as_ref()?;
        if !self.memory.budget.has_spare() {
            return None;
        }
        let gap = map.gaps(rest).into_iter().find(|gap| gap.start == rest.start)?;
        Some(self.offer_in_passing(map, disk.read_cached(map.id, &gap)?))
    }

    /// Makes a block of bytes from the page cache. A full memory tier keeps only a sample of such blocks.
    pub fn offer_in_passing(&self, map: &Arc<BlockMap>, Chunks { start, data }: Chunks) -> Arc<Block> {
        let budget = &self.memory.budget;
        if !budget.is_full() || !budget.has_spare() || fastrand::u8(..OFFERED_IN_PASSING) == 0 {
            return self.offer(map, start, data.into_vec(), Source::Disk, Owner::Maker);
        }
        // This block is in no map, so the policy must never get it. Naming the policy as its owner prevents that.
        Arc::new(Block::new(start, data, Source::Disk, Owner::Policy, budget))
    }

    pub fn offer_block(&self, map: &Arc<BlockMap>, block: Block) -> Arc<Block> {
        let block = Arc::new(block);
        if map.offer(&block) {
            self.memory.keep(map, &block);
        } else {
            // Another block has the slot, and evicting this one would empty that slot. So this one is marked as given
            // to the policy without being inserted, which keeps it out for good.
            block.give_to_policy();
        }
        block
    }

    /// The part of `block` that lies in `wanted`, for a client. Gives where the block came from, too.
    pub fn serve(&self, map: &Arc<BlockMap>, block: &Arc<Block>, wanted: &Span) -> (Bytes, Source) {
        let data = block.slice(&span::overlap(wanted, &block.span()));
        let length = data.len() as u32;
        let first_read = block.first_read();
        if first_read.is_some() {
            self.memory.make_evictable(map, block);
        }
        // The disk's eviction must hear of hits in memory too. But storing a fetched block has counted its first read
        // already.
        let is_counted = first_read.is_some() && !block.usage.is_unread_write();
        let is_read_anew = block
            .usage
            .touch(self.memory.clock.now(), length, block.data.len() as u32);
        if (is_read_anew || first_read.is_some())
            && !is_counted
            && let Some(disk) = &self.disk
        {
            disk.touch(map.id, block.start);
        }
        let use_up = |left: u32| {
            if left > 0 {
                Some(left.saturating_sub(length))
            } else {
                None
            }
        };
        if let Ok(left) = block.prefetched.fetch_update(Relaxed, Relaxed, use_up) {
            self.prefetched_and_used.inc_by(left.min(length).into());
        }
        (data, first_read.unwrap_or(Source::Memory))
    }

    pub fn count_served(&self, source: Source, bytes: u64) {
        self.served[source as usize].inc_by(bytes);
    }
}
