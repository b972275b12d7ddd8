//! The requests that the cache makes of an upstream and its replicas.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::header::{CACHE_CONTROL, ETAG, IF_MATCH, RANGE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use prometheus::IntCounter;

use crate::cache::base::span::Span;
use crate::cache::blocks::block::Lost;
use crate::s3::{Body, ByteRange, Error, Head, Name, Operation, Request, Response, Version, is_outage};
use crate::upstream::Upstream;

/// An error document is a few hundred bytes.
pub const MAX_ERROR_BODY: usize = 64 << 10;
/// How long the primary, and then each replica, has before the next is asked too.
const STRAGGLE: Duration = Duration::from_secs(1);

pub struct Origin {
    pub upstream: Arc<dyn Upstream>,
    /// Tells this store from any other that a later configuration puts behind the same bucket name.
    pub identity: String,
    pub replicas: Vec<Replica>,
    pub replica_reads: IntCounter,
}

pub struct Replica {
    pub upstream: Arc<dyn Upstream>,
    /// Its own bucket name, if it has one.
    pub bucket: Option<String>,
}

/// The request headers that decide whether S3 answers at all. A confirmation holds only for requests on the same terms.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms(Option<Arc<[(HeaderName, HeaderValue)]>>);

impl Terms {
    pub const HEADERS: [&str; 2] = ["x-amz-request-payer", "x-amz-expected-bucket-owner"];

    pub fn of(headers: &HeaderMap) -> Self {
        // Copied, since a request's values keep its connection's buffer alive.
        let copy = |name| {
            Some((
                HeaderName::from_static(name),
                headers.get(name)?.as_bytes().try_into().ok()?,
            ))
        };
        let terms: Vec<_> = Self::HEADERS.into_iter().filter_map(copy).collect();
        Self((!terms.is_empty()).then(|| terms.into()))
    }

    /// A HEAD, or with `range` a GET.
    pub fn request(&self, name: &Name, range: Option<ByteRange>) -> Request {
        let mut request = match range {
            Some(_) => Request::new(Operation::GetObject, Method::GET, name.clone()),
            None => Request::new(Operation::HeadObject, Method::HEAD, name.clone()),
        };
        request
            .headers
            .extend(self.0.iter().flat_map(|terms| terms.iter().cloned()));
        request
            .headers
            .extend(range.and_then(|range| Some((RANGE, range.to_string().try_into().ok()?))));
        request.is_fill = true;
        request
    }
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
    /// Fetches from the start of `span`, of exactly the version of `head`. Only the primary can say that it is gone.
    pub async fn fetch(
        &self,
        name: &Name,
        terms: &Terms,
        head: &Head,
        span: &Span,
        first_turn: usize,
    ) -> Result<Bytestream, Lost> {
        let ask = async |turn: usize| {
            let replica = turn.checked_sub(1).and_then(|at| self.replicas.get(at));
            let bucket = replica.and_then(|replica| replica.bucket.as_deref());
            let Ok(name) = bucket.map_or_else(|| Ok(name.clone()), |bucket| Name::new(bucket, name.key())) else {
                return (false, Err(Lost::Dropped));
            };
            let mut request = terms.request(&name, Some(ByteRange::of(span)));
            request
                .headers
                .extend(head.get(&ETAG).map(|etag| (IF_MATCH, etag.clone())));
            self.replica_reads.inc_by(replica.is_some().into());
            let answer = match replica
                .map_or(&self.upstream, |replica| &replica.upstream)
                .send(request)
                .await
            {
                Ok(response) => verify(response, &head.version, span.start, turn).await,
                Err(failure) => Err(Lost::Failed(failure.error)),
            };
            (replica.is_none(), answer)
        };
        let count = 1 + self.replicas.len();
        let mut turns = (0..count).map(|turn| (first_turn + turn) % count);
        let (mut asking, mut failure) = (FuturesUnordered::new(), Lost::Dropped);
        loop {
            asking.extend(turns.next().map(&ask));
            match tokio::time::timeout(STRAGGLE, asking.next()).await {
                Ok(Some((_, Ok(bytes)))) => return Ok(bytes),
                Ok(Some((true, Err(Lost::Failed(error))))) if is_outage(error.status) => failure = Lost::Failed(error),
                Ok(Some((true, Err(refusal)))) => return Err(refusal),
                Ok(None) => return Err(failure),
                _ => {}
            }
        }
    }
}

/// Some stores ignore `If-Match` and some ignore `Range`, so the reply itself must name the version and the offset.
async fn verify(response: Response, version: &Version, offset: u64, turn: usize) -> Result<Bytestream, Lost> {
    let (reply, body) = response.into_parts();
    match reply.status {
        StatusCode::OK | StatusCode::PARTIAL_CONTENT => match Version::of_reply(reply.status, &reply.headers) {
            Some((found, span)) if found == *version && span.contains(&offset) => Ok(Bytestream { body, span, turn }),
            Some((found, _)) if found == *version => Err(Lost::Failed(Error::unavailable(
                "The upstream sent other bytes than were asked for.",
            ))),
            _ => Err(Lost::Changed),
        },
        StatusCode::PRECONDITION_FAILED | StatusCode::NOT_FOUND | StatusCode::RANGE_NOT_SATISFIABLE => {
            Err(Lost::Changed)
        }
        status => Err(Lost::Failed(Error::from_reply(
            status,
            &body.read_all(MAX_ERROR_BODY).await.unwrap_or_default(),
        ))),
    }
}
