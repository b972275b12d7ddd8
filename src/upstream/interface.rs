//! What every store and every layer implements.

use async_trait::async_trait;

use super::Health;
use crate::config;
use crate::s3::{Error, Request, Response};

/// The code of a 503 for a key whose role cannot be assumed just now.
pub const NO_ROLE: &str = "RoleUnavailable";

#[async_trait]
pub trait Upstream: Send + Sync {
    /// Answers as S3 would: a refusal is `Ok`, with its status and XML. A write is never sent twice.
    ///
    /// The future may be dropped at any time, and a body that cannot be finished ends in an error.
    async fn send(&self, request: Request) -> Result<Response, Failure>;

    /// For a layer, the store or the next layer. The methods that follow pass their questions on to it.
    fn below(&self) -> Option<&dyn Upstream> {
        None
    }

    /// `None` for a store without its layers.
    fn health(&self) -> Option<&Health> {
        self.below()?.health()
    }

    /// Sends one small request, for its effect on [`Self::health`].
    async fn probe(&self, settings: &config::Upstream) {
        if let Some(below) = self.below() {
            below.probe(settings).await;
        }
    }

    /// Whether the store has just said SlowDown, so that nothing should be sent that no client waits for.
    fn is_throttled(&self) -> bool {
        self.health().is_some_and(Health::is_throttled)
    }

    /// Names the proxy's own credentials for this store, and holds no secret. `None` until they have been fetched.
    fn principal(&self) -> Option<String> {
        self.below().map_or(Some(String::new()), Upstream::principal)
    }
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

/// For an error from before the store had the whole request, so that it cannot have acted on it.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, may_land: false }
    }
}
