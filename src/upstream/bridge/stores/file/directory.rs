//! An open folder. Every step down the tree takes one name and follows no link, so nothing outside the root can be
//! reached, whatever other programs do to the tree meanwhile.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Stat};
use rustix::io::Errno;

use super::format::Time;
use super::keys::is_plain_name;

pub struct Directory(File);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Link,
    /// Devices, sockets and pipes.
    Other,
}

/// What the file system says of a file. No program can change the bytes and keep `changed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub kind: Kind,
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    /// Who may read, write and execute it.
    pub mode: u32,
    pub size: u64,
    pub modified: Time,
    pub changed: Time,
}

impl Stamp {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between platforms")]
    fn new(stat: Stat) -> Self {
        Self {
            kind: kind_of(FileType::from_raw_mode(stat.st_mode as _)),
            device: stat.st_dev as u64,
            inode: stat.st_ino as u64,
            links: stat.st_nlink as u64,
            mode: stat.st_mode as u32 & 0o777,
            size: stat.st_size as u64,
            modified: (stat.st_mtime as i64, stat.st_mtime_nsec as u32),
            changed: (stat.st_ctime as i64, stat.st_ctime_nsec as u32),
        }
    }

    pub fn of(file: &File) -> io::Result<Self> {
        Ok(Self::new(fs::fstat(file)?))
    }

    /// Whether an open file still has the bytes that it had. Gaining or losing a name moves `changed` too.
    pub fn still_holds(&self, now: &Self) -> bool {
        let is_relinked = now.links != self.links || now.links == 0;
        (self.size, self.modified) == (now.size, now.modified) && (self.changed == now.changed || is_relinked)
    }

    /// How long a further change could still get the same stamp, since the file system's clock moves in ticks.
    pub fn unsettled_for(&self) -> Duration {
        let tick = Duration::from_millis(if self.changed.1 == 0 { 1010 } else { 11 });
        tick.saturating_sub(
            system_time(self.changed)
                .elapsed()
                .unwrap_or_else(|ahead| ahead.duration()),
        )
    }
}

pub fn system_time((seconds, nanoseconds): Time) -> SystemTime {
    let since = u64::try_from(seconds)
        .ok()
        .map(|seconds| Duration::new(seconds, nanoseconds));
    since
        .and_then(|since| UNIX_EPOCH.checked_add(since))
        .unwrap_or(UNIX_EPOCH)
}

fn kind_of(file_type: FileType) -> Kind {
    match file_type {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Directory,
        FileType::Symlink => Kind::Link,
        _ => Kind::Other,
    }
}

