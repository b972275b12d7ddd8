//! The plain record of a run: what the store held when, and what each client asked and got.

use std::fmt;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::s3::ByteRange;

pub const LARGEST: u64 = 10 << 20;
pub const VARIANTS: u64 = 1 << 20;

/// A point in the run. Many share one time, and `order` tells them apart.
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

    pub fn before(self, age: Duration) -> Self {
        if age.is_zero() {
            self
        } else {
            Self {
                time: self.time.saturating_sub(age),
                order: 0,
            }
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

/// An object's bytes: a stretch of noise, so that none has to be made or hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Content {
    pub variant: u64,
    pub size: u64,
}

impl Content {
    pub fn bytes(self, span: Range<u64>) -> Bytes {
        static NOISE: OnceLock<Vec<u8>> = OnceLock::new();
        let noise = NOISE.get_or_init(|| {
            let mut noise = vec![0; (VARIANTS + LARGEST) as usize];
            fastrand::Rng::with_seed(1).fill(&mut noise);
            noise
        });
        Bytes::from_static(&noise[(self.variant + span.start) as usize..(self.variant + span.end) as usize])
    }

    pub fn etag(self) -> String {
        format!("\"{}x{}\"", self.variant, self.size)
    }

    pub fn of_etag(etag: &str) -> Option<Self> {
        let (variant, size) = etag.trim_matches('"').split_once('x')?;
        Some(Self {
            variant: variant.parse().ok()?,
            size: size.parse().ok()?,
        })
    }
}

/// What a key held for a while.
#[derive(Clone, Copy, Debug)]
pub struct State {
    pub content: Option<Content>,
    /// User metadata, which every write through the proxy changes, even one of the same bytes.
    pub label: u64,
    pub modified: Duration,
    pub from: Stamp,
    pub until: Stamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Store(Content),
    Delete,
    Relabel,
}

/// A write through the proxy.
#[derive(Debug)]
pub struct Write {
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
    pub key: usize,
    pub is_head: bool,
    pub range: Option<ByteRange>,
    pub if_match: Option<Content>,
    pub if_none_match: Option<Content>,
    pub no_cache: bool,
}

#[derive(Debug)]
pub struct Reply {
    pub at: Stamp,
    pub status: u16,
    pub cache: String,
    pub age: Option<u64>,
    pub content: Option<Content>,
    pub label: Option<u64>,
    pub is_broken: bool,
}

#[derive(Debug)]
pub struct Read {
    pub question: Question,
    pub began: Stamp,
    /// `None` if the client left first.
    pub reply: Option<Reply>,
    /// Nothing went wrong in the store from here on.
    pub is_calm: bool,
}

/// A listing or a purge, with the keys that it named.
#[derive(Debug)]
pub struct Sweep {
    pub began: Stamp,
    pub ended: Stamp,
    pub keys: Vec<usize>,
    pub is_listing: bool,
}

pub struct History {
    started: Instant,
    order: u64,
    /// By key.
    pub states: Vec<Vec<State>>,
    pub writes: Vec<Write>,
    pub reads: Vec<Read>,
    pub sweeps: Vec<Sweep>,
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
        let (writes, reads, sweeps) = Default::default();
        Self {
            started: Instant::now(),
            order: 0,
            states: vec![vec![absent]; keys],
            writes,
            reads,
            sweeps,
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

    pub fn apply(&mut self, key: usize, effect: Effect, relabels: bool) {
        let (old, from) = (self.current(key), self.stamp());
        let (content, modified) = match effect {
            Effect::Store(content) => (Some(content), from.time),
            Effect::Delete => (None, from.time),
            Effect::Relabel => (old.content, old.modified),
        };
        self.states[key].last_mut().unwrap().until = from;
        let label = old.label + u64::from(relabels);
        self.states[key].push(State {
            content,
            label,
            modified,
            from,
            until: Stamp::NEVER,
        });
    }

    pub fn land(&mut self, write: usize) {
        for key in self.writes[write].keys.clone() {
            self.apply(key, self.writes[write].effect, true);
        }
        self.writes[write].landed = self.stamp();
    }
}
