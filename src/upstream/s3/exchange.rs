//! One request and its answer on one connection, and what a broken connection means for it.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use hyper::body::Incoming;
use tokio::time::sleep;

use super::download::Download;
use super::endpoint::Origin;
use super::pool::{Connection, LONGEST_IDLE, Pool};
use super::upload::{Progress, Upload};
use crate::s3::{Error, Operation, Response};
use crate::upstream::Failure;
use crate::upstream::retry::backoff;

/// A write cannot be sent again if the store closes the connection just then, and no store does that so soon.
const LONGEST_IDLE_FOR_WRITES: Duration = Duration::from_millis(250);
/// Reads have their retries in the layer above.
const DIALS_FOR_WRITES: u32 = 3;

/// How long the store may keep silent.
struct Patience {
    before_head: Duration,
    in_body: Duration,
}

impl Patience {
    fn with(operation: Operation, is_read: bool) -> Self {
        use Operation::*;
        let (before_head, in_body) = match operation {
            CopyObject | UploadPartCopy | CompleteMultipartUpload | SelectObjectContent | DeleteObjects => (900, 900),
            _ if is_read => (60, 10),
            _ => (60, 60),
        };
        Self { before_head: Duration::from_secs(before_head), in_body: Duration::from_secs(in_body) }
    }
}

pub async fn exchange(
    pool: &Arc<Pool>,
    origin: &Origin,
    mut request: http::Request<Upload>,
    operation: Operation,
) -> Result<Response, Failure> {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    let patience = Patience::with(operation, is_read);
    let (progress, has_data) = (request.body().progress(), request.body().has_data());
    let mut pooled = pool.reuse(origin, if is_read { LONGEST_IDLE } else { LONGEST_IDLE_FOR_WRITES }).await;
    loop {
        let is_reused = pooled.is_some();
        let spare = (is_read && is_reused).then(|| copy_of_read(&request));
        let mut connection = match pooled.take() {
            Some(connection) => connection,
            None => open(pool, origin, if is_read { 1 } else { DIALS_FOR_WRITES }).await?,
        };
        connection.address(&mut request);
        progress.start();
        let outcome = tokio::select! {
            biased;
            outcome = connection.sender.try_send_request(request) => outcome,
            () = progress.stalled(patience.before_head) => return Err(failure(&progress, origin, "it kept silent")),
        };
        request = match outcome {
            Ok(response) => {
                // After refusing an upload a store may close the connection without saying so.
                let is_refused = has_data && !response.status().is_success();
                let is_reusable = !is_refused && progress.is_sent();
                if is_refused {
                    progress.stop();
                }
                let download = |body: Incoming| {
                    Download::start(body, connection, is_reusable.then(|| pool.clone()), patience.in_body)
                };
                return Ok(response.map(download));
            }
            Err(mut error) => match (error.take_message(), spare) {
                (Some(again), _) | (None, Some(again)) if is_reused => again,
                (Some(_), _) => return Err(unreachable(origin, "it closed a new connection").into()),
                (None, _) => {
                    return Err(failure(&progress, origin, &format!("{:#}", anyhow::Error::new(error.into_error()))));
                }
            },
        };
    }
}

fn copy_of_read(request: &http::Request<Upload>) -> http::Request<Upload> {
    let mut copy = http::Request::new(Upload::default());
    (*copy.method_mut(), *copy.uri_mut(), *copy.headers_mut()) =
        (request.method().clone(), request.uri().clone(), request.headers().clone());
    copy
}

async fn open(pool: &Pool, origin: &Origin, most_dials: u32) -> Result<Connection, Error> {
    let mut dials = 0;
    loop {
        dials += 1;
        match pool.open(origin).await {
            Ok(connection) => return Ok(connection),
            Err(why) if dials == most_dials => return Err(unreachable(origin, &format!("{why:#}"))),
            Err(_) => sleep(backoff(dials)).await,
        }
    }
}

fn unreachable(origin: &Origin, why: &str) -> Error {
    tracing::debug!(host = %origin.authority, why, "cannot reach the upstream");
    Error::unavailable(format!("The upstream at {} cannot be reached: {why}.", origin.authority))
}

fn failure(progress: &Progress, origin: &Origin, why: &str) -> Failure {
    // First, so that what is not yet sent never will be.
    progress.stop();
    if let Some(error) = progress.error() {
        return error.into();
    }
    tracing::debug!(host = %origin.authority, why, "no answer from the upstream");
    let error = Error::unavailable(format!("The upstream at {} gave no answer: {why}.", origin.authority));
    Failure { error, may_land: progress.is_sent() }
}
