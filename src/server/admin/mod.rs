//! The admin listener: metrics, probes, the status page, and the API behind `warm`, `purge` and `stats`.

mod guard;
mod listen;
mod page;
mod stats;
mod warm;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use prometheus::TextEncoder;
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::metrics::Metrics;
use crate::proxy::Proxy;
use crate::s3::{Body, Error, Name, Query, Response};
use guard::Guard;
use listen::Lasting;
pub use stats::Stats;
use stats::{Recorder, SAMPLE_PERIOD};
pub use warm::Progress;

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const WARMS_AT_ONCE: usize = 4;

pub struct Admin {
    proxy: Arc<Proxy>,
    metrics: Arc<Metrics>,
    guard: ArcSwap<Guard>,
    draining: CancellationToken,
    recorder: Recorder,
    warms: Arc<Semaphore>,
    /// The larger tier's size: the disk holds a copy of what is in memory, so the two do not add up.
    capacity: u64,
}

impl Admin {
    pub fn new(config: &Config, proxy: Arc<Proxy>, metrics: Arc<Metrics>, draining: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            proxy,
            metrics,
            guard: ArcSwap::from_pointee(Guard::new(config)),
            draining,
            recorder: Recorder::new(config.upstreams.iter().map(|upstream| upstream.name.clone()).collect()),
            warms: Arc::new(Semaphore::new(WARMS_AT_ONCE)),
            capacity: config
                .cache
                .disk
                .as_ref()
                .map_or(0, |disk| disk.capacity)
                .max(config.cache.memory),
        })
    }

    /// Serves until the process ends.
    pub async fn listen(self: &Arc<Self>, address: SocketAddr) -> anyhow::Result<SocketAddr> {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("server.admin_listen: cannot listen on {address}"))?;
        let address = listener.local_addr()?;
        self.recorder.sample(&self.metrics);
        tokio::spawn(self.clone().keep_sampling());
        tokio::spawn(listen::accept(listener, self.clone()));
        Ok(address)
    }

    pub fn reload(&self, config: &Config) {
        self.guard.store(Arc::new(Guard::new(config)));
    }

    async fn keep_sampling(self: Arc<Self>) {
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + SAMPLE_PERIOD, SAMPLE_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.recorder.sample(&self.metrics);
        }
    }

    async fn answer(&self, request: &Parts, caller: IpAddr) -> Response {
        self.route(request, caller).await.unwrap_or_else(refusal)
    }

    async fn route(&self, request: &Parts, caller: IpAddr) -> Result<Response, Error> {
        let path = request.uri.path();
        if !matches!(path, "/metrics" | "/healthz" | "/readyz") {
            self.guard.load().admit(&request.headers, caller)?;
        }
        let query = || Query::parse(request.uri.query().unwrap_or_default());
        match (request.method.as_str(), path) {
            ("GET" | "HEAD", "/metrics") => self.metrics_text(),
            ("GET" | "HEAD", "/readyz") if self.draining.is_cancelled() => Err(Error::unavailable("draining")),
            ("GET" | "HEAD", "/healthz" | "/readyz") => Ok(reply(TEXT, "ok\n")),
            ("GET" | "HEAD", "/") => page::response(),
            ("GET" | "HEAD", "/api/stats") => self.stats(query()?.has("history")),
            ("POST", "/api/warm") => self.warm(prefix_in(&query()?)?),
            ("POST", "/api/purge") => self.purge(prefix_in(&query()?)?).await,
            (_, "/metrics" | "/healthz" | "/readyz" | "/" | "/api/stats") => Ok(wrong_method("GET, HEAD")),
            (_, "/api/warm" | "/api/purge") => Ok(wrong_method("POST")),
            _ => Err(Error::new(
                StatusCode::NOT_FOUND,
                "NotFound",
                "This is the admin listener; it has no such page.",
            )),
        }
    }

    fn metrics_text(&self) -> Result<Response, Error> {
        self.proxy.update_gauges();
        let text = TextEncoder::new().encode_to_string(&self.metrics.registry.gather());
        Ok(reply(
            prometheus::TEXT_FORMAT,
            text.map_err(|error| Error::internal(error.to_string()))?,
        ))
    }

    fn stats(&self, with_history: bool) -> Result<Response, Error> {
        self.proxy.update_gauges();
        let mut stats = self.recorder.stats(
            &self.metrics,
            self.proxy.busiest_prefixes(),
            self.draining.is_cancelled(),
        );
        if with_history {
            stats.history = self.recorder.history();
        }
        Ok(reply(
            JSON,
            serde_json::to_vec(&stats).map_err(|error| Error::internal(error.to_string()))?,
        ))
    }

    fn warm(&self, prefix: Name) -> Result<Response, Error> {
        let turn = self.turn_to_warm()?;
        tracing::info!(?prefix, "warming");
        let mut response = reply(
            "application/x-ndjson",
            warm::start(self.proxy.clone(), prefix, self.capacity, turn),
        );
        response.extensions_mut().insert(Lasting);
        Ok(response)
    }

    fn turn_to_warm(&self) -> Result<OwnedSemaphorePermit, Error> {
        if self.draining.is_cancelled() {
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
            Ok(reply(
                JSON,
                serde_json::json!({ "purged": prefix.as_str() }).to_string(),
            ))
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

fn reply(content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    let headers = [
        (CONTENT_TYPE, content_type),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn refusal(error: Error) -> Response {
    let mut response = reply(TEXT, format!("{}\n", error.message));
    *response.status_mut() = error.status;
    if error.status == StatusCode::UNAUTHORIZED {
        let challenge = HeaderValue::from_static(r#"Basic realm="nearside", charset="UTF-8""#);
        response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
    }
    response
}

fn wrong_method(allowed: &'static str) -> Response {
    let error = Error::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "MethodNotAllowed",
        format!("This takes {allowed}."),
    );
    let mut response = refusal(error);
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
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
            r#"\(\s*"(\w+)",\s*"(?:[^"\\]|\\.)+"\)?(?:,\s*&\[([^\]]*)\])?"#,
        );
        assert!(defined.contains(&("cache_bytes".into(), vec!["tier".into()])));
        assert_eq!(
            metrics_in("docs/metrics.md", r"(?m)^\| `nearside_(\w+)` \| \w+ \|([^|]*)\|"),
            defined
        );
    }
}
