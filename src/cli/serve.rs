//! `nearside serve`: puts the parts together, and answers signals.

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use secrecy::ExposeSecret;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing::{error, info, warn};

use super::logs;
use crate::config::{self, Config, Credentials, Sources};
use crate::metrics::{COMMIT, VERSION};
use crate::proxy::Ending;
use crate::server::{Instance, OwnKeys};

pub async fn run(sources: Sources) -> Result<()> {
    let (config, warnings) = sources.load()?;
    logs::start(config.log.format, LevelFilter::INFO);
    for warning in warnings {
        warn!("{warning}");
    }
    let signals = Signals::listen()?;
    let instance = Instance::start(&config, OwnKeys::of_machine(&config)).await?;
    until_stopped(&instance, &config, sources, signals).await
}

/// `signals` must be listened for before the instance starts, so that whoever waits for it may signal at once.
pub async fn until_stopped(instance: &Instance, config: &Config, sources: Sources, mut signals: Signals) -> Result<()> {
    info!(
        version = VERSION,
        commit = COMMIT,
        listen = %instance.address,
        admin_listen = %instance.admin_address,
        memory = %ByteSize(config.cache.memory),
        disk = config.cache.disk.as_ref().map(|disk| tracing::field::display(ByteSize(disk.capacity))),
        "ready"
    );
    loop {
        let wish = tokio::select! {
            wish = signals.next() => wish,
            () = instance.drained() => bail!("the S3 listener stopped by itself"),
        };
        if let Wish::Stop = wish {
            break;
        }
        match reload(instance, config, sources.clone()).await {
            Ok(()) => info!("reloaded keys, the admin token, freshness, rules and certificates"),
            Err(error) => error!("not reloaded, so the running settings stay: {error:#}"),
        }
    }
    info!("stopping: running requests may finish, unless a second signal comes");
    tokio::select! {
        () = instance.drain() => {}
        () = signals.stop() => warn!("stopping now"),
    }
    instance.flush(Ending::Finished).await;
    info!("stopped");
    Ok(())
}

async fn reload(instance: &Instance, running: &Config, sources: Sources) -> Result<()> {
    let (config, warnings) = tokio::task::spawn_blocking(move || sources.load()).await??;
    instance.reload(&config)?;
    for warning in warnings {
        warn!("{warning}");
    }
    let waiting = needs_restart(running, &config);
    if !waiting.is_empty() {
        warn!("changes to {} take effect at the next start", waiting.join(", "));
    }
    Ok(())
}

fn needs_restart(running: &Config, wanted: &Config) -> Vec<&'static str> {
    let pairs = fixed_at_start(running).into_iter().zip(fixed_at_start(wanted));
    pairs
        .filter(|(old, new)| old != new)
        .map(|((name, _), _)| name)
        .collect()
}

fn fixed_at_start(config: &Config) -> [(&'static str, String); 9] {
    let secrets = Vec::from_iter(config.upstreams.iter().flat_map(secrets_of));
    let shared_secrets = Vec::from_iter(config.shared_cache.iter().flat_map(secrets_of));
    [
        ("server.listen", config.server.listen.to_string()),
        ("server.admin_listen", config.server.admin_listen.to_string()),
        ("server.drain", format!("{:?}", config.server.drain)),
        ("cache", format!("{:?}", config.cache)),
        ("prefetch", format!("{:?}", config.prefetch)),
        ("upstreams", format!("{:?} {secrets:?}", config.upstreams)),
        ("shared_cache", format!("{:?} {shared_secrets:?}", config.shared_cache)),
        ("prices", format!("{:?}", config.prices)),
        ("log.format", format!("{:?}", config.log.format)),
    ]
}

/// The upstream's secrets, which its `Debug` form leaves out.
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

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        Ok(Self {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
            hangup: listen(SignalKind::hangup())?,
        })
    }

    pub async fn stop(&mut self) {
        while let Wish::Reload = self.next().await {}
    }

    async fn next(&mut self) -> Wish {
        tokio::select! {
            _ = self.terminate.recv() => Wish::Stop,
            _ = self.interrupt.recv() => Wish::Stop,
            _ = self.hangup.recv() => Wish::Reload,
        }
    }
}
