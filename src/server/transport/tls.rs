//! The listener's certificate.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::Tls;

pub fn load(Tls { cert, key }: &Tls) -> anyhow::Result<Arc<ServerConfig>> {
    let pem = std::fs::read(cert).with_context(|| format!("server.tls_cert: cannot read {}", cert.display()))?;
    let chain = CertificateDer::pem_slice_iter(&pem)
        .collect::<Result<Vec<_>, _>>()
        .unwrap_or_default();
    ensure!(
        !chain.is_empty(),
        "server.tls_cert: {} holds no valid PEM certificate",
        cert.display()
    );

    let pem = std::fs::read(key).with_context(|| format!("server.tls_key: cannot read {}", key.display()))?;
    // The parser's own error may quote the file.
    let private_key = PrivateKeyDer::from_pem_slice(&pem)
        .map_err(|_| anyhow!("server.tls_key: {} holds no unencrypted PEM private key", key.display()))?;

    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, private_key)
        .context("server.tls_key must be the key of the first certificate in server.tls_cert")?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}
