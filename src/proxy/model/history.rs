//! The plain record of one seed: what the store held and allowed when, and what each client asked and got.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::content::Content;
use crate::s3::ByteRange;

/// A point in the history. Many events happen at the same time, so `order` says which came first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    pub time: Duration,
    order: u64,
}

impl Stamp {
    pub const NEVER: Self = Self {
        time: Duration::MAX,
        order: u64::MAX,
    };

    pub fn just_after(self) -> Self {
        Self {
            order: self.order + 1,
            ..self
        }
    }

    pub fn before(self, age: Duration) -> Self {
        if age.is_zero() {
            return self;
        }
        Self {
            time: self.time.saturating_sub(age),
            order: 0,
        }
    }
}

impl fmt::Debug for Stamp {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NEVER {
            write!(out, "never")
        } else {
            write!(out, "{:?}#{}", self.time, self.order)
        }
    }
}

/// Whom the store sees behind a request. Each has rights of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Principal {
    #[default]
    Proxy,
    /// The proxy's credentials with `x-amz-request-payer`.
    Payer,
    /// A key that has an identity of its own in the store.
    Team,
}

/// What a key held for a while.
#[derive(Clone, Copy, Debug)]
pub struct State {
    pub content: Option<Content>,
    /// User metadata, which may change while the bytes stay.
    pub label: u64,
    pub modified: Duration,
    pub from: Stamp,
    pub until: Stamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Store(Content),
    Delete,
    /// Changes the metadata and leaves `Last-Modified` alone, as setting a tag does.
    Relabel,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Right {
    ReadDirectory(String),
    ReadKey(usize),
    List,
}

/// A period in which the store refused a principal one right.
#[derive(Debug)]
pub struct Denial {
    pub principal: Principal,
    pub right: Right,
    pub from: Stamp,
    pub until: Stamp,
}

/// A write through the proxy.
#[derive(Debug)]
pub struct Write {
    pub node: usize,
    pub keys: Vec<usize>,
    pub effect: Effect,
    pub received: Stamp,
    pub landed: Stamp,
    /// When its client had the answer, or left.
    pub ended: Stamp,
    pub is_acknowledged: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Question {
    pub principal: Principal,
    pub key: usize,
    pub is_head: bool,
    pub range: Option<ByteRange>,
    pub if_match: Option<Content>,
    pub if_none_match: Option<Content>,
    pub no_cache: bool,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub cache: String,
    pub age: Option<u64>,
    pub content: Option<Content>,
    pub label: Option<u64>,
    pub is_broken: bool,
}

#[derive(Debug)]
pub struct Read {
    pub node: usize,
    pub question: Question,
    pub began: Stamp,
    /// When its client had the answer's head, or left.
    pub ended: Stamp,
    /// `None` if the client left first.
    pub reply: Option<Reply>,
    /// The store had stopped failing before this read began.
    pub is_calm: bool,
}

/// A client's request for one page.
#[derive(Debug)]
pub struct Listing {
    pub node: usize,
    pub principal: Principal,
    pub prefix: String,
    pub no_cache: bool,
    /// When the client asked for the listing's first page.
    pub first_began: Stamp,
    pub began: Stamp,
    /// When its client had the page, or left.
    pub ended: Stamp,
    pub status: Option<u16>,
    pub is_stale: bool,
    pub has_age: bool,
    /// The range of keys that the page covers. If no page came, all the keys that it could have covered.
    pub keys: Range<usize>,
    pub entries: Option<Vec<Entry>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub key: usize,
    pub content: Content,
    /// In whole seconds.
    pub modified: u64,
}

impl Entry {
    pub fn describes(&self, state: &State) -> bool {
        state.content == Some(self.content) && state.modified.as_secs() == self.modified
    }
}

impl Listing {
    pub fn entry(&self, key: usize) -> Option<Entry> {
        let entries = self.entries.as_ref()?;
        let position = entries.binary_search_by_key(&key, |entry| entry.key).ok()?;
        Some(entries[position])
    }
}

#[derive(Debug)]
pub struct Purge {
    pub node: usize,
    pub keys: Range<usize>,
    pub began: Stamp,
    pub ended: Stamp,
}

/// One node's request for part of a stripe, as another `node` received it.
pub struct StripeAsked {
    pub at: Stamp,
    pub node: usize,
    pub key: usize,
    pub range: ByteRange,
}

/// A read or a listing as the store or the shared cache answered it. The waste bound is judged by these, and they explain other failures.
#[derive(Debug)]
pub struct Served {
    pub node: usize,
    pub at: Stamp,
    pub principal: Principal,
    pub method: http::Method,
    /// `None` for a listing.
    pub key: Option<usize>,
    pub range: Option<ByteRange>,
    pub status: u16,
    pub is_prefetch: bool,
    /// `None` unless the answer had an object's bytes as its body.
    pub sent: Option<Sent>,
}

/// The bytes of an object that the proxy took from an answer, before the body ended, broke or was dropped.
#[derive(Clone, Debug)]
pub struct Sent {
    pub size: u64,
    pub span: Range<u64>,
}

pub struct History {
    started: Instant,
    order: u64,
    /// By key.
    pub states: Vec<Vec<State>>,
    pub denials: Vec<Denial>,
    pub writes: Vec<Write>,
    pub reads: Vec<Read>,
    pub listings: Vec<Listing>,
    pub purges: Vec<Purge>,
    /// When a client asked which node to warm which key.
    pub warmed: Vec<(Stamp, usize, usize)>,
    pub stripes_asked: Vec<StripeAsked>,
    pub served: Vec<Served>,
    pub is_disk_damaged: bool,
    /// When the second proxy took over the disk.
    pub restarted: Stamp,
}

impl History {
    pub fn new(keys: usize) -> Self {
        let absent = State {
            content: None,
            label: 0,
            modified: Duration::ZERO,
            from: Stamp::default(),
            until: Stamp::NEVER,
        };
        Self {
            started: Instant::now(),
            order: 0,
            states: vec![vec![absent]; keys],
            denials: Vec::new(),
            is_disk_damaged: false,
            restarted: Stamp::NEVER,
            writes: Vec::new(),
            reads: Vec::new(),
            listings: Vec::new(),
            purges: Vec::new(),
            warmed: Vec::new(),
            stripes_asked: Vec::new(),
            served: Vec::new(),
        }
    }

