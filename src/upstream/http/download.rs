//! An answer's body, which holds its connection until it has ended.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::pool::{Connection, Pool};
use crate::s3::{Body, Error, StallTimer};

/// Reading this much of an unwanted body, such as an error's, is cheaper than a new connection.
const WORTH_DRAINING: u64 = 32 << 10;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Download {
    open: Option<Open>,
    stall: StallTimer,
}

struct Open {
    body: Incoming,
    connection: Connection,
    /// Where the connection goes afterwards, if it can be used again.
    pool: Option<Arc<Pool>>,
}

impl Open {
    fn finish(self) {
        if let Some(pool) = self.pool {
            pool.give_back(self.connection);
        }
    }

    async fn drain(mut self) {
        let mut drained = 0;
        while let Some(frame) = self.body.frame().await {
            let Ok(frame) = frame else { return };
            drained += frame.data_ref().map_or(0, |data| data.len() as u64);
            if drained > WORTH_DRAINING {
                return;
            }
        }
        self.finish();
    }
}

impl Download {
    pub fn start(body: Incoming, connection: Connection, pool: Option<Arc<Pool>>, stall_timeout: Duration) -> Body {
        let open = Open { body, connection, pool };
        if open.body.is_end_stream() {
            open.finish();
            return Body::Empty;
        }
        Body::new(Self {
            open: Some(open),
            stall: StallTimer::new(stall_timeout),
        })
    }

    fn fail(&mut self, why: impl std::fmt::Display) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.open = None;
        Poll::Ready(Some(Err(Error::unavailable(format!(
            "The upstream's answer broke off: {why:#}."
        )))))
    }
}

impl http_body::Body for Download {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        let Some(open) = &mut this.open else {
            return Poll::Ready(None);
        };
        let Ok(frame) = ready!(this.stall.watch(Pin::new(&mut open.body).poll_frame(cx), cx)) else {
            return this.fail("it stalled");
        };
        let frame = match frame.transpose() {
            Ok(frame) => frame,
            Err(error) => return this.fail(anyhow::Error::new(error)),
        };
        if let Some(open) = this.open.take_if(|open| frame.is_none() || open.body.is_end_stream()) {
            open.finish();
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.open.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.open
            .as_ref()
            .map_or(SizeHint::with_exact(0), |open| open.body.size_hint())
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some(open) = self.open.take()
            && open.pool.is_some()
            && open.body.size_hint().lower() <= WORTH_DRAINING
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async { timeout(DRAIN_TIMEOUT, open.drain()).await });
        }
    }
}
