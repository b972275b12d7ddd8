//! Finding a name's current version: from the catalog, from a request that is under way, or from a new one.
//!
//! A reader may share only a request that was sent late enough for it, so sharing never makes an answer older.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use http::HeaderValue;
use tokio::sync::watch;

use crate::cache::base::span::{self, GRAIN, RUN, Span};
use crate::cache::base::time::Moment;
use crate::cache::fetch::origin::Terms;
use crate::cache::fetch::probe::{Answer, LookupKind, Probe};
use crate::cache::names::state::{CachedHead, State};
use crate::cache::{NameRef, PinnedVersion};
use crate::s3::{ByteRange, Error};

/// A few confirmations of one name may run side by side, so that a lone reader never waits for two round trips.
/// Those who come later share the next.
const MAX_CONFIRMATIONS: usize = 3;
/// First reads of different parts of an unknown object.
const MAX_LOOKUPS: usize = 16;
/// A request and its answer's head.
const WEIGHT: u64 = 32 << 10;

/// A request under way.
#[derive(Debug)]
pub struct Lookup {
    pub sent: Moment,
    /// The oldest that its answer can be, should it come from a cache further up.
    pub oldest: Moment,
    pub terms: Terms,
    /// The bytes that it may bring.
    pub range: Option<ByteRange>,
    /// It brings them only if the object has changed.
    pub is_conditional: bool,
    pub answer: watch::Sender<Option<Answer>>,
}

impl Lookup {
    async fn answer(&self) -> Answer {
        let answer = self
            .answer
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|answer| answer.clone());
        answer.unwrap_or_else(|| Answer::Failed(Error::internal("A look-up ended without an answer.")))
    }

    /// Whether it may bring some of `range`. With no size, a suffix could be anywhere.
    fn may_bring(&self, range: ByteRange, size: Option<u64>) -> bool {
        let extent = |range: ByteRange| match (range, size) {
            (ByteRange::Suffix(_), None) => 0..u64::MAX,
            _ => range.resolve(size.unwrap_or(u64::MAX)).unwrap_or_default(),
        };
        self.range
            .is_some_and(|own| !span::overlap(&extent(own), &extent(range)).is_empty())
    }
}

/// What a reader wants to learn.
#[derive(Clone, Copy, Debug, Default)]
pub struct LookupOptions<'a> {
    /// The oldest confirmation that will do.
    pub max_age: Duration,
    /// The bytes that it will read; `None` for the head alone.
    pub range: Option<ByteRange>,
    pub is_prefetch: bool,
    /// The proxies that its request has passed, by which each knows a loop.
    pub via: &'a [HeaderValue],
}

pub struct Found {
    pub object: PinnedVersion,
    pub age: Duration,
    /// Whether the upstream was asked for this reader's sake.
    pub asked: bool,
    /// What that request brought of the object's bytes.
    pub brought: Span,
    pub request_id: Option<HeaderValue>,
}

enum Step {
    Done(Arc<CachedHead>, Moment),
    Share(Arc<Lookup>),
    /// Wait for one of these to end, and think again.
    Queue(Vec<Arc<Lookup>>),
    Ask(LookupKind),
}

impl NameRef {
    /// The version, if the catalog's confirmation is young enough. This is the whole of a hit's look-up.
    pub fn fresh(&self, max_age: Duration) -> Option<(Arc<CachedHead>, Duration)> {
        if max_age.is_zero() {
            return None;
        }
        let now = self.cache.time.now();
        let state = self.entry.state.read();
        let (known, age) = state
            .confirmed(&self.terms)
            .map(|(known, at)| (known.clone(), now.since(at)))?;
        let is_due = age > max_age / 2 && now >= state.next_refresh && state.lookups.is_empty();
        drop(state);
        if age > max_age {
            return None;
        }
        if is_due {
            self.refresh(max_age, now);
        }
        Some((known, age))
    }

    /// Reconfirms an object in use before its confirmation runs out, so that no reader waits.
    fn refresh(&self, max_age: Duration, now: Moment) {
        let Some(lease) = self.cache.tiers.memory.lease_prefetch(WEIGHT) else {
            return;
        };
        let mut state = self.entry.state.write();
        if now >= state.next_refresh {
            state.next_refresh = now.after(max_age / 8);
            let want = LookupOptions {
                max_age: max_age / 4,
                is_prefetch: true,
                ..LookupOptions::default()
            };
            Probe::launch(self, &mut state, LookupKind::Head, want, lease);
        }
    }

    /// The version, or the answer that came instead of one.
    pub async fn find(&self, want: LookupOptions<'_>) -> Result<Found, Answer> {
        let arrived = self.cache.time.mark();
        let oldest = arrived.before(want.max_age);
        let (mut lease, mut asked) = (None, false);
        loop {
            let step = {
                let mut state = self.entry.state.write();
                match (self.next_step(&state, want, arrived, oldest), lease.take()) {
                    (Step::Ask(question), Some(lease)) => {
                        Step::Share(Probe::launch(self, &mut state, question, want, lease))
                    }
                    (step, _) => step,
                }
            };
            let (known, at, brought, request_id) = match step {
                Step::Done(known, at) => (known, at, 0..0, None),
                Step::Ask(_) if want.is_prefetch => {
                    lease = Some(self.cache.tiers.memory.lease_prefetch(WEIGHT).ok_or(Answer::NoRoom)?);
                    continue;
                }
                Step::Ask(_) => {
                    lease = Some(self.cache.admit(WEIGHT).await.map_err(|_| Answer::NoRoom)?);
                    continue;
                }
                Step::Queue(lookups) => {
                    asked = true;
                    match select_all(lookups.iter().map(|lookup| Box::pin(lookup.answer())))
                        .await
                        .0
                    {
                        unreachable @ Answer::Failed(_) => return Err(unreachable),
                        _ => continue,
                    }
                }
                Step::Share(lookup) => match lookup.answer().await {
                    Answer::Version {
                        known,
                        true_at,
                        brought,
                        request_id,
                    } => {
                        asked = true;
                        (known, true_at, brought, request_id)
                    }
                    // A refusal is no version: it holds only for those who were here when it was asked for.
                    Answer::Refused(_) if lookup.sent < arrived => continue,
                    other => return Err(other),
                },
            };
            let age = if at > arrived {
                Duration::ZERO
            } else {
                self.cache.time.now().since(at)
            };
            return Ok(Found {
                object: self.clone().at(known),
                age,
                asked,
                brought,
                request_id,
            });
        }
    }

