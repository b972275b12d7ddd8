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
//! | `visitor` | Shows and clears the tier for `nearside cache`, itself or through the host. |
//! | `wire` | What they say to each other. |
//! | `folder` | The lock that makes a run the host, and the socket. |
//!
//! The directory may be on NFS, with the host on another machine. Its socket then refuses this machine's runs, and they
//! use memory alone.
//!
//! The runs speak HTTP/2 on the socket, which only their user may use, and pass no credentials. A guest may have
//! another store and other credentials than the host, so the host fetches what it lacks through the guest that asked.
//! If the host is suspended, its guests go to the store after a few seconds.
//!
//! A daemon would be simpler, but it would die with the cgroup of whichever job had started it.

mod folder;
mod guest;
mod host;
mod visitor;
mod wire;

use std::io;
use std::sync::Arc;

use anyhow::Result;

pub use self::folder::with_stored_sizes;
use self::folder::{Folder, HostLock};
use self::guest::Guest;
use self::host::Host;
pub use self::visitor::Visitor;
use crate::cache::Link;
use crate::config::{Config, Disk};
use crate::proxy::Proxy;

/// A run's part, as it is decided before its proxy starts.
pub enum Part {
    Host(Disk, HostLock),
    Guest(Disk, Folder),
    /// The runs cannot meet, and another process has the disk tier.
    MemoryAlone,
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
        let meeting = async {
            let folder = Folder::make(&disk).await?;
            io::Result::Ok(match folder.try_lock(&disk).await? {
                Some(lock) => Self::Host(disk.clone(), lock),
                None => Self::Guest(disk.clone(), folder),
            })
        };
        match meeting.await {
            Ok(part) => Some(part),
            Err(error) if folder::is_tier_in_use(&disk).await => {
                tracing::warn!("cannot share the disk tier with other runs, so this one has memory alone: {error}");
                Some(Self::MemoryAlone)
            }
            Err(_) => None,
        }
    }

    pub fn opens_the_disk(&self) -> bool {
        matches!(self, Self::Host(..))
    }

    pub async fn play(self, proxy: &Arc<Proxy>, config: &Config) -> Result<Option<Role>> {
        Ok(match self {
            Self::Host(disk, lock) => Some(Role::Host(Host::start(lock, proxy, config, &disk).await?)),
            // A proxy has one shared cache at most, and the one in its settings comes first.
            Self::Guest(disk, folder) if config.shared_cache.is_none() => {
                let guest = Guest::start(folder, proxy, config, disk);
                proxy.use_shared_cache(guest.clone(), Link::Local);
                Some(Role::Guest(guest))
            }
            Self::Guest(..) | Self::MemoryAlone => None,
        })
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
