//! The requests that the cache makes of an upstream and its replicas.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::header::{AGE, CACHE_CONTROL, IF_MATCH};
use http::{HeaderMap, HeaderValue, StatusCode};
use prometheus::IntCounter;

use super::tuning::{MAX_ERROR_BODY, REPLICA_DELAY};
use crate::cache::base::span::Span;
use crate::cache::blocks::pending::FillError;
use crate::s3::{Body, Error, Head, Name, Request, Response, Version, header, is_outage};
use crate::upstream::Upstream;

pub struct Origin {
    pub upstream: Arc<dyn Upstream>,
    /// Tells this store from any other that a later configuration puts behind the same bucket name.
    pub identity: String,
    /// Whether a listing that starts after some key costs the store no more than its first page.
    pub lists_from_any_key: bool,
    pub replicas: Vec<Replica>,
    pub replica_reads: IntCounter,
}

pub struct Replica {
    pub upstream: Arc<dyn Upstream>,
    /// Its own bucket name, if it has one.
    pub bucket: Option<String>,
}

/// The client's own bound on the age of its answer, from one `Cache-Control` or `Pragma` header.
pub fn client_max_age(value: &HeaderValue) -> Option<Duration> {
    let bound = |directive: &str| {
        let (name, seconds) = directive.split_once('=').unwrap_or((directive, ""));
        match name.trim().to_ascii_lowercase().as_str() {
            "no-cache" | "no-store" => Some(Duration::ZERO),
            "max-age" => Some(Duration::from_secs(
                seconds.trim().trim_matches('"').parse().unwrap_or(0),
            )),
            _ => None,
        }
    };
    value.to_str().unwrap_or_default().split(',').filter_map(bound).min()
}

/// The oldest that a reply can be, if its request allowed `max_age`. `Age` is rounded down, so the true age may be up
/// to a second more. But a cache keeps to the request's bound, so that second is added only as far as `max_age`.
pub fn age_of(reply: &HeaderMap, max_age: Duration) -> Duration {
    let Some(age) = header(reply, AGE).and_then(|age| age.parse::<u64>().ok()) else {
        return Duration::ZERO;
    };
    Duration::from_secs(age.saturating_add(1)).min(max_age.max(Duration::from_secs(age)))
}

/// Tells a cache further up how old its answer may be, so that ages do not add up.
pub fn limit_age(request: &mut Request, max_age: Duration) {
    let seconds = max_age.as_secs().min(i32::MAX as u64);
    request.headers.extend(
        HeaderValue::try_from(format!("max-age={seconds}"))
            .ok()
            .map(|value| (CACHE_CONTROL, value)),
    );
}

/// A body whose bytes are known to be this span of the right version.
pub struct Bytestream {
    pub body: Body,
    pub span: Span,
    /// Who sends it: 0 is the primary, and the replicas follow.
    pub turn: usize,
}

impl Origin {
    /// Sends `request`, a GET from `offset`, for exactly the version of `head`.
    ///
    /// The primary and its replicas are asked in turn, from `first_turn` on, and the first good answer wins. A replica
    /// may lag, so only the primary's word counts that the version is gone or may not be read.
    pub async fn fetch(
        &self,
        request: impl Fn() -> Request,
        head: &Head,
        offset: u64,
        first_turn: usize,
    ) -> Result<Bytestream, FillError> {
        let count = 1 + self.replicas.len();
        let mut turns = (0..count).map(|turn| (first_turn + turn) % count);
        let mut asking = FuturesUnordered::new();
        let mut failure = FillError::Abandoned;
        loop {
            if let Some(turn) = turns.next() {
                asking.push(
                    self.ask(turn, request(), head, offset)
                        .map(move |answer| (turn, answer)),
                );
            }
            match tokio::time::timeout(REPLICA_DELAY, asking.next()).await {
                Ok(Some((_, Ok(bytes)))) => return Ok(bytes),
                Ok(Some((0, Err(FillError::Failed(error))))) if is_outage(error.status) => {
                    failure = FillError::Failed(error)
                }
                Ok(Some((0, Err(refusal)))) => return Err(refusal),
                Ok(None) => return Err(failure),
                Ok(Some((_, Err(_)))) | Err(_) => {}
            }
        }
    }

    async fn ask(&self, turn: usize, mut request: Request, head: &Head, offset: u64) -> Result<Bytestream, FillError> {
        request.headers.extend(head.etag().map(|etag| (IF_MATCH, etag)));
        let mut upstream = &self.upstream;
        if let Some(replica) = turn.checked_sub(1).and_then(|at| self.replicas.get(at)) {
            if let Some(bucket) = &replica.bucket {
                request.name = Name::new(bucket, request.name.key()).map_err(FillError::Failed)?;
            }
            upstream = &replica.upstream;
            self.replica_reads.inc();
        }
        let response = upstream
            .send(request)
            .await
            .map_err(|failure| FillError::Failed(failure.error))?;
        verify(response, &head.version, offset, turn).await
    }
}

/// Some stores ignore `If-Match` and some ignore `Range`, so the reply itself must name the version and the offset.
pub(super) async fn verify(
    response: Response,
    version: &Version,
    offset: u64,
    turn: usize,
) -> Result<Bytestream, FillError> {
    let (reply, body) = response.into_parts();
    match reply.status {
        StatusCode::OK | StatusCode::PARTIAL_CONTENT => match Version::of_reply(reply.status, &reply.headers) {
            Some((found, span)) if found == *version && span.contains(&offset) => Ok(Bytestream { body, span, turn }),
            Some((found, _)) if found == *version => Err(FillError::Failed(Error::unavailable(
                "The upstream sent other bytes than were asked for.",
            ))),
            _ => Err(FillError::Changed),
        },
        StatusCode::PRECONDITION_FAILED | StatusCode::NOT_FOUND | StatusCode::RANGE_NOT_SATISFIABLE => {
            Err(FillError::Changed)
        }
        status => Err(FillError::Failed(Error::from_reply(
            status,
            &body.read_all(MAX_ERROR_BODY).await.unwrap_or_default(),
        ))),
    }
}
