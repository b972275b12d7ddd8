//! HTTP to a cloud. Nothing is sent twice from here, and no redirect is followed.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use http_body_util::BodyExt;
use object_store::{Certificate, ClientConfigKey, ClientOptions, RetryConfig};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use crate::config;
use crate::s3::xml::{self, Element};
use crate::s3::{Body, Error, Query, encode_path, header};
use crate::upstream::Failure;
use crate::upstream::bridge::store::{self, Result};
use crate::upstream::via::add_inherited_via;

/// With the retries before it, an unreachable store is reported within 15 s.
const CONNECT: Duration = Duration::from_secs(3);
const CREDENTIALS: Duration = Duration::from_secs(10);
/// For an answer, or for a body to move in either direction.
const STALL: Duration = Duration::from_secs(60);
/// Shorter than the clouds keep an idle connection, so that a write does not meet one that is closing.
const IDLE: Duration = Duration::from_secs(4);

/// A request about one object, or with an empty key about the bucket.
pub struct Call {
    pub method: Method,
    pub key: String,
    pub query: Query,
    pub headers: HeaderMap,
    pub body: Option<Body>,
}

impl Call {
    pub fn new(method: Method, key: &str) -> Self {
        Self {
            method,
            key: key.to_owned(),
            query: Query::default(),
            headers: HeaderMap::new(),
            body: None,
        }
    }

    pub fn put(key: &str, mut headers: HeaderMap, size: u64, body: Body) -> Self {
        headers.insert(CONTENT_LENGTH, size.into());
        Self {
            headers,
            body: Some(body),
            ..Self::new(Method::PUT, key)
        }
    }

    pub fn set(&mut self, name: &'static str, value: impl ToString) -> Result<()> {
        self.headers.extend(one_header(name, value)?);
        Ok(())
    }
}

pub fn one_header(name: &'static str, value: impl ToString) -> Result<HeaderMap> {
    let value = HeaderValue::try_from(value.to_string())
        .ok()
        .filter(|value| value.to_str().is_ok());
    let value = value.ok_or_else(|| Error::invalid_argument(format!("{name} is not ASCII.")))?;
    Ok(HeaderMap::from_iter([(http::HeaderName::from_static(name), value)]))
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
    is_write: bool,
}

impl Reply {
    pub fn is_success(&self) -> bool {
        self.status.is_success()
    }

    /// A refusal becomes S3's nearest error. The cloud's message is left out, since it can quote a signed request.
    pub async fn accepted(self) -> Result<Self> {
        if self.is_success() {
            return Ok(self);
        }
        let body = self.body.read_all(xml::MAX_BODY).await.unwrap_or_default();
        let code = header(&self.headers, "x-ms-error-code").map(str::to_owned);
        let code = code.unwrap_or_else(|| Error::from_reply(self.status, &body).code.into_owned());
        let message = format!("The store answered {} {code}.", self.status.as_u16());
        let error = match (self.status.as_u16(), code.as_str()) {
            (404, "NoSuchBucket" | "ContainerNotFound") => store::no_such_bucket(),
            (404, _) => Error::no_such_key(),
            (412, "ConditionNotMet" | "PreconditionFailed") | (409, "BlobAlreadyExists") => {
                Error::precondition_failed()
            }
            (400, "LoopDetected") => Error::bad_request("LoopDetected", message),
            (401 | 403, _) => Error::access_denied(message),
            (429, _) | (503, "ServerBusy" | "SlowDown") => {
                Error::new(StatusCode::SERVICE_UNAVAILABLE, "SlowDown", message)
            }
            (409 | 412, _) => Error::new(StatusCode::CONFLICT, "OperationAborted", message),
            (400..500, _) if self.status != StatusCode::REQUEST_TIMEOUT => {
                Error::bad_request("InvalidRequest", message)
            }
            _ => {
                return Err(Failure {
                    error: Error::unavailable(message),
                    may_land: self.is_write,
                });
            }
        };
        Err(error.into())
    }

    pub async fn document(self) -> Result<Element> {
        let body = self.accepted().await?.body.read_all(xml::MAX_BODY).await?;
        Ok(xml::parse(body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&body)).map_err(|_| unreadable())?)
    }
}

pub fn unreadable() -> Error {
    Error::unavailable("The store's answer could not be read.")
}

pub struct Link {
    client: reqwest::Client,
    /// The bucket's URL.
    base: String,
}

