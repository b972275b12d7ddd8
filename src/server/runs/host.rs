//! The run that has the disk tier, as it answers the others.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::folder::{HostLock, of_this_user};
use super::wire::{self, Greeting, Sender};
use crate::config::{Config, Disk};
use crate::proxy::{OtherRuns, Proxy};
use crate::s3::{Error, Request, Response, header, is_outage, stripe};
use crate::upstream::{Failure, Upstream};

/// Further guests wait in the socket's backlog, and use memory alone meanwhile.
const MOST_GUESTS: usize = 512;
/// A guest whose first connection is dropped starts over.
const MOST_UNPAIRED: usize = 64;
/// After a failure to accept, such as for lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Host {
    guests: Arc<Guests>,
    running: Mutex<Option<(HostLock, Option<AbortOnDropHandle<()>>)>>,
}

struct Guests {
    proxy: Arc<Proxy>,
    reads: OtherRuns,
    /// The first connections of the guests that have yet to open their second, by the guest's number.
    unpaired: tokio::sync::Mutex<VecDeque<(u64, UnixStream)>>,
}

impl Host {
    pub async fn start(mut lock: HostLock, proxy: &Arc<Proxy>, config: &Config, disk: &Disk) -> anyhow::Result<Self> {
        lock.folder.store_sizes(disk).await;
        let guests = Arc::new(Guests {
            proxy: proxy.clone(),
            reads: OtherRuns::open(proxy, config, disk).await?,
            unpaired: Default::default(),
        });
        let accept = |listener| AbortOnDropHandle::new(tokio::spawn(guests.clone().accept(listener)));
        let accepting = lock.take_listener().map(accept);
        let running = Mutex::new(Some((lock, accepting)));
        Ok(Self { guests, running })
    }

    /// Hangs up on the guests, which ask the next host or the store for the rest of their bytes.
    pub async fn stop(&self) -> Option<HostLock> {
        let (lock, accepting) = self.running.lock().take()?;
        drop(accepting);
        self.guests.reads.close().await;
        Some(lock)
    }
}

impl Guests {
    async fn accept(self: Arc<Self>, listener: UnixListener) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MOST_GUESTS => match accepted {
                    Ok((stream, _)) => _ = connections.spawn(self.clone().attend(stream)),
                    Err(_) => sleep(ACCEPT_PAUSE).await,
                },
            }
        }
    }

    async fn attend(self: Arc<Self>, stream: UnixStream) -> io::Result<()> {
        let mut stream = of_this_user(stream)?;
        let greeting = Greeting::receive(&mut stream).await?;
        // The guest opens its second connection once the first is acknowledged. The lock keeps that from overtaking.
        let mut unpaired = self.unpaired.lock().await;
        Greeting::acknowledge(&mut stream).await?;
        let Some(first) = unpaired.iter().position(|(run, _)| *run == greeting.run) else {
            unpaired.truncate(MOST_UNPAIRED - 1);
            unpaired.push_front((greeting.run, stream));
            return Ok(());
        };
        let (_, first) = unpaired.remove(first).ok_or(io::ErrorKind::NotFound)?;
        drop(unpaired);
        let (sender, fetching) = Sender::over(first).await?;
        tokio::select! {
            () = fetching => {}
            () = wire::serve(stream, |request| self.clone().answer(sender.clone(), request)) => {}
        }
        Ok(())
    }

    async fn answer(self: Arc<Self>, sender: Sender, request: Request) -> Result<Response, Error> {
        if let Some(prefix) = request.query.get(stripe::PURGE) {
            return self
                .reads
                .purge(&self.proxy, prefix)
                .await
                .map(|()| Response::default());
        }
        if let Some(prefix) = request.query.get(wire::CLEAR) {
            self.reads.clear(&self.proxy, prefix).await?;
            return Ok(Response::default());
        }
        if request.query.has(wire::CONTENTS) {
            let json = serde_json::to_vec(&self.reads.contents().await);
            return Ok(Response::new(
                json.map_err(|error| Error::internal(error.to_string()))?.into(),
            ));
        }
        let caller = request.headers.get(wire::CALLER).cloned();
        let through = ThroughGuest { sender, caller };
        let store = header(&request.headers, wire::STORE).unwrap_or_default();
        let store = percent_decode_str(store).decode_utf8_lossy().into_owned();
        self.reads.read(&self.proxy, &store, Arc::new(through), request).await
    }
}

/// A guest's store, reached through that guest.
struct ThroughGuest {
    sender: Sender,
    caller: Option<HeaderValue>,
}

#[async_trait]
impl Upstream for ThroughGuest {
    /// A guest's failure must not fail the host's own clients, who may be waiting for the same bytes. They would take an
    /// outage to be the store's, and final. So it is reported as a refusal, after which they ask for themselves.
    async fn send(&self, mut request: Request) -> Result<Response, Failure> {
        request.headers.extend(self.caller.clone().map(|it| (wire::CALLER, it)));
        match self.sender.clone().send(request).await {
            Ok(response) if !is_outage(response.status()) => Ok(response),
            _ => {
                let message = "The run that asked could not fetch from its store.";
                Ok(Error::new(StatusCode::FAILED_DEPENDENCY, "FetchFailed", message).into_response())
            }
        }
    }

    fn principal(&self) -> Option<String> {
        None
    }
}
