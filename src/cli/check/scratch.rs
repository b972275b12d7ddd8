//! A new prefix at a store, which remembers all that was written under it so that it can clean up.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::s3::{Error, Name, Operation, Query, Request, header, xml};
use crate::upstream::Upstream;

/// Enough to send 5 MiB over a slow line.
const TIMEOUT: Duration = Duration::from_secs(120);
/// More than any object of the trials has.
const LARGEST_BODY: usize = 16 << 20;

pub struct Scratch {
    store: Arc<dyn Upstream>,
    root: Name,
    leftovers: Mutex<Leftovers>,
}

/// What may have to be removed. Keys are relative to the root.
#[derive(Clone, Default)]
struct Leftovers {
    keys: BTreeSet<String>,
    /// With a version's id. A bucket with versioning keeps what is overwritten or deleted.
    versions: BTreeSet<(String, String)>,
    /// With an upload's id.
    uploads: BTreeSet<(String, String)>,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// A request for a key below the root.
pub struct Call<'a> {
    scratch: &'a Scratch,
    key: String,
    request: Request,
}

impl Scratch {
    pub fn new(store: Arc<dyn Upstream>, place: &Name) -> Result<Self> {
        let slash = if place.as_str().ends_with('/') { "" } else { "/" };
        let key = format!("{}{slash}nearside-check-{:016x}/", place.key(), fastrand::u64(..));
        Ok(Self {
            store,
            root: Name::new(place.bucket(), &key)?,
            leftovers: Mutex::default(),
        })
    }

    pub fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.root.key())
    }

    pub fn call(&self, operation: Operation, method: Method, key: &str) -> Result<Call<'_>> {
        let name = Name::new(self.root.bucket(), &self.full_key(key))?;
        Ok(Call {
            scratch: self,
            key: key.to_owned(),
            request: Request::new(operation, method, name),
        })
    }

    pub fn get(&self, key: &str) -> Result<Call<'_>> {
        self.call(Operation::GetObject, Method::GET, key)
    }

    pub fn put(&self, key: &str, data: impl Into<Bytes>) -> Result<Call<'_>> {
        Ok(self.call(Operation::PutObject, Method::PUT, key)?.body(data))
    }

    pub fn delete(&self, key: &str) -> Result<Call<'_>> {
        self.call(Operation::DeleteObject, Method::DELETE, key)
    }

    pub fn list(&self, prefix: &str) -> Result<Call<'_>> {
        let mut call = self.call(Operation::ListObjectsV2, Method::GET, prefix)?;
        call.request.query = Query::listing(call.request.name.key());
        call.request.name = Name::new(self.root.bucket(), "")?;
        Ok(call)
    }

    pub fn abort(&self, key: &str, upload: &str) -> Result<Call<'_>> {
        let call = self.call(Operation::AbortMultipartUpload, Method::DELETE, key)?;
        Ok(call.query("uploadId", upload))
    }

    /// Goes on after a failure, so that as little as possible is left.
    pub async fn clean_up(&self) -> Result<()> {
        let mut outcome = Ok(());
        let mut remove = async |call: Result<Call<'_>>| {
            let removed = async { call?.send().await?.unless_missing() }.await;
            if outcome.is_ok() {
                outcome = removed;
            }
        };
        let Leftovers { keys, uploads, .. } = self.leftovers.lock().clone();
        for (key, id) in uploads {
            remove(self.abort(&key, &id)).await;
        }
        for key in keys {
            remove(self.delete(&key)).await;
        }
        // Those deletes may have added markers, which are versions too.
        let versions = self.leftovers.lock().versions.clone();
        for (key, id) in versions {
            remove(self.delete(&key).map(|call| call.query("versionId", &id))).await;
        }
        outcome.with_context(|| format!("remove what is left under {self} yourself"))
    }

    fn note(&self, key: &str, operation: Operation, query: &Query, reply: &Reply) {
        let mut leftovers = self.leftovers.lock();
        let version = header(&reply.headers, "x-amz-version-id").filter(|id| *id != "null");
        if let Some(id) = version.filter(|_| operation.changes_object()) {
            leftovers.versions.insert((key.to_owned(), id.to_owned()));
        }
        match (operation, query.get("uploadId")) {
            (Operation::CreateMultipartUpload, _) => {
                let id = reply.field("UploadId").ok();
                leftovers.uploads.extend(id.map(|id| (key.to_owned(), id)));
            }
            (Operation::AbortMultipartUpload | Operation::CompleteMultipartUpload, Some(id)) if reply.is_success() => {
                leftovers.uploads.remove(&(key.to_owned(), id.to_owned()));
            }
            _ => {}
        }
    }
}

