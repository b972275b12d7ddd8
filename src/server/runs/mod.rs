//! One disk tier for all runs of a user on a machine.
//!
//! Only one process can have a disk tier open. The run that has it is the *host*, and serves as the shared cache of the
//! others, the *guests*, over a Unix socket in the tier's directory. When the host ends, the next guest that needs bytes
//! takes its place. So no process has to outlive the runs.
//!
//! | File | Job |
//! |---|---|
//! | `guest` | Asks the host for bytes, fetches what the host lacks, and becomes the host if there is none. |
//! | `host` | Answers the guests. |
//! | `wire` | What the two say to each other. |
//! | `folder` | The lock that makes a run the host, and the socket. |
//!
//! The directory may be on NFS, with the host on another machine. Its socket then refuses this machine's runs, and they
//! use memory alone.

mod folder;
mod guest;
mod host;
mod wire;

use std::sync::Arc;

use anyhow::Result;

use self::folder::{Folder, HostLock};
use self::guest::Guest;
use self::host::Host;
use crate::cache::Link;
use crate::config::{Config, Disk};
use crate::proxy::Proxy;

/// A run's part, as it is decided before its proxy starts.
pub struct Part {
    disk: Disk,
    folder: Folder,
    lock: Option<HostLock>,
}

pub enum Role {
    Host(Host),
    Guest(Arc<Guest>),
}

impl Part {
    /// `None` if there is nothing to share: there is no disk tier, or its directory cannot be written to. The proxy then
    /// opens the tier as `serve` would, and reports what is wrong with it.
    pub async fn choose(config: &Config) -> Option<Self> {
        let disk = config.cache.disk.clone()?;
        let folder = Folder::make(&disk).await.ok()?;
        let lock = folder.try_lock(&disk).await.ok()?;
        Some(Self { disk, folder, lock })
    }

    pub fn is_guest(&self) -> bool {
        self.lock.is_none()
    }

    /// `None` for a guest that has a shared cache in its settings, and uses that instead.
    pub async fn play(self, proxy: &Arc<Proxy>, config: &Config) -> Result<Option<Role>> {
        if let Some(lock) = self.lock {
            return Ok(Some(Role::Host(Host::start(lock, proxy, config, &self.disk).await?)));
        }
        if config.shared_cache.is_some() {
            return Ok(None);
        }
        let guest = Guest::start(self.folder, proxy, config, self.disk);
        proxy.use_shared_cache(guest.clone(), Link::Local);
        Ok(Some(Role::Guest(guest)))
    }
}

impl Role {
    /// Stops serving other runs. The result holds the lock, and must be kept until the disk tier is closed.
    pub async fn resign(&self) -> Option<HostLock> {
        match self {
            Self::Host(host) => host.stop().await,
            Self::Guest(guest) => guest.stop().await,
        }
    }
}
