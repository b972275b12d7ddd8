//! The work that waits for the writer thread. Adding to it never blocks.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::format::{BLOCK, Key};

/// The most that the queues of all drives hold together.
pub const MAX_BYTES: usize = 32 << 20;
/// Each drive's queue may hold at least this much, however many drives there are.
const MIN_BYTES: usize = 4 << 20;
/// What a queued block or record costs besides its bytes.
const OVERHEAD: usize = 256;
/// The writer takes this much at a time, which is also the most that is written and not yet in an index file.
const BATCH_BYTES: usize = 1 << 20;
/// Within each stretch of this length, an object's blocks are written side by side if they wait together.
pub const STRETCH: u64 = 8 * BLOCK;
const MAX_WAITERS: usize = 64;
/// A writer that has made no progress in this time counts as hanging.
const STALL: Duration = Duration::from_secs(5);

pub type Reply = SyncSender<io::Result<()>>;

/// What is to be written. The bytes wait where readers find them.
#[derive(Clone, Copy)]
pub enum Job {
    Block(Key),
    /// A block that a client wrote.
    Upload(Key),
    Record(u64),
}

pub struct Queue {
    capacity: usize,
    state: Mutex<State>,
    has_work: Condvar,
    has_drained: Notify,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<(Job, usize)>,
    /// The block that follows, in its object, the block that was taken last.
    successor: Option<Key>,
    /// The cost of all jobs, including the batch that the writer is working on.
    bytes: usize,
    /// The part of `bytes` that clients wrote.
    upload_bytes: usize,
    saves: Vec<Reply>,
    closer: Option<Reply>,
    busy_since: Option<Instant>,
    /// When the queue became nearly full, if it has not been nearly empty since.
    behind_since: Option<tokio::time::Instant>,
    is_woken: bool,
    is_check_due: bool,
    is_closed: bool,
}

impl State {
    /// The oldest job, unless `successor` is queued. Taking that first puts an object's blocks side by side in the
    /// file.
    fn next_job(&mut self) -> Option<(Job, usize)> {
        let position = self.successor.take().and_then(|successor| {
            let mut oldest = self.jobs.iter().take(MAX_BYTES / BLOCK as usize);
            oldest.position(|(job, _)| matches!(job, Job::Block(key) | Job::Upload(key) if *key == successor))
        });
        let (job, cost) = self.jobs.remove(position.unwrap_or(0))?;
        if let Job::Block(Key { id, offset }) | Job::Upload(Key { id, offset }) = job {
            let offset = offset + (cost - OVERHEAD) as u64;
            self.successor =
                (offset.is_multiple_of(BLOCK) && !offset.is_multiple_of(STRETCH)).then_some(Key { id, offset });
        }
        Some((job, cost))
    }
}

#[derive(Default)]
pub struct Batch {
    pub blocks: Vec<Key>,
    pub records: Vec<u64>,
    pub is_check_due: bool,
    bytes: usize,
    upload_bytes: usize,
    /// Who waits for the state file.
    pub saves: Vec<Reply>,
    /// Who waits for the end, if this is the last batch.
    pub closer: Option<Reply>,
}

impl Queue {
    /// For one of `drives`.
    pub fn new(drives: usize) -> Self {
        Self {
            capacity: (MAX_BYTES / drives).max(MIN_BYTES),
            state: Mutex::default(),
            has_work: Condvar::new(),
            has_drained: Notify::new(),
        }
    }

    pub fn nearly_full(&self) -> usize {
        self.capacity / 4 * 3
    }

    /// The level at which `warm` goes on. It is low, so that the queue has space for all that `warm` has in flight.
    pub fn nearly_empty(&self) -> usize {
        self.capacity / 8
    }

    /// Waits while uploads have more than a quarter of the queue. That leaves space for a block of each of many
    /// uploads, and for what others fetch. It gives up if the writer finishes no batch within `patience`.
    pub async fn space_for_uploads(&self, patience: Duration) {
        loop {
            let changed = self.has_drained.notified();
            let has_space = self.state.lock().upload_bytes <= self.capacity / 4;
            if has_space || tokio::time::timeout(patience, changed).await.is_err() {
                return;
            }
        }
    }

    /// False if the queue is full.
    pub fn push(&self, job: Job, length: usize) -> bool {
        self.push_within(self.capacity, job, length)
    }

