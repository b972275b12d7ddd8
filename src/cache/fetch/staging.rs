//! The bytes of a write, cached before the store has named their version. No read can find them under that address.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::name_ref::NameRef;
use super::shared::Cache;
use crate::cache::base::address::ContentId;
use crate::cache::base::budget::{Lease, Priority};
use crate::cache::base::buffers;
use crate::cache::base::span::{self, BLOCK, Span};
use crate::cache::blocks::block::{Owner, Source};
use crate::cache::blocks::map::{BlockMap, Slot};
use crate::cache::tiers::copy::Piece;
use crate::s3::Version;

/// Takes a copy of an upload as it streams by. It stays in memory, since only the store's answer tells whether it is
/// under a KMS key. When memory is short it is evicted like any prefetch.
pub struct Staging {
    cache: Arc<Cache>,
    map: Arc<BlockMap>,
    length: u64,
    /// The block that is being filled.
    block: Option<(Vec<u8>, Lease)>,
    is_given_up: bool,
}

impl Staging {
    pub fn new(cache: &Arc<Cache>, size: u64) -> Self {
        let id = ContentId {
            name: fastrand::u64(..),
            version: fastrand::u64(..),
        };
        let map = BlockMap::new(id, size, Weak::<()>::new());
        map.is_memory_only.store(true, Relaxed);
        Self {
            cache: cache.clone(),
            map,
            length: 0,
            block: None,
            is_given_up: false,
        }
    }

    pub fn append(&mut self, data: &[u8]) {
        self.is_given_up = self.is_given_up || self.try_append(data).is_none();
    }

    /// The bytes, if exactly the declared number went by.
    pub fn finish(&mut self) -> Option<Piece> {
        let is_whole = !self.is_given_up && self.length == self.map.size;
        let piece = is_whole.then(|| self.piece());
        if is_whole {
            self.map = BlockMap::new(self.map.id, 0, Weak::<()>::new());
            self.is_given_up = true;
        }
        piece
    }

    fn piece(&self) -> Piece {
        Piece {
            map: self.map.clone(),
            span: 0..self.map.size,
            is_staged: true,
        }
    }

    fn try_append(&mut self, mut data: &[u8]) -> Option<()> {
        let tiers = &self.cache.tiers;
        while !data.is_empty() {
            let start = self.length / BLOCK * BLOCK;
            let room = (self.map.size.min(start + BLOCK) - self.length) as usize;
            if self.block.is_none() && room > 0 {
                let lease = tiers.admission.try_lease(Priority::ReadAhead, room as u64)?;
                self.block = Some((buffers::with_capacity(room), lease));
            }
            let (piece, rest) = data.split_at(data.len().min(room));
            self.block.as_mut()?.0.extend_from_slice(piece);
            self.length += piece.len() as u64;
            data = rest;
            if piece.len() == room {
                let (block, _) = self.block.take()?;
                let lease = tiers.admission.try_lease(Priority::Prefetch, block.len() as u64);
                tiers.offer(
                    &self.map,
                    start,
                    block,
                    Source::Memory,
                    lease.map_or(Owner::Maker, Owner::ReadAhead),
                );
            }
        }
        Some(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.map.size > 0 {
            self.cache.tiers.discard(&[self.piece()]);
        }
    }
}

impl Cache {
    /// Keeps a part until its upload is completed, on disk too unless it is under a KMS key.
    pub async fn keep_part(&self, part: &Piece, is_under_kms: bool) {
        let map = &part.map;
        map.is_memory_only
            .store(is_under_kms && !self.disk_is_encrypted, Relaxed);
        for span in span::blocks(part.span.clone()) {
            if let Some(disk) = self.tiers.disk_for(map)
                && let Some(Slot::Here(block)) = map.slot_at(span.start)
            {
                self.tiers.persist(map, &block);
                disk.let_writer_catch_up().await;
            }
        }
        self.tiers.make_evictable(map);
    }
}

impl NameRef {
    /// The cached bytes of this name, which a copy may turn out to have taken.
    pub fn cached_bytes(&self) -> Option<CopiedBytes> {
        let map = self.entry.read().blocks()?.clone();
        Some(CopiedBytes {
            name: self.clone(),
            map,
        })
    }
}

pub struct CopiedBytes {
    name: NameRef,
    map: Arc<BlockMap>,
}

impl CopiedBytes {
    /// All of them or a span, if they are the version with this ETag.
    pub fn with_etag(&self, etag: &str, span: Option<Span>) -> Option<Piece> {
        let size = self.map.size;
        let is_same = self.name.content_id(&Version::new(etag, size)?) == self.map.id;
        let span = span.unwrap_or(0..size);
        (is_same && span.end <= size).then(|| Piece {
            map: self.map.clone(),
            span,
            is_staged: false,
        })
    }
}