/// What is not there, or is a link or a file where a folder should be, is `None`.
fn found<T>(outcome: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl Directory {
    /// The root, which may itself be a link.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(
            fs::open(
                path,
                OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
            )?
            .into(),
        ))
    }

    fn open_at(&self, name: &str, flags: OFlags) -> rustix::io::Result<File> {
        if !is_plain_name(name) {
            return Err(Errno::NOENT);
        }
        // Without NONBLOCK, opening a pipe would wait for its other end.
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        fs::openat(&self.0, name, flags, Mode::from_raw_mode(0o666)).map(File::from)
    }

    pub fn child(&self, name: &str) -> io::Result<Option<Self>> {
        found(self.open_at(name, OFlags::RDONLY | OFlags::DIRECTORY).map(Self))
    }

    pub fn descend(&self, names: &[&str]) -> io::Result<Option<Self>> {
        let mut folder = Self(self.0.try_clone()?);
        for name in names {
            let Some(child) = folder.child(name)? else {
                return Ok(None);
            };
            folder = child;
        }
        Ok(Some(folder))
    }

    pub fn make_child(&self, name: &str) -> io::Result<()> {
        fs::mkdirat(&self.0, name, Mode::from_raw_mode(0o777))?;
        self.sync()
    }

    /// Descends, and makes the folders that are missing.
    pub fn make(&self, names: &[&str]) -> io::Result<Self> {
        let mut folder = Self(self.0.try_clone()?);
        for name in names {
            if folder.stamp_of(name)?.is_none() {
                // If another writer has just made it, that one may not have synced it yet.
                folder.make_child(name).or_else(|error| match error.kind() {
                    ErrorKind::AlreadyExists => folder.sync(),
                    _ => Err(error),
                })?;
            }
            folder = match folder.open_at(name, OFlags::RDONLY | OFlags::DIRECTORY) {
                Err(Errno::LOOP) => return Err(ErrorKind::NotADirectory.into()),
                opened => Self(opened?),
            };
        }
        Ok(folder)
    }

    /// A regular file, for reading.
    pub fn file(&self, name: &str) -> io::Result<Option<(File, Stamp)>> {
        let opened = self.open_at(name, OFlags::RDONLY);
        // That is what opening a socket gives.
        if matches!(opened, Err(Errno::NXIO)) {
            return Ok(None);
        }
        let Some(file) = found(opened)? else { return Ok(None) };
        let stamp = Stamp::of(&file)?;
        Ok((stamp.kind == Kind::File).then_some((file, stamp)))
    }

    pub fn create(&self, name: &str) -> io::Result<File> {
        Ok(self.open_at(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?)
    }

    pub fn open_or_create(&self, name: &str) -> io::Result<File> {
        Ok(self.open_at(name, OFlags::RDWR | OFlags::CREATE)?)
    }

    pub fn stamp(&self) -> io::Result<Stamp> {
        Stamp::of(&self.0)
    }

    pub fn stamp_of(&self, name: &str) -> io::Result<Option<Stamp>> {
        found(fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW).map(Stamp::new))
    }

    /// Its entries in no order, but for those whose names are not UTF-8.
    pub fn entries(&self) -> io::Result<impl Iterator<Item = io::Result<(String, Kind)>>> {
        let describe = |entry: rustix::io::Result<fs::DirEntry>| {
            let entry = entry?;
            let Some(name) = entry.file_name().to_str().ok().filter(|name| is_plain_name(name)) else {
                return Ok(None);
            };
            let kind = match entry.file_type() {
                FileType::Unknown => self.stamp_of(name)?.map_or(Kind::Other, |stamp| stamp.kind),
                known => kind_of(known),
            };
            Ok(Some((name.to_owned(), kind)))
        };
        Ok(found(fs::Dir::read_from(&self.0))?
            .into_iter()
            .flatten()
            .filter_map(move |entry| describe(entry).transpose()))
    }

    pub fn rename(&self, name: &str, to: &Self, new_name: &str) -> io::Result<()> {
        Ok(fs::renameat(&self.0, name, &to.0, new_name)?)
    }

    /// Fails if `new_name` is taken.
    pub fn rename_to_new(&self, name: &str, to: &Self, new_name: &str) -> io::Result<()> {
        match fs::renameat_with(&self.0, name, &to.0, new_name, RenameFlags::NOREPLACE) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => self.link_to_new(name, to, new_name),
            outcome => Ok(outcome?),
        }
    }

    /// NFS has no exclusive rename, but making a link is exclusive everywhere.
    pub fn link_to_new(&self, name: &str, to: &Self, new_name: &str) -> io::Result<()> {
        let outcome = fs::linkat(&self.0, name, &to.0, new_name, AtFlags::empty());
        // If NFS loses its reply, it reports an error for a link that it has made.
        if outcome.is_err() && self.stamp_of(name)?.is_none_or(|stamp| stamp.links < 2) {
            outcome?;
        }
        self.remove_file(name)
    }

    /// Where a symbolic link points.
    pub fn link_target(&self, name: &str) -> io::Result<Option<String>> {
        match fs::readlinkat(&self.0, name, Vec::new()) {
            Err(Errno::INVAL) => Ok(None),
            outcome => Ok(found(outcome)?.and_then(|target| target.into_string().ok())),
        }
    }

    /// Whether `name` finds an entry that is spelled otherwise, as on a file system that ignores case.
    pub fn is_misspelled(&self, name: &str) -> io::Result<bool> {
        let other_case = if name == name.to_lowercase() {
            name.to_uppercase()
        } else {
            name.to_lowercase()
        };
        let inode = |name| Ok::<_, io::Error>(self.stamp_of(name)?.map(|stamp| stamp.inode));
        let other = inode(&other_case)?;
        if other_case == name || other.is_none() || other != inode(name)? {
            return Ok(false);
        }
        for entry in self.entries()? {
            if entry?.0 == name {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn remove_file(&self, name: &str) -> io::Result<()> {
        found(fs::unlinkat(&self.0, name, AtFlags::empty())).map(drop)
    }

    /// Fails unless it is empty.
    pub fn remove_folder(&self, name: &str) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, name, AtFlags::REMOVEDIR)?)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}