impl Link {
    /// `option` gives the value of one of object_store's client options.
    pub fn new(
        settings: &config::Upstream,
        service: &str,
        bucket: &str,
        option: impl Fn(ClientConfigKey) -> Option<String>,
    ) -> anyhow::Result<Self> {
        let url = url::Url::parse(service).context("the endpoint is not a URL")?;
        let is_set = |key| option(key).is_some_and(|value| is_true(&value));
        let allows_http = settings.endpoint.is_some() || is_set(ClientConfigKey::AllowHttp) || is_loopback(&url);
        anyhow::ensure!(
            url.scheme() == "https" || allows_http,
            "an http:// endpoint in options needs allow_http"
        );
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("nearside/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT)
            .pool_idle_timeout(IDLE)
            .danger_accept_invalid_certs(is_set(ClientConfigKey::AllowInvalidCertificates));
        if let Some(pem) = ca_file(settings)? {
            builder = builder.tls_certs_merge(reqwest::Certificate::from_pem_bundle(&pem).context("ca_file")?);
        }
        if let Some(proxy) = option(ClientConfigKey::ProxyUrl) {
            let excluded =
                option(ClientConfigKey::ProxyExcludes).and_then(|hosts| reqwest::NoProxy::from_string(&hosts));
            let proxy = reqwest::Proxy::all(proxy)
                .map_err(reqwest::Error::without_url)
                .context("options.proxy_url")?;
            builder = builder.proxy(proxy.no_proxy(excluded));
        } else if is_loopback(&url) {
            builder = builder.no_proxy();
        }
        if let Some(pem) = option(ClientConfigKey::ProxyCaCertificate) {
            builder = builder.tls_certs_merge(reqwest::Certificate::from_pem_bundle(pem.as_bytes())?);
        }
        Ok(Self {
            client: builder.build()?,
            base: format!("{}/{bucket}", url.as_str().trim_end_matches('/')),
        })
    }

    pub fn url(&self, call: &Call) -> String {
        let (slash, mark) = (
            if call.key.is_empty() { "" } else { "/" },
            if call.query.is_empty() { "" } else { "?" },
        );
        format!("{}{slash}{}{mark}{}", self.base, encode_path(&call.key), call.query)
    }

    pub async fn send(&self, url: &str, mut call: Call) -> Result<Reply> {
        add_inherited_via(&mut call.headers);
        let is_write = !call.method.is_safe();
        let mut request = self.client.request(call.method, url).headers(call.headers);
        let progress = Arc::new(Mutex::new(Progress {
            at: Instant::now(),
            error: None,
        }));
        if let Some(body) = call.body {
            let progress = progress.clone();
            request = request.body(reqwest::Body::wrap_stream(body.into_data_stream().inspect(
                move |piece| {
                    *progress.lock() = Progress {
                        at: Instant::now(),
                        error: piece.as_ref().err().cloned(),
                    };
                },
            )));
        }
        let mut sending = std::pin::pin!(request.send());
        let outcome = loop {
            let last = progress.lock().at;
            match timeout_at(last + STALL, &mut sending).await {
                Ok(outcome) => break outcome,
                Err(_) if progress.lock().at == last => {
                    return Err(Failure {
                        error: stalled(),
                        may_land: is_write,
                    });
                }
                Err(_) => {}
            }
        };
        let mut response = outcome.map_err(|error| match progress.lock().error.take() {
            Some(error) => error.into(),
            None => Failure {
                may_land: is_write && !error.is_connect() && !error.is_builder(),
                error: broken(error),
            },
        })?;
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        let pieces = stream::try_unfold(response, |mut response| async {
            let piece = timeout(STALL, response.chunk())
                .await
                .map_err(|_| stalled())?
                .map_err(broken)?;
            Ok(piece.map(|piece| (piece, response)))
        });
        Ok(Reply {
            status,
            headers,
            body: Body::from_stream(pieces.into_stream()),
            is_write,
        })
    }
}

/// When a request's body last moved, and why it stopped.
struct Progress {
    at: Instant,
    error: Option<Error>,
}

fn stalled() -> Error {
    Error::unavailable("The store has stopped answering.")
}

/// The URL is left out, since it can hold a signature.
fn broken(error: reqwest::Error) -> Error {
    let cause = anyhow::Error::new(error.without_url()).root_cause().to_string();
    Error::unavailable(format!("The store cannot be reached: {cause}."))
}

fn is_loopback(url: &url::Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

pub fn is_true(text: &str) -> bool {
    ["1", "true", "on", "yes", "y"]
        .iter()
        .any(|each| each.eq_ignore_ascii_case(text))
}

fn ca_file(settings: &config::Upstream) -> anyhow::Result<Option<Vec<u8>>> {
    let read = |path: &std::path::PathBuf| std::fs::read(path).with_context(|| format!("ca_file {}", path.display()));
    settings.ca_file.as_ref().map(read).transpose()
}

/// For object_store's own requests, which fetch tokens. Client options would replace those of the environment.
pub fn token_options(settings: &config::Upstream) -> anyhow::Result<(Option<ClientOptions>, RetryConfig)> {
    // An error means that it is installed already.
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let retry = RetryConfig {
        max_retries: 2,
        retry_timeout: CREDENTIALS,
        ..RetryConfig::default()
    };
    let Some(pem) = ca_file(settings)? else {
        return Ok((None, retry));
    };
    let certificates = Certificate::from_pem_bundle(&pem).context("ca_file")?;
    anyhow::ensure!(!certificates.is_empty(), "ca_file holds no PEM certificate");
    Ok((
        Some(
            certificates
                .into_iter()
                .fold(ClientOptions::new(), ClientOptions::with_root_certificate),
        ),
        retry,
    ))
}

/// What went wrong is logged, and not told to clients.
pub async fn credential<T>(fetch: impl Future<Output = object_store::Result<T>>) -> Result<T> {
    let outcome = timeout(CREDENTIALS, fetch)
        .await
        .map_err(anyhow::Error::new)
        .and_then(|outcome| Ok(outcome?));
    outcome.map_err(|error| {
        tracing::warn!(%error, "could not get credentials for the store");
        Error::unavailable("The proxy could not get credentials for the store.").into()
    })
}
