//! Where a trace is kept: a file or an object. Nothing but a trace is ever overwritten.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::header::{ETAG, IF_MATCH, IF_NONE_MATCH, RANGE};
use http::{HeaderValue, Method, StatusCode};

use super::format::MAX_BYTES;
use crate::cache::{Fence, NameRef, Requester};
use crate::s3::{Error, Name, Operation, Request, Response, xml};
use crate::upstream::Upstream;

pub enum Storage {
    File(PathBuf),
    Object {
        name: Name,
        upstream: Arc<dyn Upstream>,
        requester: Requester,
    },
}

/// What is there now, as far as a trace could reach.
#[derive(Default)]
pub struct Stored {
    pub bytes: Bytes,
    etag: Option<HeaderValue>,
}

impl Storage {
    pub fn describe(&self) -> String {
        match self {
            Self::File(path) => path.display().to_string(),
            Self::Object { name, .. } => format!("s3://{}", name.as_str()),
        }
    }

    pub async fn read(&self) -> Result<Stored> {
        let (name, upstream) = match self {
            Self::File(path) => {
                let path = path.clone();
                let bytes = tokio::task::spawn_blocking(move || read_file(&path)).await??;
                return Ok(Stored {
                    bytes: bytes.into(),
                    etag: None,
                });
            }
            Self::Object { name, upstream, .. } => (name, upstream),
        };
        let mut request = Request::new(Operation::GetObject, Method::GET, name.clone());
        request
            .headers
            .insert("cache-control", HeaderValue::from_static("no-cache"));
        request
            .headers
            .insert(RANGE, format!("bytes=0-{}", MAX_BYTES - 1).parse()?);
        let mut response = upstream.send(request).await?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            response = upstream
                .send(Request::new(Operation::HeadObject, Method::HEAD, name.clone()))
                .await?;
        }
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(Stored::default());
        }
        let (head, body) = accepted(response).await?.into_parts();
        Ok(Stored {
            bytes: body.read_all(MAX_BYTES).await?,
            etag: Some(head.headers.get(ETAG).context("the store names no ETag")?.clone()),
        })
    }

    /// Replaces `old`. If another writer came between, that one's trace stays.
    pub async fn write(&self, bytes: Vec<u8>, old: Stored) -> Result<()> {
        let (name, upstream, requester) = match self {
            Self::File(path) => {
                let path = path.clone();
                return tokio::task::spawn_blocking(move || write_file(&path, &bytes)).await?;
            }
            Self::Object {
                name,
                upstream,
                requester,
            } => (name, upstream, requester),
        };
        let mut request = Request::new(Operation::PutObject, Method::PUT, name.clone());
        request.payload = Bytes::from(bytes).into();
        match old.etag {
            Some(etag) => request.headers.insert(IF_MATCH, etag),
            None => request.headers.insert(IF_NONE_MATCH, HeaderValue::from_static("*")),
        };
        let fence = Fence::new(NameRef::new(requester.clone(), name));
        let response = upstream.send(request).await?;
        if !response.status().is_server_error() {
            fence.finish();
        }
        if matches!(
            response.status(),
            StatusCode::PRECONDITION_FAILED | StatusCode::CONFLICT
        ) {
            return Ok(());
        }
        accepted(response).await.map(drop)
    }
}

async fn accepted(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response.into_body().read_all(xml::MAX_BODY).await?;
    Err(anyhow!(Error::from_reply(status, &body)))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Ok(found) if !found.is_file() => bail!("it is no regular file"),
        _ => {}
    }
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(MAX_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Readers see the old trace or the new one. It holds names, so it is its owner's alone.
fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    fs::create_dir_all(path.parent().context("it has no directory")?)?;
    let staged = path.with_added_extension(format!("{:08x}.tmp", fastrand::u32(..)));
    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&staged)?;
    let written = file
        .write_all(bytes)
        .and_then(|()| file.sync_data())
        .and_then(|()| fs::rename(&staged, &path));
    if written.is_err() {
        let _ = fs::remove_file(&staged);
    }
    Ok(written?)
}
