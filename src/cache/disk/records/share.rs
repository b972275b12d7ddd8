//! How the records and the log share a drive. Each takes what the other leaves; once it is full, their parts follow
//! their parts of the recent traffic.

/// One is being written, and one is empty.
const MIN_REGIONS: u64 = 3;

/// The bytes read and written. They count half after each capacity of traffic.
#[derive(Default)]
pub struct Share {
    records: f64,
    blocks: f64,
}

/// A drive's space, in bytes.
pub struct Space {
    pub limit: u64,
    pub log: u64,
    pub records: u64,
    /// What the records may grow to.
    pub ring: u64,
}

impl Share {
    pub fn observe(&mut self, record_bytes: u64, block_bytes: u64, limit: u64) {
        let kept = 0.5_f64.powf((record_bytes + block_bytes) as f64 / limit.max(1) as f64);
        self.records = self.records * kept + record_bytes as f64;
        self.blocks = self.blocks * kept + block_bytes as f64;
    }

    /// The largest ring, which leaves the log a sixteenth.
    pub fn most(limit: u64) -> u64 {
        limit - limit / 16
    }

    /// The regions of a ring of `bytes`; `None` if not even the smallest fits.
    pub fn regions(bytes: u64, region_size: u64, limit: u64) -> Option<u32> {
        let count = (bytes / region_size).max(MIN_REGIONS);
        (count * region_size <= Self::most(limit)).then_some(count as u32)
    }

    /// The size to shrink the ring to, now that the log has had to evict.
    pub fn smaller(&self, space: &Space) -> Option<u64> {
        let target = self.target(space.limit);
        let smaller = target.max(space.records.saturating_sub(space.limit / 8));
        (space.records > target + space.limit / 32).then_some(smaller)
    }

    /// The size to grow the ring to, now that it is full. The steps are large, since each reads its whole index.
    pub fn larger(&self, space: &Space) -> Option<u64> {
        let most = Self::most(space.limit);
        let unused = space.limit.saturating_sub(space.log);
        // The log is about to fill what the ring has just given up.
        let spare = if space.log < space.limit / 16 {
            unused
        } else {
            unused.saturating_sub(space.limit / 6)
        };
        let larger = self.target(space.limit).max(spare).min(most);
        (larger == most || larger >= space.ring + space.limit / 16).then_some(larger)
    }

    fn target(&self, limit: u64) -> u64 {
        let share = self.records / (self.records + self.blocks).max(1.0);
        ((share * limit as f64) as u64).clamp(limit / 32, Self::most(limit))
    }
}
