//! The admin listener: metrics, probes, the status page, and the API behind `warm`, `purge` and `stats`.

mod guard;
mod listen;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use prometheus::TextEncoder;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::metrics::Metrics;
use crate::proxy::Proxy;
use crate::s3::{Body, Error, Response};
use guard::Guard;

const TEXT: &str = "text/plain; charset=utf-8";

pub struct Admin {
    proxy: Arc<Proxy>,
    metrics: Arc<Metrics>,
    guard: ArcSwap<Guard>,
    draining: CancellationToken,
}

impl Admin {
    pub fn new(config: &Config, proxy: Arc<Proxy>, metrics: Arc<Metrics>, draining: CancellationToken) -> Arc<Self> {
        Arc::new(Self { proxy, metrics, guard: ArcSwap::from_pointee(Guard::new(config)), draining })
    }

    /// Serves until the process ends.
    pub async fn listen(self: &Arc<Self>, address: SocketAddr) -> anyhow::Result<SocketAddr> {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("server.admin_listen: cannot listen on {address}"))?;
        let address = listener.local_addr()?;
        tokio::spawn(listen::accept(listener, self.clone()));
        Ok(address)
    }

    pub fn reload(&self, config: &Config) {
        self.guard.store(Arc::new(Guard::new(config)));
    }

    async fn answer(&self, request: &Parts, caller: IpAddr) -> Response {
        self.route(request, caller).await.unwrap_or_else(|error| {
            let mut response = reply(TEXT, format!("{}\n", error.message));
            *response.status_mut() = error.status;
            response
        })
    }

    async fn route(&self, request: &Parts, caller: IpAddr) -> Result<Response, Error> {
        match request.uri.path() {
            "/metrics" => self.metrics_text(),
            "/readyz" if self.draining.is_cancelled() => Err(Error::unavailable("draining")),
            "/healthz" | "/readyz" => Ok(reply(TEXT, "ok\n")),
            _ => {
                self.guard.load().admit(&request.headers, caller)?;
                Err(Error::new(StatusCode::NOT_FOUND, "NotFound", "This is the admin listener; it has no such page."))
            }
        }
    }

    fn metrics_text(&self) -> Result<Response, Error> {
        let text = TextEncoder::new().encode_to_string(&self.metrics.registry.gather());
        Ok(reply(prometheus::TEXT_FORMAT, text.map_err(|error| Error::internal(error.to_string()))?))
    }
}

fn reply(content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    let headers = [(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
