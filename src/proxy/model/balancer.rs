//! The way from one node to the shared cache, which the nodes themselves make up. It drops, delays and lags, and it
//! goes on doing so after the store has calmed down, since no read may fail for its sake.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream;
use http::header::IF_MATCH;

use super::history::StripeAsked;
use super::random::{one_in, pick};
use super::store::{Store, lost, range_of, refusal};
use super::world::{STRIPE, World};
use crate::proxy::Proxy;
use crate::s3::{Body, ByteRange, Operation, Request, Response, header, stripe};
use crate::upstream::{Failure, Upstream};

#[derive(Clone)]
pub struct Balancer {
    pub world: Arc<World>,
    /// The node that asks.
    pub node: usize,
    pub nodes: Vec<Weak<Proxy>>,
    /// Wherever it could fail, it does so once in this many times.
    pub fault_odds: Option<u32>,
    /// It chooses any node, as when the nodes' views of each other differ.
    pub ignores_stripes: bool,
}

#[async_trait]
impl Upstream for Balancer {
    async fn send(&self, mut request: Request) -> Result<Response, Failure> {
        assert_eq!(request.operation, Operation::GetObject);
        assert!(request.caller.is_none(), "a client's identity went to the shared cache");
        let Some(range @ ByteRange::Between(first, last)) = range_of(&request) else {
            panic!("the shared cache was asked for no fixed range");
        };
        assert_eq!(first / STRIPE, last / STRIPE, "a request crosses a stripe boundary");
        let stripe: usize = header(&request.headers, stripe::STRIPE).unwrap().parse().unwrap();
        let choice = if self.ignores_stripes {
            fastrand::usize(..)
        } else {
            stripe
        };
        let node = choice % self.nodes.len();

        self.travel().await;
        let Some(proxy) = self.nodes[node].upgrade().filter(|_| !self.fails()) else {
            return pick([Err(lost()), Ok(refusal(503)), Ok(refusal(403)), Ok(refusal(404))]);
        };
        if self.fails() {
            // The node then answers with whichever version it has, however that lags.
            request.headers.remove(IF_MATCH);
        }
        let key = self.world.key_number(request.name.key());
        if let Some(key) = key {
            let mut history = self.world.history.lock();
            let at = history.stamp();
            history.stripes_asked.push(StripeAsked { at, node, key, range });
        }
        let mut noted = Request::new(request.operation, request.method.clone(), request.name.clone());
        (noted.headers, noted.is_prefetch) = (request.headers.clone(), request.is_prefetch);
        let mut response = proxy.handle(request).await.0.map(|body| self.relay(body));
        if key.is_some() {
            let store = Store(self.world.clone(), self.node);
            response = store.note_served(&mut self.world.history.lock(), &noted, key, response);
        }
        self.travel().await;
        Ok(response)
    }
}

impl Balancer {
    fn fails(&self) -> bool {
        self.fault_odds.is_some_and(one_in)
    }

    async fn travel(&self) {
        let longest_ms = if self.fails() {
            pick([700, 8000, 400_000])
        } else {
            pick([0, 0, 2])
        };
        self.world
            .pause(Duration::from_millis(fastrand::u64(..=longest_ms)))
            .await;
    }

    /// A body that may stall or break before each piece.
    fn relay(&self, body: Body) -> Body {
        Body::from_stream(stream::try_unfold(
            (self.clone(), body),
            async |(balancer, mut body)| {
                balancer.travel().await;
                if balancer.fails() {
                    return Err(lost().error);
                }
                Ok(body.next_piece().await?.map(|piece| (piece, (balancer, body))))
            },
        ))
    }
}
