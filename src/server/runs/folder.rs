//! The folder in which runs meet. It holds the lock that makes a run the host, the host's socket, and the
//! sizes that the last host gave the disk tier.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::wire::Greeting;
use crate::cache::DiskTier;
use crate::config::Disk;

const NAME: &str = "nearside-runs";
const SIZES: &str = "sizes";
const LONGEST_SIZES: u64 = 64;
/// A disk that hangs must not keep a job from starting.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    open: Arc<File>,
}

/// The kernel releases the lock when its process ends, however that happens.
pub struct HostLock {
    pub folder: Folder,
    _file: File,
    /// `None` on a filesystem that has no sockets. The other runs then use memory alone.
    listener: Option<net::UnixListener>,
}

impl Folder {
    /// Fails for a folder of another user, whose mode this one cannot set.
    pub async fn make(disk: &Disk) -> io::Result<Self> {
        let parent = disk.paths.first().ok_or(io::ErrorKind::NotFound)?.clone();
        on_disk(move || {
            fs::create_dir_all(&parent)?;
            let path = parent.join(NAME);
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
            let open = Arc::new(File::open(&path)?);
            Ok(Self { path, open })
        })
        .await
    }

    /// `None` if another process has the disk tier. The socket is bound at once, so that guests can queue there while
    /// the tier is being opened.
    pub async fn try_lock(&self, disk: &Disk) -> io::Result<Option<HostLock>> {
        let (folder, disk) = (self.clone(), disk.clone());
        on_disk(move || {
            let file = File::create(folder.path.join("lock"))?;
            match file.try_lock() {
                Ok(()) if !DiskTier::is_in_use(&disk) => {}
                Ok(()) | Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // A socket's file outlasts its process, and would keep the next from binding.
            let _ = fs::remove_file(folder.socket());
            let listener = net::UnixListener::bind(folder.socket()).ok();
            Ok(Some(HostLock {
                folder,
                _file: file,
                listener,
            }))
        })
        .await
    }

    /// Opens a guest's two connections: the one on which the host asks, and the one on which the guest does.
    pub async fn meet_host(&self) -> io::Result<(UnixStream, UnixStream)> {
        let run = fastrand::u64(..);
        let connect = async || {
            let mut stream = of_this_user(UnixStream::connect(self.socket()).await?)?;
            Greeting { run }.send(&mut stream).await?;
            io::Result::Ok(stream)
        };
        Ok((connect().await?, connect().await?))
    }

    /// Notes the sizes with which a run opens the disk tier. A failure is ignored, and the next run then has its default.
    pub async fn store_sizes(&self, disk: &Disk) {
        let (path, sizes) = (self.path.join(SIZES), (disk.capacity, disk.for_small_objects));
        _ = on_disk(move || fs::write(path, serde_json::to_vec(&sizes)?)).await;
    }

    /// A socket's path may have only about a hundred bytes, so it is reached through the open folder.
    #[cfg(target_os = "linux")]
    fn socket(&self) -> PathBuf {
        use std::os::fd::AsRawFd;
        format!("/proc/self/fd/{}/socket", self.open.as_raw_fd()).into()
    }

    #[cfg(not(target_os = "linux"))]
    fn socket(&self) -> PathBuf {
        self.path.join("socket")
    }
}

impl HostLock {
    pub fn take_listener(&mut self) -> Option<UnixListener> {
        let listener = self.listener.take()?;
        listener.set_nonblocking(true).ok()?;
        UnixListener::from_std(listener).ok()
    }
}

/// Each side reads objects through the other. The folder's mode keeps out all other users but root, and this check
/// keeps root's runs from trusting a user's.
pub fn of_this_user(stream: UnixStream) -> io::Result<UnixStream> {
    if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(stream)
}

/// `disk` with the sizes that the tier was last opened with, if they are known.
pub fn with_stored_sizes(disk: &Disk) -> Option<Disk> {
    let file = File::open(disk.paths.first()?.join(NAME).join(SIZES)).ok()?;
    let (capacity, for_small_objects) = serde_json::from_reader(file.take(LONGEST_SIZES)).ok()?;
    Some(Disk {
        capacity,
        for_small_objects,
        ..disk.clone()
    })
}

pub async fn is_tier_in_use(disk: &Disk) -> bool {
    let disk = disk.clone();
    on_disk(move || Ok(DiskTier::is_in_use(&disk))).await.unwrap_or(false)
}

async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    timeout(DISK_TIMEOUT, spawn_blocking(work)).await??
}