    /// For a queued block that has been renamed. Its bytes count twice until the writer has skipped the job under the
    /// old key, so the limit is doubled here.
    pub fn push_again(&self, job: Job, length: usize) -> bool {
        self.push_within(2 * self.capacity, job, length)
    }

    fn push_within(&self, capacity: usize, job: Job, length: usize) -> bool {
        let mut state = self.state.lock();
        let cost = length + OVERHEAD;
        if state.is_closed || state.bytes + cost > capacity {
            return false;
        }
        state.bytes += cost;
        if matches!(job, Job::Upload(_)) {
            state.upload_bytes += cost;
        }
        state.jobs.push_back((job, cost));
        self.has_work.notify_one();
        true
    }

    /// Has the writer look for work that is not listed here.
    pub fn wake(&self) {
        self.state.lock().is_woken = true;
        self.has_work.notify_one();
    }

    /// Has the writer look the directory over now, and not when its interval ends.
    pub fn request_check(&self) {
        self.state.lock().is_check_due = true;
        self.wake();
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.bytes == 0 && !state.is_woken && state.busy_since.is_none()
    }

    /// Asks the writer to write the state file. If the queue is closed or has too many waiters, the receiver is
    /// disconnected.
    pub fn ask_to_save(&self) -> Receiver<io::Result<()>> {
        let (reply, answer) = sync_channel(1);
        let mut state = self.state.lock();
        if !state.is_closed && state.saves.len() < MAX_WAITERS {
            state.saves.push(reply);
            self.has_work.notify_one();
        }
        answer
    }

    /// The writer ends once the queue is empty, and tells the first who asked.
    pub fn close(&self) -> Receiver<io::Result<()>> {
        let (reply, answer) = sync_channel(1);
        let mut state = self.state.lock();
        if !state.is_closed {
            state.is_closed = true;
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
        if state.bytes <= self.nearly_full() {
            return None;
        }
        Some(
            state
                .behind_since
                .get_or_insert_with(tokio::time::Instant::now)
                .elapsed(),
        )
    }

    /// The writer calls this between the steps of long work, so that it is not taken to be hanging.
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
    pub async fn drained_to(&self, level: usize) {
        loop {
            let changed = self.has_drained.notified();
            if self.bytes() <= level || self.is_stalled() {
                return;
            }
            changed.await;
        }
    }

    /// Waits for work; an empty batch after `timeout`.
    pub fn take(&self, timeout: Duration) -> Batch {
        let mut state = self.state.lock();
        let is_idle =
            |state: &mut State| state.jobs.is_empty() && state.saves.is_empty() && !state.is_woken && !state.is_closed;
        state.busy_since = None;
        self.has_work.wait_while_for(&mut state, is_idle, timeout);
        state.busy_since = Some(Instant::now());
        state.is_woken = false;
        let mut batch = Batch {
            is_check_due: std::mem::take(&mut state.is_check_due),
            saves: std::mem::take(&mut state.saves),
            ..Batch::default()
        };
        while batch.bytes < BATCH_BYTES
            && let Some((job, cost)) = state.next_job()
        {
            match job {
                Job::Block(key) => batch.blocks.push(key),
                Job::Upload(key) => {
                    batch.blocks.push(key);
                    batch.upload_bytes += cost;
                }
                Job::Record(key) => batch.records.push(key),
            }
            batch.bytes += cost;
        }
        if state.jobs.is_empty() {
            batch.closer = state.closer.take();
        }
        batch
    }

    pub fn finish(&self, batch: &Batch) {
        let mut state = self.state.lock();
        state.bytes -= batch.bytes;
        state.upload_bytes -= batch.upload_bytes;
        if state.bytes <= self.nearly_empty() {
            state.behind_since = None;
        }
        drop(state);
        self.has_drained.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::base::address::ContentId;

    #[test]
    fn blocks_that_wait_together_are_written_in_stretches() {
        let queue = Queue::new(1);
        for offset in (0..10).map(|number| number * BLOCK) {
            for id in [1, 2].map(|name| ContentId { name, version: 0 }) {
                assert!(queue.push(Job::Block(Key { id, offset }), BLOCK as usize));
            }
        }
        let written = (0..5).flat_map(|_| queue.take(Duration::ZERO).blocks);
        let names = String::from_iter(written.map(|key| key.id.name.to_string()));
        assert_eq!(names, "11111111222222221122");
    }
}
