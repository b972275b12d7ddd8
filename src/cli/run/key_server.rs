//! A container-credentials endpoint on loopback, as ECS and EKS have. The job's SDKs fetch and renew their keys here.
//!
//! The proxy does not relay STS instead. A presigned STS call, such as that of `aws eks get-token`, would then name the
//! proxy.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::server::OwnKeys;
use crate::upstream::aws::Keys;

/// Each worker process of a job may ask at the same moment. Any more wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// Longer than a request waits for a renewal.
const CONNECTION_LIFE: Duration = Duration::from_secs(15);
/// Accepting fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The protocol demands an expiry. For keys that have none, this one makes clients ask again now and then.
const LIFE_OF_PERMANENT_KEYS: Duration = Duration::from_secs(3600);

struct KeyServer {
    own_keys: Arc<OwnKeys>,
    token: String,
}

/// Serves whoever shows `token`, until the process ends. Gives the endpoint's URL.
pub async fn start(own_keys: Arc<OwnKeys>, token: String) -> Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
    let listener = listener.context("cannot listen on loopback for the job's credentials")?;
    let url = format!("http://{}/credentials", listener.local_addr()?);
    tokio::spawn(accept(listener, Arc::new(KeyServer { own_keys, token })));
    Ok(url)
}

async fn accept(listener: TcpListener, server: Arc<KeyServer>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let server = server.clone();
        tokio::spawn(async move {
            server.serve(socket).await;
            drop(place);
        });
    }
}

impl KeyServer {
    async fn serve(&self, socket: TcpStream) {
        let service = service_fn(|request: http::Request<_>| async move {
            let (status, document) = self.answer(&request.into_parts().0.headers).await;
            let mut response = http::Response::new(document.to_string());
            *response.status_mut() = status;
            let json = HeaderValue::from_static("application/json");
            response.headers_mut().insert(CONTENT_TYPE, json);
            Ok::<_, Infallible>(response)
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(socket), service);
        // A broken connection concerns only its caller, which tries again.
        let _ = timeout(CONNECTION_LIFE, connection).await;
    }

    async fn answer(&self, headers: &HeaderMap) -> (StatusCode, serde_json::Value) {
        let shown = headers.get(AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
        if !bool::from(shown.ct_eq(self.token.as_bytes())) {
            let message = "The request lacks the token in AWS_CONTAINER_AUTHORIZATION_TOKEN.";
            return (
                StatusCode::FORBIDDEN,
                json!({ "Code": "AccessDenied", "Message": message }),
            );
        }
        match self.own_keys.hand_out().await {
            Ok(keys) => (StatusCode::OK, document(&keys, "Token")),
            Err(error) => (error.status, json!({ "Code": error.code, "Message": error.message })),
        }
    }
}

/// The endpoint and a `credential_process` give keys in the same form, but for the name of the session token's field.
pub fn document(keys: &Keys, token_field: &str) -> serde_json::Value {
    let expiry = keys.expiry().unwrap_or(SystemTime::now() + LIFE_OF_PERMANENT_KEYS);
    json!({
        "AccessKeyId": keys.access_key_id(),
        "SecretAccessKey": keys.secret_access_key(),
        token_field: keys.session_token().unwrap_or_default(),
        "Expiration": chrono::DateTime::<chrono::Utc>::from(expiry).format("%FT%TZ").to_string(),
    })
}
