//! Carries guesses out, on spare room and a bounded number of connections.
//!
//! A guess that waits for its turn has claimed nothing, so a real read never waits behind it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::cache::span::{self, Span};
use crate::cache::{NameRef, PinnedVersion};
use crate::s3::ByteRange;

const CONNECTIONS: usize = 64;
const MAX_QUEUED: usize = 4096;
/// A guess that could not start for this long is out of date.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Fetcher {
    connections: Arc<Semaphore>,
    queue: Arc<Semaphore>,
}

impl Default for Fetcher {
    fn default() -> Self {
        Self {
            connections: Arc::new(Semaphore::new(CONNECTIONS)),
            queue: Arc::new(Semaphore::new(MAX_QUEUED)),
        }
    }
}

impl Fetcher {
    /// Runs `job` in the background, or not at all if too many are waiting.
    pub fn spawn(&self, job: impl Future<Output = Option<()>> + Send + 'static) {
        if let Ok(place) = self.queue.clone().try_acquire_owned() {
            tokio::spawn(async move { (job.await, drop(place)) });
        }
    }

    /// Fetches `spans` in the background, side by side.
    pub fn start(&self, object: &PinnedVersion, spans: Vec<Span>) {
        for run in spans
            .into_iter()
            .flat_map(span::runs)
            .filter(|run| !object.expects(run))
        {
            let (fetcher, object) = (self.clone(), object.clone());
            self.spawn(async move { fetcher.fetch(&object, &run).await });
        }
    }

    /// Finds the version, with a confirmation that will still be good when the client comes, and fetches `range` of it.
    pub async fn open(&self, handle: &NameRef, range: ByteRange) -> Option<PinnedVersion> {
        let _turn = self.turn().await?;
        handle
            .prefetch(Some(range), handle.limits().range_max_age / 2)
            .await
            .ok()
    }

    /// The bytes of `span`, for the prefetcher's own eyes.
    pub async fn read(&self, object: &PinnedVersion, span: &Span) -> Option<Bytes> {
        object.peek(span).await
    }

    async fn fetch(&self, object: &PinnedVersion, span: &Span) -> Option<()> {
        let _turn = self.turn().await?;
        object.prefetch(span).await.then_some(())
    }

    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        tokio::time::timeout(PATIENCE, self.connections.clone().acquire_owned())
            .await
            .ok()?
            .ok()
    }
}
