//! AWS S3 and compatible stores. Requests are forwarded at the HTTP level, signed anew.

mod chain;
mod credentials;
mod dial;
mod download;
mod endpoint;
mod exchange;
mod framing;
mod headers;
mod pool;
mod refusal;
mod regions;
mod sign;
mod tls;
mod upload;

use std::sync::Arc;

use async_trait::async_trait;
use http::header::HOST;
use http::{Method, StatusCode};
use tokio::time::{sleep, timeout};

pub use self::chain::shed_endpoint_variable;
use self::credentials::Identity;
use self::endpoint::Endpoint;
use self::pool::Pool;
use self::refusal::Refusal;
use self::regions::Regions;
use self::upload::{Replayable, Upload};
use super::outline::Outline;
use super::retry::{DEADLINE, backoff, is_passing};
use super::via::add_via;
use super::{Failure, Upstream};
use crate::config;
use crate::s3::payload::is_verified;
use crate::s3::{Error, Name, Operation, Payload, Request, Response};

/// The first try, one for the right region and one for new credentials.
const MOST_TRIES: usize = 3;
const PROBES: u32 = 3;

pub struct Client {
    endpoint: Endpoint,
    identity: Identity,
    regions: Regions,
    pool: Arc<Pool>,
}

impl Client {
    pub fn new(settings: &config::Upstream) -> anyhow::Result<Self> {
        let pool = Pool::new(dial::Dialer::new(settings.ca_file.as_deref())?);
        let (endpoint, identity) = (Endpoint::new(settings)?, Identity::new(settings));
        Ok(Self {
            endpoint,
            identity,
            regions: Regions::default(),
            pool,
        })
    }

    /// Sends a request where it belongs. Its `copy` follows only if the store turned it away at the door, for its
    /// region or its credentials, and so cannot have acted on it.
    async fn deliver(
        &self,
        request: &Outline,
        payload: Payload,
        copy: Option<Replayable>,
    ) -> Result<Response, Failure> {
        let bucket = request.name.bucket();
        let (mut payload, mut renewed) = (Some(payload), false);
        for _ in 0..MOST_TRIES {
            let Some(payload) = payload.take().or_else(|| copy.as_ref().map(Replayable::payload)) else {
                break;
            };
            let region = self.region_of(bucket).await;
            let keys = self.identity.keys().await?;
            let response = self.send_once(request, payload, &region, keys.as_deref()).await?;
            let (response, refusal) = Refusal::of(response, &request.method, &region).await;
            if let Some(Refusal::Region(right)) = &refusal {
                tracing::debug!(bucket, region = &**right, "found a bucket's region");
                self.regions.remember(bucket, right.clone());
                continue;
            }
            if let Some((Refusal::Keys(doubt), keys)) = refusal.zip(keys) {
                if renewed {
                    self.identity.renewal_did_not_help(doubt);
                } else if self.identity.renew(&keys, doubt).await {
                    renewed = true;
                    if copy.is_some() {
                        continue;
                    }
                    return Err(Error::unavailable("The proxy's credentials had expired. Send this again.").into());
                }
            }
            // The answer to a HEAD cannot say that the region was wrong, unless the store has a header for it.
            let is_mute = request.method == Method::HEAD && response.status() == StatusCode::BAD_REQUEST;
            if is_mute && !self.endpoint.is_aws() && self.regions.get(bucket).is_none() {
                Box::pin(self.find_region(bucket)).await?;
                if self.region_of(bucket).await != region {
                    continue;
                }
            }
            self.regions.learn(request.operation, bucket, response.status(), region);
            return Ok(response);
        }
        Err(Error::unavailable("The bucket is in another region than the proxy had assumed. Send this again.").into())
    }

    async fn send_once(
        &self,
        request: &Outline,
        payload: Payload,
        region: &str,
        keys: Option<&credentials::Keys>,
    ) -> Result<Response, Failure> {
        let (origin, target) = self.endpoint.locate(&request.name, &request.query, region)?;
        let mut headers = headers::signed(&request.headers);
        headers.insert(HOST, origin.host_header()?);
        let upload = Upload::prepare(payload, &request.method, &mut headers).await?;
        let mut outgoing = http::Request::new(upload);
        (*outgoing.method_mut(), *outgoing.uri_mut(), *outgoing.headers_mut()) =
            (request.method.clone(), target, headers);
        if let Some(keys) = keys {
            sign::sign(&mut outgoing, keys, region)?;
        }
        headers::add_unsigned(request.operation, &request.headers, outgoing.headers_mut());
        add_via(&request.headers, outgoing.headers_mut());
        let mut response = exchange::exchange(&self.pool, &origin, outgoing, request.operation).await?;
        headers::strip_hop_by_hop(response.headers_mut());
        Ok(response)
    }

    async fn region_of(&self, bucket: &str) -> Arc<str> {
        match self.regions.get(bucket) {
            Some(region) => region,
            None => self.identity.region().await,
        }
    }

    /// Asks the store something small, for the sake of the refusal that names the right region.
    async fn find_region(&self, bucket: &str) -> Result<(), Error> {
        let name = Name::new(bucket, "")?;
        let mut probe = Request::new(Operation::HeadBucket, Method::HEAD, name.clone());
        if !self.endpoint.is_aws() {
            probe = Request::new(Operation::ListObjects, Method::GET, name);
            probe.query.set("max-keys", "0");
        }
        let (probe, _) = Outline::split(probe);
        let ask = || self.deliver(&probe, Payload::default(), Some(Replayable::default()));
        let asking = async {
            for tries in 1..PROBES {
                if !is_passing(&ask().await) {
                    return Ok(());
                }
                sleep(backoff(tries)).await;
            }
            ask().await.map(drop).map_err(|failure| failure.error)
        };
        timeout(DEADLINE, asking)
            .await
            .map_err(|_| Error::unavailable("The upstream did not answer."))?
    }
}

#[async_trait]
impl Upstream for Client {
    fn principal(&self) -> Option<String> {
        self.identity.principal()
    }

    async fn send(&self, request: Request) -> Result<Response, Failure> {
        let is_read = request.is_read();
        let (mut request, mut payload) = Outline::split(request);
        if is_read {
            return self
                .deliver(&request, Payload::default(), Some(Replayable::default()))
                .await;
        }
        // MinIO takes no trailer without a signature. Only a part needs one later that has been verified here.
        let needs_no_trailer = self.identity.is_anonymous() && request.operation == Operation::PutObject;
        if needs_no_trailer && payload.trailer.take_if(|name| is_verified(name)).is_some() {
            request.headers.remove("x-amz-sdk-checksum-algorithm");
        }
        let is_guess = self.regions.get(request.name.bucket()).is_none();
        if (is_guess || self.identity.can_renew()) && Replayable::has_room_for(&payload) {
            let copy = Replayable::read(payload).await?;
            return self.deliver(&request, copy.payload(), Some(copy)).await;
        }
        // A stream cannot be sent again, so it must not go out on a guess.
        if is_guess && (self.endpoint.is_aws() || !self.identity.has_configured_region()) {
            self.find_region(request.name.bucket()).await?;
        }
        self.deliver(&request, payload, None).await
    }
}
