//! What a GET or HEAD asks of the cache, or why it must go around it.

use std::time::Duration;

use http::HeaderValue;
use http::header::RANGE;

use crate::cache::{Asker, Limits, LookupOptions, NameRef, Opening, Requester, Terms, client_max_age};
use crate::proxy::event::Asked;
use crate::proxy::outcome::Bypass;
use crate::s3::{ByteRange, Conditions, HeaderKind, Name, Operation, Request, header};

#[derive(Debug, Default)]
pub struct ReadRequest<'a> {
    pub is_head: bool,
    pub range: Option<ByteRange>,
    pub conditions: Option<Conditions<'a>>,
    pub version_id: Option<&'a str>,
    /// The request is in checksum mode, and asks for the whole object.
    pub wants_checksums: bool,
    /// The client's own bound on the age of its answer.
    pub max_age: Option<Duration>,
    pub terms: Terms,
    via: Vec<HeaderValue>,
}

impl<'a> ReadRequest<'a> {
    /// It walks the headers once, since looking up each of a dozen names would make a hit slower.
    pub fn of(request: &'a Request) -> Result<Self, Bypass> {
        let mut read = Self {
            is_head: request.operation == Operation::HeadObject,
            ..Self::default()
        };
        for (name, value) in request.query.iter() {
            match name {
                "versionId" if value.is_empty() || value == "null" => return Err(Bypass::Version),
                "versionId" => read.version_id = Some(value),
                "partNumber" => return Err(Bypass::Part),
                _ if !name.starts_with("x-") => return Err(Bypass::Query),
                _ => {}
            }
        }
        let mut has_terms = request.caller.as_ref().is_some_and(|caller| caller.identity.is_some());
        for (name, value) in &request.headers {
            match name.as_str() {
                "host" | "authorization" | "user-agent" | "x-amz-date" | "x-amz-content-sha256" => {}
                "range" if read.is_head || read.range.is_some() => return Err(Bypass::Range),
                "range" => read.range = Some(value.to_str().ok().and_then(ByteRange::parse).ok_or(Bypass::Range)?),
                "if-match" | "if-none-match" | "if-modified-since" | "if-unmodified-since" => {
                    if value.to_str().is_err() || request.headers.get_all(name).iter().count() > 1 {
                        return Err(Bypass::Condition);
                    }
                    read.conditions = Some(Conditions::of(&request.headers));
                }
                "if-range" => return Err(Bypass::Condition),
                "via" => read.via.push(value.clone()),
                "origin" => return Err(Bypass::Origin),
                "cache-control" | "pragma" => {
                    read.max_age = client_max_age(value).into_iter().chain(read.max_age).min()
                }
                "x-amz-checksum-mode" => read.wants_checksums = value.as_bytes().eq_ignore_ascii_case(b"enabled"),
                text if Terms::HEADERS.contains(&text) => has_terms = true,
                text if text.starts_with("x-amz-server-side-encryption") => return Err(Bypass::CustomerKey),
                text if HeaderKind::of(text) == HeaderKind::StoreSpecific => return Err(Bypass::Header),
                _ => {}
            }
        }
        read.wants_checksums &= read.range.is_none();
        if has_terms {
            read.terms = Terms::of(request);
        }
        Ok(read)
    }

    pub fn asked(&self) -> Asked {
        asked(self.is_head, self.version_id.is_some(), self.range)
    }

    /// The bytes that the client will read.
    pub fn bytes(&self) -> Option<ByteRange> {
        if self.is_head {
            return None;
        }
        Some(self.range.unwrap_or(ByteRange::From(0)))
    }

    pub fn name_ref(&self, requester: Requester, name: &Name) -> Result<NameRef, Bypass> {
        match self.version_id {
            Some(id) => NameRef::of_version(requester, name, id).ok_or(Bypass::Version),
            None => Ok(NameRef::new(requester, name)),
        }
    }

    pub fn lookup_options(&self, name: &NameRef) -> Result<LookupOptions<'_>, Bypass> {
        let mut limits = name.limits();
        match name.asker() {
            Asker::Client => {}
            // The asker has the store's word on whether the object exists, and on which version it has opened.
            Asker::Peer => {
                limits.max_age = limits.range_max_age;
                limits.list_max_age = Duration::ZERO;
            }
            // Another run has its own rules, and it is trusted to have asked the store as often as those require.
            Asker::Run => limits = limits.for_any_version(),
        }
        if !limits.cache {
            return Err(Bypass::Rule);
        }
        let bound = self.max_age.unwrap_or(Duration::MAX);
        Ok(LookupOptions {
            max_age: self.allowed_age(name, &limits).min(bound),
            missing_max_age: limits.list_max_age.min(bound),
            limits,
            range: self.bytes(),
            wants_checksums: self.wants_checksums,
            is_prefetch: false,
            via: &self.via,
        })
    }

    /// Close-to-open: whatever opens an object relies on `max_age`, and the range reads that follow on `range_max_age`.
    fn allowed_age(&self, name: &NameRef, limits: &Limits) -> Duration {
        if name.asker() != Asker::Client {
            return limits.max_age;
        }
        if self.is_head || limits.range_max_age == limits.configured_max_age {
            return limits.configured_max_age;
        }
        let is_pinned = self.conditions.is_some_and(|conditions| conditions.if_match.is_some());
        let opens = match self.range {
            None => !limits.is_log_entry || name.opens(Opening::LogEntry),
            Some(_) if limits.range_max_age == limits.max_age => false,
            Some(ByteRange::Suffix(_)) => name.opens(Opening::Suffix) && !is_pinned,
            Some(ByteRange::From(0) | ByteRange::Between(0, _)) => name.opens(Opening::Start) && !is_pinned,
            Some(_) => false,
        };
        if !is_pinned && name.is_changing(limits.range_max_age) {
            limits.configured_max_age
        } else if opens {
            limits.max_age
        } else {
            limits.range_max_age
        }
    }
}

/// What a read asks for, although the cache cannot take it. A range that cannot be parsed counts as none.
pub fn asked_by(request: &Request) -> Asked {
    let is_head = request.operation == Operation::HeadObject;
    let range = header(&request.headers, RANGE).and_then(ByteRange::parse);
    asked(is_head, request.query.has("versionId"), range)
}

fn asked(is_head: bool, names_a_version: bool, range: Option<ByteRange>) -> Asked {
    if names_a_version {
        Asked::Version
    } else if is_head {
        Asked::Head
    } else {
        Asked::Get(range)
    }
}
