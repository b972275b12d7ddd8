//! What each operation means: which upstream it goes to, and what the cache does about it.

use std::sync::Arc;

use crate::config::Config;
use crate::metrics::Metrics;
use crate::s3::{Error, Request, Response};
use crate::upstream::Upstream;

/// How the cache took part in an object read: the value of `X-Cache`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Hit,
    Revalidated,
    Partial,
    Miss,
    Stale,
    Bypass,
}

pub struct Proxy {
    upstreams: Vec<Arc<dyn Upstream>>,
}

impl Proxy {
    /// `upstreams` are those of `config.upstreams`, in the same order.
    pub async fn new(_: &Config, upstreams: Vec<Arc<dyn Upstream>>, _: Arc<Metrics>) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { upstreams }))
    }

    /// Answers an authorised request. Object reads have an outcome.
    pub async fn handle(self: &Arc<Self>, request: Request) -> (Response, Option<Outcome>) {
        let Some(upstream) = self.upstreams.first() else {
            return (Error::no_such_bucket("No upstream serves this bucket.").into_response(), None);
        };
        (upstream.send(request).await.unwrap_or_else(|failure| failure.error.into_response()), None)
    }
}
