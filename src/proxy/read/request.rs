//! What a GET or HEAD asks of the cache, or why it must go around it.

use std::time::Duration;

use http::HeaderValue;

use crate::cache::Terms;
use crate::s3::{ByteRange, Conditions, Operation, Request};

/// Why a read is relayed uncached. Each is a label of `bypassed_total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bypass {
    CustomerKey,
    Version,
    Part,
    /// `response-*` overrides, and parameters that S3 does not define.
    Query,
    /// A range or a condition about which stores disagree.
    Range,
    Condition,
    /// The answer needs the store's CORS headers.
    Origin,
    Rule,
    /// `no-store`, an archived object, or a weak or missing ETag.
    Uncacheable,
    /// The cache's own HEAD was refused, and only a GET gets the reason.
    Refused,
    /// The object changed again each time that the read started over.
    Changing,
}

impl Bypass {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::CustomerKey => "customer_key",
            Self::Version => "version_id",
            Self::Part => "part_number",
            Self::Query => "query",
            Self::Range => "range",
            Self::Condition => "condition",
            Self::Origin => "origin",
            Self::Rule => "rule",
            Self::Uncacheable => "uncacheable",
            Self::Refused => "refused",
            Self::Changing => "changing",
        }
    }
}

#[derive(Debug, Default)]
pub struct ReadRequest<'a> {
    pub is_head: bool,
    pub range: Option<ByteRange>,
    pub conditions: Option<Conditions<'a>>,
    /// The client's own bound on the age of its answer.
    pub max_age: Option<Duration>,
    pub terms: Terms,
    pub via: Vec<HeaderValue>,
}

impl<'a> ReadRequest<'a> {
    /// One pass over the headers, since a dozen look-ups would cost a hit more.
    pub fn of(request: &'a Request) -> Result<Self, Bypass> {
        match request
            .query
            .iter()
            .map(|(name, _)| name)
            .find(|name| !name.starts_with("x-"))
        {
            Some(_) if request.query.has("versionId") => return Err(Bypass::Version),
            Some(_) if request.query.has("partNumber") => return Err(Bypass::Part),
            Some(_) => return Err(Bypass::Query),
            None => {}
        }
        let mut ask = Self {
            is_head: request.operation == Operation::HeadObject,
            ..Self::default()
        };
        for (name, value) in &request.headers {
            match name.as_str() {
                "range" if ask.is_head || ask.range.is_some() => return Err(Bypass::Range),
                "range" => ask.range = Some(value.to_str().ok().and_then(ByteRange::parse).ok_or(Bypass::Range)?),
                "if-match" | "if-none-match" | "if-modified-since" | "if-unmodified-since" => {
                    if value.to_str().is_err() || request.headers.get_all(name).iter().count() > 1 {
                        return Err(Bypass::Condition);
                    }
                    ask.conditions = Some(Conditions::of(&request.headers));
                }
                "if-range" => return Err(Bypass::Condition),
                "via" => ask.via.push(value.clone()),
                "origin" => return Err(Bypass::Origin),
                "cache-control" | "pragma" => {
                    let directives = value.to_str().unwrap_or_default().split(',');
                    ask.max_age = directives.filter_map(age_bound).chain(ask.max_age).min();
                }
                name if Terms::HEADERS.contains(&name) => ask.terms = Terms::of(&request.headers),
                name if name.starts_with("x-amz-server-side-encryption") => return Err(Bypass::CustomerKey),
                _ => {}
            }
        }
        Ok(ask)
    }

    /// The bytes that the client will read.
    pub fn bytes(&self) -> Option<ByteRange> {
        (!self.is_head).then(|| self.range.unwrap_or(ByteRange::From(0)))
    }
}

fn age_bound(directive: &str) -> Option<Duration> {
    let (name, seconds) = directive.split_once('=').unwrap_or((directive, ""));
    match name.trim().to_ascii_lowercase().as_str() {
        "no-cache" | "no-store" => Some(Duration::ZERO),
        "max-age" => Some(Duration::from_secs(
            seconds.trim().trim_matches('"').parse().unwrap_or(0),
        )),
        _ => None,
    }
}
