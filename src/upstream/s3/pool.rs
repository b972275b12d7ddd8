//! Connections, and the idle ones among them.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use http::header::PROXY_AUTHORIZATION;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::dial::{Dialer, Socket};
use super::endpoint::Origin;
use super::upload::Upload;

/// For the name's lookup, TCP and TLS together. Three tries fit into the 15 s that clients are promised.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const MOST_IDLE: usize = 256;
/// S3 closes a connection that has been idle for about 20 s.
pub const LONGEST_IDLE: Duration = Duration::from_secs(15);
/// For each direction of each connection.
const BUFFER: usize = 128 << 10;
/// Objects can have more metadata headers than hyper's default of 100 allows.
const MOST_HEADERS: usize = 512;
/// A connection whose last answer has been read is ready at once, unless it is still stuck in the request.
const READY_TIMEOUT: Duration = Duration::from_millis(500);

/// Dropping it closes the socket, whatever is under way.
pub struct Connection {
    pub sender: SendRequest<Upload>,
    origin: Origin,
    proxy: Option<Intercept>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    pub async fn over(socket: Socket, origin: &Origin, proxy: Option<Intercept>) -> hyper::Result<Self> {
        let handshake = Builder::new()
            .max_buf_size(BUFFER)
            .max_headers(MOST_HEADERS)
            .handshake(TokioIo::new(socket));
        let (sender, driver) = handshake.await?;
        Ok(Self {
            sender,
            origin: origin.clone(),
            proxy,
            _driver: AbortOnDropHandle::new(tokio::spawn(driver)),
        })
    }

    /// A proxy that forwards plain HTTP wants the whole URL, and perhaps a password.
    pub fn address(&self, request: &mut http::Request<Upload>) {
        let Some(proxy) = &self.proxy else { return };
        if let Some(Ok(url)) = request
            .uri()
            .path_and_query()
            .map(|target| self.origin.url(target.as_str()))
        {
            *request.uri_mut() = url;
        }
        request
            .headers_mut()
            .extend(proxy.basic_auth().map(|auth| (PROXY_AUTHORIZATION, auth.clone())));
    }
}

pub struct Pool {
    dialer: Dialer,
    /// The most recently used last.
    idle: Mutex<VecDeque<(Instant, Connection)>>,
}

impl Pool {
    pub fn new(dialer: Dialer) -> Arc<Self> {
        let pool = Arc::new(Self {
            dialer,
            idle: Mutex::default(),
        });
        tokio::spawn(close_idle(Arc::downgrade(&pool)));
        pool
    }

    /// The connection to `origin` that was used last, if that was at most `longest_idle` ago.
    pub async fn reuse(&self, origin: &Origin, longest_idle: Duration) -> Option<Connection> {
        loop {
            let (_, mut connection) = {
                let mut idle = self.idle.lock();
                let fits =
                    |(since, each): &(Instant, Connection)| each.origin == *origin && since.elapsed() <= longest_idle;
                idle.iter().rposition(fits).and_then(|position| idle.remove(position))?
            };
            if let Ok(Ok(())) = timeout(READY_TIMEOUT, connection.sender.ready()).await {
                return Some(connection);
            }
        }
    }

    pub async fn open(&self, origin: &Origin) -> anyhow::Result<Connection> {
        let dialling = timeout(CONNECT_TIMEOUT, Box::pin(self.dialer.dial(origin)));
        let (socket, proxy) = dialling.await.ok().context("connecting timed out")??;
        Ok(Connection::over(socket, origin, proxy).await?)
    }

    pub fn give_back(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() == MOST_IDLE {
            idle.pop_front();
        }
        idle.push_back((Instant::now(), connection));
    }
}

async fn close_idle(pool: Weak<Pool>) {
    loop {
        sleep(LONGEST_IDLE / 3).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.idle
            .lock()
            .retain(|(since, each)| since.elapsed() < LONGEST_IDLE && !each.sender.is_closed());
    }
}
