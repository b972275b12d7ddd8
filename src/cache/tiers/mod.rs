//! Memory over disk: where a version's bytes are kept, and the account of what is served from them.

pub mod memory;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use prometheus::IntCounter;

use crate::cache::base::address::{Addresses, ContentId};
use crate::cache::base::budget::Lease;
use crate::cache::base::span::{self, Span};
use crate::cache::blocks::block::{Block, Source};
use crate::cache::blocks::map::{BlockMap, Registry, Slot};
use crate::cache::disk::Disk;
use crate::cache::tiers::memory::Memory;
use crate::config;
use crate::metrics::Metrics;

pub struct Tiers {
    pub memory: Memory,
    pub disk: Option<Disk>,
    pub addresses: Addresses,
    registry: Arc<Registry>,
    served: [IntCounter; 3],
    pub coalesced: IntCounter,
    pub guessed: IntCounter,
    guessed_and_used: IntCounter,
}

impl Tiers {
    pub async fn open(settings: &config::Cache, metrics: &Arc<Metrics>) -> anyhow::Result<Self> {
        let (disk, addresses) = match &settings.disk {
            Some(disk) => Disk::open(disk, metrics.clone())
                .await
                .map(|(disk, addresses)| (Some(disk), addresses))?,
            None => (None, Addresses::in_memory()),
        };
        Ok(Self {
            memory: Memory::new(settings.memory),
            disk,
            addresses,
            registry: Arc::default(),
            served: ["memory", "disk", "upstream"].map(|source| metrics.served_bytes.with_label_values(&[source])),
            coalesced: metrics.coalesced.clone(),
            guessed: metrics.prefetch_bytes.with_label_values(&["fetched"]),
            guessed_and_used: metrics.prefetch_bytes.with_label_values(&["used"]),
        })
    }

    pub fn content(&self, id: ContentId, size: u64, is_current: bool) -> Arc<BlockMap> {
        if let Some(disk) = self.disk.as_ref().filter(|_| is_current) {
            disk.forget_name(id.name, Some(id));
        }
        self.registry.open(id, size, is_current, &self.memory.budget)
    }

    /// Gives up the bytes kept under a name, which has other bytes now, or none.
    pub fn retire(&self, name: u64) {
        self.registry.retire(name);
        self.disk.iter().for_each(|disk| disk.forget_name(name, None));
    }

    /// Whether some version of the name has this offset here, or any byte at all.
    pub fn has_name(&self, name: u64, offset: Option<u64>) -> bool {
        let holds = |content: Arc<BlockMap>| {
            let span = offset.map_or(0..content.size, |offset| offset..offset + 1);
            content.gaps(&span) != [span]
        };
        self.registry.get(name).is_some_and(holds) || self.disk.as_ref().is_some_and(|disk| disk.has_name(name, offset))
    }

    /// The parts of `span` that are in neither tier, and not coming.
    pub fn gaps(&self, content: &BlockMap, span: &Span) -> Vec<Span> {
        self.not_on_disk(content, content.gaps(span))
    }

    /// How many bytes of `span` no tier has yet.
    pub fn lacking(&self, content: &BlockMap, span: &Span) -> u64 {
        let is_here = |slot: &Slot| matches!(slot, Slot::Here(_));
        let here = content
            .slots_in(span)
            .into_iter()
            .filter(is_here)
            .map(|slot| slot.span());
        self.not_on_disk(content, span::gaps(span, here))
            .iter()
            .map(span::length)
            .sum()
    }

    fn not_on_disk(&self, content: &BlockMap, spans: Vec<Span>) -> Vec<Span> {
        let Some(disk) = &self.disk else { return spans };
        spans
            .iter()
            .flat_map(|span| span::gaps(span, disk.spans(content.id, span.clone())))
            .collect()
    }

    /// Copies a block that came from the upstream to the disk at once, so that a crash does not lose the hottest.
    pub fn persist(&self, content: &BlockMap, block: &Block) {
        if let Some(disk) = self.disk.as_ref().filter(|_| !content.is_retired()) {
            disk.write(content.id, block.start, block.data.clone(), block.usage.is_prized());
        }
    }

    /// Adds bytes that no fetch had promised. With `ahead`, they wait for their reader.
    pub fn offer(
        &self,
        content: &Arc<BlockMap>,
        start: u64,
        data: Vec<u8>,
        source: Source,
        ahead: Option<Lease>,
    ) -> Arc<Block> {
        let is_ahead = ahead.is_some();
        let block = Arc::new(Block::new(start, data, source, ahead, &self.memory.budget));
        if content.offer(&block) {
            self.memory.keep(content, &block, is_ahead);
        }
        block
    }

    /// The part of `block` that lies in `wanted`, for a client. `has_waited` if it waited for the upstream.
    pub fn serve(&self, content: &Arc<BlockMap>, block: &Arc<Block>, wanted: &Span, has_waited: bool) -> Bytes {
        let data = block.slice(&span::overlap(wanted, &block.span()));
        let length = data.len() as u32;
        let first_read = block.first_read();
        if first_read.is_some() {
            self.memory.end_wait(content, block);
        }
        let is_read_anew = block
            .usage
            .touch(self.memory.clock.now(), length, block.data.len() as u32);
        if let Some(disk) = self.disk.as_ref().filter(|_| is_read_anew && first_read.is_none()) {
            disk.touch(content.id, block.start);
        }
        if let Ok(left) = block
            .guessed
            .fetch_update(Relaxed, Relaxed, |left| (left > 0).then(|| left.saturating_sub(length)))
        {
            self.guessed_and_used.inc_by(left.min(length).into());
        }
        let source = if has_waited {
            Source::Upstream
        } else {
            first_read.unwrap_or(Source::Memory)
        };
        self.count_served(source, length.into());
        data
    }

    pub fn count_served(&self, source: Source, bytes: u64) {
        self.served[source as usize].inc_by(bytes);
    }
}
