//! A run without the disk tier. It asks the host for bytes, and fetches for the host what that lacks.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::folder::{Folder, HostLock};
use super::host::Host;
use super::wire::{self, Sender};
use crate::config::{Config, Disk};
use crate::proxy::Proxy;
use crate::s3::{Caller, Error, Operation, Request, Response, encode_component, header};
use crate::upstream::{Failure, Upstream};

/// How long reads wait for a host, once for each time that the last one is lost. After that they go to the store, while
/// the search goes on.
const HANDOVER: Duration = Duration::from_secs(2);
/// They stop waiting sooner if nobody is even listening. A host that is ending frees the tier within about this time.
const VACANCY: Duration = Duration::from_millis(300);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
const MOST_CALLERS: u64 = 256;

pub struct Guest {
    myself: Weak<Self>,
    /// The proxy's cache holds this guest.
    proxy: Weak<Proxy>,
    folder: Folder,
    config: Config,
    disk: Disk,
    /// `None` once the run is ending.
    session: Mutex<Option<Session>>,
    /// Set once this run has taken the disk tier over. It then asks itself, as any other guest would.
    host: Mutex<Option<Arc<Host>>>,
    /// The clients with an identity of their own that have asked lately, by the number in [`wire::CALLER`].
    callers: moka::sync::Cache<u64, Arc<Caller>>,
    hasher: RandomState,
}

/// The search for one host, and then the connections to it.
struct Session {
    search: watch::Receiver<Search>,
    began: Instant,
    task: AbortOnDropHandle<()>,
}

enum Search {
    UnderWay,
    InVainSoFar,
    Found(Sender),
}

impl Search {
    fn sender(&self) -> Option<&Sender> {
        match self {
            Self::Found(sender) => Some(sender),
            Self::UnderWay | Self::InVainSoFar => None,
        }
    }
}

impl Guest {
    pub fn start(folder: Folder, proxy: &Arc<Proxy>, config: &Config, disk: Disk) -> Arc<Self> {
        let guest = Arc::new_cyclic(|myself| Self {
            myself: myself.clone(),
            proxy: Arc::downgrade(proxy),
            folder,
            config: config.clone(),
            disk,
            session: Mutex::default(),
            host: Mutex::default(),
            callers: moka::sync::Cache::new(MOST_CALLERS),
            hasher: RandomState::new(),
        });
        *guest.session.lock() = guest.new_session();
        guest
    }

    pub async fn stop(&self) -> Option<HostLock> {
        *self.session.lock() = None;
        let host = self.host.lock().take()?;
        host.stop().await
    }

    /// A lost host is replaced only here, when bytes are needed. So an idle run leaves the tier to the next new one,
    /// which can use it directly.
    async fn sender(&self) -> Option<Sender> {
        let (mut search, deadline) = {
            let mut session = self.session.lock();
            let current = session.as_mut()?;
            if current.task.is_finished() || current.search.borrow().sender().is_some_and(Sender::is_closed) {
                *current = self.new_session()?;
            }
            (current.search.clone(), current.began + HANDOVER)
        };
        let ended = timeout_at(deadline, search.wait_for(|it| !matches!(it, Search::UnderWay))).await;
        ended.ok()?.ok()?.sender().cloned()
    }

    fn new_session(&self) -> Option<Session> {
        let guest = self.myself.upgrade()?;
        let (tell, search) = watch::channel(Search::UnderWay);
        let began = Instant::now();
        let task = tokio::spawn(async move {
            let mut pause = FIRST_RETRY;
            while guest.meet_host(&tell).await.is_err() {
                if began.elapsed() >= VACANCY {
                    tell.send_replace(Search::InVainSoFar);
                }
                sleep(pause).await;
                pause = (2 * pause).min(LONGEST_RETRY);
            }
        });
        Some(Session {
            search,
            began,
            task: AbortOnDropHandle::new(task),
        })
    }

    /// Fails if no host can be reached. Otherwise it gives `tell` the way to the host, and returns when that is lost.
    async fn meet_host(self: &Arc<Self>, tell: &watch::Sender<Search>) -> io::Result<()> {
        self.take_over_if_free().await?;
        let (fetching, asking) = self.folder.meet_host().await?;
        let (sender, asking) = Sender::over(asking).await?;
        tell.send_replace(Search::Found(sender));
        tokio::select! {
            () = asking => {}
            () = wire::serve(fetching, |request| self.clone().fetch(request)) => {}
        }
        Ok(())
    }

    async fn take_over_if_free(&self) -> io::Result<()> {
        if self.host.lock().is_some() {
            return Ok(());
        }
        if let Some(lock) = self.folder.try_lock(&self.disk).await?
            && let Some(proxy) = self.proxy.upgrade()
        {
            let host = Host::start(lock, &proxy, &self.config, &self.disk).await;
            *self.host.lock() = Some(Arc::new(host.map_err(io::Error::other)?));
        }
        Ok(())
    }

    /// Sends the host's request to this run's store, with this run's credentials.
    async fn fetch(self: Arc<Self>, mut request: Request) -> Result<Response, Error> {
        if !matches!(request.operation, Operation::GetObject | Operation::HeadObject) {
            return Err(Error::access_denied("Another run may only read objects."));
        }
        if let Some(number) = header(&request.headers, wire::CALLER) {
            let caller = number.parse().ok().and_then(|number: u64| self.callers.get(&number));
            request.caller = Some(caller.ok_or_else(|| Error::access_denied("The caller is not known any more."))?);
        }
        request.is_fill = true;
        self.proxy()?.relay(request).await
    }

    fn proxy(&self) -> Result<Arc<Proxy>, Error> {
        self.proxy
            .upgrade()
            .ok_or_else(|| Error::unavailable("The run is ending."))
    }
}

#[async_trait]
impl Upstream for Guest {
    async fn send(&self, mut request: Request) -> Result<Response, Failure> {
        if request.operation == Operation::GetObject {
            let store = encode_component(self.proxy()?.store_of(&request.name)?).to_string();
            request
                .headers
                .extend(HeaderValue::try_from(store).ok().map(|it| (wire::STORE, it)));
        }
        if let Some(caller) = &request.caller
            && let Some(principal) = caller.principal()
        {
            let number = self.hasher.hash_one(principal);
            self.callers.insert(number, caller.clone());
            request.headers.insert(wire::CALLER, number.into());
        }
        let unreachable = || Error::unavailable("The process that has the disk tier cannot be reached.");
        Ok(self.sender().await.ok_or_else(unreachable)?.send(request).await?)
    }
}
