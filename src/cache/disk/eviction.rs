//! What a full disk keeps: the rules of [`crate::cache::policy`], for a log that frees whole segments.
//!
//! A new block goes to the main part if there is space, or if it beats the typical block of the stalest segment there.
//! All others go to the window, whose segments leave first in, first out. Before a segment leaves, its hot blocks are
//! copied to the main part; a window segment that is mostly hot joins it as it is.

use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;

use super::format::Key;
use super::index::Stored;
use super::segments::{Class, Segment, Segments, growth, segment_size};
use super::shared::Shared;
use crate::cache::policy::{Ghosts, Stats, WINDOW_SHARE};

/// The blocks by which a segment is judged.
const SAMPLE: usize = 16;
/// Each start begins new segments, which may stay small. Each holds a descriptor.
const SPARE_SEGMENTS: u64 = 256;
/// The most that is copied out of one segment; never more than a quarter of it, so that eviction makes progress.
const MAX_RESCUE: u64 = 8 << 20;
const GHOSTS_PER_BLOCK: usize = 3;

/// The main segment that would leave next.
#[derive(Clone, Copy)]
struct Victim {
    number: u32,
    /// The median block by last use, so that a few hot ones do not hold a cold segment. `None` if most are forgotten.
    typical: Option<Stats>,
}

pub struct Eviction {
    shared: Arc<Shared>,
    ghosts: Ghosts,
    ghost_places: usize,
    victim: Option<Victim>,
    /// Bytes written since the victim was chosen.
    victim_age: u64,
    /// Bytes written since the last warmed block.
    since_warmed: u64,
    has_evicted: bool,
}