    fn next_step(&self, state: &State, want: LookupOptions<'_>, arrived: Moment, oldest: Moment) -> Step {
        if let Some((known, at)) = state.confirmed(&self.terms).filter(|(_, at)| *at >= oldest) {
            return Step::Done(known.clone(), at);
        }
        let size = state.known.as_ref().map(|known| known.content.size);
        let standing = || state.lookups.iter().filter(|lookup| state.still_stands(lookup.sent));
        let overlaps = |lookup: &Lookup| want.range.is_some_and(|range| lookup.may_bring(range, size));
        let question = match standing().any(|lookup| overlaps(lookup)) {
            true => LookupKind::Head,
            false => self.question(state, want),
        };
        let brings_bytes = matches!(question, LookupKind::Bytes(_));
        let is_late_enough =
            |lookup: &Lookup| lookup.oldest >= oldest && (lookup.sent > arrived || state.trusts(lookup.sent));
        let shared = standing()
            .filter(|lookup| lookup.terms == self.terms && is_late_enough(lookup))
            .max_by_key(|lookup| (overlaps(lookup), std::cmp::Reverse(lookup.sent)));
        let is_full = standing().count() >= if brings_bytes { MAX_LOOKUPS } else { MAX_CONFIRMATIONS };
        match shared {
            Some(shared) if !brings_bytes || is_full => Step::Share(shared.clone()),
            None if is_full => Step::Queue(standing().cloned().collect()),
            _ => Step::Ask(question),
        }
    }

    /// One request that both settles the version and brings the first bytes that are missing.
    fn question(&self, state: &State, want: LookupOptions<'_>) -> LookupKind {
        let Some(range) = want.range else {
            return LookupKind::Head;
        };
        let Some(known) = state.reliable() else {
            let start = match range {
                ByteRange::Between(first, _) | ByteRange::From(first) => Some(first),
                ByteRange::Suffix(_) => None,
            };
            // After a restart or a write-through there are bytes and no head: a GET would download them again.
            let has_bytes = self.cache.tiers.has_name(self.name_key(), start);
            return if has_bytes {
                LookupKind::Head
            } else {
                LookupKind::Bytes(first_fetch(range))
            };
        };
        let size = known.content.size;
        let Some(wanted) = range.resolve(size) else {
            return LookupKind::Head;
        };
        let near = span::widen(&(wanted.start..wanted.end.min(wanted.start + 4 * RUN)), size);
        let gaps = self.cache.tiers.gaps(&known.content, &near);
        match gaps.iter().find(|gap| !span::overlap(gap, &wanted).is_empty()) {
            Some(gap) if *gap == near => LookupKind::Bytes(first_fetch(range)),
            Some(gap) => LookupKind::Bytes(ByteRange::of(&span::first_run(gap))),
            // A 304 would not show metadata that was replaced within the second of `Last-Modified`.
            None if !known.head.is_settled && self.cache.time.now().since(known.learned).as_secs() >= 2 => {
                LookupKind::Head
            }
            None if known.terms != self.terms || want.is_prefetch => LookupKind::Head,
            None => LookupKind::IfChanged(known.clone(), first_fetch(range)),
        }
    }

    /// Waits for the look-ups that are bringing some of `span`.
    pub(in crate::cache) async fn settle(&self, span: &Span, size: u64) {
        let overlaps = |(_, own): &(&Arc<Lookup>, Span)| !span::overlap(own, span).is_empty();
        let lookups: Vec<_> = bringing(&self.entry.state.read(), size)
            .filter(overlaps)
            .map(|(lookup, _)| lookup.clone())
            .collect();
        for lookup in lookups {
            lookup.answer().await;
        }
    }
}

/// The look-ups under way that bring bytes, and which ones of an object of `size`.
fn bringing(state: &State, size: u64) -> impl Iterator<Item = (&Arc<Lookup>, Span)> {
    let lookups = state
        .lookups
        .iter()
        .filter(|lookup| !lookup.is_conditional && state.still_stands(lookup.sent));
    lookups.filter_map(move |lookup| Some((lookup, lookup.range?.resolve(size)?)))
}

/// What is left of `span` for flights, so that none fetches the same bytes beside a look-up.
pub fn unpromised(state: &State, span: &Span, size: u64) -> Vec<Span> {
    let mut promised: Vec<Span> = bringing(state, size).map(|(_, span)| span).collect();
    promised.sort_by_key(|span| span.start);
    span::gaps(span, promised)
}

/// The range to ask of an object whose size is not known.
pub fn first_fetch(range: ByteRange) -> ByteRange {
    match range {
        ByteRange::Suffix(length) => ByteRange::Suffix(length.clamp(GRAIN, RUN)),
        _ => {
            let limit = i64::MAX.unsigned_abs();
            let wanted = range.resolve(limit).unwrap_or(limit - 1..limit);
            ByteRange::of(&span::first_run(&span::widen(&wanted, limit)))
        }
    }
}
