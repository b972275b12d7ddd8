//! What `GET /api/stats` answers: totals since the start.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::counters::Counts;
use super::history::Point;

#[derive(Serialize, Deserialize)]
pub struct Stats {
    pub version: String,
    pub commit: String,
    pub uptime_seconds: u64,
    pub draining: bool,
    /// Where clients connect.
    pub endpoint: String,
    pub connections: u64,
    pub requests: u64,
    /// Requests that got an error other than 404, 409, 412 and 416, or whose body broke off.
    pub failed_requests: u64,
    pub last_failure: Option<Incident>,
    /// Object reads that did not fail, by `X-Cache` in lower case.
    pub reads: Counts,
    pub served_bytes: Counts,
    pub saved: Saved,
    /// By the clock: time in which several requests waited counts once.
    pub waited_seconds: f64,
    /// The share of the bytes that clients received which the upstream did not have to send.
    pub hit_ratio: Option<f64>,
    pub estimated_hit_ratio: BTreeMap<String, f64>,
    pub coalesced_blocks: u64,
    pub prefetch_bytes: Counts,
    pub tiers: Vec<Tier>,
    pub upstreams: Vec<UpstreamStats>,
    /// The configured shared cache, or the other run whose disk tier this one uses. It is `failing` while it is left alone.
    pub shared_cache: Option<UpstreamStats>,
    /// Empty for a caller who may not see names.
    pub busiest_prefixes: Vec<Prefix>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Point>,
}

/// What clients received and asked for, less what went to the upstream. Negative while prefetching is ahead.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub bytes: i64,
    pub requests: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Incident {
    pub cause: String,
    pub seconds_ago: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Tier {
    pub name: String,
    pub bytes: u64,
    pub capacity_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct UpstreamStats {
    pub name: String,
    pub store: String,
    /// `idle` until the first answer, then `healthy`, `degraded` for a minute after an error, or `failing`.
    pub health: String,
    pub last_error: Option<Incident>,
    pub requests: u64,
    pub errors: u64,
    pub bytes: u64,
    pub mean_seconds: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Prefix {
    pub prefix: String,
    pub bytes: u64,
}