impl Eviction {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            ghosts: Ghosts::new(0),
            ghost_places: 0,
            victim: None,
            victim_age: 0,
            since_warmed: u64::MAX,
            has_evicted: false,
        }
    }

    /// Whether a segment has had to leave since the last call.
    pub fn take_has_evicted(&mut self) -> bool {
        std::mem::take(&mut self.has_evicted)
    }

    /// Stores a queued block, within `limit`. False if not even an empty tier has space for it.
    pub fn store(&mut self, segments: &mut Segments, limit: u64, key: Key, data: &[u8]) -> io::Result<bool> {
        let size = segment_size(limit);
        let needed = growth(data.len());
        if needed > limit {
            return Ok(false);
        }
        self.shared.clock.advance(data.len() as u64);
        self.victim_age += data.len() as u64;
        if self.victim_age > size / 4 {
            self.victim = None;
        }
        let history = self.ghosts.recall(hash(key));
        let read_once = Stats {
            history,
            last: self.shared.clock.now(),
            reads: 1,
        };
        let warmed = self.shared.index.warmed(key);
        self.since_warmed = if warmed.is_some() {
            0
        } else {
            self.since_warmed.saturating_add(data.len() as u64)
        };
        // Space is freed a segment at a time. If others took what warmed blocks have freed, those would evict each other.
        let is_reserved = warmed.is_none() && self.since_warmed < size;
        let has_space = !is_reserved && segments.allocated_to(Class::Main) + needed <= main_limit(limit);
        let stats = warmed.unwrap_or(read_once);
        let class = if has_space || self.deserves_main(segments, &stats) {
            Class::Main
        } else {
            Class::Window
        };
        self.free_space(segments, limit, needed)?;
        let (number, location) = segments.append(class, key, data, size)?;
        self.shared.index.mark_written(number, location, history[0]);
        Ok(true)
    }

    /// Evicts until `needed` more bytes stay within `limit`.
    pub fn free_space(&mut self, segments: &mut Segments, limit: u64, needed: u64) -> io::Result<()> {
        let size = segment_size(limit);
        let max_segments = limit / size.max(1) + SPARE_SEGMENTS;
        loop {
            let is_crowded = segments.all().len() as u64 > max_segments;
            if segments.allocated() + needed <= limit && !is_crowded {
                return Ok(());
            }
            let oldest_window = segments
                .all()
                .iter()
                .find(|(_, segment)| segment.class == Class::Window);
            let oldest_window = oldest_window.map(|(number, _)| *number);
            let main_must_give = is_crowded || segments.allocated_to(Class::Main) > main_limit(limit);
            let number = match oldest_window.filter(|_| !main_must_give) {
                Some(number) => number,
                None => {
                    self.victim = None;
                    let stalest = self.victim(segments).map(|victim| victim.number);
                    let Some(number) = stalest.or(oldest_window) else {
                        return Ok(());
                    };
                    number
                }
            };
            self.evict(segments, limit, number)?;
        }
    }

    fn evict(&mut self, segments: &mut Segments, limit: u64, number: u32) -> io::Result<()> {
        let Some(segment) = segments.all().get(&number) else {
            return Ok(());
        };
        let shared = self.shared.clone();
        let blocks = segment.keys.iter().filter_map(|key| shared.index.stored(*key, number));
        let hot =
            Vec::from_iter(blocks.filter(|block| block.stats.reads > 1 && self.deserves_main(segments, &block.stats)));
        let hot_bytes: u64 = hot.iter().map(|block| u64::from(block.location.length)).sum();
        if segment.class == Class::Window && hot_bytes > segment.data_length() / 2 && !segments.is_tail(number) {
            segments.promote(number);
            return Ok(());
        }
        let rescued = self.read_hottest(number, hot, (segment.data_length() / 4).min(MAX_RESCUE));
        self.fit_ghosts();
        self.has_evicted = true;
        segments.delete(number, |Stored { location, stats }| {
            self.ghosts.remember(hash(location.key), [stats.last, stats.history[0]]);
        })?;
        self.victim.take_if(|victim| victim.number == number);
        for (Stored { location, stats }, data) in rescued {
            if segments.allocated() + growth(data.len()) <= limit {
                let (number, location) = segments.append(Class::Main, location.key, &data, segment_size(limit))?;
                shared.index.restore(number, location, stats.last, stats.last);
            }
        }
        Ok(())
    }

    fn read_hottest(&self, number: u32, mut hot: Vec<Stored>, mut budget: u64) -> Vec<(Stored, Vec<u8>)> {
        hot.sort_by_key(|block| std::cmp::Reverse((block.stats.reads, block.stats.last)));
        let mut rescued = Vec::new();
        for block in hot {
            let Some(left) = budget.checked_sub(block.location.length.into()) else {
                break;
            };
            budget = left;
            if let Some(data) = self.shared.read_whole(number, block.location) {
                rescued.push((block, data));
            }
        }
        rescued
    }

    fn deserves_main(&mut self, segments: &Segments, stats: &Stats) -> bool {
        // One quick return is not enough here: early in a shuffled epoch it would cost whole segments yet to be read.
        let stats = Stats {
            history: [0, stats.history[1]],
            ..*stats
        };
        let typical = self.victim(segments).and_then(|victim| victim.typical);
        typical.is_none_or(|typical| stats.beats(&typical, &self.shared.clock))
    }

    fn victim(&mut self, segments: &Segments) -> Option<Victim> {
        if self.victim.is_none() {
            let main = segments
                .all()
                .iter()
                .filter(|(_, segment)| segment.class == Class::Main);
            let judged = main.map(|(&number, segment)| self.judge(number, segment));
            let rank = |victim: &Victim| (segments.is_tail(victim.number), victim.typical.map(|each| each.last));
            self.victim = judged.min_by_key(rank);
            self.victim_age = 0;
        }
        self.victim
    }

    fn judge(&self, number: u32, segment: &Segment) -> Victim {
        let sample = segment.keys.iter().step_by(segment.keys.len().div_ceil(SAMPLE).max(1));
        let stats = |key: &Key| Some(self.shared.index.stored(*key, number)?.stats);
        let mut all_stats = Vec::from_iter(sample.map(stats));
        all_stats.sort_by_key(|stats| stats.map(|stats| stats.last));
        Victim {
            number,
            typical: all_stats.get(all_stats.len() / 2).copied().flatten(),
        }
    }

    /// How many blocks fill the tier is known only once it is full.
    fn fit_ghosts(&mut self) {
        let wanted = (self.shared.index.len() * GHOSTS_PER_BLOCK).max(4096);
        if wanted > 2 * self.ghost_places {
            self.ghosts = Ghosts::new(wanted);
            self.ghost_places = wanted;
        }
    }
}

fn main_limit(limit: u64) -> u64 {
    limit - limit / WINDOW_SHARE
}

fn hash(key: Key) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}
