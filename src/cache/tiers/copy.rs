//! Makes one version's blocks out of the cached bytes of others: of an upload, of its parts, or of a copy's source.

use std::sync::Arc;

use super::hybrid::Tiers;
use crate::cache::base::buffers;
use crate::cache::base::span::{self, Span};
use crate::cache::blocks::block::{Block, Owner, Source};
use crate::cache::blocks::map::{BlockMap, Slot};
use crate::cache::disk::{self, DiskRead};

/// Some of the bytes of a map.
#[derive(Clone)]
pub struct Piece {
    pub(in crate::cache) map: Arc<BlockMap>,
    pub(in crate::cache) span: Span,
    /// Nothing else needs the map.
    pub(in crate::cache) is_staged: bool,
}

impl Piece {
    pub fn length(&self) -> u64 {
        span::length(&self.span)
    }
}

impl Tiers {
    /// Gives `to` the bytes of `pieces`, one after another, as far as they are cached. It goes at the disk's pace.
    pub async fn copy(&self, pieces: &[Piece], to: &Arc<BlockMap>) {
        let mut cursor = Cursor { pieces, offset: 0 };
        for span in span::blocks(0..to.size) {
            if to.is_retired() {
                break;
            }
            let passed = cursor.pieces;
            let sources = cursor.take(span::length(&span));
            if let Some(block) = self.gather(&sources, span.start).await {
                let block = self.offer_block(to, block);
                self.persist(to, &block);
                if let Some(disk) = self.disk_for(to) {
                    disk.let_writer_catch_up().await;
                }
            }
            self.discard(&passed[..passed.len() - cursor.pieces.len()]);
            tokio::task::consume_budget().await;
        }
        self.discard(cursor.pieces);
    }

    /// Frees what was only staged.
    pub fn discard(&self, pieces: &[Piece]) {
        for Piece { map, .. } in pieces.iter().filter(|piece| piece.is_staged) {
            map.retire();
            self.make_evictable(map);
            if let Some(disk) = &self.disk {
                disk.forget_name(map.id.name, None);
            }
        }
    }

    /// Gives up the leases under which a map's blocks wait.
    pub fn make_evictable(&self, map: &Arc<BlockMap>) {
        for slot in map.slots_in(&(0..map.size)) {
            if let Slot::Here(block) = slot {
                self.memory.make_evictable(map, &block);
            }
        }
    }

    async fn gather(&self, sources: &[Piece], start: u64) -> Option<Block> {
        if let [only] = sources
            && let Some(Slot::Here(block)) = only.map.slot_at(only.span.start)
            && block.span() == only.span
        {
            return Some(block.shared_at(start));
        }
        if sources.iter().any(|piece| self.lacking(&piece.map, &piece.span) > 0) {
            return None;
        }
        let mut data = buffers::with_capacity(sources.iter().map(Piece::length).sum::<u64>() as usize);
        for piece in sources {
            let mut rest = piece.span.clone();
            while !rest.is_empty() {
                rest.start += self.append(&piece.map, &rest, &mut data).await?;
            }
        }
        Some(Block::new(
            start,
            data,
            Source::Memory,
            Owner::Maker,
            &self.memory.budget,
        ))
    }

    /// Appends the first bytes of `rest`, and tells how many.
    async fn append(&self, map: &BlockMap, rest: &Span, to: &mut Vec<u8>) -> Option<u64> {
        let mut take = |start: u64, data: &[u8]| {
            let data = data.get(rest.start.checked_sub(start)? as usize..)?;
            let count = data.len().min(span::length(rest) as usize);
            to.extend_from_slice(&data[..count]);
            (count > 0).then_some(count as u64)
        };
        if let Some(Slot::Here(block)) = map.slot_at(rest.start) {
            return take(block.start, &block.data);
        }
        let mut cursor = disk::Cursor::new(map.id, map.size, rest);
        match self.read_disk(map, &mut cursor, rest.start, 0).await {
            DiskRead::Passing(chunks) | DiskRead::Hit(chunks) => take(chunks.start, chunks.data.as_ref()),
            DiskRead::Absent | DiskRead::Failed(_) => None,
        }
    }
}

struct Cursor<'a> {
    pieces: &'a [Piece],
    /// Into the first of them.
    offset: u64,
}

impl Cursor<'_> {
    fn take(&mut self, mut length: u64) -> Vec<Piece> {
        let mut taken = Vec::new();
        while let Some((first, others)) = self.pieces.split_first().filter(|_| length > 0) {
            let start = first.span.start + self.offset;
            let span = start..first.span.end.min(start + length);
            length -= span::length(&span);
            self.offset += span::length(&span);
            if span.end == first.span.end {
                self.pieces = others;
                self.offset = 0;
            }
            taken.push(Piece { span, ..first.clone() });
        }
        taken
    }
}
