//! The S3 listener: accepts connections until told to stop, then drains them.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use arc_swap::ArcSwapOption;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;

use super::endpoint::Endpoint;
use super::gate::Gate;
use super::tls;
use super::watchdog::Connections;
use crate::config::Config;
use crate::metrics::Metrics;
use crate::proxy::Proxy;

/// Room for a herd that connects all at once. The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 16_384;
/// What the kernel holds of an answer that it cannot send yet. With its default of megabytes, the bytes leave the CPU's
/// cache before the client reads them, and one large read starves the others.
#[cfg(target_os = "linux")]
const MOST_UNSENT: u32 = 128 << 10;
/// Out of descriptors, `accept` fails at once for as long as a client waits.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Server {
    listener: TcpListener,
    settings: Reloader,
    drain: Duration,
}

/// Replaces the keys and the certificate of a running [`Server`].
#[derive(Clone)]
pub struct Reloader {
    address: SocketAddr,
    endpoint: Arc<Endpoint>,
    tls: Arc<ArcSwapOption<rustls::ServerConfig>>,
}

impl Server {
    pub async fn bind(config: &Config, proxy: Arc<Proxy>, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        let wanted = config.server.listen;
        let gate = Gate::new(config, wanted.ip())?;
        let tls = Arc::new(ArcSwapOption::new(
            config.server.tls.as_ref().map(tls::load).transpose()?,
        ));
        raise_descriptor_limit();
        let listener = listen(wanted).with_context(|| format!("server.listen: cannot listen on {wanted}"))?;
        let endpoint = Arc::new(Endpoint::new(gate, proxy, metrics, config.log.access));
        let settings = Reloader {
            address: listener.local_addr()?,
            endpoint,
            tls,
        };
        Ok(Self {
            listener,
            settings,
            drain: config.server.drain,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.settings.address
    }

    pub fn reloader(&self) -> Reloader {
        self.settings.clone()
    }

    /// Serves until `shutdown`, and returns once the running requests have finished or `server.drain` is over.
    pub async fn run(self, shutdown: CancellationToken) {
        let mut connections = Connections::new(self.settings.endpoint);
        let mut is_failing = false;
        loop {
            let accepted = tokio::select! {
                accepted = self.listener.accept() => accepted,
                () = connections.watch() => continue,
                () = shutdown.cancelled() => break,
            };
            match accepted {
                Ok((stream, peer)) => {
                    is_failing = false;
                    // This fails only on a connection that is already gone.
                    let _ = stream.set_nodelay(true);
                    connections.open(stream, peer, self.settings.tls.load_full());
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!(%error, "cannot accept connections for now");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        drop(self.listener);
        connections.drain(self.drain).await;
    }
}

impl Reloader {
    /// Changes nothing if it fails. Open connections keep their certificate, and meet the new keys.
    pub fn reload(&self, config: &Config) -> anyhow::Result<()> {
        let gate = Gate::new(config, self.address.ip())?;
        let tls = config.server.tls.as_ref().map(tls::load).transpose()?;
        ensure!(
            tls.is_some() == self.tls.load().is_some(),
            "server.tls_cert: turning TLS on or off needs a restart"
        );
        self.endpoint.reload(gate, config.log.access);
        self.tls.store(tls);
        Ok(())
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    // Connections inherit it. Some sandboxes lack the option, which costs only speed.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(MOST_UNSENT);
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// The usual soft limit of 1,024 would end far short of the limit on connections.
fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    ) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}
