//! Who holds how much memory. Every large allocation is covered by a [`Lease`], and returns when that is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::cache::base::buffers;

const MIB: u64 = 1 << 20;
/// What requests in progress may use beyond `cache.memory`. The rest of the promised 256 MiB is for the program,
/// idle upstream connections and the allocator's waste.
const SLACK: u64 = 160 * MIB;
/// Fetching ahead always leaves this much for admitting readers: 64 of them, and their connections.
const READERS_RESERVE: u64 = 96 * MIB;
/// Guesses leave this much of the room ahead to reads that are certain.
const CERTAIN_RESERVE: u64 = 16 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Connections, and the buffers of admitted requests.
    Work,
    /// The right to hold bytes that no reader has reached yet. Once they have arrived they count as `Blocks` too.
    Ahead,
    /// Every block that is alive: in the cache, ahead of a reader, or evicted but still held by a slow one.
    Blocks,
    Catalog,
}

#[derive(Debug)]
pub struct Budget {
    capacity: u64,
    used: [AtomicU64; 4],
}

#[derive(Debug)]
pub struct Lease {
    budget: Arc<Budget>,
    purpose: Use,
    bytes: u64,
}

impl Budget {
    pub fn new(capacity: u64) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            used: Default::default(),
        })
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn used(&self, purpose: Use) -> u64 {
        self.used[purpose as usize].load(Relaxed)
    }

    /// Accounts for memory that is taken in any case.
    pub fn charge(self: &Arc<Self>, purpose: Use, bytes: u64) -> Lease {
        self.used[purpose as usize].fetch_add(bytes, Relaxed);
        Lease {
            budget: self.clone(),
            purpose,
            bytes,
        }
    }

    pub fn try_work(self: &Arc<Self>, bytes: u64) -> Option<Lease> {
        self.try_transit(Use::Work, bytes, 0, 0)
    }

    pub fn try_ahead(self: &Arc<Self>, bytes: u64) -> Option<Lease> {
        self.try_transit(Use::Ahead, bytes, READERS_RESERVE, 0)
    }

    pub fn try_prefetch(self: &Arc<Self>, bytes: u64) -> Option<Lease> {
        self.try_transit(Use::Ahead, bytes, READERS_RESERVE, CERTAIN_RESERVE)
    }

    /// Requests in progress may also push a quarter of the cache out. `for_readers` is left free of that room,
    /// less what readers have already, and `for_others` beyond it.
    fn try_transit(self: &Arc<Self>, purpose: Use, bytes: u64, for_readers: u64, for_others: u64) -> Option<Lease> {
        let lease = self.charge(purpose, bytes);
        let taken = self.used(Use::Ahead) + self.used(Use::Work).max(for_readers) + for_others;
        (taken <= SLACK + self.capacity / 4).then_some(lease)
    }

    /// How much the memory tier may hold, given that it holds `resident` now.
    pub fn room_for_residents(&self, resident: u64) -> u64 {
        let transit = self.used(Use::Work) + self.used(Use::Blocks).saturating_sub(resident);
        self.capacity
            .saturating_sub(self.used(Use::Catalog) + transit.saturating_sub(SLACK))
    }

    pub fn is_overdrawn(&self) -> bool {
        self.used(Use::Work) + self.used(Use::Blocks) + self.used(Use::Catalog) > self.capacity + SLACK
    }
}

struct Buffer {
    data: Vec<u8>,
    _charge: Lease,
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        buffers::recycle(std::mem::take(&mut self.data));
    }
}

impl Lease {
    /// Keeps `data` on the budget for as long as anyone holds a slice of it.
    pub fn cover(self, data: Vec<u8>) -> bytes::Bytes {
        bytes::Bytes::from_owner(Buffer { data, _charge: self })
    }

    /// Moves `bytes` into a lease of their own, if this one has that many.
    pub fn split(&mut self, bytes: u64) -> Option<Lease> {
        self.bytes = self.bytes.checked_sub(bytes)?;
        Some(Lease {
            budget: self.budget.clone(),
            purpose: self.purpose,
            bytes,
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.used[self.purpose as usize].fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_give_way_to_read_ahead_and_that_to_readers() {
        let budget = Budget::new(32 * MIB);
        let all =
            |take: fn(&Arc<Budget>, u64) -> Option<Lease>| Vec::from_iter(std::iter::from_fn(|| take(&budget, MIB)));
        let leases = [all(Budget::try_prefetch), all(Budget::try_ahead), all(Budget::try_work)];
        assert_eq!(leases.each_ref().map(Vec::len), [56, 16, 96]);
        drop(leases);
        assert_eq!((budget.used(Use::Ahead), budget.used(Use::Work)), (0, 0));
    }
}
