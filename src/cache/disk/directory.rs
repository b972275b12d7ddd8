//! The cache directory. Every call to the filesystem passes [`Directory::enter`], so that tests can make it fail or
//! hang.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::faults::Access;

/// What filesystems allocate at a time.
pub const PAGE: u64 = 4096;
const SUBDIRECTORY: &str = "nearside-cache";
const LOCK: &str = "lock";
const STATE: &str = "state";
const NEW_STATE: &str = "state.new";
/// More than any state or index file that we write. The limit protects memory if a file was replaced by something huge.
const MAX_WHOLE_READ: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub enum Part {
    Data,
    Index,
}

pub struct Directory {
    path: PathBuf,
    #[cfg(test)]
    pub injector: std::sync::Arc<super::injector::Injector>,
}

impl Directory {
    pub fn new(parent: &Path) -> Self {
        Self {
            path: parent.join(SUBDIRECTORY),
            #[cfg(test)]
            injector: Default::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the directory if need be, and owns it while the file is open. `WouldBlock` if another process does.
    pub fn lock(&self) -> io::Result<File> {
        self.enter(Access::Read)?;
        let path = self.path.join(LOCK);
        let for_writing = self.enter(Access::Write).and_then(|()| {
            self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
            DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
            // Kubernetes' `fsGroup` opens the directory to the group at each mount, so the mode is set again. A failure
            // is ignored, since some filesystems have no modes.
            _ = fs::set_permissions(&self.path, Permissions::from_mode(0o700));
            private().create(true).open(&path)
        });
        // A read-only disk still gives hits, so the lock file is opened for reading if it cannot be written.
        let file = for_writing.or_else(|error| File::open(&path).map_err(|_| error))?;
        file.try_lock()?;
        Ok(file)
    }

    pub fn is_locked_by(&self, lock: &File) -> io::Result<bool> {
        self.enter(Access::Read)?;
        let held = lock.metadata()?;
        let named = if_found(fs::metadata(self.path.join(LOCK)))?;
        Ok(named.is_some_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())))
    }

    pub fn has_state(&self) -> io::Result<bool> {
        self.enter(Access::Read)?;
        self.path.join(STATE).try_exists()
    }

    pub fn read_state(&self) -> io::Result<Option<Vec<u8>>> {
        self.read_whole(&self.path.join(STATE))
    }

    /// Replaces the state file atomically, and returns once that would outlast a power cut.
    pub fn write_state(&self, bytes: &[u8]) -> io::Result<()> {
        self.enter(Access::Write)?;
        let mut file = private().create(true).truncate(true).open(self.path.join(NEW_STATE))?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(self.path.join(NEW_STATE), self.path.join(STATE))?;
        File::open(&self.path)?.sync_all()
    }

    /// Returns once the deletion would outlast a power cut.
    pub fn delete_state(&self) -> io::Result<()> {
        self.enter(Access::Delete)?;
        if_found(fs::remove_file(self.path.join(STATE)))?;
        File::open(&self.path)?.sync_all()
    }

