//! The tier as the cache sees it. A write goes to one drive and a look-up asks all, so nothing is lost when drives are
//! added or reordered, and one that fails costs only what it holds.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::join_all;

use super::cursor::{Above, Cursor, DiskRead};
use super::directory::{Directory, allocated};
use super::drive::Drive;
use super::format::{BLOCK, Chunks, Key};
use super::index::Priority;
use crate::cache::base::address::{Addresses, ContentId, Scheme};
use crate::cache::base::span::Span;
use crate::config;
use crate::metrics::Metrics;

/// How long a start waits for a state file. After that the drive starts empty, when it answers.
pub const ATTACH_TIMEOUT: Duration = Duration::from_secs(5);
/// An object changes drives after this many bytes, so that a large one has the speed and the space of all.
const STRIPE: u64 = 8 << 20;
/// The memory of one entry of an index, with its part of the unused space in the tree or table.
const BYTES_PER_INDEX_ENTRY: u64 = 128;

pub struct Disk {
    pub(super) drives: Vec<Drive>,
    capacity: u64,
}

impl Disk {
    /// Fails if a path cannot be a directory or another process owns it. A faulty disk is only reported, and is tried
    /// again.
    pub async fn open(config: &config::Disk, metrics: Arc<Metrics>) -> anyhow::Result<(Self, Addresses)> {
        Self::open_with(config, Directory::new, &metrics, ATTACH_TIMEOUT).await
    }

    pub(super) async fn open_with(
        config: &config::Disk,
        directory: impl Fn(&Path) -> Directory,
        metrics: &Metrics,
        timeout: Duration,
    ) -> anyhow::Result<(Self, Addresses)> {
        let config::Disk { paths, capacity, .. } = config;
        anyhow::ensure!(!paths.is_empty(), "cache.disk_path: name at least one directory");
        let share = capacity / paths.len() as u64;
        let for_records = config.for_small_objects.map(|total| total / paths.len() as u64);
        let attach = |path: &PathBuf| {
            Drive::attach(
                path.clone(),
                directory(path),
                share,
                for_records,
                paths.len(),
                metrics,
                timeout,
            )
        };
        let attached = join_all(paths.iter().map(attach)).await;
        let attached = attached.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
        let merged = merge(attached.iter().filter_map(|each| each.stored.as_ref()));
        let addresses = Addresses::new(merged);
        let drives = join_all(attached.into_iter().map(|each| each.load(addresses.scheme.clone()))).await;
        let capacity = *capacity;
        Ok((Self { drives, capacity }, addresses))
    }

