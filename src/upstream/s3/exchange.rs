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
        Self {
            before_head: Duration::from_secs(before_head),
            in_body: Duration::from_secs(in_body),
        }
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
    let mut pooled = pool
        .reuse(origin, if is_read { LONGEST_IDLE } else { LONGEST_IDLE_FOR_WRITES })
        .await;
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
                    return Err(failure(
                        &progress,
                        origin,
                        &format!("{:#}", anyhow::Error::new(error.into_error())),
                    ));
                }
            },
        };
    }
}

fn copy_of_read(request: &http::Request<Upload>) -> http::Request<Upload> {
    let mut copy = http::Request::new(Upload::default());
    (*copy.method_mut(), *copy.uri_mut(), *copy.headers_mut()) = (
        request.method().clone(),
        request.uri().clone(),
        request.headers().clone(),
    );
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
    Error::unavailable(format!(
        "The upstream at {} cannot be reached: {why}.",
        origin.authority
    ))
}

fn failure(progress: &Progress, origin: &Origin, why: &str) -> Failure {
    // First, so that what is not yet sent never will be.
    progress.stop();
    if let Some(error) = progress.error() {
        return error.into();
    }
    let error = Error::unavailable(format!("The upstream at {} gave no answer: {why}.", origin.authority));
    Failure {
        error,
        may_land: progress.is_sent(),
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures_util::{Stream, StreamExt, stream};
    use http::HeaderMap;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
    use tokio::time::Instant;

    use super::super::dial::{Dialer, Socket};
    use super::*;
    use crate::s3::{Body, Payload};

    /// Sends a request over an in-memory connection, whose other end `store` gets.
    async fn send<F: Future<Output: Send> + Send + 'static>(
        operation: Operation,
        payload: Payload,
        store: impl FnOnce(DuplexStream) -> F,
    ) -> (Result<Response, Failure>, tokio::task::JoinHandle<F::Output>, Arc<Pool>) {
        let (near, far) = tokio::io::duplex(4096);
        let (pool, store) = (Pool::new(Dialer::new(None).unwrap()), tokio::spawn(store(far)));
        pool.give_back(
            Connection::over(Socket::new(Box::new(near)), &origin(), None)
                .await
                .unwrap(),
        );
        let method = if operation == Operation::GetObject {
            Method::GET
        } else {
            Method::PUT
        };
        let mut headers = HeaderMap::new();
        let mut request = http::Request::new(Upload::prepare(payload, &method, &mut headers).await.unwrap());
        (*request.method_mut(), *request.headers_mut()) = (method, headers);
        (exchange(&pool, &origin(), request, operation).await, store, pool)
    }

    fn origin() -> Origin {
        Origin {
            scheme: http::uri::Scheme::HTTP,
            authority: "127.0.0.1:0".parse().unwrap(),
        }
    }

    fn payload(length: u64, pieces: impl Stream<Item = Result<Bytes, Error>> + Send + 'static) -> Payload {
        Payload {
            body: Body::from_stream(pieces),
            length: Some(length),
            ..Payload::default()
        }
    }

    fn megabyte() -> Payload {
        payload(1 << 20, stream::repeat(Ok(Bytes::from(vec![b'x'; 1024]))).take(1024))
    }

    async fn read_until(stream: &mut DuplexStream, end: &[u8]) {
        let mut seen = Vec::new();
        while !seen.ends_with(end) {
            seen.push(stream.read_u8().await.unwrap());
        }
    }

    async fn read_all(mut stream: DuplexStream) -> String {
        let mut seen = String::new();
        stream.read_to_string(&mut seen).await.unwrap();
        seen
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_fails_at_its_end_never_arrives_whole() {
        let error = Error::bad_request("BadDigest", "No.");
        let pieces = stream::iter([Ok("first".into()), Ok("LAST".into()), Err(error.clone())]);
        let slowly = pieces.then(|piece| async { (sleep(Duration::from_secs(100)).await, piece).1 });
        let (answer, store, _) = send(Operation::PutObject, payload(9, slowly), read_all).await;
        let failure = answer.unwrap_err();
        assert_eq!((failure.error, failure.may_land), (error, false));
        assert!(store.await.unwrap().ends_with("first"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_may_land_exactly_when_all_of_it_has_left() {
        let hang_up_after = |end: &'static [u8]| move |mut far| async move { read_until(&mut far, end).await };
        let whole = send(Operation::PutObject, Bytes::from("data").into(), hang_up_after(b"data")).await;
        let part = send(Operation::PutObject, megabyte(), hang_up_after(b"xxx")).await;
        assert_eq!(
            [whole.0.unwrap_err().may_land, part.0.unwrap_err().may_land],
            [true, false]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn an_early_refusal_is_heard_and_its_connection_dropped() {
        let (answer, _, pool) = send(Operation::PutObject, megabyte(), |mut far| async move {
            read_until(&mut far, b"xxx").await;
            far.write_all(b"HTTP/1.1 412 No\r\ncontent-length: 4\r\n\r\n<E/>")
                .await
                .unwrap();
        })
        .await;
        let response = answer.unwrap();
        assert_eq!(response.status(), 412);
        assert_eq!(response.into_body().read_all(4).await.unwrap(), "<E/>");
        assert!(pool.reuse(&origin(), LONGEST_IDLE).await.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_copy_gets_minutes_and_a_stalled_upload_does_not() {
        for (operation, payload, seconds, may_land) in [
            (Operation::CopyObject, Payload::default(), 900, true),
            (Operation::PutObject, Bytes::from("data").into(), 60, true),
            (Operation::PutObject, megabyte(), 60, false),
        ] {
            let start = Instant::now();
            let (answer, ..) = send(operation, payload, |far| async {
                (far, std::future::pending::<()>().await)
            })
            .await;
            assert_eq!(
                (start.elapsed().as_secs(), answer.unwrap_err().may_land),
                (seconds, may_land)
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_stores_silence_is_a_stall() {
        let (answer, _store, _) = send(Operation::GetObject, Payload::default(), |mut far| async move {
            read_until(&mut far, b"\r\n\r\n").await;
            far.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 100001\r\n\r\n")
                .await
                .unwrap();
            far.write_all(&[0; 100_000]).await.unwrap();
            far
        })
        .await;
        let (mut body, mut received) = (answer.unwrap().into_body(), 0);
        while received < 100_000 {
            sleep(Duration::from_secs(50)).await;
            received += body.next_piece().await.unwrap().unwrap().len();
        }
        let start = Instant::now();
        assert!(body.next_piece().await.unwrap_err().message.contains("stalled"));
        assert_eq!(start.elapsed().as_secs(), 10);
    }
}
