//! Where each block is, in memory. The blocks of a version never overlap here.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::RwLock;

use super::format::{BLOCK, Key, Location, Origin};
use crate::cache::base::address::ContentId;
use crate::cache::policy::{Stats, Usage};

const SHARDS: usize = 64;
/// In place of a segment's number, while the block waits for the writer.
pub const QUEUED: u32 = 0;

/// Why something is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Normal,
    /// `warm` has asked for it, so it takes the place of anything that was read earlier.
    Warmed,
    /// A client wrote it, so it takes the place of what was never reused.
    Written,
}

struct Entry {
    segment: u32,
    position: u32,
    length: u32,
    usage: Usage,
    /// When the block was last read before its last eviction, or 0.
    previous: u32,
    origin: Option<Box<Origin>>,
}

impl Entry {
    /// A new block counts as read once, since a read is what fetched it.
    fn new(segment: u32, location: &Location, now: u32) -> Self {
        Self {
            segment,
            position: location.position,
            length: location.length,
            usage: Usage::new(now, location.length),
            previous: 0,
            origin: location.origin.map(Box::new),
        }
    }

    fn span(&self, key: &Key) -> Range<u64> {
        key.offset..key.offset + u64::from(self.length)
    }

    fn location(&self, key: Key) -> Location {
        Location {
            key,
            position: self.position,
            length: self.length,
            origin: self.origin.as_deref().copied(),
        }
    }

    fn stored(&self, key: Key) -> Stored {
        Stored {
            location: self.location(key),
            stats: self.usage.stats(self.length, [self.previous, 0]),
        }
    }
}

pub struct Stored {
    pub location: Location,
    pub stats: Stats,
}

/// A block that has its new address in memory, and not yet in its segment.
pub struct Renamed {
    pub segment: u32,
    pub location: Location,
}

pub enum Found {
    /// Just the bytes that were asked for.
    Queued(Bytes),
    InSegment(u32, Location),
}

#[derive(Default)]
struct Shard {
    entries: BTreeMap<Key, Entry>,
    queued: HashMap<Key, (Bytes, Priority)>,
}

impl Shard {
    fn overlapping(&self, id: ContentId, span: Range<u64>) -> impl Iterator<Item = (&Key, &Entry)> {
        let first = Key {
            id,
            offset: span.start - span.start % BLOCK,
        };
        let candidates = self.entries.range(
            first..Key {
                id,
                offset: span.end.max(first.offset),
            },
        );
        candidates.filter(move |(key, entry)| entry.span(key).end > span.start && !span.is_empty())
    }

    fn holding(&self, id: ContentId, offset: u64) -> Option<(&Key, &Entry)> {
        let (key, entry) = self.entries.range(..=Key { id, offset }).next_back()?;
        (key.id == id && entry.span(key).contains(&offset)).then_some((key, entry))
    }

