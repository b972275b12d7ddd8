//! The admin listener's routes.

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::StatusCode;
use http::request::Parts;
use prometheus::TextEncoder;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::guard::{Guard, Peer};
use super::name::explain_name;
use super::reply::{Lasting, TEXT, json, refusal, reply, wrong_method};
use super::status::Status;
use super::{page, warm};
use crate::config::Config;
use crate::proxy::Proxy;
use crate::s3::{Error, Name, Query, Response};

const WARMS_AT_ONCE: usize = 4;

pub struct Admin {
    proxy: Arc<Proxy>,
    status: Arc<Status>,
    guard: ArcSwap<Guard>,
    warms: Arc<Semaphore>,
    /// The larger tier's size: the disk holds a copy of what is in memory, so the two do not add up.
    capacity: u64,
}

impl Admin {
    pub fn new(config: &Config, proxy: Arc<Proxy>, status: Arc<Status>) -> Self {
        let disk = config.cache.disk_capacity();
        Self {
            proxy,
            status,
            guard: ArcSwap::from_pointee(Guard::new(config)),
            warms: Arc::new(Semaphore::new(WARMS_AT_ONCE)),
            capacity: disk.max(config.cache.memory),
        }
    }

    pub fn reload(&self, config: &Config) {
        self.guard.store(Arc::new(Guard::new(config)));
        self.status.reload(config);
    }

    pub(super) async fn answer(&self, request: &Parts, peer: Peer) -> Response {
        self.route(request, peer).await.unwrap_or_else(refusal)
    }

    async fn route(&self, request: &Parts, peer: Peer) -> Result<Response, Error> {
        let path = request.uri.path();
        let guard = self.guard.load_full();
        if !matches!(path, "/metrics" | "/healthz" | "/readyz") {
            guard.admit(&request.headers, peer.is_local)?;
        }
        let may_see_names = guard.check_user(peer.user);
        if matches!(path, "/api/warm" | "/api/purge" | "/api/explain") {
            may_see_names.clone()?;
        }
        let query = || Query::parse(request.uri.query().unwrap_or_default());
        match (request.method.as_str(), path) {
            ("GET" | "HEAD", "/metrics") => self.metrics_text(),
            ("GET" | "HEAD", "/readyz") if self.status.is_draining() => Err(Error::unavailable("draining")),
            ("GET" | "HEAD", "/healthz" | "/readyz") => Ok(reply(TEXT, "ok\n")),
            ("GET" | "HEAD", "/") => page::response(),
            ("GET" | "HEAD", "/api/stats") => self.stats(&query()?, may_see_names.is_ok()),
            ("GET" | "HEAD", "/api/explain") => match query()?.get("name") {
                Some(name) => json(&explain_name(&self.proxy, Name::parse(name)?).await?),
                None => json(&self.status.explain()),
            },
            ("POST", "/api/warm") => self.warm(prefix_in(&query()?)?),
            ("POST", "/api/purge") => self.purge(prefix_in(&query()?)?).await,
            (_, "/metrics" | "/healthz" | "/readyz" | "/" | "/api/stats" | "/api/explain") => {
                Ok(wrong_method("GET, HEAD"))
            }
            (_, "/api/warm" | "/api/purge") => Ok(wrong_method("POST")),
            _ => Err(Error::new(
                StatusCode::NOT_FOUND,
                "NotFound",
                "This is the admin listener; it has no such page.",
            )),
        }
    }

    fn stats(&self, query: &Query, may_see_names: bool) -> Result<Response, Error> {
        if query.has("probe") {
            self.status.probe();
        }
        json(&self.status.stats(may_see_names, query.has("history")))
    }

    fn metrics_text(&self) -> Result<Response, Error> {
        self.proxy.update_gauges();
        let text = TextEncoder::new().encode_to_string(&self.status.metrics().registry.gather());
        Ok(reply(
            prometheus::TEXT_FORMAT,
            text.map_err(|error| Error::internal(error.to_string()))?,
        ))
    }

    fn warm(&self, prefix: Name) -> Result<Response, Error> {
        let turn = self.turn_to_warm()?;
        tracing::info!(?prefix, "warming");
        let mut response = reply(
            "application/x-ndjson",
            warm::start(self.proxy.clone(), self.status.clone(), prefix, self.capacity, turn),
        );
        response.extensions_mut().insert(Lasting);
        Ok(response)
    }

    fn turn_to_warm(&self) -> Result<OwnedSemaphorePermit, Error> {
        if self.status.is_draining() {
            return Err(Error::unavailable("The proxy is stopping."));
        }
        let busy = |_| {
            Error::unavailable(format!(
                "{WARMS_AT_ONCE} prefixes are being warmed; wait for one to end."
            ))
        };
        self.warms.clone().try_acquire_owned().map_err(busy)
    }

    async fn purge(&self, prefix: Name) -> Result<Response, Error> {
        // In a task of its own, so that a caller who hangs up cannot leave it half done.
        let proxy = self.proxy.clone();
        let purge = tokio::spawn(async move {
            proxy.purge(prefix.as_str()).await?;
            tracing::info!(?prefix, "purged");
            json(&serde_json::json!({ "purged": prefix.as_str() }))
        });
        purge.await.map_err(|error| Error::internal(error.to_string()))?
    }
}

/// A bucket alone becomes `BUCKET/`, so it never reaches into a bucket with a longer name.
fn prefix_in(query: &Query) -> Result<Name, Error> {
    Name::parse(
        query
            .get("prefix")
            .ok_or_else(|| Error::invalid_argument("The query needs prefix=BUCKET/PREFIX."))?,
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use regex_lite::Regex;

    /// Each match's name, with the words of its list of labels.
    fn metrics_in(path: &str, pattern: &str) -> BTreeSet<(String, Vec<String>)> {
        let text = std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let word = Regex::new(r"\w+").unwrap();
        let metric = |found: regex_lite::Captures<'_>| {
            let labels = word.find_iter(found.get(2).map_or("", |labels| labels.as_str()));
            (
                found[1].to_owned(),
                labels.map(|label| label.as_str().to_owned()).collect(),
            )
        };
        Regex::new(pattern).unwrap().captures_iter(&text).map(metric).collect()
    }

    /// It reads the source, since a registry shows a labelled metric only after its first event.
    #[test]
    fn the_manual_lists_every_metric_with_its_labels() {
        let defined = metrics_in(
            "src/metrics.rs",
            r#"\(\s*"(\w+)",\s*"(?:[^"\\]|\\.)+"(?:,?\s*\))?(?:,\s*&\[([^\]]*)\])?"#,
        );
        assert!(defined.contains(&("cache_bytes".into(), vec!["tier".into()])));
        assert_eq!(
            metrics_in("docs/operations.md", r"(?m)^\| `nearside_(\w+)` \| \w+ \|([^|]*)\|"),
            defined
        );
    }
}
