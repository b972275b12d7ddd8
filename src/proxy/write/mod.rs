//! The life of a write: fence its names, let the upstream decide, and forget what was known of them.

mod copy;
pub mod through;

use std::sync::Arc;

use http::StatusCode;
use http::header::{CONTENT_LENGTH, ETAG};
use tokio::sync::{mpsc, oneshot};

use self::through::Copy;
use super::Proxy;
use crate::cache::{Fence, Terms};
use crate::s3::{self, Body, Error, Name, Operation, Request, Response, Version, xml};

/// The task and the upstream's answer, which outlive a client that leaves.
const WEIGHT: u64 = 32 << 10;

impl Proxy {
    pub(super) async fn write(self: &Arc<Self>, request: Request) -> Result<Response, Error> {
        let lease = self.cache.admit(WEIGHT).await?;
        let mut fences = Vec::new();
        let with_cleaned = |name: Name| name.cleaned().into_iter().chain([name]).rev();
        for name in written_names(&request)?.into_iter().flat_map(with_cleaned) {
            let aliases = self.routes.aliases(&name)?;
            fences.extend(
                aliases
                    .iter()
                    .map(|(route, name)| self.cache.handle(&route.origin, name, Terms::default()).fence()),
            );
        }
        // A task, so that a client that leaves neither cuts the write short nor lifts its fences early.
        let (proxy, (answer, answered)) = (self.clone(), oneshot::channel());
        tokio::spawn(async move {
            proxy.carry_out(request, Write { fences }, answer).await;
            drop(lease);
        });
        answered
            .await
            .unwrap_or_else(|_| Err(Error::internal("The write's outcome is unknown.")))
    }

    async fn carry_out(&self, mut request: Request, write: Write, answer: oneshot::Sender<Result<Response, Error>>) {
        let (operation, removes_a_version) = (request.operation, request.query.has("versionId"));
        let copy = self.copy_upload(&mut request);
        let (reply, body) = match self.send_write(request).await {
            Ok(response) => response.into_parts(),
            Err(failure) => {
                write.end(failure.may_land);
                return drop(answer.send(Err(failure.error)));
            }
        };
        let status = reply.status;
        if status.is_success() && replaces_bytes(operation) && !removes_a_version {
            write.fences.iter().for_each(Fence::retire_bytes);
            write.keep(copy, s3::header(&reply.headers, ETAG));
        }
        // A gateway's error says nothing of what the store behind it goes on to do.
        let is_unclear = status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED;
        let fails_within =
            |body: &[u8]| status.is_success() && operation != Operation::DeleteObjects && has_error(body);
        if reply.headers.contains_key(CONTENT_LENGTH) || http_body::Body::is_end_stream(&body) {
            let body = body.read_all(xml::MAX_BODY).await;
            write.end(is_unclear || body.as_ref().map_or(true, |body| fails_within(body)));
            let cut = |error: Error| Error::unavailable(format!("The write's outcome is unknown: {}", error.message));
            return drop(answer.send(body.map(|body| Response::from_parts(reply, body.into())).map_err(cut)));
        }
        let (pieces, mut passed_on) = mpsc::channel(1);
        let _ = answer.send(Ok(Response::from_parts(
            reply,
            Body::from_stream(futures_util::stream::poll_fn(move |cx| passed_on.poll_recv(cx))),
        )));
        let opening = pass_on(body, &pieces).await;
        write.end(is_unclear || opening.is_none_or(|opening| fails_within(&opening)));
    }
}

struct Write {
    /// The first is for the name that the client used.
    fences: Vec<Fence>,
}

impl Write {
    fn keep(&self, copy: Option<Copy>, etag: Option<&str>) -> Option<()> {
        let (size, blocks) = copy?.into_blocks()?;
        self.fences.first()?.keep_bytes(&Version::new(etag?, size)?, blocks);
        Some(())
    }

    fn end(mut self, may_still_land: bool) {
        if !may_still_land {
            self.fences.iter_mut().for_each(Fence::settle);
        }
    }
}

fn written_names(request: &Request) -> Result<Vec<Name>, Error> {
    if request.operation != Operation::DeleteObjects {
        return Ok(vec![request.name.clone()]);
    }
    let Body::Whole(body) = &request.payload.body else {
        return Err(xml::malformed("the body is empty"));
    };
    let document = xml::parse(body)?;
    // The upstream reports a key that is too long, beside the others' results.
    Ok(xml::keys_to_delete(&document)?
        .into_iter()
        .filter_map(|key| Name::new(request.name.bucket(), key).ok())
        .collect())
}

fn replaces_bytes(operation: Operation) -> bool {
    use Operation::*;
    matches!(
        operation,
        PutObject | CopyObject | CompleteMultipartUpload | DeleteObject | DeleteObjects
    )
}

fn has_error(body: &[u8]) -> bool {
    body.windows(7).any(|window| window == b"<Error>")
}

/// S3 answers a long copy or completion with 200 at once, sends spaces while it works, and only then the result. So
/// the body is passed on as it comes, and read to its end even if the client has left. Returns how it began, or
/// `None` if it broke.
async fn pass_on(mut body: Body, client: &mpsc::Sender<Result<bytes::Bytes, Error>>) -> Option<Vec<u8>> {
    const OPENING: usize = 256;
    let mut opening = Vec::new();
    loop {
        match body.next_piece().await {
            Ok(None) => return Some(opening),
            Ok(Some(piece)) => {
                opening.extend(
                    piece
                        .iter()
                        .filter(|byte| !byte.is_ascii_whitespace())
                        .take(OPENING - opening.len()),
                );
                let _ = client.send(Ok(piece)).await;
            }
            Err(error) => {
                let _ = client.send(Err(error)).await;
                return None;
            }
        }
    }
}
