//! What a full disk keeps: the rules of [`crate::cache::policy`], for a log that frees whole segments.
//!
//! A new block goes to the main part if there is room, or if it beats the typical block of the stalest segment there.
//! All others go to the window, whose segments leave first in, first out. Before a segment leaves, its hot blocks are
//! copied to the main part; a window segment that is mostly hot joins it as it is.

use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;

use super::Shared;
use super::format::Key;
use super::index::Stored;
use super::segments::{Class, Segment, Segments, growth, segment_size};
use crate::cache::policy::{Ghosts, Standing, WINDOW_SHARE};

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
    typical: Option<Standing>,
}

pub struct Eviction {
    shared: Arc<Shared>,
    ghosts: Ghosts,
    ghost_places: usize,
    victim: Option<Victim>,
    /// Bytes written since the victim was chosen.
    victim_age: u64,
    /// Bytes written since the last prized block.
    since_prized: u64,
}

impl Eviction {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            ghosts: Ghosts::new(0),
            ghost_places: 0,
            victim: None,
            victim_age: 0,
            since_prized: u64::MAX,
        }
    }

    /// Stores a queued block, within `limit`. False if not even an empty tier has room for it.
    pub fn store(&mut self, segments: &mut Segments, limit: u64, key: Key, data: &[u8]) -> io::Result<bool> {
        let (size, needed) = (segment_size(limit), growth(data.len()));
        if needed > limit {
            return Ok(false);
        }
        self.shared.clock.advance(data.len() as u64);
        self.victim_age += data.len() as u64;
        if self.victim_age > size / 4 {
            self.victim = None;
        }
        let (history, clock) = (self.ghosts.recall(hash(key)), &self.shared.clock);
        let read_once = Standing {
            history,
            last: clock.now(),
            reads: 1,
            since: clock.seconds(),
        };
        let prized = self.shared.index.prized(key, read_once.since);
        self.since_prized = if prized.is_some() {
            0
        } else {
            self.since_prized.saturating_add(data.len() as u64)
        };
        // Room is made a segment at a time. If others took what prized blocks have made, those would evict each other.
        let is_reserved = prized.is_none() && self.since_prized < size;
        let has_room = !is_reserved && segments.allocated_to(Class::Main) + needed <= main_limit(limit);
        let standing = prized.unwrap_or(read_once);
        let class = if has_room || self.deserves_main(segments, &standing) {
            Class::Main
        } else {
            Class::Window
        };
        self.make_room(segments, limit, needed)?;
        let (number, record) = segments.append(class, key, data, size)?;
        self.shared.index.settle(number, record, history[0]);
        Ok(true)
    }

    /// Evicts until `needed` more bytes stay within `limit`.
    pub fn make_room(&mut self, segments: &mut Segments, limit: u64, needed: u64) -> io::Result<()> {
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
        let blocks = segment
            .keys
            .iter()
            .filter_map(|key| shared.index.stored(*key, number, segment.since));
        let hot = Vec::from_iter(
            blocks.filter(|block| block.standing.reads > 1 && self.deserves_main(segments, &block.standing)),
        );
        let hot_bytes: u64 = hot.iter().map(|block| u64::from(block.record.length)).sum();
        if segment.class == Class::Window && hot_bytes > segment.data_length() / 2 && !segments.is_tail(number) {
            segments.promote(number);
            return Ok(());
        }
        let rescued = self.read_hottest(number, hot, (segment.data_length() / 4).min(MAX_RESCUE));
        self.fit_ghosts();
        segments.delete(number, |Stored { record, standing }| {
            self.ghosts
                .remember(hash(record.key), [standing.last, standing.history[0]]);
        })?;
        self.victim.take_if(|victim| victim.number == number);
        for (Stored { record, standing }, data) in rescued {
            if segments.allocated() + growth(data.len()) <= limit {
                let (number, record) = segments.append(Class::Main, record.key, &data, segment_size(limit))?;
                shared.index.restore(number, record, standing.last, standing.last);
            }
        }
        Ok(())
    }

    fn read_hottest(&self, number: u32, mut hot: Vec<Stored>, mut budget: u64) -> Vec<(Stored, Vec<u8>)> {
        hot.sort_by_key(|block| std::cmp::Reverse((block.standing.reads, block.standing.last)));
        let affordable = hot.into_iter().take_while(|block| {
            budget
                .checked_sub(block.record.length.into())
                .inspect(|left| budget = *left)
                .is_some()
        });
        let read = |block: &Stored| self.shared.read(number, block.record, 0..block.record.length as usize);
        affordable
            .filter_map(|block| read(&block).map(|data| (block, data)))
            .collect()
    }

    fn deserves_main(&mut self, segments: &Segments, standing: &Standing) -> bool {
        // One quick return is not enough here: early in a shuffled epoch it would cost whole segments yet to be read.
        let standing = Standing {
            history: [0, standing.history[1]],
            ..*standing
        };
        let typical = self.victim(segments).and_then(|victim| victim.typical);
        typical.is_none_or(|typical| standing.beats(&typical, &self.shared.clock))
    }

    fn victim(&mut self, segments: &Segments) -> Option<Victim> {
        if self.victim.is_none() {
            let main = segments
                .all()
                .iter()
                .filter(|(_, segment)| segment.class == Class::Main);
            let judged = main.map(|(&number, segment)| self.judge(number, segment));
            let rank = |victim: &Victim| (segments.is_tail(victim.number), victim.typical.map(|each| each.last));
            (self.victim, self.victim_age) = (judged.min_by_key(rank), 0);
        }
        self.victim
    }

    fn judge(&self, number: u32, segment: &Segment) -> Victim {
        let sample = segment.keys.iter().step_by(segment.keys.len().div_ceil(SAMPLE).max(1));
        let standing = |key: &Key| Some(self.shared.index.stored(*key, number, segment.since)?.standing);
        let mut standings = Vec::from_iter(sample.map(standing));
        standings.sort_by_key(|standing| standing.map(|standing| standing.last));
        Victim {
            number,
            typical: standings.get(standings.len() / 2).copied().flatten(),
        }
    }

    /// How many blocks fill the tier is known only once it is full.
    fn fit_ghosts(&mut self) {
        let wanted = (self.shared.index.len() * GHOSTS_PER_BLOCK).max(4096);
        if wanted > 2 * self.ghost_places {
            (self.ghosts, self.ghost_places) = (Ghosts::new(wanted), wanted);
        }
    }
}

fn main_limit(limit: u64) -> u64 {
    limit - limit / WINDOW_SHARE
}

fn hash(key: Key) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}
