//! Which new records a full ring takes. If it took all, a loop would evict each record just before its next use.
//!
//! A token bucket lets a few in, so that what was just fetched is there and the ring is renewed in the end. Beyond that,
//! a record is admitted at its third miss, if the residents have had few hits since its first.

use std::hash::BuildHasher;

use crate::cache::disk::directory::PAGE;
use crate::cache::policy::Ghosts;

/// The bucket holds this fraction of the ring, and is filled once for each capacity of the drive that is read or written.
const BUCKET_SHARE: u64 = 16;
const GHOSTS_PER_RECORD: u64 = 2;

#[derive(Default)]
pub struct Admission {
    /// What has been taken from the bucket.
    spent: f64,
    /// The ghosts' clock: the pages of records that were hits.
    hit_pages: u32,
    /// And for how many records they were made.
    ghosts: Option<(Ghosts, u64)>,
    offered: u64,
    offered_bytes: u64,
}

impl Admission {
    /// Notes that `capacities` of the drive were read or written, `hit_bytes` of them from the ring.
    pub fn observe(&mut self, capacities: f64, hit_bytes: u64, ring: u64) {
        self.spent = (self.spent - capacities * (ring / BUCKET_SHARE) as f64).max(0.0);
        self.hit_pages = self.hit_pages.wrapping_add((hit_bytes / PAGE) as u32);
    }

    pub fn admits(&mut self, key: u64, cost: u64, ring: u64) -> bool {
        self.offered += 1;
        self.offered_bytes += cost;
        if self.spent < (ring / BUCKET_SHARE) as f64 {
            self.spent += cost as f64;
            return true;
        }
        let now = self.hit_pages.wrapping_add(1).max(1);
        let hash = foldhash::quality::FixedState::default().hash_one(key);
        let ghosts = self.ghosts(ring);
        let [previous, before_that] = ghosts.recall(hash);
        // Three misses span a whole epoch, even a shuffled one, in which the residents of the same loop were read.
        let is_admitted = before_that != 0 && u64::from(now.wrapping_sub(before_that)) * PAGE < ring / 2;
        ghosts.remember(hash, if is_admitted { [0, 0] } else { [now, previous] });
        is_admitted
    }

    fn ghosts(&mut self, ring: u64) -> &mut Ghosts {
        let records = (ring / (self.offered_bytes / self.offered)).max(1024);
        self.ghosts.take_if(|(_, made_for)| records > 2 * *made_for);
        let new = || (Ghosts::new((records * GHOSTS_PER_RECORD) as usize), records);
        &mut self.ghosts.get_or_insert_with(new).0
    }
}