    pub fn stamp(&mut self) -> Stamp {
        self.order += 1;
        Stamp {
            time: self.started.elapsed(),
            order: self.order,
        }
    }

    pub fn current(&self, key: usize) -> State {
        *self.states[key].last().unwrap()
    }

    pub fn apply(&mut self, key: usize, effect: Effect) {
        let old = self.current(key);
        let from = self.stamp();
        let (content, modified) = match effect {
            Effect::Store(content) => (Some(content), from.time),
            Effect::Delete => (None, from.time),
            Effect::Relabel => (old.content, old.modified),
        };
        self.states[key].last_mut().unwrap().until = from;
        self.states[key].push(State {
            content,
            label: old.label + 1,
            modified,
            from,
            until: Stamp::NEVER,
        });
    }

    pub fn land(&mut self, write: usize) {
        for key in self.writes[write].keys.clone() {
            self.apply(key, self.writes[write].effect);
        }
        self.writes[write].landed = self.stamp();
    }

    pub fn note_warming(&mut self, node: usize, key: usize) {
        let now = self.stamp();
        self.warmed.push((now, node, key));
    }

    pub fn is_denied(&self, principal: Principal, right: &Right) -> bool {
        self.denials
            .iter()
            .any(|denial| denial.until == Stamp::NEVER && denial.principal == principal && denial.right == *right)
    }

    pub fn deny(&mut self, principal: Principal, right: Right) {
        if self.is_denied(principal, &right) {
            return;
        }
        let from = self.stamp();
        self.denials.push(Denial {
            principal,
            right,
            from,
            until: Stamp::NEVER,
        });
    }

    /// Ends one of the denials that are in force.
    pub fn grant_some(&mut self) {
        let now = self.stamp();
        let in_force = Vec::from_iter(self.denials.iter_mut().filter(|denial| denial.until == Stamp::NEVER));
        if let Some(denial) = fastrand::choice(in_force) {
            denial.until = now;
        }
    }

    /// All that concerns one key, in order of time.
    pub fn story_of(&self, key: usize) -> String {
        let mut lines = Vec::new();
        lines.extend(self.states[key].iter().map(|state| (state.from, format!("{state:?}"))));
        lines.extend(self.denials.iter().map(|denial| (denial.from, format!("{denial:?}"))));
        for write in self.writes.iter().filter(|write| write.keys.contains(&key)) {
            lines.push((write.received.min(write.ended), format!("{write:?}")));
        }
        for read in self.reads.iter().filter(|read| read.question.key == key) {
            lines.push((read.began, format!("{read:?}")));
        }
        for listing in self.listings.iter().filter(|listing| listing.keys.contains(&key)) {
            let Listing {
                principal,
                prefix,
                began,
                ended,
                status,
                ..
            } = listing;
            let entry = listing.entry(key);
            let line = format!("Listing of {prefix:?} by {principal:?}, {began:?} to {ended:?}: {status:?} {entry:?}");
            lines.push((*began, line));
        }
        for purge in self.purges.iter().filter(|purge| purge.keys.contains(&key)) {
            lines.push((purge.began, format!("{purge:?}")));
        }
        for served in self
            .served
            .iter()
            .filter(|served| served.key.is_none_or(|own| own == key))
        {
            let Served {
                node,
                at,
                principal,
                method,
                range,
                status,
                ..
            } = served;
            let what = if served.key.is_some() { method.as_str() } else { "LIST" };
            lines.push((
                *at,
                format!("    store at {at:?}: {what} {range:?} by {principal:?} on node {node}: {status}"),
            ));
        }
        lines.sort();
        lines.into_iter().map(|(_, line)| line + "\n").collect()
    }
}