    /// The numbers of the segments that have a file. Files with other names are not ours.
    pub fn segments(&self) -> io::Result<BTreeSet<u32>> {
        self.enter(Access::Read)?;
        let mut numbers = BTreeSet::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let path = entry.path();
            let number = path
                .file_stem()
                .and_then(|stem| u32::from_str_radix(stem.to_str()?, 16).ok());
            let is_ours = |number: &u32| {
                [Part::Data, Part::Index]
                    .iter()
                    .any(|part| self.name(*number, *part) == path)
            };
            if entry.file_type()?.is_file() {
                numbers.extend(number.filter(is_ours));
            }
        }
        Ok(numbers)
    }

    pub fn create(&self, segment: u32, part: Part) -> io::Result<File> {
        self.enter(Access::Write)?;
        private()
            .create_new(true)
            .open(self.name(segment, part))
            .map(without_access_times)
    }

    /// The data file and its length.
    pub fn open_data(&self, segment: u32) -> io::Result<Option<(File, u64)>> {
        self.enter(Access::Read)?;
        let Some(file) = if_found(File::open(self.name(segment, Part::Data)))? else {
            return Ok(None);
        };
        let length = file.metadata()?.len();
        Ok(Some((without_access_times(file), length)))
    }

    pub fn read_index(&self, segment: u32) -> io::Result<Option<Vec<u8>>> {
        self.read_whole(&self.name(segment, Part::Index))
    }

    pub fn open_index(&self, segment: u32) -> io::Result<File> {
        self.enter(Access::Write)?;
        private().open(self.name(segment, Part::Index))
    }

    pub fn exists(&self, segment: u32) -> io::Result<bool> {
        self.enter(Access::Read)?;
        Ok(self.name(segment, Part::Data).try_exists()? && self.name(segment, Part::Index).try_exists()?)
    }

    pub fn delete(&self, segment: u32) -> io::Result<()> {
        self.enter(Access::Delete)?;
        if_found(fs::remove_file(self.name(segment, Part::Index)))?;
        if_found(fs::remove_file(self.name(segment, Part::Data))).map(drop)
    }

    pub fn write_at(&self, file: &File, mut slices: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
        self.enter(Access::Write)?;
        while !slices.is_empty() {
            let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(file, slices, position))?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            position += written as u64;
            IoSlice::advance_slices(&mut slices, written);
        }
        Ok(())
    }

    pub fn truncate(&self, file: &File, length: u64) -> io::Result<()> {
        self.enter(Access::Delete)?;
        file.set_len(length)
    }

    pub fn read_at(&self, file: &File, slices: &mut [IoSliceMut<'_>], position: u64) -> io::Result<usize> {
        self.enter(Access::Read)?;
        Ok(rustix::io::retry_on_intr(|| {
            rustix::io::preadv(file, slices, position)
        })?)
    }

    /// Reads only what is in the page cache. `Unsupported` where the kernel or the filesystem cannot.
    #[cfg(target_os = "linux")]
    pub fn read_cached_at(&self, file: &File, slices: &mut [IoSliceMut<'_>], position: u64) -> io::Result<usize> {
        use rustix::io::{Errno, ReadWriteFlags, preadv2};
        self.enter(Access::ReadCached)?;
        preadv2(file, slices, position, ReadWriteFlags::NOWAIT).map_err(|error| match error {
            Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL | Errno::PERM => io::ErrorKind::Unsupported.into(),
            error => error.into(),
        })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn read_cached_at(&self, _: &File, _: &mut [IoSliceMut<'_>], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Reads around the page cache, up to the file's end. `buffer` and `position` must be aligned to a page.
    #[cfg(target_os = "linux")]
    pub fn read_direct_at(&self, segment: u32, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        self.enter(Access::Read)?;
        let direct = rustix::fs::OFlags::DIRECT.bits().cast_signed();
        let file = File::options()
            .read(true)
            .custom_flags(direct)
            .open(self.name(segment, Part::Data))?;
        Ok(rustix::io::retry_on_intr(|| {
            rustix::io::pread(&file, &mut *buffer, position)
        })?)
    }

    #[cfg(not(target_os = "linux"))]
    pub fn read_direct_at(&self, _: u32, _: &mut [u8], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Asks the kernel to load the extent into the page cache. Errors are ignored, since the read that follows reports
    /// them.
    pub fn load_ahead(&self, _file: &File, _extent: Range<u64>) {
        #[cfg(target_os = "linux")]
        if let length @ Some(_) = std::num::NonZero::new(_extent.end - _extent.start) {
            _ = rustix::fs::fadvise(_file, _extent.start, length, rustix::fs::Advice::WillNeed);
        }
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        self.enter(Access::Read)?;
        let space = rustix::fs::statvfs(&self.path)?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    fn name(&self, segment: u32, part: Part) -> PathBuf {
        self.path.join(match part {
            Part::Data => format!("{segment:08x}.data"),
            Part::Index => format!("{segment:08x}.index"),
        })
    }

    fn read_whole(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        self.enter(Access::Read)?;
        let Some(file) = if_found(File::open(path))? else {
            return Ok(None);
        };
        let mut bytes = Vec::with_capacity(file.metadata()?.len().min(MAX_WHOLE_READ) as usize);
        file.take(MAX_WHOLE_READ).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    pub fn enter(&self, _access: Access) -> io::Result<()> {
        #[cfg(test)]
        self.injector.enter(_access)?;
        Ok(())
    }

    /// Awaits a read that foyer makes on its own threads.
    pub async fn enter_async<T>(&self, read: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        #[cfg(test)]
        let read = self.injector.around(read);
        read.await
    }
}

/// The space that a file takes, or all files under a folder. What is deleted meanwhile counts as none.
pub fn allocated(path: &Path) -> io::Result<u64> {
    let Some(found) = if_found(fs::symlink_metadata(path))? else {
        return Ok(0);
    };
    if !found.is_dir() {
        return Ok(found.blocks() * 512);
    }
    let entries = if_found(fs::read_dir(path))?.into_iter().flatten();
    entries.map(|entry| allocated(&entry?.path())).sum()
}

pub fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

/// Updating a file's access time is a write to the disk, which could block a read from the page cache that must not
/// wait.
fn without_access_times(file: File) -> File {
    #[cfg(target_os = "linux")]
    let _only_an_owner_may = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::NOATIME);
    file
}

pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
