//! Decides from a request's head who is calling and whether they may, before any cache or upstream is asked.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::ensure;
use http::header::USER_AGENT;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};

use super::access::{self, Paths};
use super::local::Host;
use super::record::Visit;
use crate::config::{Access, Config};
use crate::s3::payload::CONTENT_SHA256;
use crate::s3::sigv4::{ChunkSignatures, Claim, Secret, presigned_query};
use crate::s3::{Caller, Error, Request};
use crate::upstream;

pub(super) struct Gate {
    /// By access key id.
    keys: foldhash::HashMap<String, Key>,
    anonymous: Access,
    /// Callers without a key are let in for being on this machine, as a browser is too.
    trusts_the_machine: bool,
    domain: Option<String>,
}

struct Key {
    caller: Arc<Caller>,
    secret: Secret,
    access: Access,
    paths: Option<Paths>,
}

pub(super) struct Admitted {
    pub request: Request,
    pub chunk_signatures: Option<Box<ChunkSignatures>>,
    /// Set if the request's body, or its answer, has still to be held to these paths.
    pub paths: Option<Paths>,
}

impl Gate {
    pub fn new(config: &Config, listener: IpAddr) -> anyhow::Result<Self> {
        let (auth, is_loopback) = (&config.auth, listener.to_canonical().is_loopback());
        ensure!(
            is_loopback || !auth.is_open(),
            "server.listen: {listener} is not a loopback address, so it needs [auth.keys] or an explicit auth.anonymous"
        );
        let keys = auth.keys.iter().map(|key| {
            let (secret, paths) = (
                Secret::new(key.secret_access_key.clone()),
                key.paths.as_deref().map(Paths::new),
            );
            (
                key.access_key_id.clone(),
                Key {
                    caller: Arc::new(Caller {
                        name: key.name.clone(),
                        paths: key.paths.clone().unwrap_or_default(),
                        identity: None,
                    }),
                    secret,
                    access: key.access,
                    paths,
                },
            )
        });
        let anonymous = if auth.is_open() {
            Access::Admin
        } else {
            auth.anonymous.unwrap_or(Access::None)
        };
        let trusts_the_machine = is_loopback && anonymous > Access::None;
        Ok(Self {
            keys: keys.collect(),
            anonymous,
            trusts_the_machine,
            domain: config.server.domain.clone(),
        })
    }

    pub fn admit(&self, mut head: Parts, visit: &mut Visit) -> Result<Admitted, Error> {
        let mut caller = self.identify(&mut head);
        let (host, domain) = (Host::of(&head.headers), self.domain.as_deref());
        if matches!(caller, Ok((None, _))) && self.trusts_the_machine {
            caller = host.check(&head.headers, domain).and(caller);
        }
        let bucket = host.bucket(domain);
        let request = Request::parse(head, bucket.as_deref());
        // Parsed even if the caller is refused, so that the refusal counts under its operation.
        request.iter().for_each(|request| visit.note_request(request));
        let ((key, chunk_signatures), mut request) = (caller?, request?);
        if let Some(key) = key {
            visit.note_key(&key.caller.name);
            request.caller = Some(key.caller.clone());
        }

        let source = request.copy_source()?;
        if let Some(source) = &source {
            request.set_copy_source(source)?;
        }
        let needed = access::needed_for(&request);
        // A key never allows less than having none.
        if self.anonymous >= needed {
            return Ok(Admitted {
                request,
                chunk_signatures,
                paths: None,
            });
        }
        let key = key
            .filter(|key| key.access >= needed)
            .ok_or_else(|| access::lacking(needed, key.is_some()))?;
        let mut paths = None;
        if let Some(bounds) = &key.paths {
            bounds.check(&request, source.as_ref())?;
            paths = Paths::reach_past_the_head(request.operation).then(|| bounds.clone());
        }
        Ok(Admitted {
            request,
            chunk_signatures,
            paths,
        })
    }

    /// Whether an object shown to this caller could run scripts that use the proxy with no key.
    pub fn needs_sandbox(&self, headers: &HeaderMap) -> bool {
        self.trusts_the_machine
            && headers
                .get(USER_AGENT)
                .is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"))
    }

    /// The key that signed the request. If there are no keys, every signature is ignored.
    fn identify(&self, head: &mut Parts) -> Result<(Option<&Key>, Option<Box<ChunkSignatures>>), Error> {
        if upstream::is_own_request(&head.headers) {
            let message = "The proxy is pointed at itself: its upstream's endpoint leads back to it.";
            return Err(Error::bad_request("LoopDetected", message));
        }
        if !self.keys.is_empty() {
            let presigned = presigned_query(head)?;
            if let Some(claim) = Claim::of(head, presigned.as_ref(), SystemTime::now())? {
                let key = self.keys.get(claim.access_key_id).ok_or_else(|| {
                    Error::new(
                        StatusCode::FORBIDDEN,
                        "InvalidAccessKeyId",
                        "The proxy has no key with this id.",
                    )
                })?;
                let chunk_signatures = key.secret.verify(head, &claim)?;
                if let Some(hash) = claim.presigned_hash().map(HeaderValue::from_str) {
                    let hash = hash.map_err(|_| Error::invalid_argument("X-Amz-Content-Sha256 is not a hash."))?;
                    head.headers.insert(&CONTENT_SHA256, hash);
                }
                return Ok((Some(key), chunk_signatures));
            }
        }
        Ok((None, None))
    }
}
