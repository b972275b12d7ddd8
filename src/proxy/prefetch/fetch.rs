//! Carries guesses out, on spare room and a bounded number of connections.
//!
//! A guess that waits for its turn has claimed nothing, so a real read never waits behind it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::cache::span::{self, Span};
use crate::cache::{LookupOptions, NameRef, PinnedVersion, Reader};
use crate::s3::ByteRange;

const CONNECTIONS: usize = 64;
const MAX_QUEUED: usize = 4096;
/// A guess that could not start for this long is out of date.
const PATIENCE: Duration = Duration::from_secs(5);
const ROOM_POLL: Duration = Duration::from_millis(50);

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
        let (limits, is_uncacheable) = handle.limits();
        if !limits.cache || is_uncacheable {
            return None;
        }
        let turn = self.turn().await?;
        let object = handle
            .find(LookupOptions {
                max_age: limits.range_max_age / 2,
                range: Some(range),
                is_prefetch: true,
                via: &[],
            })
            .await
            .ok()?
            .object;
        drop(turn);
        self.fetch(&object, &span::first_run(&range.resolve(object.size())?))
            .await?;
        Some(object)
    }

    /// The bytes of `span`, for the prefetcher's own eyes.
    pub async fn read(&self, object: &PinnedVersion, span: &Span) -> Option<Bytes> {
        self.fetch(object, span).await?;
        Reader::admit(object.clone(), span.clone(), span.clone())
            .await
            .ok()?
            .peek()
            .await
            .ok()
    }

    async fn fetch(&self, object: &PinnedVersion, span: &Span) -> Option<()> {
        if object.expects(span) {
            return Some(());
        }
        let _turn = self.turn().await?;
        for _ in 0..PATIENCE.div_duration_f32(ROOM_POLL) as u32 {
            if object.prefetch(span).await {
                return Some(());
            }
            tokio::time::sleep(ROOM_POLL).await;
        }
        None
    }

    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        tokio::time::timeout(PATIENCE, self.connections.clone().acquire_owned())
            .await
            .ok()?
            .ok()
    }
}
