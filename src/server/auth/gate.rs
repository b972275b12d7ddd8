//! Decides from a request's head who is calling and whether they may, before any cache or upstream is asked.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::ensure;
use http::header::USER_AGENT;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};

use super::access::{self, Paths};
use super::host::Host;
use super::own_keys::{OwnKeys, Signing};
use super::signature::is_signed;
use super::user::User;
use crate::config::{self, Access, Config, Credentials, OtherKeys, Store};
use crate::metrics::Metrics;
use crate::s3::sigv4::CONTENT_SHA256;
use crate::s3::sigv4::{ChunkSignatures, Claim, Secret, presigned_query};
use crate::s3::{Caller, Error, Identity, Request, stripe};
use crate::server::usage::{KeyCounters, Visit};
use crate::upstream;

const NO_BUCKET_IN_PATH: &str = "The path names no bucket. If the client has \
    virtual_hosted_style_request or AWS_VIRTUAL_HOSTED_STYLE_REQUEST, turn that off. If it adds /BUCKET to an endpoint \
    that ends in a slash, drop one of them.";

pub struct Gate {
    /// By access key id.
    keys: foldhash::HashMap<String, Key>,
    own_keys: Arc<OwnKeys>,
    refuses_other_keys: bool,
    /// Set if unsigned requests stay unsigned, where the proxy would otherwise sign them.
    unsigned: Option<Arc<Caller>>,
    anonymous: Access,
    /// There are no keys and no `auth.anonymous`, so the caller's user decides.
    is_open: bool,
    /// Callers without a key are let in because they are on this machine. So is a browser that runs a foreign page.
    trusts_the_machine: bool,
    domain: Option<String>,
}

struct Key {
    caller: Arc<Caller>,
    counters: Arc<KeyCounters>,
    secret: Secret,
    access: Access,
    paths: Option<Paths>,
}

/// A verified signature.
struct Signed<'a> {
    key: &'a Key,
    chunk_signatures: Option<Box<ChunkSignatures>>,
}

pub struct Admitted {
    pub request: Request,
    pub chunk_signatures: Option<Box<ChunkSignatures>>,
    /// Set if the request's body, or its answer, has still to be held to these paths.
    pub paths: Option<Paths>,
}

impl Key {
    fn new(settings: &config::Key, metrics: &Metrics) -> Self {
        let caller = Caller {
            name: settings.name.clone(),
            paths: settings.paths.clone().unwrap_or_default(),
            identity: match &settings.identity {
                config::Identity::Proxy => None,
                config::Identity::Role(arn) => Some(Identity::Role { arn: arn.clone() }),
                config::Identity::Passthrough => Some(Identity::Passthrough {
                    access_key_id: settings.access_key_id.clone(),
                    secret_access_key: settings.secret_access_key.clone(),
                    session_token: None,
                }),
            },
        };
        Self {
            caller: Arc::new(caller),
            counters: Arc::new(KeyCounters::new(&settings.name, metrics)),
            secret: Secret::new(settings.secret_access_key.clone()),
            access: settings.access,
            paths: settings.paths.as_deref().map(Paths::new),
        }
    }
}

