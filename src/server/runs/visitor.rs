//! `nearside cache`, as it looks into or clears the disk tier of the runs. If no run has the tier, it opens the tier
//! itself. Otherwise it asks the host.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::Method;
use tokio::time::{Instant, sleep, timeout};

use super::folder::{Folder, HostLock, with_stored_sizes};
use super::wire::{self, Sender};
use crate::cache::{self, Contents, DiskTier};
use crate::config::Disk;
use crate::metrics::Metrics;
use crate::s3::{Error, Name, Operation, Request, xml};

/// A host that is starting or ending answers or lets go within this time.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(50);

pub struct Visitor(Way);

enum Way {
    Itself(DiskTier, HostLock),
    ThroughHost(Sender),
}

impl Visitor {
    /// `disk` with the sizes of the last run, whose flags may have differed from the settings. Opening the tier with a
    /// smaller size would evict what does not fit.
    pub fn as_last_opened(disk: &Disk, bytes: u64) -> Disk {
        // If the files exceed the stored size, `serve` has used the directory since.
        let stored = with_stored_sizes(disk).filter(|stored| bytes <= stored.capacity);
        stored.unwrap_or_else(|| Disk {
            capacity: disk.capacity.max(bytes + bytes / 8),
            ..disk.clone()
        })
    }

    pub async fn enter(disk: &Disk) -> Result<Self> {
        let folder = Folder::make(disk).await.context("cannot open the cache's folder")?;
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Some(mut lock) = folder.try_lock(disk).await? {
                // A run that starts meanwhile is refused at once, and takes the tier over when it is free.
                drop(lock.take_listener());
                let tier = DiskTier::open(disk, Arc::new(Metrics::new()?)).await?;
                return Ok(Self(Way::Itself(tier, lock)));
            }
            if let Ok(Ok((fetching, asking))) = timeout(PATIENCE, folder.meet_host()).await {
                let (sender, connection) = Sender::over(asking).await?;
                let refuse = |_| async { Err(Error::access_denied("This is no run, and has no store.")) };
                tokio::spawn(async move { tokio::join!(connection, wire::serve(fetching, refuse)) });
                return Ok(Self(Way::ThroughHost(sender)));
            }
            sleep(RETRY).await;
        }
        bail!(
            "another process has the cache open, and does not answer: it may be a suspended run, a run on another \
             machine, or nearside serve"
        )
    }

    pub async fn contents(&self) -> Result<Contents> {
        match &self.0 {
            Way::Itself(tier, _) => Ok(cache::contents(tier).await),
            Way::ThroughHost(sender) => Ok(serde_json::from_slice(&ask(sender, wire::CONTENTS, "").await?)?),
        }
    }

    /// An empty `prefix` clears everything.
    pub async fn clear(&self, prefix: &str) -> Result<()> {
        match &self.0 {
            Way::Itself(tier, _) => Ok(cache::clear(tier, prefix).await?),
            Way::ThroughHost(sender) => ask(sender, wire::CLEAR, prefix).await.map(drop),
        }
    }

    pub async fn leave(self) {
        if let Way::Itself(tier, _held_until_closed) = self.0 {
            tier.close().await;
        }
    }
}

async fn ask(host: &Sender, parameter: &str, value: &str) -> Result<Bytes> {
    let mut request = Request::new(Operation::ListBuckets, Method::GET, Name::service());
    request.query.set(parameter, value);
    let (head, body) = host.clone().send(request).await?.into_parts();
    let body = body.read_all(xml::MAX_BODY).await?;
    if !head.status.is_success() {
        bail!(
            "the run that has the cache open answered {}",
            Error::from_reply(head.status, &body)
        );
    }
    Ok(body)
}
