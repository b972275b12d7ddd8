//! What both clouds' sources of tokens share.

use std::time::Duration;

use anyhow::Context;
use object_store::{Certificate, ClientOptions, RetryConfig};
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use crate::config;
use crate::s3::Error;
use crate::upstream::bridge::errors::Result;

const TIMEOUT: Duration = Duration::from_secs(10);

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
        retry_timeout: TIMEOUT,
        ..RetryConfig::default()
    };
    let Some(path) = &settings.ca_file else {
        return Ok((None, retry));
    };
    let pem = std::fs::read(path).with_context(|| format!("ca_file {}", path.display()))?;
    let certificates = Certificate::from_pem_bundle(&pem).context("ca_file")?;
    anyhow::ensure!(!certificates.is_empty(), "ca_file holds no PEM certificate");
    let options = certificates
        .into_iter()
        .fold(ClientOptions::new(), ClientOptions::with_root_certificate);
    Ok((Some(options), retry))
}

/// What went wrong is logged, and not told to clients.
pub async fn fetch<T, E: Into<anyhow::Error>>(fetching: impl Future<Output = Result<T, E>>) -> Result<T> {
    let error: anyhow::Error = match timeout(TIMEOUT, fetching).await {
        Ok(Ok(credential)) => return Ok(credential),
        Ok(Err(error)) => error.into(),
        Err(late) => late.into(),
    };
    tracing::warn!(%error, "could not get credentials for the store");
    Err(Error::unavailable("The proxy could not get credentials for the store.").into())
}

/// Tells one set of credentials from another. With none configured they are the machine's, which can be swapped
/// unseen, so they count as new at each start.
pub fn principal(configured: impl IntoIterator<Item = Option<String>>) -> String {
    let given: Vec<String> = configured.into_iter().flatten().collect();
    if given.is_empty() {
        return format!("{:032x}", fastrand::u128(..));
    }
    hex::encode(Sha256::digest(given.join("\0")))
}
