//! Every open connection, and the one clock that ends those that stall.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::{Interval, MissedTickBehavior};

use super::auth::User;
use super::connection::Connection;
use super::endpoint::Endpoint;
use super::transport::activity::{Activity, Awaited, MAX_BUFFER, STALL_SECONDS};
use super::transport::socket::Stream;
use crate::cache::Lease;

pub(super) const MAX_CONNECTIONS: usize = 10_000;
const HEAD_SECONDS: u32 = 30;
/// How long a stalled client may hold memory that the budget cannot cover.
const UNPAID_SECONDS: u32 = 2;

/// hyper's queue and one more block, which stay alive even if the cache evicts them.
const TAIL_BYTES: u64 = MAX_BUFFER as u64 + (256 << 10);

pub(super) struct Connections {
    endpoint: Arc<Endpoint>,
    tasks: JoinSet<()>,
    open: HashMap<Id, Open>,
    clock: Interval,
}

struct Open {
    task: AbortHandle,
    activity: Arc<Activity>,
    tail: Option<Lease>,
}

impl Connections {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        let mut clock = tokio::time::interval(Duration::from_secs(1));
        clock.set_missed_tick_behavior(MissedTickBehavior::Skip);
        Self {
            endpoint,
            tasks: JoinSet::new(),
            open: HashMap::new(),
            clock,
        }
    }

    /// Serves a new connection, or closes it if there are too many.
    pub fn open(
        &mut self,
        stream: impl Stream,
        peer: SocketAddr,
        user: impl Future<Output = User> + Send + 'static,
        tls: Option<Arc<rustls::ServerConfig>>,
    ) {
        if self.open.len() >= MAX_CONNECTIONS {
            return;
        }
        let activity = Activity::new(peer, self.endpoint.proxy.clone());
        let mut connection = Connection {
            endpoint: self.endpoint.clone(),
            activity: activity.clone(),
            user: User::Unknown,
        };
        let task = self.tasks.spawn(async move {
            connection.user = user.await;
            match tls {
                None => connection.serve_plain(stream).await,
                // Boxed, so that a plain connection's task does not have its size.
                Some(tls) => Box::pin(connection.serve_tls(stream, tls)).await,
            }
        });
        self.open.insert(
            task.id(),
            Open {
                task,
                activity,
                tail: None,
            },
        );
        self.endpoint.recorder.count_connections(self.open.len());
    }

    /// Waits until a connection has ended or a second has passed, and does what follows from it. Cancel-safe.
    pub async fn watch(&mut self) {
        tokio::select! {
            Some(ended) = self.tasks.join_next_with_id() => {
                self.open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                self.endpoint.recorder.count_connections(self.open.len());
            }
            _ = self.clock.tick() => self.close_stalled(),
        }
    }

    fn close_stalled(&mut self) {
        for open in self.open.values_mut() {
            let tail = open.tail.take();
            let is_overdue = match open.activity.tick() {
                Awaited::Answer => false,
                Awaited::Head(seconds) => seconds >= HEAD_SECONDS,
                Awaited::Reader {
                    seconds,
                    is_tail: false,
                } => seconds >= STALL_SECONDS,
                // The answer's own lease ended with its body.
                Awaited::Reader { seconds, is_tail: true } => {
                    open.tail = tail.or_else(|| self.endpoint.proxy.lease(TAIL_BYTES));
                    match open.tail {
                        Some(_) => seconds >= STALL_SECONDS,
                        None => seconds >= UNPAID_SECONDS,
                    }
                }
            };
            if is_overdue {
                tracing::debug!(peer = %open.activity.peer, "closing a connection that is idle or stalled");
                open.task.abort();
            }
        }
    }

    /// Closes the idle connections now, and the others after their request or at the deadline.
    pub async fn drain(mut self, timeout: Duration) {
        self.open.values().for_each(|open| open.activity.drain());
        let all_ended = async {
            while !self.open.is_empty() {
                self.watch().await;
            }
        };
        if tokio::time::timeout(timeout, all_ended).await.is_err() {
            tracing::warn!(
                connections = self.open.len(),
                "server.drain is over: breaking what is still running"
            );
            self.tasks.shutdown().await;
            self.endpoint.recorder.count_connections(0);
        }
    }
}