    pub fn is_in_use(config: &config::Disk) -> bool {
        let is_locked = |path: &PathBuf| {
            let locked = Directory::new(path).lock();
            locked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        config.paths.iter().any(is_locked)
    }

    /// What the tier's files take up, by the filesystem's count. Another process may have the tier open.
    pub fn measure(config: &config::Disk) -> io::Result<u64> {
        config
            .paths
            .iter()
            .map(|path| allocated(Directory::new(path).path()))
            .sum()
    }

    /// Whether bytes that another cache has too may be written. They must displace nothing, now or soon, or the disks of
    /// a cluster would all hold the same bytes. So half of the tier is kept for what this cache fetches from the store.
    pub fn has_room_for_copies(&self) -> bool {
        self.bytes() < self.capacity / 2
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The stored bytes inside `within`, in order, with one span for each block.
    pub fn spans(&self, id: ContentId, within: Span) -> Vec<Span> {
        if let [only] = &self.drives[..] {
            return only.reads.spans(id, within);
        }
        let mut spans = Vec::from_iter(
            self.drives
                .iter()
                .flat_map(|drive| drive.reads.spans(id, within.clone())),
        );
        spans.sort_by_key(|span| span.start);
        // Bytes that were fetched again while their drive was failing are on two drives, so overlaps are cut off.
        let mut end = within.start;
        spans.retain_mut(|span| {
            span.start = span.start.max(end);
            end = end.max(span.end);
            !span.is_empty()
        });
        spans
    }

    /// Whether any version of the name holds the byte `at`, or any byte.
    pub fn has_name(&self, name: u64, at: Option<u64>) -> bool {
        let holds = |drive: &Drive| drive.is_readable() && drive.shared.index.has_name(name, at);
        self.drives.iter().any(holds)
    }

    /// Reads the block with the byte at `offset`.
    pub async fn read(&self, cursor: &mut Cursor, offset: u64, above: &impl Above) -> DiskRead {
        for drive in &self.drives {
            match cursor.read(&drive.reads, offset, above).await {
                DiskRead::Absent => {}
                outcome => return outcome,
            }
        }
        DiskRead::Absent
    }

    /// Reads the start of `rest`, up to its block's end at most, if that needs no wait for the disk.
    pub fn read_cached(&self, id: ContentId, rest: &Span) -> Option<Chunks> {
        let mut readable = self.drives.iter().filter(|drive| drive.is_readable());
        readable.find_map(|drive| drive.reads.read_cached(id, rest))
    }

    /// Queues a block, which can be read at once, or drops it if the disk is behind. It must not cross a multiple of
    /// 256 KiB in its object.
    pub fn put_block(&self, id: ContentId, offset: u64, data: Bytes) {
        self.drive_for_block(id, offset)
            .write(Key { id, offset }, data, Priority::Normal);
    }

    /// Like [`Self::put_block`], but it is kept before those that were read earlier, even if it is here already.
    pub fn warm_block(&self, id: ContentId, offset: u64, data: Bytes) {
        self.drive_for_block(id, offset)
            .write(Key { id, offset }, data, Priority::Warmed);
    }

    /// Like [`Self::put_block`], for a block that a client wrote.
    pub fn put_written_block(&self, id: ContentId, offset: u64, data: Bytes) {
        self.drive_for_block(id, offset)
            .write(Key { id, offset }, data, Priority::Written);
    }

    /// Makes the blocks that start within `span` of the upload `from` those of `to`, in which the upload's first byte
    /// is at `offset`. This holds at once, and waits for no disk.
    pub fn rename(&self, from: ContentId, span: Span, to: ContentId, offset: u64) {
        for drive in &self.drives {
            drive.shared.rename(from, span.clone(), Key { id: to, offset });
        }
    }

    /// Gives up the blocks that start within `span`.
    pub fn forget_blocks(&self, id: ContentId, span: Span) {
        for drive in &self.drives {
            drive.shared.index.take(id, span.clone());
        }
    }

    /// Notes that the block at `offset` was read from memory.
    pub fn touch(&self, id: ContentId, offset: u64) {
        for drive in &self.drives {
            drive.shared.index.touch(id, offset, u32::MAX, drive.shared.clock.now());
        }
    }

    /// Gives up the name's versions but `keep`, so that their space is taken back first.
    pub fn forget_name(&self, name: u64, keep: Option<ContentId>) {
        for drive in &self.drives {
            drive.shared.index.forget_name(name, keep);
        }
    }

    /// Gives up all blocks and records.
    pub fn forget_all(&self) {
        for drive in &self.drives {
            drive.shared.index.forget_all();
            drive.shared.records.remove_all_stored();
        }
    }

    /// Deletes the files whose contents have all been given up, now and not at the writers' next check.
    pub async fn free_space(&self) -> io::Result<()> {
        for drive in &self.drives {
            drive.shared.queue.request_check();
        }
        // A writer saves after its check, so the answer shows that the check is done.
        self.save().await
    }

    /// The bytes of each name's blocks.
    pub fn bytes_by_name(&self) -> HashMap<u64, u64> {
        let mut sums = HashMap::default();
        for drive in &self.drives {
            drive.shared.index.sum_by_name(&mut sums);
        }
        sums
    }

    pub fn record_bytes(&self) -> u64 {
        self.drives
            .iter()
            .map(|drive| drive.shared.record_bytes.load(Relaxed))
            .sum()
    }

    /// Queues a record, which can be read at once. The key's older value is gone even if this one is dropped, or if a
    /// full tier does not admit it. An empty value is a removal.
    pub fn put_record(&self, key: u64, value: Bytes) {
        self.write_record(key, value, Priority::Normal);
    }

    /// Like [`Self::put_record`], but it is admitted unless warmed records fill the records' share.
    pub fn warm_record(&self, key: u64, value: Bytes) {
        self.write_record(key, value, Priority::Warmed);
    }

    /// Whether [`Self::record`] may find something. A removal is stored as an empty value, so after a restart this is
    /// true of a removed key until its record has been read once.
    pub fn has_record(&self, key: u64) -> bool {
        self.drives.iter().any(|drive| drive.has_record(key))
    }

    pub async fn record(&self, key: u64) -> Option<Bytes> {
        for drive in &self.drives {
            if let Some(value) = drive.record(key).await {
                return Some(value);
            }
        }
        None
    }

    /// Readers stop finding the record at once. The writer stores the removal before any other record or block.
    pub fn remove_record(&self, key: u64) {
        for drive in &self.drives {
            drive.remove_record(key);
        }
    }

    /// Lets a bulk load go at the disk's pace.
    pub async fn wait_for_writer(&self) {
        for drive in self.drives.iter().filter(|drive| drive.is_writable()) {
            drive.wait_until_nearly_empty().await;
        }
    }

    /// Pauses a fetch while a queue is nearly full.
    pub async fn let_writer_catch_up(&self) {
        for drive in self.drives.iter().filter(|drive| drive.is_writable()) {
            drive.let_writer_catch_up().await;
        }
    }

    /// Pauses an upload between two blocks while a writer is behind.
    pub async fn pace_upload(&self) {
        for drive in self.drives.iter().filter(|drive| drive.is_writable()) {
            drive.pace_upload().await;
        }
    }

    /// What the files take up, and what is on its way to them.
    pub fn bytes(&self) -> u64 {
        self.drives.iter().map(Drive::bytes).sum::<u64>().min(self.capacity)
    }

    /// The most memory that the indexes of the blocks and the records take, with the ghosts of evicted blocks.
    pub fn index_bytes(&self) -> u64 {
        self.drives.iter().map(Drive::index_entries).sum::<u64>() * BYTES_PER_INDEX_ENTRY + self.bytes() / 1024
    }

    /// Makes the purges so far hold past a restart.
    pub async fn save(&self) -> io::Result<()> {
        join_all(self.drives.iter().map(Drive::save))
            .await
            .into_iter()
            .collect()
    }

    /// Writes what is queued, and gives up the directories.
    pub async fn close(&self) {
        join_all(self.drives.iter().map(Drive::close)).await;
    }

    fn write_record(&self, key: u64, value: Bytes, priority: Priority) {
        if value.is_empty() {
            self.remove_record(key);
            return;
        }
        let chosen = self.writable_from(key);
        for other in self.drives.iter().filter(|drive| !std::ptr::eq(*drive, chosen)) {
            other.remove_record(key);
        }
        chosen.put_record(key, value, priority);
    }

    /// A drive that has any of the block's 256 KiB gets the rest, so that nothing is stored twice.
    fn drive_for_block(&self, id: ContentId, offset: u64) -> &Drive {
        if let [only] = &self.drives[..] {
            return only;
        }
        let start = offset / BLOCK * BLOCK;
        let has_part = |drive: &&Drive| !drive.reads.spans(id, start..start.saturating_add(BLOCK)).is_empty();
        let holder = self.drives.iter().find(has_part);
        holder.unwrap_or_else(|| self.writable_from(id.name.wrapping_add(offset / STRIPE)))
    }

    /// The drive that `hash` picks, or the next one that takes writes.
    fn writable_from(&self, hash: u64) -> &Drive {
        let first = (hash % self.drives.len() as u64) as usize;
        let mut in_turn = self.drives[first..].iter().chain(&self.drives[..first]);
        in_turn.find(|drive| drive.is_writable()).unwrap_or(&self.drives[first])
    }
}

/// Makes one scheme of addresses for all drives. It has the salt that most drives have, and the other drives start
/// empty. A drive may have missed a purge, and generations have no order, so a prefix on which drives differ is purged
/// again.
fn merge<'a>(stored: impl Iterator<Item = &'a Scheme>) -> Scheme {
    let stored = Vec::from_iter(stored);
    let with_salt = |salt| stored.iter().filter(move |scheme| scheme.salt == salt);
    let Some(chosen) = stored.iter().rev().max_by_key(|scheme| with_salt(scheme.salt).count()) else {
        return Scheme::new();
    };
    let mut merged = Scheme::clone(chosen);
    let prefixes = BTreeSet::from_iter(with_salt(chosen.salt).flat_map(|scheme| scheme.purges.keys()));
    for prefix in prefixes {
        if with_salt(chosen.salt).any(|scheme| scheme.purges.get(prefix) != chosen.purges.get(prefix)) {
            merged.purges.insert(prefix.clone(), fastrand::u64(1..));
        }
    }
    merged
}
