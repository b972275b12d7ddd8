//! Loads every object under a prefix, and reports how far it has got.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Method;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::status::Status;
use crate::proxy::Proxy;
use crate::s3::xml::{self, Element};
use crate::s3::{Body, Error, Name, Operation, Query, Request, decode_listed};

/// Enough to hide the round trips of small objects; each large one is fetched in parallel as well.
const OBJECTS_AT_ONCE: usize = 16;
/// How far the listing may run ahead, which lets the progress bar know its end early.
const LISTED_AHEAD: usize = 10_000;
const FAILURES_NAMED: usize = 10;
const REPORT_PERIOD: Duration = Duration::from_millis(200);
/// When the proxy has no room, warming waits and lets real readers go first.
const PAUSE: Duration = Duration::from_millis(250);
const TRIES: usize = 240;

/// One line of what `POST /api/warm` answers.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub listed_objects: u64,
    pub listed_bytes: u64,
    pub loaded_objects: u64,
    pub loaded_bytes: u64,
    pub failed_objects: u64,
    /// The first few failures.
    pub failures: Vec<String>,
    pub listing_error: Option<String>,
    /// The size of the larger tier.
    pub capacity_bytes: u64,
    pub done: bool,
}

/// The work ends when the body is dropped, so an interrupted `nearside warm` stops downloading.
pub fn start(
    proxy: Arc<Proxy>,
    status: Arc<Status>,
    prefix: Name,
    capacity_bytes: u64,
    turn: OwnedSemaphorePermit,
) -> Body {
    let progress = Arc::new(Mutex::new(Progress {
        capacity_bytes,
        ..Progress::default()
    }));
    let job = Job {
        proxy,
        status,
        prefix,
        progress: progress.clone(),
        _turn: turn,
    };
    let job = AbortOnDropHandle::new(tokio::spawn(job.run()));
    Body::from_stream(stream::unfold(Some(job), move |job| {
        let progress = progress.clone();
        async move {
            let mut job = job?;
            let is_running = tokio::time::timeout(REPORT_PERIOD, &mut job).await.is_err();
            let line = serde_json::to_string(&*progress.lock()).map_err(|error| Error::internal(error.to_string()));
            let next = if is_running { Some(job) } else { None };
            Some((line.map(|line| Bytes::from(line + "\n")), next))
        }
    }))
}

struct Job {
    proxy: Arc<Proxy>,
    status: Arc<Status>,
    prefix: Name,
    progress: Arc<Mutex<Progress>>,
    _turn: OwnedSemaphorePermit,
}

impl Job {
    async fn run(self) {
        let (sender, mut names) = mpsc::channel(LISTED_AHEAD);
        let loads = stream::poll_fn(|cx| names.poll_recv(cx)).map(|name| self.load(name));
        let (listed, ()) = tokio::join!(self.list(sender), loads.buffer_unordered(OBJECTS_AT_ONCE).collect());
        let mut progress = self.progress.lock();
        progress.listing_error = listed.err().map(|error| error.to_string());
        progress.done = true;
    }

    async fn list(&self, names: mpsc::Sender<Name>) -> Result<(), Error> {
        let mut token = None;
        loop {
            let page = until_admitted(|| self.page(token.as_deref())).await?;
            for (key, size) in objects_in(&page) {
                let name = Name::new(self.prefix.bucket(), &key)?;
                {
                    let mut progress = self.progress.lock();
                    progress.listed_objects += 1;
                    progress.listed_bytes = progress.listed_bytes.saturating_add(size);
                }
                names
                    .send(name)
                    .await
                    .map_err(|_| Error::internal("Loading stopped before the listing."))?;
            }
            if page.text_of("IsTruncated") != Some("true") {
                return Ok(());
            }
            let next = page
                .text_of("NextContinuationToken")
                .filter(|next| token.as_deref() != Some(*next));
            token = Some(
                next.ok_or_else(|| Error::internal("The upstream's listing has no next page."))?
                    .to_owned(),
            );
        }
    }

    async fn page(&self, token: Option<&str>) -> Result<Element, Error> {
        let mut request = Request::new(
            Operation::ListObjectsV2,
            Method::GET,
            Name::new(self.prefix.bucket(), "")?,
        );
        request.query = Query::listing(self.prefix.key());
        if let Some(token) = token {
            request.query.set("continuation-token", token);
        }
        let (head, body) = self.proxy.list_for_warming(request).await?.into_parts();
        let body = body.read_all(xml::MAX_BODY).await?;
        if head.status.is_success() {
            xml::parse(&body)
        } else {
            Err(Error::from_reply(head.status, &body))
        }
    }

    async fn load(&self, name: Name) {
        let outcome = until_admitted(|| self.proxy.warm(name.clone())).await;
        let mut progress = self.progress.lock();
        match outcome {
            Ok(size) => {
                self.status.count_warmed(size);
                progress.loaded_objects += 1;
                progress.loaded_bytes = progress.loaded_bytes.saturating_add(size);
            }
            Err(error) => {
                progress.failed_objects += 1;
                if progress.failures.len() < FAILURES_NAMED {
                    progress.failures.push(format!("{name:?}: {error}"));
                }
            }
        }
    }
}

async fn until_admitted<T, F: Future<Output = Result<T, Error>>>(attempt: impl Fn() -> F) -> Result<T, Error> {
    for _ in 1..TRIES {
        match attempt().await {
            Err(error) if error.code == "SlowDown" => tokio::time::sleep(PAUSE).await,
            outcome => return outcome,
        }
    }
    attempt().await
}

/// Keys and sizes, without the empty markers of folders.
fn objects_in(page: &Element) -> Vec<(String, u64)> {
    let is_encoded = page.text_of("EncodingType") == Some("url");
    let object = |entry: &Element| {
        let key = entry.text_of("Key")?;
        let size = entry.text_of("Size")?.parse().ok()?;
        let key = if is_encoded { decode_listed(key) } else { key.to_owned() };
        if size == 0 && key.ends_with('/') {
            return None;
        }
        Some((key, size))
    };
    page.all("Contents").filter_map(object).collect()
}
