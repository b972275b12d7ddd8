//! The promises of `docs/consistency.md`, checked against a finished history.
//!
//! Each sets a *floor* for a read: what it returns must have been in the store at some point between the floor and
//! its answer. Bytes are checked as they arrive, in `client`.

use std::time::Duration;

use super::history::{History, Question, Read, Reply, Stamp, State};
use super::store::Quirks;
use crate::config::Freshness;
use crate::s3::ByteRange;

pub fn check(history: &History, freshness: &Freshness, quirks: Quirks) {
    for write in &history.writes {
        assert!(
            !write.is_acknowledged || write.landed < write.ended,
            "acknowledged before it landed: {write:?}"
        );
    }
    for read in &history.reads {
        if let Some(reply) = &read.reply
            && let Some(promise) = (Case {
                history,
                freshness,
                quirks,
                read,
                reply,
            })
            .broken_promise()
        {
            let key = read.question.key;
            let states = history.states[key].iter().map(|state| format!("{state:?}\n"));
            let writes = history.writes.iter().filter(|write| write.keys.contains(&key));
            let sweeps = history.sweeps.iter().filter(|sweep| sweep.keys.contains(&key));
            let reads = history
                .reads
                .iter()
                .filter(|other| other.question.key == key && other.began < reply.at);
            let lines: String = states
                .chain(writes.map(|write| format!("{write:?}\n")))
                .chain(sweeps.map(|sweep| format!("{sweep:?}\n")))
                .chain(reads.map(|read| format!("{read:?}\n")))
                .collect();
            panic!("broken promise: {promise}\n{read:?}\n{freshness:?} {quirks:?}\nthe key's history:\n{lines}");
        }
    }
}

struct Case<'a> {
    history: &'a History,
    freshness: &'a Freshness,
    quirks: Quirks,
    read: &'a Read,
    reply: &'a Reply,
}

impl Case<'_> {
    fn broken_promise(&self) -> Option<&'static str> {
        let (
            Read {
                question,
                began,
                is_calm,
                ..
            },
            reply,
        ) = (self.read, self.reply);
        let states = &self.history.states[question.key];
        if reply.status >= 500 || reply.is_broken {
            let is_current = |state: &State| state.content == reply.content && state.until == Stamp::NEVER;
            let was_replaced = states
                .iter()
                .any(|state| state.until > self.age_floor() && !is_current(state));
            if *is_calm && !(reply.is_broken && was_replaced) {
                return Some("a read succeeds unless the store fails or the object changes");
            }
            if reply.status >= 500 {
                return None;
            }
        }
        let explaining = states
            .iter()
            .filter(|state| state.from < reply.at && self.explains(state));
        let Some(until) = explaining.map(|state| state.until).max() else {
            return Some("the answer is one that the store would have given");
        };
        let stated_age = reply.age.map(|age| began.before(Duration::from_secs(age + 1)));
        let floors = [
            ("a refusal is confirmed first", (reply.status >= 400).then_some(*began)),
            ("read your writes", self.write_floor()),
            ("close-to-open", self.open_floor()),
            ("no answer is older than the settings allow", Some(self.age_floor())),
            ("no answer is older than its Age", stated_age),
        ];
        floors
            .into_iter()
            .find(|(_, floor)| floor.is_some_and(|floor| until < floor))
            .map(|(promise, _)| promise)
    }

    /// Whether the store, in this state, could have given the reply.
    fn explains(&self, state: &State) -> bool {
        let (
            Question {
                if_match,
                if_none_match,
                range,
                ..
            },
            reply,
        ) = (self.read.question, self.reply);
        let Some(content) = state.content else {
            return reply.status == 404;
        };
        let fails = if_match.is_some_and(|wanted| wanted != content);
        let is_relayed = reply.cache == "BYPASS";
        match reply.status {
            200 | 206 => {
                (reply.content, reply.label) == (Some(content), Some(state.label))
                    && (!fails || is_relayed && self.quirks.ignores_conditions)
                    && (if_none_match != Some(content) || is_relayed && self.quirks.ignores_conditions)
                    && ((reply.status == 206) == range.is_some() || is_relayed && self.quirks.ignores_range)
            }
            304 => if_none_match == Some(content),
            412 => fails,
            416 => range.is_some_and(|range| range.resolve(content.size).is_none()),
            _ => false,
        }
    }

    fn age_floor(&self) -> Stamp {
        let (Read { question, began, .. }, freshness) = (self.read, self.freshness);
        let opens = match question.range {
            None => true,
            Some(ByteRange::Suffix(_)) => !self.may_be_excused(),
            Some(_) => false,
        };
        let usual = if opens {
            freshness.max_age
        } else {
            freshness.max_age.max(freshness.range_max_age)
        };
        let grace = if self.reply.cache == "STALE" {
            freshness.stale_if_error
        } else {
            Duration::ZERO
        };
        began.before(if question.no_cache {
            Duration::ZERO
        } else {
            usual.saturating_add(grace)
        })
    }

    /// Whether a HEAD or listing may have named the object since the last suffix read.
    fn may_be_excused(&self) -> bool {
        let Read { question, began, .. } = self.read;
        let earlier = || {
            self.history
                .reads
                .iter()
                .filter(|other| other.question.key == question.key && other.began < *began)
        };
        let suffixes = earlier().filter(|other| matches!(other.question.range, Some(ByteRange::Suffix(_))));
        let last_suffix = suffixes.map(|other| other.began).max().unwrap_or_default();
        let heads = earlier()
            .filter(|other| other.question.is_head)
            .filter_map(|head| Some(head.reply.as_ref()?.at));
        let listings = self
            .history
            .sweeps
            .iter()
            .filter(|sweep| sweep.is_listing && sweep.began < *began);
        heads
            .chain(listings.map(|listing| listing.ended))
            .any(|named| named > last_suffix)
    }

    fn write_floor(&self) -> Option<Stamp> {
        let Read { question, began, .. } = self.read;
        let over = self
            .history
            .writes
            .iter()
            .filter(|write| write.keys.contains(&question.key) && write.ended < *began);
        // One that has yet to land leaves nothing to rely on.
        over.map(|write| {
            if write.landed == Stamp::NEVER {
                write.received
            } else {
                write.landed
            }
        })
        .filter(|floor| *floor != Stamp::NEVER)
        .max()
        .map(|floor| floor.min(*began))
    }

    /// Nobody gets anything older than what a finished open, listing or purge found.
    fn open_floor(&self) -> Option<Stamp> {
        let Read { question, began, .. } = self.read;
        let was_confirmed = |other: &&Read| {
            let is_answered = |reply: &Reply| reply.at < *began && reply.status < 500 && reply.cache != "STALE";
            other.question.key == question.key
                && (other.question.no_cache || other.question.range.is_none() && self.freshness.max_age.is_zero())
                && other.reply.as_ref().is_some_and(is_answered)
        };
        let opens = self.history.reads.iter().filter(was_confirmed).map(|open| open.began);
        let sweeps = self.history.sweeps.iter().filter(|sweep| sweep.ended < *began);
        opens
            .chain(
                sweeps
                    .filter(|sweep| sweep.keys.contains(&question.key))
                    .map(|sweep| sweep.began),
            )
            .max()
    }
}
