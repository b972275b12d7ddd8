//! The waste bound: unused prefetched bytes stay within about three times what clients have read of that prefix.
//!
//! The check uses only what clients asked for and what the store sent, never the prefetcher's own account. It goes
//! through the history in order, and requires of each directory with all that lies under it, after each answer of the
//! store:
//!
//! ```text
//! unused <= 3.5 * read
//! ```
//!
//! *Unused* are the bytes that the store has sent and that no client has asked for so far. It does not matter whether
//! the request was marked as a prefetch, because the prefetcher can also widen a client's own request. Bytes that were
//! sent twice count twice. *Read* is the sum of the clients' requests. These are the allowances:
//!
//! | Allowance | Reason |
//! |---|---|
//! | The factor is 3.5. | The promise says "about three". |
//! | A read counts as the aligned 16 KiB pieces that it touches. | The cache fetches no less, with or without prefetching. |
//! | A listing, or a GET that gets no bytes, counts as 16 KiB. | It costs a round trip, as a small read does. |
//! | A GET that gets a 412 counts as its range. | Next files' footers are fetched as long as a GET's range, before its answer is known. |
//! | The answer to a GET of the first byte is never unused. | The proxy sends that to show the right to read. |
//! | The last 64 KiB of a Parquet file are never unused. | The promise sets footers aside. The model's are shorter. |
//! | After a HEAD, the object's first 256 KiB are an *index*, and 16 of those may go unused. | A read mostly follows a HEAD, and engines open that many files before they read any. |
//! | After a listing of a commit log, its entries' first 256 KiB are indexes too. | A table's reader needs them all before it can read any data. |
//!
//! Retries need no allowance: only the bytes that the proxy took from a body count, and only within the range that it
//! asked for. The model has no traces. With a shared cache, the bound holds for each node, and what a node takes from
//! that cache counts as sent by the store.
//!
//! For example, a client reads four objects of 10 KiB whose names count up. That is 64 KiB read, so the proxy may fetch
//! 224 KiB of the next objects. If the fifth has 8 MiB and the proxy fetches all of it, the check fails.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::proxy::model::history::{History, Sent, Served, Stamp};
use crate::proxy::model::world::World;
use crate::s3::ByteRange;

const FACTOR: f64 = 3.5;
const SMALLEST_READ: u64 = 16 << 10;
const FOOTER: u64 = 64 << 10;
const INDEX: u64 = 256 << 10;
const FREE_INDEXES: u64 = 16;

type Span = Range<u64>;

/// Gives the largest share of its bound that any directory's unused bytes reached.
pub fn check(world: &World, history: &History, node: usize) -> f64 {
    let mut directories = BTreeMap::<&str, Directory>::new();
    let mut largest_share = 0.0;
    for (at, key, step) in steps(world, history, node) {
        let prefix = world.directory_of(key);
        let directory = directories.entry(prefix).or_default();
        match step {
            Step::Get { range, size } => directory.get(key, range, size),
            Step::Stripe(range) => directory.ask(key, range),
            Step::Head => directory.head(key),
            Step::List => {
                directory.read += SMALLEST_READ;
                directory.is_a_listed_log = prefix.ends_with("_delta_log/");
            }
            Step::Answer(served, sent) => {
                directory.receive(key, served, sent, world.keys[key].is_parquet);
                let under_prefix = || directories.iter().filter(|(each, _)| each.starts_with(prefix));
                let unused: u64 = under_prefix().map(|(_, each)| each.unused()).sum();
                let read: u64 = under_prefix().map(|(_, each)| each.read).sum();
                let share = unused as f64 / (FACTOR * read as f64);
                assert!(
                    share <= 1.0 || unused == 0,
                    "broken promise: at {at:?}, {prefix} has {unused} unused bytes for {read} that were read\n{:?}\n{}",
                    world.settings,
                    story(world, history, node, prefix, at),
                );
                largest_share = share.max(largest_share);
            }
        }
    }
    largest_share
}

enum Step<'a> {
    /// A client asks for `range` of an object that has this size.
    Get {
        range: ByteRange,
        size: u64,
    },
    /// Another node asks for this range. Those bytes are not unused, but they pay for nothing.
    Stripe(ByteRange),
    Head,
    /// A client lists a prefix that includes the key's directory.
    List,
    Answer(&'a Served, &'a Sent),
}

/// Everything that bears on the bound, in order of time, with the key that it concerns.
fn steps<'a>(world: &World, history: &'a History, node: usize) -> Vec<(Stamp, usize, Step<'a>)> {
    let mut steps = Vec::new();
    // A client that left early got no version, and may have been served any. It is credited with the largest. So is
    // one whose condition failed.
    let largest_size = |key: usize| {
        let contents = history.states[key].iter().filter_map(|state| state.content);
        contents.map(|content| content.size).max().unwrap_or(0)
    };
    for read in history.reads.iter().filter(|read| read.node == node) {
        let key = read.question.key;
        let size = match &read.reply {
            Some(reply) if reply.status < 500 && reply.status != 412 => reply.content.map_or(0, |content| content.size),
            _ => largest_size(key),
        };
        // A store may ignore a relayed range. The client then receives the whole object, so none of it is unused.
        let got_all = read.reply.as_ref().is_some_and(|reply| reply.status == 200);
        let range = read.question.range.filter(|_| !got_all).unwrap_or(ByteRange::From(0));
        let step = if read.question.is_head {
            Step::Head
        } else {
            Step::Get { range, size }
        };
        steps.push((read.began, key, step));
    }
    for &(at, _, key) in history.warmed.iter().filter(|(_, warmed, _)| *warmed == node) {
        let range = ByteRange::From(0);
        let size = largest_size(key);
        steps.push((at, key, Step::Get { range, size }));
    }
    for asked in history.stripes_asked.iter().filter(|asked| asked.node == node) {
        steps.push((asked.at, asked.key, Step::Stripe(asked.range)));
    }
    for listing in history.listings.iter().filter(|listing| listing.node == node) {
        let mut keys = Vec::from_iter(listing.keys.clone());
        keys.dedup_by_key(|key| world.directory_of(*key));
        steps.extend(keys.into_iter().map(|key| (listing.began, key, Step::List)));
    }
    for served in history.served.iter().filter(|served| served.node == node) {
        if let (Some(key), Some(sent)) = (served.key, &served.sent) {
            steps.push((served.at, key, Step::Answer(served, sent)));
        }
    }
    steps.sort_by_key(|(at, ..)| *at);
    steps
}

