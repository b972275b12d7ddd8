//! The one thread that changes the folder. If the disk hangs, only this thread does.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;

use super::Shared;
use super::eviction::Eviction;
use super::faults::Fault;
use super::format::{self, Key};
use super::index::QUEUED;
use super::queue::Reply;
use super::segments::Segments;
use crate::cache::base::address::Scheme;

/// How often the folder is looked over, and a disk that failed is tried again.
const CHECK_INTERVAL: Duration = Duration::from_millis(if cfg!(test) { 20 } else { 1000 });
/// A process that was just killed holds its lock for a moment longer.
const LOCK_PATIENCE: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 1000 });
/// For the folder itself, and the pages of the state file and its replacement.
const RESERVE: u64 = 64 << 10;

pub struct Writer {
    shared: Arc<Shared>,
    capacity: u64,
    /// Less than the capacity while the disk is too full for that.
    limit: u64,
    segments: Segments,
    eviction: Eviction,
    lock: Option<File>,
    /// Segments in the folder that were not looked at yet, and whether they belong to our addresses.
    unseen: Vec<(u32, bool)>,
    /// What the state file holds, and its length.
    saved: Option<(Arc<Scheme>, u64)>,
    /// Blocks are dropped until the next check.
    is_failing: bool,
    checked: Instant,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, capacity: u64) -> Self {
        Self {
            segments: Segments::new(shared.clone()),
            eviction: Eviction::new(shared.clone()),
            shared,
            capacity,
            limit: capacity,
            lock: None,
            unseen: Vec::new(),
            saved: None,
            is_failing: false,
            checked: Instant::now(),
        }
    }

    /// Tells `attached` whether the folder can ever be ours, and `loaded` when the index is complete.
    pub fn run(mut self, attached: Reply, loaded: Reply) {
        match self.attach_patiently() {
            Err(error) if is_a_wrong_setting(&error) => match attached.send(Err(error)) {
                Ok(()) => return,
                // The start has gone on without us.
                Err(unheard) => self.note(unheard.0),
            },
            outcome => {
                _ = attached.send(Ok(()));
                let outcome = outcome.and_then(|()| self.check());
                self.note(outcome);
            }
        }
        _ = loaded.send(Ok(()));
        loop {
            let batch = self.shared.queue.take(CHECK_INTERVAL);
            if self.checked.elapsed() >= CHECK_INTERVAL {
                (self.checked, self.is_failing) = (Instant::now(), false);
                let outcome = self.check();
                self.note(outcome);
            }
            batch.saves.iter().for_each(|reply| _ = reply.send(self.save_purges()));
            batch.blocks.iter().for_each(|key| self.write(*key));
            if !self.is_failing {
                let outcome = self.segments.flush();
                self.note(outcome);
            }
            self.shared.queue.finish(&batch);
            if let Some(closer) = batch.closer {
                drop(self);
                _ = closer.send(Ok(()));
                return;
            }
        }
    }

    fn write(&mut self, key: Key) {
        let Some(data) = self.shared.index.queued(key) else {
            return;
        };
        let mut is_stored = false;
        if !self.is_failing {
            let limit = self.limit_for_segments();
            let outcome = self.eviction.store(&mut self.segments, limit, key, &data);
            self.note(outcome.map(|stored| is_stored = stored));
        }
        if !is_stored {
            self.shared.index.remove(key, QUEUED);
            self.shared.faults.count_dropped(data.len());
        }
    }

    fn note(&mut self, outcome: io::Result<()>) {
        let Err(error) = outcome else { return };
        let fault = Fault::of(&error);
        self.shared.faults.report(fault, error);
        (self.checked, self.is_failing) = (Instant::now(), true);
        match fault {
            Fault::Full => self.limit = self.limit.min(self.segments.allocated()),
            _ => self.segments.abandon_tails(),
        }
    }

    fn attach_patiently(&mut self) -> io::Result<()> {
        let began = Instant::now();
        loop {
            match self.attach() {
                Err(error) if error.kind() == ErrorKind::WouldBlock && began.elapsed() < LOCK_PATIENCE => {
                    std::thread::sleep(LOCK_PATIENCE / 20);
                }
                outcome => return outcome,
            }
        }
    }

    /// Takes the folder, and its addresses unless the start could not wait for them.
    fn attach(&mut self) -> io::Result<()> {
        let Shared {
            folder, faults, scheme, ..
        } = &*self.shared;
        let lock = folder.lock()?;
        let (state, numbers) = (folder.read_state()?, folder.segments()?);
        let stored = state.as_deref().and_then(format::decode_state);
        if stored.is_none() && !numbers.is_empty() {
            faults.report(
                Fault::Damaged,
                "the state file is missing, damaged or of another format: starting empty",
            );
        }
        let adopted = || Arc::new(ArcSwap::from_pointee(stored.clone().unwrap_or_else(Scheme::new)));
        let current = scheme.get_or_init(adopted).load_full();
        let are_ours = stored.as_ref().is_some_and(|stored| stored.salt == current.salt);
        self.unseen = numbers.into_iter().map(|number| (number, are_ours)).collect();
        let length = state.map_or(0, |state| state.len() as u64);
        self.saved = (stored.as_ref() == Some(&current)).then_some((current, length));
        self.lock = Some(lock);
        Ok(())
    }

    /// Brings the folder and our picture of it together, whatever has happened to either.
    fn check(&mut self) -> io::Result<()> {
        self.keep_lock()?;
        let shared = self.shared.clone();
        for number in Vec::from_iter(self.segments.all().keys().copied()) {
            if !shared.folder.exists(number)? {
                shared
                    .faults
                    .report(Fault::Damaged, format_args!("segment {number:08x} was deleted"));
                self.segments.delete(number, drop)?;
            }
        }
        self.load_unseen()?;
        if self.limit < self.capacity {
            self.limit = self
                .capacity
                .min(self.segments.allocated().saturating_add(shared.folder.free_bytes()?));
        }
        let limit = self.limit_for_segments();
        self.eviction.make_room(&mut self.segments, limit, 0)?;
        self.save()
    }

    fn keep_lock(&mut self) -> io::Result<()> {
        if let Some(lock) = &self.lock {
            if self.shared.folder.is_locked_by(lock)? {
                return Ok(());
            }
            self.shared.faults.report(Fault::Damaged, "the lock file was deleted");
            self.lock = None;
            for number in Vec::from_iter(self.segments.all().keys().copied()) {
                self.segments.forget(number, drop);
            }
        }
        self.attach()
    }

    /// One that can be neither read nor deleted holds up writes, since its size is unknown, but not the other segments.
    fn load_unseen(&mut self) -> io::Result<()> {
        let (mut outcome, shared) = (Ok(()), self.shared.clone());
        for (number, is_ours) in std::mem::take(&mut self.unseen) {
            let report = |error: &io::Error| shared.faults.report(Fault::of(error), error);
            if !(is_ours && self.segments.load(number).inspect_err(report).is_ok())
                && let Err(error) = self.segments.delete(number, drop)
            {
                self.unseen.push((number, false));
                outcome = Err(error);
            }
        }
        outcome
    }

    fn save(&mut self) -> io::Result<()> {
        let Some(current) = self.shared.scheme.get().map(|scheme| scheme.load_full()) else {
            return Ok(());
        };
        let is_saved = self
            .saved
            .as_ref()
            .is_some_and(|(saved, _)| Arc::ptr_eq(saved, &current));
        if is_saved && self.shared.folder.has_state()? {
            return Ok(());
        }
        let state = format::encode_state(&current);
        self.shared.folder.write_state(&state)?;
        self.saved = Some((current, state.len() as u64));
        Ok(())
    }

    /// With no state file the next start is empty, which keeps a purge's promise on a disk too full for a new one.
    fn save_purges(&mut self) -> io::Result<()> {
        self.keep_lock()?;
        self.save().or_else(|error| {
            self.shared.faults.report(Fault::of(&error), error);
            self.shared.folder.delete_state()
        })
    }

    fn limit_for_segments(&self) -> u64 {
        self.limit
            .saturating_sub(RESERVE + 2 * self.saved.as_ref().map_or(0, |(_, length)| *length))
    }
}

/// As opposed to a fault of the disk, which may pass.
fn is_a_wrong_setting(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        WouldBlock | NotFound | NotADirectory | AlreadyExists | InvalidInput | InvalidFilename
    )
}
