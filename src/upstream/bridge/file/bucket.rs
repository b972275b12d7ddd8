//! The objects of one bucket's folder. All of this blocks.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::SystemTime;

use super::folder::{Folder, Kind, Stamp};
use super::records::{self, LOCK, RECORDS, Record};
use super::walk;
use crate::s3::Error;
use crate::upstream::Failure;
use crate::upstream::bridge::store::{Condition, Draft, OWN_FOLDER, Object, Result, Tags};

/// The file in `folder/` that is the object `folder/`.
pub const MARKER: &str = ".nearside-folder";
const STAGING: [&str; 2] = [OWN_FOLDER, "tmp"];
/// A delete may remove a folder that a write has just made for itself.
const PLACING_ATTEMPTS: usize = 16;

pub struct Bucket {
    pub folder: Folder,
}

/// A file that is being written. It is locked while it is open, which tells it from one that a crash has left.
pub struct Staged {
    pub file: File,
    folder: Arc<Folder>,
    name: String,
}

impl Staged {
    fn new(folder: Arc<Folder>) -> io::Result<Self> {
        loop {
            let name = format!("{:032x}", fastrand::u128(..));
            let staged = Self {
                file: folder.create(&name)?,
                folder: folder.clone(),
                name,
            };
            staged.file.lock()?;
            // Tidying may have removed it before the lock was taken.
            if Stamp::of(&staged.file)?.links > 0 {
                return Ok(staged);
            }
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = self.folder.remove_file(&self.name);
    }
}

/// The sole right to change some keys, among all processes that serve this folder.
struct Turn {
    shard: Folder,
    name: String,
    _lock: File,
}

/// The folders above a key's file, and the file's name.
fn split(key: &str) -> (Vec<&str>, &str) {
    let mut folders: Vec<_> = key.split('/').collect();
    let name = folders.pop().filter(|name| !name.is_empty()).unwrap_or(MARKER);
    (folders, name)
}

impl Bucket {
    pub fn stage(&self) -> io::Result<Staged> {
        Staged::new(Arc::new(self.folder.make(&STAGING)?))
    }

    fn take_turn(&self, key: &str) -> io::Result<Turn> {
        let (shard, name) = records::place_of(key);
        let shard = self.folder.make(&[RECORDS[0], RECORDS[1], &shard])?;
        let lock = shard.open_or_create(LOCK)?;
        lock.lock()?;
        Ok(Turn {
            shard,
            name,
            _lock: lock,
        })
    }

    fn stamp_of(&self, key: &str) -> io::Result<Option<Stamp>> {
        let (folders, name) = split(key);
        let Some(folder) = self.folder.descend(&folders)? else {
            return Ok(None);
        };
        Ok(folder.stamp_of(name)?.filter(|stamp| stamp.kind == Kind::File))
    }

    /// What stands under a key while it is our turn, if it meets the condition.
    fn current(&self, turn: &Turn, key: &str, condition: &Condition) -> Result<Option<(Stamp, Option<Record>)>> {
        let records = records::read(&turn.shard, &turn.name)?;
        let current = self
            .stamp_of(key)?
            .map(|stamp| (stamp, records::about(records, &stamp)));
        let etag = current
            .clone()
            .map(|(stamp, record)| records::object(&stamp, record).summary.etag);
        condition.check(etag.as_deref())?;
        Ok(current)
    }

    pub fn open(&self, key: &str) -> io::Result<Option<(File, Stamp, Object)>> {
        let (folders, name) = split(key);
        self.describe(key, || {
            self.folder
                .descend(&folders)?
                .map_or(Ok(None), |folder| folder.file(name))
        })
    }

    /// Joins the file that `look` finds to its record. No lock is taken unless a write of ours may be under way.
    pub fn describe<T>(
        &self,
        key: &str,
        look: impl Fn() -> io::Result<Option<(T, Stamp)>>,
    ) -> io::Result<Option<(T, Stamp, Object)>> {
        let Some((found, stamp)) = look()? else { return Ok(None) };
        let (shard, name) = records::place_of(key);
        let Some(shard) = self.folder.descend(&[RECORDS[0], RECORDS[1], &shard])? else {
            return Ok(Some((found, stamp, records::object(&stamp, None))));
        };
        if let Some(record) = records::about(records::read(&shard, &name)?, &stamp).filter(|it| it.vouches_for(&stamp))
        {
            return Ok(Some((found, stamp, records::object(&stamp, Some(record)))));
        }
        let lock = shard.file(LOCK)?;
        lock.iter().try_for_each(|(lock, _)| lock.lock_shared())?;
        let Some((found, stamp)) = look()? else { return Ok(None) };
        let record = records::about(records::read(&shard, &name)?, &stamp);
        Ok(Some((found, stamp, records::object(&stamp, record))))
    }

