//! A whole running proxy: its upstreams, its cache and both listeners.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::admin::{self, Admin, Status};
use super::auth::{OwnKeys, Users};
use super::listener::{Reloader, Server};
use super::runs::{Part, Role};
use super::transport::bind;
use crate::cache::Link;
use crate::config::{Config, Store};
use crate::metrics::Metrics;
use crate::proxy::{Ending, Proxy};
use crate::upstream::{self, Upstream};

/// What a hung disk may add to a stop.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

static INHERITED_DESCRIPTOR_LIMIT: LazyLock<Option<u64>> = LazyLock::new(|| getrlimit(Resource::Nofile).current);

pub struct Instance {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub status: Arc<Status>,
    proxy: Arc<Proxy>,
    admin: Arc<Admin>,
    reloader: Reloader,
    draining: CancellationToken,
    drained: CancellationToken,
    among_runs: Option<Role>,
}

impl Instance {
    /// Either listener may have port 0.
    pub async fn start(config: &Config, own_keys: Arc<OwnKeys>) -> Result<Self> {
        Self::connect(config, own_keys, None).await
    }

    /// Like [`Self::start`], but the disk tier is shared with the user's other runs.
    pub async fn start_as_run(config: &Config, own_keys: Arc<OwnKeys>) -> Result<Self> {
        Self::connect(config, own_keys, Part::choose(config).await).await
    }

    async fn connect(config: &Config, own_keys: Arc<OwnKeys>, part: Option<Part>) -> Result<Self> {
        let metrics = Arc::new(Metrics::new()?);
        let mut upstreams = Vec::new();
        for settings in &config.upstreams {
            upstreams.push(upstream::connect_with(settings, own_keys.shared_chain(), &metrics).await?);
        }
        Self::launch(config, upstreams, own_keys, metrics, part).await
    }

    /// `upstreams` are those of `config.upstreams`, in the same order.
    pub async fn with_upstreams(
        config: &Config,
        upstreams: Vec<Arc<dyn Upstream>>,
        own_keys: Arc<OwnKeys>,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        Self::launch(config, upstreams, own_keys, metrics, None).await
    }

    async fn launch(
        config: &Config,
        upstreams: Vec<Arc<dyn Upstream>>,
        own_keys: Arc<OwnKeys>,
        metrics: Arc<Metrics>,
        part: Option<Part>,
    ) -> Result<Self> {
        LazyLock::force(&INHERITED_DESCRIPTOR_LIMIT);
        bind::raise_descriptor_limit();
        #[cfg(target_os = "linux")]
        super::huge_pages::limit(config);
        let users = Arc::new(Users::of_this_machine());
        let mut for_proxy = config.clone();
        if part.as_ref().is_some_and(|part| !part.opens_the_disk()) {
            for_proxy.cache.disk = None;
        }
        let proxy = Proxy::new(&for_proxy, upstreams.clone(), metrics.clone()).await?;
        if let Some(settings) = &config.shared_cache {
            let link = if settings.is_https() { Link::Tls } else { Link::Plain };
            proxy.use_shared_cache(upstream::connect_shared_cache(settings)?, link);
        }
        let among_runs = match part {
            Some(part) => part.play(&proxy, config).await?,
            None => None,
        };
        // The objects of a `memory://` store are in this process too, and the bound is not for them.
        if !config.upstreams.iter().any(|each| matches!(each.store, Store::Memory)) {
            proxy.bound_process_memory();
        }
        let server = Server::bind(config, proxy.clone(), metrics.clone(), users.clone(), own_keys)?;
        let address = server.address();
        let draining = CancellationToken::new();
        let status = Arc::new(Status::new(admin::Sources {
            config: config.clone(),
            address,
            proxy: proxy.clone(),
            upstreams,
            metrics,
            ledger: server.ledger(),
            draining: draining.clone(),
        }));
        let admin = Arc::new(Admin::new(config, proxy.clone(), status.clone()));
        let instance = Self {
            address,
            admin_address: admin::listen(config.server.admin_listen, admin.clone(), users)?,
            status,
            proxy,
            admin,
            reloader: server.reloader(),
            draining,
            drained: CancellationToken::new(),
            among_runs,
        };
        tokio::spawn(instance.status.clone().keep_sampling());
        instance.proxy.start();
        let serving = server.run(instance.draining.clone());
        let drained = instance.drained.clone().drop_guard();
        tokio::spawn(async move {
            serving.await;
            drop(drained);
        });
        Ok(instance)
    }

    /// The process's soft limit on descriptors before an instance raised it. `None` is no limit.
    pub fn inherited_descriptor_limit() -> Option<u64> {
        *INHERITED_DESCRIPTOR_LIMIT
    }

    /// Takes new keys, certificates, ages and rules: all of them, or none if it fails.
    pub fn reload(&self, config: &Config) -> Result<()> {
        self.reloader.reload(config)?;
        self.proxy.reload(config);
        self.admin.reload(config);
        Ok(())
    }

    /// Lets running requests finish. The admin listener stays up, so that `/readyz` can say 503.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.drained().await;
    }

    /// Waits until the S3 listener has ended, for whatever reason.
    pub async fn drained(&self) {
        self.drained.cancelled().await;
    }

    /// Writes the trace, and what the disk tier has queued.
    pub async fn flush(&self, ending: Ending) {
        let saving = timeout(FLUSH_TIMEOUT, self.proxy.save_trace(ending));
        let closing = async {
            // The next run may take the disk tier only once it is closed, so the lock is held until then.
            let _lock = match &self.among_runs {
                Some(role) => role.resign().await,
                None => None,
            };
            self.proxy.close().await;
        };
        let (saved, closed) = tokio::join!(saving, timeout(FLUSH_TIMEOUT, closing));
        if saved.is_err() {
            tracing::warn!("the trace was not written in time");
        }
        if closed.is_err() {
            tracing::warn!("the disk tier did not finish writing; its newest blocks will be fetched again");
        }
    }
}
