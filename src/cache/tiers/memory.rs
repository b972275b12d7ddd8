//! The memory tier: which blocks stay, and the budget that they share with requests in progress.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cache::base::budget::{Budget, Lease, Use};
use crate::cache::base::span::length;
use crate::cache::blocks::block::Block;
use crate::cache::blocks::map::BlockMap;
use crate::cache::policy::{Clock, Item, Policy, Usage};

/// When room is short, a block that has waited this long for its reader becomes an ordinary one. So a stalled reader
/// or a wrong guess holds nobody up.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// After this long it does so in any case.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// One ghost for this many bytes of capacity: they cover four times the cache even in blocks of 16 KiB.
const BYTES_PER_GHOST: u64 = 4 << 10;

struct Resident {
    content: Arc<BlockMap>,
    block: Arc<Block>,
}

impl Item for Resident {
    fn key(&self) -> u64 {
        self.content.id.version ^ self.block.start.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(32)
    }

    fn length(&self) -> u32 {
        length(&self.block.span()) as u32
    }

    fn weight(&self) -> u64 {
        self.block.weight.into()
    }

    fn usage(&self) -> &Usage {
        &self.block.usage
    }

    fn is_dead(&self) -> bool {
        self.content.is_retired()
    }
}

struct Waiting {
    since: Instant,
    content: Arc<BlockMap>,
    block: Weak<Block>,
}

pub struct Memory {
    pub budget: Arc<Budget>,
    pub clock: Clock,
    policy: Mutex<Policy<Resident>>,
    /// Blocks that arrived ahead of their reader, oldest first. Those read since are skipped when they come up.
    waiting: Mutex<VecDeque<Waiting>>,
}

impl Memory {
    pub fn new(capacity: u64) -> Self {
        let policy = Mutex::new(Policy::new((capacity / BYTES_PER_GHOST) as usize));
        Self {
            budget: Budget::new(capacity),
            clock: Clock::new(capacity),
            policy,
            waiting: Mutex::default(),
        }
    }

    /// Takes charge of a block that is in its content's map. `is_ahead` as it was before anyone could read it.
    pub fn keep(&self, content: &Arc<BlockMap>, block: &Arc<Block>, is_ahead: bool) {
        if is_ahead {
            let waiting = Waiting {
                since: Instant::now(),
                content: content.clone(),
                block: Arc::downgrade(block),
            };
            self.waiting.lock().push_back(waiting);
            self.end_waits(LONGEST_WAIT);
            self.make_room(None);
        } else {
            self.make_room(Some(Resident {
                content: content.clone(),
                block: block.clone(),
            }));
        }
    }

    /// Makes a block that was waiting for its reader an ordinary one.
    pub fn end_wait(&self, content: &Arc<BlockMap>, block: &Arc<Block>) {
        if block.stop_waiting() {
            self.keep(content, block, false);
        }
    }

    /// Room for a request's own buffers; `None` if the proxy is full.
    pub fn lease(&self, bytes: u64) -> Option<Lease> {
        let lease = self.reclaiming(|| self.budget.try_work(bytes))?;
        if self.budget.is_overdrawn() {
            self.make_room(None);
        }
        (!self.budget.is_overdrawn()).then_some(lease)
    }

    pub fn lease_ahead(&self, bytes: u64) -> Option<Lease> {
        self.reclaiming(|| self.budget.try_ahead(bytes))
    }

    pub fn lease_prefetch(&self, bytes: u64) -> Option<Lease> {
        self.reclaiming(|| self.budget.try_prefetch(bytes))
    }

    /// Evicts to make room for `bytes` that will become blocks, or be dropped soon.
    pub fn displace(&self, bytes: u64) -> Lease {
        let charge = self.budget.charge(Use::Blocks, bytes);
        self.make_room(None);
        charge
    }

    pub fn bytes(&self) -> u64 {
        self.policy.lock().bytes() + self.budget.used(Use::Catalog)
    }

    /// Frees the blocks of retired versions now, instead of when room is needed.
    pub fn sweep(&self) {
        self.end_waits(Duration::ZERO);
        let dead = self.policy.lock().sweep();
        dead.iter().for_each(|gone| gone.content.vacate(&gone.block.span()));
    }

    fn reclaiming(&self, take: impl Fn() -> Option<Lease>) -> Option<Lease> {
        loop {
            let lease = take();
            if lease.is_some() || !self.end_oldest_wait(PATIENCE) {
                return lease;
            }
        }
    }

    fn end_waits(&self, older_than: Duration) {
        while self.end_oldest_wait(older_than) {}
    }

    fn end_oldest_wait(&self, older_than: Duration) -> bool {
        let is_over = |oldest: &mut Waiting| {
            oldest.since.elapsed() >= older_than || oldest.block.upgrade().is_none_or(|block| !block.is_ahead())
        };
        let Some(oldest) = self.waiting.lock().pop_front_if(is_over) else {
            return false;
        };
        oldest
            .block
            .upgrade()
            .inspect(|block| self.end_wait(&oldest.content, block));
        true
    }

    fn make_room(&self, new: Option<Resident>) {
        let mut policy = self.policy.lock();
        if let Some(new) = new {
            policy.insert(new, &self.clock);
        }
        loop {
            let room = self.budget.room_for_residents(policy.bytes());
            let Some(gone) = policy.evict(room, &self.clock) else {
                break;
            };
            gone.content.vacate(&gone.block.span());
        }
    }
}