impl Gate {
    pub fn new(config: &Config, listener: IpAddr, own_keys: &Arc<OwnKeys>, metrics: &Metrics) -> anyhow::Result<Self> {
        let auth = &config.auth;
        let is_loopback = listener.to_canonical().is_loopback();
        ensure!(
            is_loopback || !auth.is_open(),
            "server.listen: {listener} is not a loopback address, so it needs [auth.keys] or an explicit auth.anonymous"
        );
        let anonymous = if auth.is_open() {
            Access::Admin
        } else {
            auth.anonymous.unwrap_or(Access::None)
        };
        let refuses_other_keys = auth.keys.is_empty() && auth.other_keys == OtherKeys::Refuse;
        let keeps_unsigned = refuses_other_keys || auth.keys.is_empty() && own_keys.are_a_jobs();
        let signs = config.upstreams.iter().any(signs_for_s3);
        let mut unsigned = None;
        if keeps_unsigned && signs {
            unsigned = Some(Arc::new(Caller::unsigned()));
        }
        let by_id = |key: &config::Key| (key.access_key_id.clone(), Key::new(key, metrics));
        Ok(Self {
            keys: auth.keys.iter().map(by_id).collect(),
            own_keys: own_keys.clone(),
            refuses_other_keys,
            unsigned,
            anonymous,
            is_open: auth.is_open(),
            trusts_the_machine: is_loopback && anonymous > Access::None,
            domain: config.server.domain.clone(),
        })
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Applies `auth.other_keys`. It is a step of its own, since it may have to look for renewed credentials.
    pub async fn check_key(&self, head: &Parts) -> Result<Signing, Error> {
        if self.refuses_other_keys {
            // Boxed, so that other proxies' requests do not carry this future's size.
            return Box::pin(self.own_keys.check(head)).await;
        }
        if self.unsigned.is_some() && !is_signed(head)? {
            return Ok(Signing::Unsigned);
        }
        Ok(Signing::AsProxy)
    }

    /// `signing` is what [`Self::check_key`] gave.
    pub fn admit(
        &self,
        mut head: Parts,
        user: User,
        signing: Result<Signing, Error>,
        visit: &mut Visit,
    ) -> Result<Admitted, Error> {
        let signed = self.authenticate(&mut head, user);
        let lacks_bucket = lacks_bucket(&head.uri);
        let bucket = Host::of(&head.headers).bucket(self.domain.as_deref());
        // Parsed even if the caller is refused, so that the refusal counts under its operation.
        let request = Request::parse(head, bucket.as_deref());
        if let Ok(request) = &request {
            visit.note_request(request);
        }
        let signed = signed?;
        let signing = signing?;
        if lacks_bucket && bucket.is_none() {
            return Err(self.own_keys.refuse(NO_BUCKET_IN_PATH.into()));
        }
        let mut request = request?;
        request.caller = match signing {
            Signing::AsProxy => None,
            Signing::As(caller) => Some(caller),
            Signing::Unsigned => self.unsigned.clone(),
        };

        let key = signed.as_ref().map(|signed| signed.key);
        if let Some(key) = key {
            visit.note_key(key.counters.clone());
            request.caller = Some(key.caller.clone());
        }
        let paths = self.authorise(&mut request, key)?;
        Ok(Admitted {
            request,
            chunk_signatures: signed.and_then(|signed| signed.chunk_signatures),
            paths,
        })
    }

    /// Whether an object shown to this caller could run scripts that use the proxy with no key.
    pub fn needs_sandbox(&self, headers: &HeaderMap) -> bool {
        let is_browser = |agent: &HeaderValue| agent.as_bytes().starts_with(b"Mozilla/");
        self.trusts_the_machine && headers.get(USER_AGENT).is_some_and(is_browser)
    }

    /// `None` for a caller without a key. If there are no keys, every signature is ignored.
    fn authenticate(&self, head: &mut Parts, user: User) -> Result<Option<Signed<'_>>, Error> {
        if upstream::is_own_request(&head.headers) {
            if head.headers.contains_key(stripe::STRIPE) {
                return Err(stripe::own());
            }
            let message = "The proxy is pointed at itself: its upstream's endpoint leads back to it.";
            return Err(Error::bad_request("LoopDetected", message));
        }
        if !self.keys.is_empty() {
            // A browser does not sign a CORS preflight, and its URL may be presigned for the request that follows.
            if head.method == Method::OPTIONS {
                return Ok(None);
            }
            if let Some(signed) = self.verify(head)? {
                return Ok(Some(signed));
            }
        }
        if self.is_open {
            user.check("set auth.anonymous or give them [auth.keys]")?;
        }
        if self.trusts_the_machine {
            Host::of(&head.headers).check(&head.headers, self.domain.as_deref())?;
        }
        Ok(None)
    }

    fn verify(&self, head: &mut Parts) -> Result<Option<Signed<'_>>, Error> {
        let presigned = presigned_query(head)?;
        let Some(claim) = Claim::of(head, presigned.as_ref(), SystemTime::now())? else {
            return Ok(None);
        };
        let Some(key) = self.keys.get(claim.access_key_id) else {
            let message = "The proxy has no key with this id.";
            return Err(Error::new(StatusCode::FORBIDDEN, "InvalidAccessKeyId", message));
        };
        let chunk_signatures = key.secret.verify(head, &claim)?;
        if let Some(hash) = claim.presigned_hash().map(HeaderValue::from_str) {
            let hash = hash.map_err(|_| Error::invalid_argument("X-Amz-Content-Sha256 is not a hash."))?;
            head.headers.insert(&CONTENT_SHA256, hash);
        }
        Ok(Some(Signed { key, chunk_signatures }))
    }

    /// Gives the paths that the request's body or answer has still to be held to.
    fn authorise(&self, request: &mut Request, key: Option<&Key>) -> Result<Option<Paths>, Error> {
        let source = request.copy_source()?;
        if let Some(source) = &source {
            request.set_copy_source(source)?;
        }
        let needed = access::needed_for(request);
        // Whatever a caller without a key may do, a caller with a key may do too.
        if self.anonymous >= needed {
            return Ok(None);
        }
        let Some(key) = key else {
            return Err(access::lacking(needed, "an unsigned request"));
        };
        if key.access < needed {
            return Err(access::lacking(needed, "this key"));
        }
        let Some(paths) = &key.paths else {
            return Ok(None);
        };
        paths.check(request, source.as_ref())?;
        if !Paths::reach_past_the_head(request.operation) {
            return Ok(None);
        }
        Ok(Some(paths.clone()))
    }
}

fn signs_for_s3(upstream: &config::Upstream) -> bool {
    upstream.store == Store::S3 && !matches!(upstream.credentials, Credentials::Anonymous)
}

/// With its option for virtual-hosted requests, object_store expects the bucket in the endpoint, and sends the key
/// alone. The key's first segment would then be taken for the bucket. So `run` and the sidecar give an endpoint that
/// ends in a slash: object_store trims it in front of a bucket but not in front of a key, which makes the path `//KEY`.
fn lacks_bucket(target: &Uri) -> bool {
    let is_listing = || target.query().is_some_and(|query| query.contains("list-type="));
    target.path().starts_with("//") || target.path() == "/" && is_listing()
}
