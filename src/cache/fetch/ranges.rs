//! Chooses the range of every GET that the cache sends. The functions are pure: callers say what is cached.
//!
//! Two rules hold for all of them:
//!
//! - A range is widened to whole grains of 16 KiB, so that tiny reads near each other share a request.
//! - A range stays within one *stripe*, an aligned 8 MiB of the object, so that each request has a single owner when
//!   stripes are spread over several machines. This also holds for the rest of a body that broke.
//!
//! Two kinds of lookup can cross a stripe boundary, because the object's size is not known when they are sent:
//!
//! - A suffix (`bytes=-N`) lies wherever the object ends. It asks for 8 MiB at most.
//! - A store sends checksums only if the GET has no `Range`. See [`can_bring_checksums`] and [`taken_from_answer`].
//!
//! Reads that go around the cache are not fetches: they are relayed with the client's own range.
//!
//! For example, a client reads from 5 MiB to 11 MiB of an object that the cache has never seen. [`for_unknown_object`]
//! gives 5 to 8 MiB and 8 to 11 MiB, and both requests are sent at once. If the body of the first breaks at 6 MiB,
//! [`for_fill`] gives 6 to 8 MiB.

use super::tuning::{LARGEST_WITH_CHECKSUMS, LOOKUP_HORIZON, WORTH_READING_ACROSS};
use crate::cache::base::span::{self, GRAIN, STRIPE, Span};
use crate::s3::ByteRange;

/// Stores parse an offset as a signed 64-bit number, so no object is larger.
const LARGEST_SIZE: u64 = i64::MAX.unsigned_abs();

/// The GETs with which a read learns the object's version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LookupRanges {
    pub first: ByteRange,
    /// The read's part of the following stripe. Asking for it only after the first answer would cost a second round
    /// trip, so this request is sent beside the first.
    pub second: Option<Span>,
}

/// For a read of an object whose size is not known.
pub fn for_unknown_object(read: ByteRange) -> LookupRanges {
    if let ByteRange::Suffix(length) = read {
        return LookupRanges {
            first: ByteRange::Suffix(length.clamp(GRAIN, STRIPE)),
            second: None,
        };
    }
    let wanted = read.resolve(LARGEST_SIZE).unwrap_or(LARGEST_SIZE - 1..LARGEST_SIZE);
    first_two_stripes(&span::widen(&wanted, LARGEST_SIZE))
}

/// For a read of an object that had `size` bytes when it was last seen. `gaps_in` tells which parts of a span are not
/// cached. `None` if the start of the read lacks nothing.
pub fn for_known_object(read: ByteRange, size: u64, gaps_in: impl FnOnce(&Span) -> Vec<Span>) -> Option<LookupRanges> {
    let wanted = read.resolve(size)?;
    let near = span::widen(&(wanted.start..wanted.end.min(wanted.start + LOOKUP_HORIZON)), size);
    let gap = first_needed(gaps_in(&near), &wanted)?;
    let mut ranges = first_two_stripes(&gap);
    if gap == near {
        // The object may have another size by now. The range that assumes no size is right for any version, so it is
        // preferred, provided that it starts early enough and stays within a stripe at the size that was last seen.
        let for_any_size = for_unknown_object(read).first;
        let at_last_size = for_any_size.resolve(size)?;
        if at_last_size.start <= wanted.start && span::first_stripe(&at_last_size) == at_last_size {
            ranges.first = for_any_size;
        }
    }
    Some(ranges)
}

fn first_two_stripes(wanted: &Span) -> LookupRanges {
    let first = span::first_stripe(wanted);
    let second = span::first_stripe(&(first.end..wanted.end));
    // A client that does not know the size asks for more than there is: from offset 0, or from near there up to a
    // distant end. Most such objects are small, so a second request would only fail. If the object is large after
    // all, the second round trip passes while the first 4 MiB or more arrive.
    let has_distant_end = second.end < wanted.end;
    let may_be_small = wanted.start == 0 || wanted.start < STRIPE / 2 && has_distant_end;
    LookupRanges {
        first: ByteRange::of(&first),
        second: if second.is_empty() || may_be_small {
            None
        } else {
            Some(second)
        },
    }
}

/// Whether a lookup of `range` may be sent without its `Range` header, which makes the store send its checksums.
/// That is so for the whole first stripe, since the answer then starts with the same bytes.
pub fn can_bring_checksums(range: ByteRange) -> bool {
    range == ByteRange::of(&(0..STRIPE))
}

/// The bytes to read from the answer to a lookup of `range`, now that it has told the object's size.
pub fn taken_from_answer(range: ByteRange, with_checksums: bool, size: u64) -> Option<Span> {
    if with_checksums && size <= LARGEST_WITH_CHECKSUMS {
        return Some(0..size);
    }
    range.resolve(size)
}

/// What to ask a shared cache for, in place of a lookup's `range`. Such a request has to name its stripe, so a suffix
/// needs the object's likely size. `None` leaves the lookup to the store.
pub fn for_shared_cache(range: ByteRange, likely_size: Option<u64>) -> Option<ByteRange> {
    let ByteRange::Suffix(_) = range else {
        return Some(range);
    };
    let span = range.resolve(likely_size?)?;
    (span::first_stripe(&span) == span).then(|| ByteRange::of(&span))
}

/// What a reader considers next: one stripe's part of `rest`, the bytes that it still has to read. The fetches for
/// all bytes in front of `from` have been arranged.
pub fn reader_stripe(rest: &Span, from: u64, size: u64) -> Span {
    let wanted = span::widen(rest, size);
    let start = if from <= rest.start { wanted.start } else { from };
    span::first_stripe(&(start..wanted.end))
}

/// The first of `gaps` that holds a byte of `wanted`. A gap that only the widening has touched is not worth a request.
pub fn first_needed(gaps: Vec<Span>, wanted: &Span) -> Option<Span> {
    gaps.into_iter().find(|gap| !span::overlap(gap, wanted).is_empty())
}

/// The parts of `span` that a prefetch fetches one after another. A short span is fetched all at once, so that
/// crossing a stripe boundary does not cost it a second round trip.
pub fn prefetch_batches(span: Span) -> impl Iterator<Item = Span> {
    let is_short = span::length(&span) <= STRIPE;
    span::cut(span, move |rest| {
        if is_short {
            rest.end
        } else {
            span::first_stripe(rest).end
        }
    })
}

/// The ranges that bring `gaps`, which are sorted. A prefetch reads across short cached spans to save requests.
pub fn for_prefetch(gaps: Vec<Span>) -> Vec<Span> {
    let joined = span::join(gaps, WORTH_READING_ACROSS);
    joined.into_iter().flat_map(span::stripes).collect()
}

/// The next request of a fill that still lacks `rest`, whether it is starting or resuming.
pub fn for_fill(rest: &Span) -> ByteRange {
    ByteRange::of(&span::first_stripe(rest))
}

#[cfg(test)]
mod tests;
