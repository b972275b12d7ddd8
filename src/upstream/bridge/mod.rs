//! S3 over stores that are not S3. The operations are written once, over the small trait in [`store`].

mod cloud;
mod completion;
mod file;
mod headers;
mod intake;
mod listing;
mod memory;
mod multipart;
mod page;
mod read;
mod reply;
mod store;
mod tagging;
#[cfg(test)]
mod tests;
mod uploads;
mod write;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use self::cloud::{Azure, Cloud, Gcs};
use self::store::{Result, Store};
use self::uploads::{ABANDONED_AFTER, Uploads};
use super::patience::keep_client_waiting;
use super::{Failure, Upstream, via};
use crate::config;
use crate::s3::{Body, Error, Operation, Request, Response};

/// Copies and completions that move bytes at a time. Each holds up to 1 MiB; a plain upload holds no buffer of ours.
const MAX_TRANSFERS: usize = 48;
const TIDY_EVERY: Duration = Duration::from_secs(6 * 3600);
const MAX_TIDIED_BUCKETS: usize = 10_000;

/// Opens the store that `settings` names. A remote store is sent nothing yet.
pub async fn open(settings: &config::Upstream) -> anyhow::Result<Arc<dyn Upstream>> {
    let only_bucket = settings.real_bucket.as_deref().or(settings.bucket.as_deref());
    let store: Arc<dyn Store> = match &settings.store {
        config::Store::Memory => Arc::new(memory::Memory::new(only_bucket)),
        config::Store::File(root) => Arc::new(file::Files::new(root, only_bucket)?),
        config::Store::Gcs => Arc::new(Cloud::new(Gcs::new(settings)?, &settings.prefix)),
        config::Store::Azure => Arc::new(Cloud::new(Azure::new(settings)?, &settings.prefix)),
        config::Store::S3 => anyhow::bail!("S3 needs no bridge"),
    };
    let bridge = Bridge::new(store, &settings.prefix);
    if matches!(settings.store, config::Store::File(_)) {
        tokio::spawn(bridge.clone().tidy_all());
    }
    Ok(Arc::new(bridge))
}

#[derive(Clone)]
struct Bridge {
    store: Arc<dyn Store>,
    uploads: Arc<Uploads>,
    transfers: Arc<Semaphore>,
    tidied: Arc<Mutex<HashMap<String, Instant>>>,
    /// Where the latest pages of v1 listings ended, which tells a next page from a new listing with a marker.
    last_markers: Arc<Mutex<VecDeque<String>>>,
}

#[async_trait]
impl Upstream for Bridge {
    async fn send(&self, request: Request) -> Result<Response> {
        use Operation::{CompleteMultipartUpload, CopyObject, UploadPartCopy};
        if matches!(request.operation, CopyObject | UploadPartCopy | CompleteMultipartUpload) {
            let bridge = self.clone();
            return keep_client_waiting(async move { bridge.answer(request).await }).await;
        }
        self.answer(request).await
    }
}

impl Bridge {
    fn new(store: Arc<dyn Store>, prefix: &str) -> Self {
        let uploads = Arc::new(Uploads::new(store.clone(), prefix));
        let transfers = Arc::new(Semaphore::new(MAX_TRANSFERS));
        Self {
            store,
            uploads,
            transfers,
            tidied: Arc::default(),
            last_markers: Arc::default(),
        }
    }

    /// Tells the store's refusals, which are answers, from failures.
    async fn answer(&self, mut request: Request) -> Result<Response> {
        let (operation, is_head) = (request.operation, request.method == http::Method::HEAD);
        let is_upload = matches!(operation, Operation::PutObject | Operation::UploadPart);
        let checksums = is_upload.then(|| headers::checksums(&request.headers));
        let written_bucket = matches!(operation, Operation::PutObject | Operation::CreateMultipartUpload)
            .then(|| request.name.bucket().to_owned());
        let ending = intake::watch(&mut request);
        let outcome = via::inheriting(via::hops(&request.headers), Box::pin(self.dispatch(request))).await;
        let ending = std::mem::take(&mut *ending.lock());
        let mut response = match (outcome, ending.error) {
            (Err(_), Some(error)) => return Err(error.into()),
            (Err(failure), _) if failure.may_land || is_outage(&failure.error) => return Err(failure),
            (Err(Failure { error, .. }), _) if is_head => return Ok(error.into_response().map(|_| Body::Empty)),
            (Err(Failure { error, .. }), _) => return Ok(error.into_response()),
            (Ok(response), _) => response,
        };
        if let Some(checksums) = checksums {
            response.headers_mut().extend(checksums);
            response.headers_mut().extend(headers::checksums(&ending.trailers));
        }
        if let Some(bucket) = written_bucket {
            self.tidy_if_due(bucket);
        }
        Ok(response)
    }

