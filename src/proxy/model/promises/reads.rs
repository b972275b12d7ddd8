//! The promises for a GET or HEAD.

use std::time::Duration;

use super::floors::{self, Verdict, require};
use crate::proxy::model::history::{Denial, History, Listing, Question, Read, Reply, Right, Stamp, State};
use crate::proxy::model::settings::{Ages, is_commit_log};
use crate::proxy::model::world::{Clock, World};
use crate::s3::ByteRange;

pub fn check(world: &World, history: &History, read: &Read) -> Verdict {
    let Some(reply) = &read.reply else { return Ok(()) };
    let Question { key, principal, .. } = read.question;
    let rights = world.rights_to_read(key);
    let applies = |denial: &&Denial| denial.principal == principal && rights.contains(&denial.right);
    let case = Case {
        world,
        history,
        read,
        reply,
        ages: world.settings.ages(&world.keys[key].name),
        denials: history.denials.iter().filter(applies).collect(),
    };
    match reply.status {
        500.. => case.check_failure(),
        403 => require(
            case.refused_at(read).is_some(),
            "a read is refused only if the store refuses it",
        ),
        _ => {
            if reply.is_broken {
                case.check_failure()?;
            }
            case.check_version()?;
            case.check_permission()
        }
    }
}

/// The GETs with which clients open a file without a HEAD.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    Start,
    Suffix,
    Whole,
}

fn opening(question: &Question) -> Option<Opening> {
    match question.range {
        _ if question.is_head => None,
        None => Some(Opening::Whole),
        Some(_) if question.if_match.is_some() => None,
        Some(ByteRange::Between(0, _) | ByteRange::From(0)) => Some(Opening::Start),
        Some(ByteRange::Suffix(_)) => Some(Opening::Suffix),
        Some(_) => None,
    }
}

struct Case<'a> {
    world: &'a World,
    history: &'a History,
    read: &'a Read,
    reply: &'a Reply,
    ages: Ages,
    /// Of this read's principal and key.
    denials: Vec<&'a Denial>,
}

