//! The work that waits for the writer thread. Adding to it never blocks.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::format::Key;

pub const MAX_BYTES: usize = 32 << 20;
pub const NEARLY_FULL: usize = MAX_BYTES / 4 * 3;
/// Leaves room for all that a bulk load has in flight.
pub const NEARLY_EMPTY: usize = MAX_BYTES / 8;
/// What a queued block costs besides its bytes.
const OVERHEAD: usize = 256;
/// The writer takes this much at a time, which is also the most that is written and not yet in an index file.
const BATCH_BYTES: usize = 1 << 20;
const MAX_WAITERS: usize = 64;
/// A writer that has made no progress in this time counts as hanging.
const STALL: Duration = Duration::from_secs(5);

pub type Reply = SyncSender<io::Result<()>>;

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    has_work: Condvar,
    has_room: Notify,
}

#[derive(Default)]
struct State {
    blocks: VecDeque<(Key, usize)>,
    /// Includes the batch in hand.
    bytes: usize,
    saves: Vec<Reply>,
    closer: Option<Reply>,
    busy_since: Option<Instant>,
    /// When it became nearly full, if it has not been nearly empty since.
    behind_since: Option<Instant>,
    is_closed: bool,
}

#[derive(Default)]
pub struct Batch {
    pub blocks: Vec<Key>,
    bytes: usize,
    /// Who waits for the state file.
    pub saves: Vec<Reply>,
    /// Who waits for the end, if this is the last batch.
    pub closer: Option<Reply>,
}

impl Queue {
    /// False if there is no room.
    pub fn push(&self, key: Key, length: usize) -> bool {
        let (mut state, cost) = (self.state.lock(), length + OVERHEAD);
        let has_room = !state.is_closed && state.bytes + cost <= MAX_BYTES;
        if has_room {
            state.bytes += cost;
            state.blocks.push_back((key, cost));
            self.has_work.notify_one();
        }
        has_room
    }

    /// A request that cannot be taken is dropped, which its receiver sees at once.
    pub fn ask_to_save(&self) -> Receiver<io::Result<()>> {
        let (mut state, (reply, answer)) = (self.state.lock(), sync_channel(1));
        if !state.is_closed && state.saves.len() < MAX_WAITERS {
            state.saves.push(reply);
            self.has_work.notify_one();
        }
        answer
    }

    /// The writer ends once the queue is empty, and tells the first who asked.
    pub fn close(&self) -> Receiver<io::Result<()>> {
        let (mut state, (reply, answer)) = (self.state.lock(), sync_channel(1));
        if !std::mem::replace(&mut state.is_closed, true) {
            state.closer = Some(reply);
            self.has_work.notify_one();
        }
        answer
    }

    pub fn bytes(&self) -> usize {
        self.state.lock().bytes
    }

    /// For how long the writer has been behind, if the queue is nearly full now.
    pub fn behind_for(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        (state.bytes > NEARLY_FULL).then(|| state.behind_since.get_or_insert_with(Instant::now).elapsed())
    }

    /// Tells long work on many files from a call that hangs.
    pub fn note_progress(&self) {
        self.state.lock().busy_since = Some(Instant::now());
    }

    pub fn is_stalled(&self) -> bool {
        self.state
            .lock()
            .busy_since
            .is_some_and(|since| since.elapsed() > STALL)
    }

    /// Waits until at most `level` bytes are queued, unless the writer hangs.
    pub async fn room(&self, level: usize) {
        loop {
            let changed = self.has_room.notified();
            if self.bytes() <= level || self.is_stalled() {
                return;
            }
            changed.await;
        }
    }

    /// Waits for work; an empty batch after `patience`.
    pub fn take(&self, patience: Duration) -> Batch {
        let mut state = self.state.lock();
        let is_idle = |state: &mut State| state.blocks.is_empty() && state.saves.is_empty() && !state.is_closed;
        state.busy_since = None;
        self.has_work.wait_while_for(&mut state, is_idle, patience);
        state.busy_since = Some(Instant::now());
        let mut batch = Batch {
            saves: std::mem::take(&mut state.saves),
            ..Batch::default()
        };
        while batch.bytes < BATCH_BYTES
            && let Some((key, cost)) = state.blocks.pop_front()
        {
            batch.blocks.push(key);
            batch.bytes += cost;
        }
        if state.blocks.is_empty() {
            batch.closer = state.closer.take();
        }
        batch
    }

    pub fn finish(&self, batch: &Batch) {
        let mut state = self.state.lock();
        state.bytes -= batch.bytes;
        if state.bytes <= NEARLY_EMPTY {
            state.behind_since = None;
        }
        drop(state);
        self.has_room.notify_waiters();
    }
}
