//! `nearside serve`: puts the parts together, and answers signals.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use secrecy::ExposeSecret;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;
use tracing::{error, info, warn};

use super::logs;
use crate::config::{self, Config, Credentials, Sources};
use crate::metrics::{COMMIT, Metrics, VERSION};
use crate::proxy::Proxy;
use crate::server::admin::Admin;
use crate::server::{Reloader, Server};
use crate::upstream::{self, Upstream};

/// What a hung disk may add to a stop.
const FLUSH_PATIENCE: Duration = Duration::from_secs(10);

pub async fn run(sources: Sources) -> Result<()> {
    let (config, warnings) = sources.load()?;
    logs::start(config.log.format, LevelFilter::INFO);
    warnings.iter().for_each(|warning| warn!("{warning}"));
    let metrics = Arc::new(Metrics::new()?);
    let mut upstreams = Vec::new();
    for each in &config.upstreams {
        upstreams.push(upstream::connect(each, &metrics).await?);
    }
    Running::start(config, upstreams, metrics)
        .await?
        .until_stopped(sources)
        .await
}

/// A proxy with both of its listeners up.
pub struct Running {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    config: Config,
    proxy: Arc<Proxy>,
    admin: Arc<Admin>,
    reloader: Reloader,
    server: JoinHandle<()>,
    draining: CancellationToken,
    signals: Signals,
}

impl Running {
    pub async fn start(config: Config, upstreams: Vec<Arc<dyn Upstream>>, metrics: Arc<Metrics>) -> Result<Self> {
        let proxy = Proxy::new(&config, upstreams, metrics.clone()).await?;
        // Before anything says "ready", so that whoever waits for that may signal at once.
        let signals = Signals::listen().context("cannot listen for signals")?;
        let server = Server::bind(&config, proxy.clone(), metrics.clone()).await?;
        let draining = CancellationToken::new();
        let admin = Admin::new(&config, proxy.clone(), metrics, draining.clone());
        let admin_address = admin.listen(config.server.admin_listen).await?;
        let (address, reloader) = (server.address(), server.reloader());
        let server = tokio::spawn(server.run(draining.clone()));
        info!(
            version = VERSION,
            commit = COMMIT,
            listen = %address,
            admin_listen = %admin_address,
            memory = %ByteSize(config.cache.memory),
            disk = config.cache.disk.as_ref().map(|disk| tracing::field::display(ByteSize(disk.capacity))),
            "ready"
        );
        Ok(Self {
            address,
            admin_address,
            config,
            proxy,
            admin,
            reloader,
            server,
            draining,
            signals,
        })
    }

    pub async fn until_stopped(mut self, sources: Sources) -> Result<()> {
        loop {
            tokio::select! {
                wish = self.signals.next() => match wish {
                    Wish::Stop => return self.stop().await,
                    Wish::Reload => match self.reload(sources.clone()).await {
                        Ok(()) => info!("reloaded keys, the admin token, freshness, rules and certificates"),
                        Err(error) => error!("not reloaded, so the running settings stay: {error:#}"),
                    },
                },
                _ = &mut self.server => bail!("the S3 listener stopped by itself"),
            }
        }
    }

    /// The admin listener stays up meanwhile, so that `/readyz` can say 503.
    pub async fn stop(mut self) -> Result<()> {
        info!("stopping: running requests may finish, unless a second signal comes");
        self.draining.cancel();
        let second_signal = async { while let Wish::Reload = self.signals.next().await {} };
        tokio::select! {
            _ = &mut self.server => {}
            () = second_signal => warn!("stopping now"),
        }
        if tokio::time::timeout(FLUSH_PATIENCE, self.proxy.close()).await.is_err() {
            warn!("the disk tier did not finish writing; its newest blocks will be fetched again");
        }
        info!("stopped");
        Ok(())
    }

    /// Everything that can fail comes before the first change.
    async fn reload(&self, sources: Sources) -> Result<()> {
        let (config, warnings) = tokio::task::spawn_blocking(move || sources.load()).await??;
        let waiting = needs_restart(&self.config, &config);
        self.reloader.reload(&config)?;
        self.proxy.reload(&config);
        self.admin.reload(&config);
        warnings.iter().for_each(|warning| warn!("{warning}"));
        if config.auth.is_open() && !self.config.auth.is_open() {
            warn!("there are no keys and no auth.anonymous now, so any local caller may do anything");
        }
        if !waiting.is_empty() {
            warn!("changes to {} take effect at the next start", waiting.join(", "));
        }
        Ok(())
    }
}

fn needs_restart(running: &Config, wanted: &Config) -> Vec<&'static str> {
    let fixed = |Config {
                     server,
                     cache,
                     prefetch,
                     upstreams,
                     log,
                     ..
                 }: &Config| {
        [
            ("server.listen", server.listen.to_string()),
            ("server.admin_listen", server.admin_listen.to_string()),
            ("server.drain", format!("{:?}", server.drain)),
            ("cache", format!("{cache:?}")),
            ("prefetch", format!("{prefetch:?}")),
            (
                "upstreams",
                format!(
                    "{upstreams:?} {:?}",
                    Vec::from_iter(upstreams.iter().flat_map(secrets_of))
                ),
            ),
            ("log.format", format!("{:?}", log.format)),
        ]
    };
    fixed(running)
        .into_iter()
        .zip(fixed(wanted))
        .filter(|(old, new)| old != new)
        .map(|((name, _), _)| name)
        .collect()
}

/// What `Debug` leaves out.
fn secrets_of(upstream: &config::Upstream) -> impl Iterator<Item = &str> {
    let keys = match &upstream.credentials {
        Credentials::Static {
            secret_access_key,
            session_token,
            ..
        } => [Some(secret_access_key), session_token.as_ref()],
        Credentials::Chain | Credentials::Anonymous => [None, None],
    };
    keys.into_iter()
        .flatten()
        .chain(upstream.options.values())
        .map(ExposeSecret::expose_secret)
}

enum Wish {
    Stop,
    Reload,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    fn listen() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    async fn next(&mut self) -> Wish {
        tokio::select! {
            _ = self.terminate.recv() => Wish::Stop,
            _ = self.interrupt.recv() => Wish::Stop,
            _ = self.hangup.recv() => Wish::Reload,
        }
    }
}
