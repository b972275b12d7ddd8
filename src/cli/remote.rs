//! Calls the admin listener of a running proxy.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use reqwest::{Client, ClientBuilder, Response, Url, redirect};

use super::output::harmless;
use crate::config::Server;
use crate::s3::{Name, header};

const TOKEN_VARIABLE: &str = "NEARSIDE_AUTH__ADMIN_TOKEN";
/// `nearside run` sets it for its command.
pub const URL_VARIABLE: &str = "NEARSIDE_ADMIN_URL";
const LISTEN_VARIABLE: &str = "NEARSIDE_SERVER__ADMIN_LISTEN";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A warm reports several times a second, so this much silence means that the proxy is gone.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Remote {
    base: Url,
    client: Client,
}

impl Remote {
    pub fn new(admin: Option<String>) -> Result<Self> {
        let admin = admin.or_else(|| std::env::var(URL_VARIABLE).ok());
        let text = admin.unwrap_or_else(|| {
            let listen = std::env::var(LISTEN_VARIABLE)
                .ok()
                .and_then(|address| address.trim().parse().ok());
            reachable(listen.unwrap_or(Server::default().admin_listen)).to_string()
        });
        let scheme = if text.contains("://") { "" } else { "http://" };
        let base = Url::parse(&format!("{scheme}{}/", text.trim_end_matches('/'))).ok();
        let is_plain = |url: &Url| matches!(url.scheme(), "http" | "https") && !url.authority().contains('@');
        let base = base
            .filter(is_plain)
            .context("--admin: expected a URL such as http://127.0.0.1:9801")?;
        let client = if base.scheme() == "http" {
            plain_client()
        } else {
            direct_client()
        };
        Ok(Self {
            base,
            client: client.build()?,
        })
    }

    /// The answer, if it is a success.
    pub async fn call(&self, method: Method, path: &str, parameter: Option<(&str, &Name)>) -> Result<Response> {
        let mut url = self.base.join(path)?;
        if let Some((parameter, name)) = parameter {
            url.query_pairs_mut().append_pair(parameter, name.as_str());
        }
        let mut request = self.client.request(method, url);
        let token = std::env::var(TOKEN_VARIABLE).ok();
        if let Some(token) = &token {
            // The token is sent as a password of basic authentication, which unlike a bearer token may hold any
            // character.
            request = request.basic_auth("", Some(token.trim()));
        }
        let base = &self.base;
        let response = request.send().await.map_err(|error| {
            let cause = anyhow!(error).root_cause().to_string();
            anyhow!("cannot reach {base}: {cause}; is the proxy running, and does --admin name its admin listener?")
        })?;
        let kind = header(response.headers(), CONTENT_TYPE).unwrap_or_default();
        match response.status() {
            StatusCode::OK if kind.ends_with("json") => Ok(response),
            StatusCode::UNAUTHORIZED if token.is_some() => bail!("{TOKEN_VARIABLE} is not the proxy's admin token"),
            StatusCode::UNAUTHORIZED => bail!("the proxy has an admin token: put it in {TOKEN_VARIABLE}"),
            status if kind.starts_with("text/plain") && !status.is_success() => {
                bail!("{base} answered {status}: {}", harmless(response.text().await?.trim()))
            }
            _ => bail!("{base} does not answer as an admin listener does: --admin takes server.admin_listen's address"),
        }
    }
}

/// A token goes to the address that was named and to no other: no redirects, and no `HTTP_PROXY`.
fn direct_client() -> ClientBuilder {
    let client = Client::builder().no_proxy().redirect(redirect::Policy::none());
    client.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT)
}

/// For `http://`, which must work on a machine with no CA certificates.
pub fn plain_client() -> ClientBuilder {
    direct_client().tls_certs_only([])
}

/// Where this machine reaches a listener.
pub fn reachable(listen: SocketAddr) -> SocketAddr {
    if listen.ip().is_unspecified() {
        (Ipv4Addr::LOCALHOST, listen.port()).into()
    } else {
        listen
    }
}