    async fn dispatch(&self, request: Request) -> Result<Response> {
        use Operation::*;
        headers::check_supported(&request)?;
        if !request.name.key().is_empty() {
            self.check_key(request.name.key())?;
        }
        match request.operation {
            GetObject | HeadObject => self.get(request).await,
            PutObject => self.put(request).await,
            CopyObject => self.copy(request).await,
            DeleteObject => self.delete(request).await,
            DeleteObjects => self.delete_many(request).await,
            ListObjects | ListObjectsV2 => self.list(request).await,
            CreateMultipartUpload => self.begin_upload(request).await,
            UploadPart => self.put_part(request).await,
            UploadPartCopy => self.copy_part(request).await,
            CompleteMultipartUpload => self.complete_upload(request).await,
            AbortMultipartUpload => self.abort_upload(request).await,
            ListParts => self.list_parts(request).await,
            ListMultipartUploads => self.list_uploads(request).await,
            GetObjectTagging => self.get_tags(request).await,
            PutObjectTagging => self.put_tags(request).await,
            DeleteObjectTagging => self.delete_tags(request).await,
            ListBuckets => self.list_buckets().await,
            CreateBucket => self.create_bucket(request).await,
            DeleteBucket => {
                self.store.delete_bucket(request.name.bucket()).await?;
                Ok(reply::empty(StatusCode::NO_CONTENT))
            }
            HeadBucket | GetBucketLocation => self.describe_bucket(request).await,
            GetBucketConfiguration if request.query.has("versioning") => self.describe_bucket(request).await,
            other => Err(headers::unsupported(other.as_str()).into()),
        }
    }

    /// For every key that a client names.
    fn check_key(&self, key: &str) -> std::result::Result<(), Error> {
        if key.is_empty() {
            return Err(store::unfit_key("it is empty"));
        }
        if store::is_own(key) {
            return Err(store::unfit_key(
                "the name .nearside is reserved for the proxy's own records",
            ));
        }
        self.store.check_key(key)
    }

    fn tidy_if_due(&self, bucket: String) {
        if self.is_due(&bucket) {
            let bridge = self.clone();
            tokio::spawn(async move { bridge.tidy(&bucket).await });
        }
    }

    /// After a crash, a folder should not wait for the next write to get its space back.
    async fn tidy_all(self) {
        for (bucket, _) in self.store.buckets().await.unwrap_or_default() {
            if self.is_due(&bucket) {
                self.tidy(&bucket).await;
            }
        }
    }

    /// True once in each period.
    fn is_due(&self, bucket: &str) -> bool {
        let mut tidied = self.tidied.lock();
        if tidied.get(bucket).is_some_and(|last| last.elapsed() < TIDY_EVERY) {
            return false;
        }
        if tidied.len() >= MAX_TIDIED_BUCKETS {
            tidied.clear();
        }
        tidied.insert(bucket.to_owned(), Instant::now());
        true
    }

    async fn tidy(&self, bucket: &str) {
        let abandoned = self
            .uploads
            .remove_abandoned(bucket, SystemTime::now() - ABANDONED_AFTER)
            .await;
        if let Err(failure) = self.store.tidy(bucket).await.and(abandoned) {
            tracing::warn!(bucket, %failure, "could not clean up after abandoned uploads");
        }
    }
}

fn is_outage(error: &Error) -> bool {
    error.code == "ServiceUnavailable"
}