impl Case<'_> {
    fn states(&self) -> &[State] {
        &self.history.states[self.read.question.key]
    }

    fn reads_of_the_key(&self) -> impl Iterator<Item = &Read> {
        let (node, key) = (self.read.node, self.read.question.key);
        self.history
            .reads
            .iter()
            .filter(move |other| other.node == node && other.question.key == key)
    }

    fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.history
            .listings
            .iter()
            .filter(|listing| listing.node == self.read.node)
    }

    /// The reads of the key that were answered before this one began.
    fn earlier_replies(&self) -> impl Iterator<Item = (&Read, &Reply)> {
        let earlier = self.reads_of_the_key().filter(|other| other.ended < self.read.began);
        earlier.filter_map(|other| Some((other, other.reply.as_ref()?)))
    }

    fn refused_at(&self, read: &Read) -> Option<Stamp> {
        floors::first_denied(&self.denials, read.began, read.ended)
    }

    fn check_failure(&self) -> Verdict {
        // A busy machine can make the proxy give up waiting for memory.
        let may_be_busy = self.world.clock == Clock::Real && self.reply.status == 503;
        let floor = self.age_floor();
        let is_other = |state: &State| state.content != self.reply.content;
        let was_replaced = self.states().iter().any(|state| state.until > floor && is_other(state));
        let was_denied = self.denials.iter().any(|denial| denial.until > self.read.began);
        require(
            !self.read.is_calm || may_be_busy || self.reply.is_broken && (was_replaced || was_denied),
            "a read succeeds unless the store fails or the object changes",
        )
    }

    fn check_version(&self) -> Verdict {
        let Read {
            question, began, ended, ..
        } = *self.read;
        let explaining = self
            .states()
            .iter()
            .filter(|state| state.from < ended && self.explains(state));
        let until = explaining.map(|state| state.until).max();
        let until = until.ok_or("the answer is one that the store would have given")?;
        let lag = floors::trailing(self.world);
        if matches!(self.reply.status, 412 | 416) {
            require(until >= began, "a 412 or 416 is confirmed first")?;
        }
        require(
            until >= floors::after_writes(self.history, self.read.node, question.key, began),
            "read your writes",
        )?;
        require(until >= self.open_floor().before(lag), "close-to-open")?;
        require(
            until >= self.listing_floor().before(lag),
            "no answer is older than a listing's",
        )?;
        let purged = floors::after_purges(self.history, self.read.node, question.key, began);
        require(until >= purged.before(lag), "a purge forgets")?;
        require(until >= self.age_floor(), "no answer is older than the settings allow")?;
        if let Some(age) = self.reply.age {
            require(
                until >= began.before(Duration::from_secs(age + 1) + lag),
                "no answer is older than its Age",
            )?;
        }
        Ok(())
    }

    /// Whether the store, in this state, could have given the reply.
    fn explains(&self, state: &State) -> bool {
        let Question {
            if_match,
            if_none_match,
            range,
            ..
        } = self.read.question;
        let reply = self.reply;
        let Some(content) = state.content else {
            return reply.status == 404;
        };
        let fails = if_match.is_some_and(|wanted| wanted != content);
        let is_unchanged = if_none_match == Some(content);
        let is_relayed = reply.cache == "BYPASS";
        let quirks = self.world.quirks;
        match reply.status {
            200 | 206 => {
                (reply.content, reply.label) == (Some(content), Some(state.label))
                    && (!fails && !is_unchanged || is_relayed && quirks.ignores_conditions)
                    && ((reply.status == 206) == range.is_some() || is_relayed && quirks.ignores_range)
            }
            304 => is_unchanged,
            412 => fails,
            416 => range.is_some_and(|range| range.resolve(content.size).is_none()),
            _ => false,
        }
    }

    fn allowed_age(&self, read: &Read, reply: &Reply) -> Duration {
        let question = &read.question;
        let ages = &self.ages;
        let usual = match opening(question) {
            _ if question.no_cache => return Duration::ZERO,
            _ if reply.status == 404 => ages.absence,
            _ if question.is_head => ages.head,
            // The model's only commit log has one file, which is a numbered entry.
            Some(Opening::Whole) if !is_commit_log(&self.world.keys[question.key].name) => ages.opening,
            Some(kind) if ages.range > ages.opening && !self.follows_a_naming(read, kind) => ages.opening,
            _ => ages.range,
        };
        usual.saturating_add(self.grace(reply))
    }

    fn grace(&self, reply: &Reply) -> Duration {
        if reply.cache != "STALE" {
            Duration::ZERO
        } else if reply.status == 404 {
            self.ages.stale_absence
        } else {
            self.ages.stale_if_error
        }
    }

    fn age_floor(&self) -> Stamp {
        match self.allowed_age(self.read, self.reply) {
            Duration::ZERO => self.read.began,
            age => self.read.began.before(age).before(floors::trailing(self.world)),
        }
    }

    /// Whether `read` may be the first opening of its kind since a HEAD or a listing named the object to a client.
    /// For a whole GET, only a listing counts.
    fn follows_a_naming(&self, read: &Read, kind: Opening) -> bool {
        let is_served = |reply: &Reply| reply.status < 400 && reply.cache != "BYPASS";
        let last_opening = self
            .reads_of_the_key()
            .filter(|other| other.ended < read.began && other.reply.as_ref().is_some_and(is_served))
            .filter(|other| other.question.principal == read.question.principal)
            .filter(|other| opening(&other.question) == Some(kind))
            .map(|other| other.began)
            .max()
            .unwrap_or_default();
        let heads = self
            .reads_of_the_key()
            .filter(|other| other.question.is_head && kind != Opening::Whole)
            .filter(|head| head.reply.as_ref().is_none_or(|reply| reply.status < 400))
            .map(|head| (head.began, head.ended));
        let key = read.question.key;
        let listings = self.listings();
        let listings = listings
            .filter(|listing| listing.entry(key).is_some() || listing.status.is_none() && listing.keys.contains(&key))
            .map(|listing| (listing.began, listing.ended));
        heads
            .chain(listings)
            .any(|(began, ended)| began < read.ended && ended > last_opening)
    }

    /// Once a read that had to ask the store has finished, no later read gets an older version than it found.
    fn open_floor(&self) -> Stamp {
        let asked = self.earlier_replies().filter(|(other, reply)| {
            reply.status < 500 && reply.status != 403 && self.allowed_age(other, reply).is_zero()
        });
        asked.map(|(other, _)| other.began).max().unwrap_or_default()
    }

    /// Once a listing has named a version to a principal, that principal gets no older one. Other principals may, within
    /// the allowed age.
    fn listing_floor(&self) -> Stamp {
        let mut floor = Stamp::default();
        let principal = self.read.question.principal;
        let listings = self.listings();
        for listing in listings.filter(|listing| listing.ended < self.read.began && listing.principal == principal) {
            if let Some(entry) = listing.entry(self.read.question.key) {
                let named = self.states().iter().find(|state| entry.describes(state));
                // The previous state ends exactly where the named one begins, so the floor lies just after that point.
                floor = floor.max(named.map_or(floor, |state| state.from.just_after()));
            }
        }
        floor
    }

    fn check_permission(&self) -> Verdict {
        let Read {
            question, began, ended, ..
        } = *self.read;
        let was_allowed_since = |floor| floors::was_allowed(&self.denials, floor, ended);
        if self.denials.is_empty() {
            return Ok(());
        }
        if self.allowed_age(self.read, self.reply).is_zero() {
            require(
                was_allowed_since(began),
                "a read that asks the store needs its permission",
            )?;
        }
        let is_missing = self.reply.status == 404;
        for (other, reply) in self.earlier_replies() {
            // A refusal outlasts a restart as the removal of a record, which a damaged disk may have lost.
            let may_be_lost = self.history.is_disk_damaged && (other.ended..began).contains(&self.history.restarted);
            if reply.status == 403 && other.question.principal == question.principal && !may_be_lost {
                let refused = self.refused_at(other).unwrap_or_default();
                require(was_allowed_since(refused), "nothing is served after a refusal")?;
            }
        }
        // The proxy reads one object for a whole directory, so a refusal of one other object can go unnoticed.
        let is_for_directory = |denial: &&Denial| matches!(denial.right, Right::ReadDirectory(_));
        let noticeable = Vec::from_iter(self.denials.iter().copied().filter(is_for_directory));
        let age = if is_missing {
            self.ages.absence
        } else {
            self.ages.permission
        };
        let floor = began.before(age.saturating_add(self.grace(self.reply)));
        require(
            floors::was_allowed(&noticeable, floor, ended),
            "the right to list is not the right to read",
        )
    }
}