impl fmt::Display for Scratch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "s3://{}", self.root.as_str())
    }
}

impl Call<'_> {
    pub fn header(mut self, name: HeaderName, value: &str) -> Result<Self> {
        self.request.headers.insert(name, value.parse()?);
        Ok(self)
    }

    pub fn query(mut self, name: &str, value: &str) -> Self {
        self.request.query.set(name, value);
        self
    }

    pub fn body(mut self, data: impl Into<Bytes>) -> Self {
        self.request.payload = data.into().into();
        self
    }

    pub async fn send(self) -> Result<Reply> {
        let Self { scratch, key, request } = self;
        let (operation, query) = (request.operation, request.query.clone());
        // The key is noted first, since a write whose answer is lost may still have landed.
        let creates = matches!(operation, Operation::PutObject | Operation::CompleteMultipartUpload);
        let is_new = creates && scratch.leftovers.lock().keys.insert(key.clone());
        let exchange = async {
            let (head, body) = scratch.store.send(request).await?.into_parts();
            anyhow::Ok(Reply {
                status: head.status,
                headers: head.headers,
                body: body.read_all(LARGEST_BODY).await?,
            })
        };
        let reply = timeout(TIMEOUT, exchange)
            .await
            .context("there was no answer in time")??;
        // A rival in a race gets 409 or 412 for a key that another has just created.
        if is_new && reply.status.is_client_error() && !reply.has_failed_its_condition() {
            scratch.leftovers.lock().keys.remove(&key);
        }
        scratch.note(&key, operation, &query, &reply);
        Ok(reply)
    }

    pub async fn succeed(self) -> Result<Reply> {
        let operation = self.request.operation.as_str();
        let reply = self.send().await.with_context(|| format!("{operation} failed"))?;
        ensure!(reply.is_success(), "{operation} got {reply}");
        Ok(reply)
    }
}

impl Reply {
    /// S3 may answer a completion with 200, and name an error in the body.
    pub fn is_success(&self) -> bool {
        self.status.is_success() && !xml::parse(&self.body).is_ok_and(|document| document.name == "Error")
    }

    pub fn has_failed_its_condition(&self) -> bool {
        let code = Error::from_reply(self.status, &self.body).code;
        matches!(self.status.as_u16(), 409 | 412)
            || matches!(&*code, "PreconditionFailed" | "ConditionalRequestConflict")
    }

    pub fn etag(&self) -> Result<&str> {
        header(&self.headers, "etag").context("an answer has no ETag")
    }

    pub fn field(&self, name: &str) -> Result<String> {
        let document = xml::parse(&self.body)?;
        let text = document.text_of(name).map(str::to_owned);
        text.with_context(|| format!("an answer has no {name}"))
    }

    fn unless_missing(&self) -> Result<()> {
        ensure!(
            self.is_success() || self.status == StatusCode::NOT_FOUND,
            "a delete got {self}"
        );
        Ok(())
    }
}

/// The status, and what an error says.
impl fmt::Display for Reply {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_success() {
            return write!(out, "{}", self.status);
        }
        let Error { code, message, .. } = Error::from_reply(self.status, &self.body);
        write!(out, "{} {code} ({message})", self.status.as_u16())
    }
}
