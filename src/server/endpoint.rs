//! The life of one request: admit it, receive its body, let the proxy answer, and record that.

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::header::{CONNECTION, CONTENT_SECURITY_POLICY, EXPECT};
use http::{HeaderValue, Method, Version};
use http_body::Body as _;
use hyper::body::Incoming;

use super::activity::Activity;
use super::gate::{Admitted, Gate};
use super::receive::receive;
use super::record::Recorder;
use crate::metrics::Metrics;
use crate::proxy::{Outcome, Proxy};
use crate::s3::{Error, Operation, Response};

/// What a head takes, once parsed and copied, if it has more headers or a longer target than SDKs send.
const BULKY_HEAD_BYTES: u64 = 32 << 10;

pub(super) struct Endpoint {
    pub proxy: Arc<Proxy>,
    pub recorder: Recorder,
    gate: ArcSwap<Gate>,
}

impl Endpoint {
    pub fn new(gate: Gate, proxy: Arc<Proxy>, metrics: Arc<Metrics>, logs_access: bool) -> Self {
        Self {
            proxy,
            recorder: Recorder::new(metrics, logs_access),
            gate: ArcSwap::from_pointee(gate),
        }
    }

    pub fn reload(&self, gate: Gate, logs_access: bool) {
        self.gate.store(Arc::new(gate));
        self.recorder.set_access_log(logs_access);
    }

    pub async fn answer(&self, request: http::Request<Incoming>, activity: &Arc<Activity>) -> Response {
        let mut visit = self.recorder.begin();
        let (head, body) = request.into_parts();
        let is_plain_read = matches!(head.method, Method::GET | Method::HEAD) && body.is_end_stream();
        let awaits_continue = !is_plain_read
            && head.version == Version::HTTP_11
            && head
                .headers
                .get(EXPECT)
                .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        activity.set_unread_body(!body.is_end_stream());

        let is_bulky = head.headers.len() > 24 || head.uri.path_and_query().is_some_and(|all| all.as_str().len() > 512);
        let lease = is_bulky.then(|| self.proxy.lease(BULKY_HEAD_BYTES));
        let gate = self.gate.load();
        let needs_sandbox = gate.needs_sandbox(&head.headers);
        let admitted = match lease {
            Some(None) => Err(Error::slow_down()),
            _ => gate.admit(head, &mut visit),
        };
        drop(gate);
        let (mut response, outcome) = match admitted {
            Ok(Admitted {
                request, paths: None, ..
            }) if is_plain_read => self.proxy.handle(request).await,
            // Boxed, so that a hit does not carry this future's size.
            Ok(admitted) => Box::pin(self.answer_with_body(admitted, body, awaits_continue, activity))
                .await
                .unwrap_or_else(|error| (error.into_response(), None)),
            Err(error) => (error.into_response(), None),
        };
        if needs_sandbox {
            response
                .headers_mut()
                .append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        }
        if activity.has_unread_body() {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.recorder.end(visit, &mut response, outcome, activity.peer);
        response
    }

    /// For requests that have a body, or whose body or answer is bounded by a key's `paths`.
    async fn answer_with_body(
        &self,
        Admitted {
            mut request,
            chunk_signatures,
            paths,
        }: Admitted,
        body: Incoming,
        awaits_continue: bool,
        activity: &Arc<Activity>,
    ) -> Result<(Response, Option<Outcome>), Error> {
        if awaits_continue && body.is_end_stream() {
            activity.send_continue().await;
        }
        let _leases = receive(&mut request, body, chunk_signatures, activity, &self.proxy).await?;
        let operation = request.operation;
        paths.iter().try_for_each(|paths| paths.check_rest(&mut request))?;
        let (mut response, outcome) = self.proxy.handle(request).await;
        if let (Operation::ListBuckets, Some(paths)) = (operation, &paths) {
            response = paths.filter_buckets(response).await?;
        }
        Ok((response, outcome))
    }
}
