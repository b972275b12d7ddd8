//! A piece of one version's bytes in memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::allocator::allocated_size;
use crate::cache::base::budget::{Budget, Lease, Use};
use crate::cache::base::buffers::Buffer;
use crate::cache::base::span::Span;
use crate::cache::policy::Usage;

/// A block's bookkeeping: the struct, its buffer's header, and its places in the map and the policy.
const OVERHEAD: u64 = 256;

/// Where served bytes came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Memory,
    Disk,
    Shared,
    Upstream,
}

impl Source {
    /// Where a fill got its bytes from.
    pub fn of_fill(is_copy: bool) -> Self {
        if is_copy { Self::Shared } else { Self::Upstream }
    }
}

/// Who is responsible for removing a block from its map.
#[derive(Debug)]
pub enum Owner {
    /// The code that made the block, until it hands the block to the memory tier.
    Maker,
    /// The block waits for its first reader. It cannot be evicted, so it holds a lease.
    ReadAhead(#[expect(dead_code, reason = "held while it waits")] Lease),
    Policy,
}

#[derive(Debug)]
pub struct Block {
    pub start: u64,
    pub data: Bytes,
    pub weight: u32,
    pub usage: Usage,
    /// How many of its bytes were prefetched and have not been served.
    pub prefetched: AtomicU32,
    /// The block's place in the eviction policy, once it is there. Read and written under the policy's lock.
    pub ticket: AtomicU32,
    /// The bytes came from a shared cache, which has them too.
    pub is_copy: bool,
    /// Where the bytes came from. Only the first reader is told so: for later ones they come from memory.
    source: Source,
    is_unread: AtomicBool,
    owner: Mutex<Owner>,
}

impl Block {
    pub fn new(start: u64, data: impl Into<Buffer>, source: Source, owner: Owner, budget: &Arc<Budget>) -> Self {
        let data = data.into();
        let weight = allocated_size(data.capacity()) as u64 + OVERHEAD;
        Self::of(
            start,
            budget.charge(Use::Blocks, weight).cover(data),
            weight as u32,
            source,
            owner,
        )
    }

    /// The same bytes in another object, with no copy of them.
    pub fn shared_at(&self, start: u64) -> Self {
        Self::of(start, self.data.clone(), self.weight, Source::Memory, Owner::Maker)
    }

    fn of(start: u64, data: Bytes, weight: u32, source: Source, owner: Owner) -> Self {
        Self {
            start,
            data,
            weight,
            usage: Usage::default(),
            prefetched: AtomicU32::new(0),
            ticket: AtomicU32::new(0),
            is_copy: false,
            source,
            is_unread: AtomicBool::new(true),
            owner: Mutex::new(owner),
        }
    }

    pub fn span(&self) -> Span {
        self.start..self.start + self.data.len() as u64
    }

    /// `span` lies within the block.
    pub fn slice(&self, span: &Span) -> Bytes {
        self.data
            .slice((span.start - self.start) as usize..(span.end - self.start) as usize)
    }

    /// Where the block came from, for its first reader alone.
    pub fn first_read(&self) -> Option<Source> {
        let is_first = self.is_unread.load(Relaxed) && self.is_unread.swap(false, Relaxed);
        is_first.then_some(self.source)
    }

    pub fn awaits_reader(&self) -> bool {
        matches!(*self.owner.lock(), Owner::ReadAhead(_))
    }

    /// True for one caller at most, who must insert it in the eviction policy.
    pub fn give_to_policy(&self) -> bool {
        let previous = std::mem::replace(&mut *self.owner.lock(), Owner::Policy);
        !matches!(previous, Owner::Policy)
    }
}
