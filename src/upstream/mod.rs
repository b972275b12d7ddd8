//! Where the objects live. Every store, and every layer before one, answers S3 requests through one trait.

use async_trait::async_trait;

use crate::s3::{Error, Request, Response};

#[async_trait]
pub trait Upstream: Send + Sync {
    /// Answers as S3 would: a refusal is `Ok`, with its status and XML. A write is never sent twice.
    ///
    /// The future may be dropped at any time, and a body that cannot be finished ends in an error.
    async fn send(&self, request: Request) -> Result<Response, Failure>;
}

/// There is no answer from the store.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub struct Failure {
    /// What to tell the client. If the request's own body failed, this is that body's error.
    pub error: Error,
    /// The store may have the whole request, so a write may have landed, or may still.
    pub may_land: bool,
}

impl Failure {
    pub fn unknown_outcome(error: Error) -> Self {
        Self { error, may_land: true }
    }
}

/// The store cannot have acted on the request.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, may_land: false }
    }
}
