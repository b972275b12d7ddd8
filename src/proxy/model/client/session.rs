//! One client's way to the proxy.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method};
use tokio::time::timeout;

use crate::proxy::Proxy;
use crate::proxy::model::history::Principal;
use crate::proxy::model::random::{one_in, pick};
use crate::proxy::model::settings::BUCKET;
use crate::proxy::model::store::PAYER;
use crate::proxy::model::world::World;
use crate::s3::{Caller, Identity, Request};

#[derive(Clone)]
pub struct Session {
    pub world: Arc<World>,
    /// The number of `proxy` among the nodes.
    pub node: usize,
    pub proxy: Arc<Proxy>,
    pub principal: Principal,
}

impl Session {
    pub fn request<const N: usize>(
        &self,
        method: Method,
        target: &str,
        headers: [(HeaderName, Option<String>); N],
    ) -> Request {
        let mut head = http::Request::builder()
            .method(method)
            .uri(format!("/{BUCKET}/{target}"));
        for (name, value) in headers {
            if let Some(value) = value {
                head = head.header(name, value);
            }
        }
        let mut request = Request::parse(head.body(()).unwrap().into_parts().0, None).unwrap();
        match self.principal {
            Principal::Proxy => {}
            Principal::Payer => _ = request.headers.insert(PAYER, HeaderValue::from_static("requester")),
            Principal::Team => {
                request.caller = Some(Arc::new(Caller {
                    name: "team".into(),
                    paths: Vec::new(),
                    identity: Some(Identity::Role { arn: "team".into() }),
                }));
            }
        }
        request
    }

    /// `None` if the client hung up.
    pub async fn leaving_sometimes<T>(&self, action: impl Future<Output = T>) -> Option<T> {
        if !one_in(8) {
            return Some(action.await);
        }
        let limit = Duration::from_millis(fastrand::u64(..pick([5, 100, 1000])));
        timeout(self.world.shorten(limit), action).await.ok()
    }
}

/// Runs when it is dropped, so that the history also has the end of a request whose client left.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
