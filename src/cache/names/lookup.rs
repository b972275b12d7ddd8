//! A request for a name's version that is under way, and what it can bring.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderValue;
use tokio::sync::watch;

use super::access::Terms;
use crate::cache::base::budget::{Budget, Lease, Use};
use crate::cache::base::span::{self, Span};
use crate::cache::base::time::Moment;
use crate::cache::blocks::map::BlockMap;
use crate::cache::blocks::pending::Interest;
use crate::s3::{ByteRange, Error, Head};

/// The struct, and its view in the name's state.
const HEAD_OVERHEAD: usize = 184;

/// A version of an object: its head, and the way to its bytes.
#[derive(Debug)]
pub struct CachedHead {
    pub head: Head,
    pub blocks: Arc<BlockMap>,
    _charge: Lease,
}

impl CachedHead {
    pub fn new(head: Head, blocks: Arc<BlockMap>, budget: &Arc<Budget>) -> Arc<Self> {
        let charge = budget.charge(Use::Catalog, Self::weight_of(&head));
        Arc::new(Self {
            head,
            blocks,
            _charge: charge,
        })
    }

    pub fn weight_of(head: &Head) -> u64 {
        (HEAD_OVERHEAD + head.weight()) as u64
    }
}

/// The upstream's own error. One that answered a HEAD has no body.
pub type Refusal = Arc<http::Response<Bytes>>;

#[derive(Clone, Debug)]
pub enum LookupKind {
    Head,
    /// A GET of one byte, which shows that reading is allowed where a HEAD would not.
    OneByte,
    Bytes(ByteRange),
}

/// A lookup's answer that named a version.
#[derive(Clone, Debug)]
pub struct Confirmation {
    pub cached: Arc<CachedHead>,
    pub true_at: Moment,
    /// Whether the answer also showed that the bytes may be read.
    pub may_read: bool,
    /// The bytes that the lookup's fill brings.
    pub brought: Span,
    /// Those bytes are the body of the store's answer. Otherwise the request for them may still fail.
    pub has_body: bool,
    /// The fill that takes in those bytes goes on only while someone holds an interest in it.
    pub interest: Option<Arc<Interest>>,
    pub request_id: Option<HeaderValue>,
}

#[derive(Clone, Debug)]
pub enum LookupError {
    /// The object exists, but may not be kept, or has no strong ETag by which to address its bytes.
    Uncacheable,
    Refused(Refusal),
    /// A 404 from the cache.
    Missing(Refusal),
    Failed(Error),
    /// The proxy is too full to ask.
    Overloaded,
}

pub type Answer = Result<Confirmation, LookupError>;

#[derive(Debug)]
pub struct Lookup {
    pub kind: LookupKind,
    /// What the store is asked. That differs from `kind` if the bytes are left to a shared cache.
    pub request: LookupKind,
    pub terms: Terms,
    pub sent: Moment,
    /// The earliest moment from which the answer can date. It is before `sent` if a cache further up may answer.
    pub oldest: Moment,
    /// The request has `x-amz-checksum-mode`, so the answer has the object's checksums.
    pub with_checksums: bool,
    /// No client was waiting when the request was sent, so it is not retried.
    pub is_prefetch: bool,
    pub answer: watch::Sender<Option<Answer>>,
}

impl Lookup {
    pub async fn answer(&self) -> Answer {
        let mut answers = self.answer.subscribe();
        let answer = answers
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|answer| answer.clone());
        answer.unwrap_or_else(|| {
            Err(LookupError::Failed(Error::internal(
                "A lookup ended without an answer.",
            )))
        })
    }

    pub fn is_get(&self) -> bool {
        !matches!(self.request, LookupKind::Head)
    }

    /// The bytes that the lookup brings, if the object has this `size`.
    pub fn brings(&self, size: u64) -> Option<Span> {
        match self.kind {
            LookupKind::Bytes(range) => range.resolve(size),
            _ => None,
        }
    }

    /// Whether the lookup may bring some of `range`. If the object's size is not known, a suffix could be anywhere.
    pub fn may_bring(&self, range: ByteRange, size: Option<u64>) -> bool {
        let LookupKind::Bytes(own) = self.kind else {
            return false;
        };
        let extent = |range: ByteRange| match (range, size) {
            (ByteRange::Suffix(_), None) => 0..u64::MAX,
            _ => range.resolve(size.unwrap_or(u64::MAX)).unwrap_or_default(),
        };
        !span::overlap(&extent(own), &extent(range)).is_empty()
    }
}