    /// Replaces all that it overlaps.
    fn insert(&mut self, key: Key, entry: Entry) {
        for old in Vec::from_iter(self.overlapping(key.id, entry.span(&key)).map(|(old, _)| *old)) {
            self.entries.remove(&old);
            self.queued.remove(&old);
        }
        self.entries.insert(key, entry);
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Padded(RwLock<Shard>);

pub struct Index(Box<[Padded; SHARDS]>);

impl Index {
    pub fn new() -> Self {
        Self(Box::new(std::array::from_fn(|_| Padded::default())))
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|shard| shard.0.read().entries.len()).sum()
    }

    /// Adds the length of each block to its name's entry in `sums`.
    pub fn sum_by_name(&self, sums: &mut HashMap<u64, u64>) {
        for shard in self.0.iter() {
            for (key, entry) in &shard.0.read().entries {
                *sums.entry(key.id.name).or_default() += u64::from(entry.length);
            }
        }
    }

    pub fn forget_all(&self) {
        for shard in self.0.iter() {
            *shard.0.write() = Shard::default();
        }
    }

    pub fn spans(&self, id: ContentId, within: Range<u64>) -> Vec<Range<u64>> {
        let shard = self.shard(id.name).read();
        let spans = shard
            .overlapping(id, within.clone())
            .map(|(key, entry)| entry.span(key));
        spans
            .map(|span| span.start.max(within.start)..span.end.min(within.end))
            .collect()
    }

    pub fn has_name(&self, name: u64, at: Option<u64>) -> bool {
        let shard = self.shard(name).read();
        let first_from = |version| {
            shard
                .entries
                .range(versions(name, version..=u64::MAX))
                .next()
                .map(|(key, _)| key.id)
        };
        let mut ids = std::iter::successors(first_from(0), |id| first_from(id.version.checked_add(1)?));
        ids.any(|id| at.is_none_or(|offset| shard.holding(id, offset).is_some()))
    }

    /// The block that holds all of `span`.
    pub fn find(&self, id: ContentId, span: &Range<u64>) -> Option<Found> {
        let (held, found) = self.find_start(id, span)?;
        (held == *span).then_some(found)
    }

    /// The block that holds the start of `span`, and how much of `span` that is.
    pub fn find_start(&self, id: ContentId, span: &Range<u64>) -> Option<(Range<u64>, Found)> {
        if span.is_empty() {
            return None;
        }
        let shard = self.shard(id.name).read();
        let (&key, entry) = shard.holding(id, span.start)?;
        let held = span.start..span.end.min(entry.span(&key).end);
        let found = match entry.segment {
            QUEUED => Found::Queued(shard.queued.get(&key)?.0.slice(within_block(key, &held))),
            segment => Found::InSegment(segment, entry.location(key)),
        };
        Some((held, found))
    }

    /// Notes that `served` bytes were read of the block that holds `offset`.
    pub fn touch(&self, id: ContentId, offset: u64, served: u32, now: u32) {
        if let Some((_, entry)) = self.shard(id.name).read().holding(id, offset) {
            entry.usage.touch(now, served.min(entry.length), entry.length);
        }
    }

    /// Adds a block that waits for the writer. Bytes at its start or end that the index has already are cut off first.
    /// If any bytes are left, `accept` gets their key and length, and may refuse them.
    pub fn enqueue(
        &self,
        key: Key,
        data: Bytes,
        now: u32,
        priority: Priority,
        accept: impl FnOnce(Key, usize) -> bool,
    ) {
        let mut shard = self.shard(key.id.name).write();
        let mut span = key.offset..key.offset + data.len() as u64;
        if priority == Priority::Warmed {
            for (_, entry) in shard.overlapping(key.id, span.clone()) {
                entry.usage.mark_warmed(now);
            }
        }
        while !span.is_empty()
            && let Some((held, entry)) = shard.holding(key.id, span.start)
        {
            span.start = entry.span(held).end;
        }
        while !span.is_empty()
            && let Some((held, _)) = shard.holding(key.id, span.end - 1)
        {
            span.end = held.offset;
        }
        if span.is_empty() {
            return;
        }
        let data = data.slice(within_block(key, &span));
        let key = Key {
            offset: span.start,
            ..key
        };
        if accept(key, data.len()) {
            let location = Location {
                key,
                position: 0,
                length: data.len() as u32,
                origin: None,
            };
            let entry = Entry::new(QUEUED, &location, now);
            match priority {
                Priority::Normal => {}
                Priority::Warmed => entry.usage.mark_warmed(now),
                Priority::Written => entry.usage.mark_written(),
            }
            shard.insert(key, entry);
            shard.queued.insert(key, (data, priority));
        }
    }

    pub fn queued(&self, key: Key) -> Option<Bytes> {
        Some(self.shard(key.id.name).read().queued.get(&key)?.0.clone())
    }

    /// The stats of a block that is warmed.
    pub fn warmed(&self, key: Key) -> Option<Stats> {
        let shard = self.shard(key.id.name).read();
        shard
            .entries
            .get(&key)
            .filter(|entry| entry.usage.is_warmed())
            .map(|entry| entry.stored(key).stats)
    }

    /// Whether a client wrote this queued block. It may have been read since.
    pub fn is_upload(&self, key: Key) -> bool {
        let shard = self.shard(key.id.name).read();
        matches!(shard.queued.get(&key), Some((_, Priority::Written)))
    }

    /// Notes where a queued block was written, unless it was forgotten or replaced meanwhile.
    pub fn mark_written(&self, segment: u32, location: Location, previous: u32) {
        let mut shard = self.shard(location.key.id.name).write();
        let is_same = |entry: &&mut Entry| entry.segment == QUEUED && entry.length == location.length;
        if let Some(entry) = shard.entries.get_mut(&location.key).filter(is_same) {
            entry.segment = segment;
            entry.position = location.position;
            entry.previous = previous;
            shard.queued.remove(&location.key);
        }
    }

    /// Adds a block that is on disk, unless those that it overlaps hold more.
    pub fn restore(&self, segment: u32, location: Location, last: u32, previous: u32) {
        let entry = Entry {
            previous,
            ..Entry::new(segment, &location, last)
        };
        self.add(location.key, entry);
    }

    /// Like [`Self::restore`], for a block that a client wrote.
    pub fn add_written(&self, segment: u32, location: Location, now: u32) {
        let entry = Entry::new(segment, &location, now);
        entry.usage.mark_written();
        self.add(location.key, entry);
    }

    fn add(&self, key: Key, entry: Entry) {
        let mut shard = self.shard(key.id.name).write();
        match shard
            .overlapping(key.id, entry.span(&key))
            .map(|(_, old)| old.length)
            .sum::<u32>()
        {
            0 => _ = shard.entries.insert(key, entry),
            held if held <= entry.length => shard.insert(key, entry),
            _ => {}
        }
    }

    pub fn stored(&self, key: Key, segment: u32) -> Option<Stored> {
        let shard = self.shard(key.id.name).read();
        shard
            .entries
            .get(&key)
            .filter(|entry| entry.segment == segment)
            .map(|entry| entry.stored(key))
    }

    /// Removes the block if it is in that segment.
    pub fn remove(&self, key: Key, segment: u32) -> Option<Stored> {
        let mut shard = self.shard(key.id.name).write();
        let (_, entry) = shard
            .entries
            .extract_if(key..=key, |_, entry| entry.segment == segment)
            .next()?;
        shard.queued.remove(&key);
        Some(entry.stored(key))
    }

    /// Removes the blocks that start within `span`, and tells where each one's bytes are.
    pub fn take(&self, id: ContentId, span: Range<u64>) -> Vec<(Key, Found)> {
        let Shard { entries, queued } = &mut *self.shard(id.name).write();
        let key = |offset| Key { id, offset };
        let taken = entries.extract_if(key(span.start)..key(span.end), |_, _| true);
        let found = taken.map(|(key, entry)| match queued.remove(&key) {
            Some((data, _)) => (key, Found::Queued(data)),
            None => (key, Found::InSegment(entry.segment, entry.location(key))),
        });
        found.collect()
    }

    pub fn forget_name(&self, name: u64, keep: Option<ContentId>) {
        let Shard { entries, queued } = &mut *self.shard(name).write();
        // Two ranges around the version to keep, so that the cost does not grow with its size.
        let mut ranges = Vec::new();
        match keep.filter(|keep| keep.name == name) {
            Some(keep) => {
                ranges.extend(keep.version.checked_sub(1).map(|last| 0..=last));
                ranges.extend(keep.version.checked_add(1).map(|first| first..=u64::MAX));
            }
            None => ranges.push(0..=u64::MAX),
        }
        for range in ranges {
            for (key, _) in entries.extract_if(versions(name, range), |_, _| true) {
                queued.remove(&key);
            }
        }
    }

    fn shard(&self, name: u64) -> &RwLock<Shard> {
        &self.0[name as usize % SHARDS].0
    }
}

/// An object's `span`, counted from the start of the block that holds it.
pub fn within_block(key: Key, span: &Range<u64>) -> Range<usize> {
    (span.start - key.offset) as usize..(span.end - key.offset) as usize
}

fn versions(name: u64, versions: RangeInclusive<u64>) -> RangeInclusive<Key> {
    let key = |version, offset| Key {
        id: ContentId { name, version },
        offset,
    };
    key(*versions.start(), 0)..=key(*versions.end(), u64::MAX)
}