#[derive(Default)]
struct Directory {
    read: u64,
    is_a_listed_log: bool,
    objects: BTreeMap<usize, Object>,
}

#[derive(Default)]
struct Object {
    /// Every range that clients have asked for.
    asked: Vec<ByteRange>,
    /// The spans that nobody has asked for, each with the size of its version.
    unused: Vec<Sent>,
    was_headed: bool,
}

impl Directory {
    fn get(&mut self, key: usize, range: ByteRange, size: u64) {
        self.read += length(&rounded(range, size)).max(SMALLEST_READ);
        self.ask(key, range);
    }

    fn ask(&mut self, key: usize, range: ByteRange) {
        let object = self.objects.entry(key).or_default();
        object.asked.push(range);
        object.unused = without(&object.unused, range);
    }

    fn head(&mut self, key: usize) {
        self.objects.entry(key).or_default().was_headed = true;
    }

    fn receive(&mut self, key: usize, served: &Served, sent: &Sent, is_parquet: bool) {
        if served.range == Some(ByteRange::Between(0, 0)) {
            return;
        }
        let size = sent.size;
        // Some stores ignore the range and send the whole object, which is not the prefetcher's doing.
        let wanted = served.range.unwrap_or(ByteRange::From(0)).resolve(size);
        let mut span = overlap(&sent.span, &wanted.unwrap_or_default());
        if is_parquet {
            span.end = span.end.min(size.saturating_sub(FOOTER));
        }
        let object = self.objects.entry(key).or_default();
        let mut unused = vec![Sent { size, span }];
        for &range in &object.asked {
            unused = without(&unused, range);
        }
        object.unused.extend(unused);
    }

    fn unused(&self) -> u64 {
        let mut total = 0;
        let mut in_indexes = 0;
        for object in self.objects.values() {
            for Sent { span, .. } in &object.unused {
                total += length(span);
                if object.was_headed || self.is_a_listed_log {
                    in_indexes += length(&overlap(span, &(0..INDEX)));
                }
            }
        }
        total - in_indexes.min(FREE_INDEXES * INDEX)
    }
}

fn length(span: &Span) -> u64 {
    span.end.saturating_sub(span.start)
}

fn overlap(one: &Span, other: &Span) -> Span {
    one.start.max(other.start)..one.end.min(other.end)
}

/// The aligned pieces of 16 KiB that `range` touches in an object of `size`.
fn rounded(range: ByteRange, size: u64) -> Span {
    // A range that starts just past the end still touches the last piece.
    let span = range
        .resolve(size)
        .or(range.resolve(size.next_multiple_of(SMALLEST_READ)));
    let Some(span) = span else { return 0..0 };
    span.start / SMALLEST_READ * SMALLEST_READ..span.end.next_multiple_of(SMALLEST_READ).min(size)
}

/// What is left of `spans` once a client has asked for `range`.
fn without(spans: &[Sent], range: ByteRange) -> Vec<Sent> {
    // The cache fetches a short suffix as the object's last 16 KiB, since it may not know the size to align it by.
    let range = match range {
        ByteRange::Suffix(length) => ByteRange::Suffix(length.max(SMALLEST_READ)),
        other => other,
    };
    let mut left = Vec::new();
    for &Sent { size, ref span } in spans {
        let asked = rounded(range, size);
        for side in [0..asked.start, asked.end..size] {
            let span = overlap(span, &side);
            if !span.is_empty() {
                left.push(Sent { size, span });
            }
        }
    }
    left
}

/// One line for each step in the directory `prefix`, up to the time `until`.
fn story(world: &World, history: &History, node: usize, prefix: &str, until: Stamp) -> String {
    let mut lines = String::new();
    for (at, key, step) in steps(world, history, node) {
        if at > until || world.directory_of(key) != prefix {
            continue;
        }
        let name = &world.keys[key].name;
        lines += &match step {
            Step::Get { range, size } => format!("{at:?}: GET {name} {range} of {size}\n"),
            Step::Stripe(range) => format!("{at:?}: another node asks for {name} {range}\n"),
            Step::Head => format!("{at:?}: HEAD {name}\n"),
            Step::List => format!("{at:?}: LIST\n"),
            Step::Answer(served, Sent { size, span }) => {
                let reason = if served.is_prefetch { "a prefetch" } else { "a client" };
                format!("    store at {at:?}: {name} {span:?} of {size}, for {reason}\n")
            }
        };
    }
    lines
}
