//! A piece of one version's bytes, here or on its way.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::cache::base::budget::{Budget, Lease, Use};
use crate::cache::base::span::Span;
use crate::cache::policy::Usage;
use crate::s3::Error;

/// A block's bookkeeping: its node in the map, its place in the policy, and the shared headers.
const OVERHEAD: u64 = 320;

/// Where served bytes came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Memory,
    Disk,
    Upstream,
}

#[derive(Debug)]
pub struct Block {
    pub start: u64,
    pub data: Bytes,
    pub weight: u32,
    pub usage: Usage,
    /// How many of its bytes were fetched on a guess and have not been served.
    pub guessed: AtomicU32,
    /// What its first reader is told.
    source: Source,
    is_unread: AtomicBool,
    /// Held while the block waits for its first reader, safe from eviction.
    ahead: Mutex<Option<Lease>>,
}

impl Block {
    pub fn new(start: u64, data: Vec<u8>, source: Source, ahead: Option<Lease>, budget: &Arc<Budget>) -> Self {
        // The allocator has four size classes for each power of two.
        let class = (data.capacity().next_power_of_two() / 8).max(16);
        let weight = data.capacity().next_multiple_of(class) as u64 + OVERHEAD;
        Self {
            start,
            data: budget.charge(Use::Blocks, weight).cover(data),
            weight: weight as u32,
            usage: Usage::default(),
            guessed: AtomicU32::new(0),
            source,
            is_unread: AtomicBool::new(true),
            ahead: Mutex::new(ahead),
        }
    }

    pub fn span(&self) -> Span {
        self.start..self.start + self.data.len() as u64
    }

    /// `span` lies within the block.
    pub fn slice(&self, span: &Span) -> Bytes {
        self.data
            .slice((span.start - self.start) as usize..(span.end - self.start) as usize)
    }

    /// Where the block came from, for its first reader alone.
    pub fn first_read(&self) -> Option<Source> {
        (self.is_unread.load(Relaxed) && self.is_unread.swap(false, Relaxed)).then_some(self.source)
    }

    pub fn is_ahead(&self) -> bool {
        self.ahead.lock().is_some()
    }

    /// Ends its wait ahead of a reader. True for one caller at most, who must hand it to the eviction policy.
    pub fn stop_waiting(&self) -> bool {
        self.ahead.lock().take().is_some()
    }
}

/// Why a block did not arrive.
#[derive(Clone, Debug)]
pub enum Lost {
    /// The name no longer has this version.
    Changed,
    /// Nobody was waiting for it. Asking again is worthwhile.
    Dropped,
    Failed(Error),
}

/// What the readers of a fetch can see of it, and tell it.
#[derive(Debug)]
pub struct Progress {
    /// Sent anew whenever a block lands, too.
    pub state: watch::Sender<Stage>,
    /// The end of the furthest block that a reader is waiting for.
    pub demand: watch::Sender<u64>,
}

#[derive(Clone, Debug)]
pub enum Stage {
    Asking,
    Answered,
    Lost(Lost),
}

impl Progress {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            state: watch::Sender::new(Stage::Asking),
            demand: watch::Sender::new(0),
        })
    }

    /// Waits until the upstream has shown that it still has the version.
    pub async fn answered(&self) -> Result<(), Lost> {
        match self
            .state
            .subscribe()
            .wait_for(|stage| !matches!(stage, Stage::Asking))
            .await
            .as_deref()
        {
            Ok(Stage::Lost(why)) => Err(why.clone()),
            _ => Ok(()),
        }
    }
}

/// A block that a fetch has promised.
#[derive(Debug)]
pub struct Pending {
    pub span: Span,
    pub progress: Arc<Progress>,
    pub landed: OnceLock<Arc<Block>>,
}

impl Pending {
    pub async fn wait(&self) -> Result<Arc<Block>, Lost> {
        self.progress
            .demand
            .send_if_modified(|end| std::mem::replace(end, self.span.end.max(*end)) < self.span.end);
        let mut state = self.progress.state.subscribe();
        let stage = state
            .wait_for(|stage| self.landed.get().is_some() || matches!(stage, Stage::Lost(_)))
            .await;
        match (self.landed.get(), stage.as_deref()) {
            (Some(block), _) => Ok(block.clone()),
            (None, Ok(Stage::Lost(why))) => Err(why.clone()),
            (None, _) => Err(Lost::Dropped),
        }
    }
}