    /// Puts a staged file in its place, durably.
    pub fn commit(&self, key: &str, staged: Staged, etag: String, draft: Draft) -> Result<Stamp> {
        // The file system's own clock is too coarse to tell two versions apart.
        staged.file.set_modified(SystemTime::now())?;
        staged.file.sync_all()?;
        let record = Record::new(key, &Stamp::of(&staged.file)?, etag, draft.description);

        let turn = self.take_turn(key)?;
        let old = self
            .current(&turn, key, &draft.condition)?
            .and_then(|(_, record)| record);
        let log = self.replace_records(&turn, old.iter().chain([&record]))?;
        let folder = self
            .place(key, &staged, &draft.condition)
            .map_err(|error| match error.kind() {
                ErrorKind::AlreadyExists => Error::precondition_failed().into(),
                _ => Failure::from(error),
            })?;
        let finish = || {
            let stamp = Stamp::of(&staged.file)?;
            record.sealed(&stamp).append_to(&log.file)?;
            folder.sync()?;
            log.file.sync_data()?;
            Ok(stamp)
        };
        finish().map_err(after_the_change)
    }

    fn replace_records<'a>(&self, turn: &Turn, mut records: impl Iterator<Item = &'a Record>) -> io::Result<Staged> {
        let log = self.stage()?;
        records.try_for_each(|record| record.append_to(&log.file))?;
        log.file.sync_data()?;
        log.folder.rename(&log.name, &turn.shard, &turn.name)?;
        turn.shard.sync()?;
        Ok(log)
    }

    /// The folder that it has gone to. Other programs take no turn, so a name that must be new is checked by the rename.
    fn place(&self, key: &str, staged: &Staged, condition: &Condition) -> io::Result<Folder> {
        let (folders, name) = split(key);
        let attempt = || {
            let folder = self.folder.make(&folders)?;
            match folder.stamp_of(name)? {
                Some(Stamp { kind: Kind::Folder, .. }) => {
                    folder
                        .child(name)?
                        .iter()
                        .try_for_each(|child| walk::remove_empty_folders(child, 1))?;
                    folder.remove_folder(name)?;
                }
                Some(Stamp { kind: Kind::Other, .. }) => return Err(ErrorKind::NotADirectory.into()),
                // Some file systems have no modes.
                Some(Stamp { mode, .. }) => _ = staged.file.set_permissions(Permissions::from_mode(mode)),
                None => {}
            }
            let rename = if *condition == Condition::Absent {
                Folder::rename_to_new
            } else {
                Folder::rename
            };
            rename(&staged.folder, &staged.name, &folder, name).map(|()| folder)
        };
        let is_final = |outcome: &io::Result<_>| !matches!(outcome, Err(error) if error.kind() == ErrorKind::NotFound);
        std::iter::repeat_with(attempt)
            .take(PLACING_ATTEMPTS)
            .find(is_final)
            .unwrap_or(Err(ErrorKind::NotFound.into()))
    }

    pub fn delete(&self, key: &str, condition: &Condition) -> Result<()> {
        if self.stamp_of(key)?.is_none() {
            return Ok(condition.check(None)?);
        }
        let turn = self.take_turn(key)?;
        let (mut folders, name) = split(key);
        let (Some(_), Some(folder)) = (self.current(&turn, key, condition)?, self.folder.descend(&folders)?) else {
            return Ok(());
        };
        folder.remove_file(name)?;
        folder
            .sync()
            .and_then(|()| turn.shard.remove_file(&turn.name))
            .map_err(after_the_change)?;
        // As in S3, a folder goes with its last object.
        while let Some(name) = folders.pop() {
            if !matches!(self.folder.descend(&folders), Ok(Some(parent)) if parent.remove_folder(name).is_ok()) {
                break;
            }
        }
        Ok(())
    }

    pub fn set_tags(&self, key: &str, tags: Tags) -> Result<()> {
        let turn = self.take_turn(key)?;
        let (stamp, record) = self
            .current(&turn, key, &Condition::Always)?
            .ok_or_else(Error::no_such_key)?;
        let Object {
            summary,
            mut description,
        } = records::object(&stamp, record);
        description.tags = tags;
        self.replace_records(
            &turn,
            [Record::new(key, &stamp, summary.etag, description).sealed(&stamp)].iter(),
        )?;
        Ok(())
    }

    /// Removes the staged files that no living process is writing.
    pub fn remove_leftovers(&self) -> io::Result<()> {
        let Some(staging) = self.folder.descend(&STAGING)? else {
            return Ok(());
        };
        for entry in staging.entries()? {
            let (name, _) = entry?;
            if let Some((file, _)) = staging.file(&name)?
                && file.try_lock().is_ok()
            {
                staging.remove_file(&name)?;
            }
        }
        Ok(())
    }

    /// Removes the records of files that other programs have deleted.
    pub fn remove_orphaned_records(&self) -> io::Result<()> {
        let Some(all) = self.folder.descend(&RECORDS)? else {
            return Ok(());
        };
        for shard in all.entries()? {
            let Some(shard) = all.child(&shard?.0)? else { continue };
            for entry in shard.entries()? {
                let Some(Record { key, .. }) = records::read(&shard, &entry?.0)?.pop() else {
                    continue;
                };
                if self.stamp_of(&key)?.is_none() {
                    let turn = self.take_turn(&key)?;
                    if self.stamp_of(&key)?.is_none() {
                        turn.shard.remove_file(&turn.name)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The change shows already, but may not outlast a power cut.
fn after_the_change(error: io::Error) -> Failure {
    Failure::unknown_outcome(Error::internal(format!("The change could not be synced: {error}.")))
}
