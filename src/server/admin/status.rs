//! Gathers what the proxy has done and how it is doing, for `stats`, `explain`, `run` and the status page.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use prometheus::proto::Metric;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::counters::{count, gauges, is_read, label, ratio, series, sum_by};
use super::explain::{Explanation, explain};
use super::history::{History, SAMPLE_PERIOD, hit_ratio};
use super::stats::{Incident, Prefix, Saved, Stats, Tier, UpstreamStats};
use crate::config::Config;
use crate::metrics::{COMMIT, Metrics, VERSION};
use crate::proxy::Proxy;
use crate::server::usage::{Ledger, Usage, is_failure};
use crate::upstream::{Health, HealthStatus, Upstream};

const PREFIXES_SHOWN: usize = 20;
/// A store that works again counts as degraded for this long after its last error.
const DEGRADED_SECONDS: u64 = 60;

pub struct Sources {
    /// The settings as they were at the start.
    pub config: Config,
    pub address: SocketAddr,
    pub proxy: Arc<Proxy>,
    pub upstreams: Vec<Arc<dyn Upstream>>,
    pub metrics: Arc<Metrics>,
    pub ledger: Arc<Ledger>,
    pub draining: CancellationToken,
}

pub struct Status {
    sources: Sources,
    started: Instant,
    history: History,
}

impl Status {
    pub fn new(sources: Sources) -> Self {
        Self {
            sources,
            started: Instant::now(),
            history: History::default(),
        }
    }

    pub async fn keep_sampling(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(SAMPLE_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.history.sample(self.metrics());
        }
    }

    pub fn metrics(&self) -> &Metrics {
        &self.sources.metrics
    }

    pub fn is_draining(&self) -> bool {
        self.sources.draining.is_cancelled()
    }

    /// The URL at which a client on this machine reaches the proxy.
    pub fn endpoint(&self) -> String {
        let mut address = self.sources.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let scheme = if self.sources.config.server.tls.is_some() {
            "https"
        } else {
            "http"
        };
        format!("{scheme}://{address}")
    }

    pub fn explain(&self) -> Explanation {
        let Sources {
            config, proxy, ledger, ..
        } = &self.sources;
        explain(&self.stats(false, false), &ledger.by_directory(), config, proxy)
    }

    pub fn stats(&self, with_names: bool, with_history: bool) -> Stats {
        let Sources {
            proxy, ledger, metrics, ..
        } = &self.sources;
        proxy.update_gauges();
        let directories = ledger.by_directory();
        let total = Usage::sum(directories.values());
        let received = total.object_bytes + total.other_bytes;
        let upstreams = self.upstreams();
        let fetched: u64 = upstreams.iter().map(|each| each.bytes).sum();
        let asked: u64 = upstreams.iter().map(|each| each.requests).sum();
        let has_failed = |each: &Metric| label(each, "status").parse().is_ok_and(is_failure);
        let requests = || series(&metrics.requests);
        let failed = requests().filter(has_failed).chain(series(&metrics.broken_responses));
        Stats {
            version: VERSION.into(),
            commit: COMMIT.into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            draining: self.is_draining(),
            endpoint: self.endpoint(),
            connections: metrics.connections.get().try_into().unwrap_or_default(),
            requests: sum_by("operation", requests()).values().sum(),
            failed_requests: sum_by("cache", failed).values().sum(),
            last_failure: ledger.last_failure().map(|last| incident(last.cause, last.time)),
            reads: sum_by("cache", requests().filter(|each| is_read(each) && !has_failed(each))),
            served_bytes: sum_by("source", series(&metrics.served_bytes)),
            saved: Saved {
                bytes: received.cast_signed() - fetched.cast_signed(),
                requests: total.requests.cast_signed() - asked.cast_signed(),
            },
            waited_seconds: total.total_wait().elapsed,
            hit_ratio: hit_ratio(received, fetched),
            estimated_hit_ratio: gauges(&metrics.estimated_hit_ratio, "size"),
            coalesced_blocks: metrics.coalesced.get(),
            prefetch_bytes: sum_by("outcome", series(&metrics.prefetch_bytes)),
            tiers: tiers(metrics),
            upstreams,
            shared_cache: self.shared_cache(),
            busiest_prefixes: if with_names { busiest(directories) } else { Vec::new() },
            history: if with_history {
                self.history.points()
            } else {
                Vec::new()
            },
        }
    }

    fn upstreams(&self) -> Vec<UpstreamStats> {
        let metrics = self.metrics();
        let requests = sum_by("upstream", series(&metrics.upstream_requests));
        let bytes = sum_by("upstream", series(&metrics.upstream_bytes));
        let mut all = Vec::new();
        for (settings, upstream) in self.sources.config.upstreams.iter().zip(&self.sources.upstreams) {
            let report = upstream.health().map(Health::report).unwrap_or_default();
            let last_error = report.last_error.map(|last| incident(last.cause, last.time));
            let is_recent = last_error
                .as_ref()
                .is_some_and(|last| last.seconds_ago < DEGRADED_SECONDS);
            let health = match report.status {
                HealthStatus::Unknown => "idle",
                HealthStatus::Working if is_recent => "degraded",
                HealthStatus::Working => "healthy",
                HealthStatus::Failing | HealthStatus::CredentialsRefused => "failing",
            };
            let latency = metrics.upstream_duration.with_label_values(&[&settings.name]);
            all.push(UpstreamStats {
                name: settings.name.clone(),
                store: settings.describe(),
                health: health.into(),
                last_error,
                requests: count(&requests, &settings.name),
                errors: report.errors,
                bytes: count(&bytes, &settings.name),
                mean_seconds: ratio(latency.get_sample_sum(), latency.get_sample_count()),
            });
        }
        all
    }

    fn shared_cache(&self) -> Option<UpstreamStats> {
        let report = self.sources.proxy.shared_cache_report()?;
        let outcomes = sum_by("outcome", series(&self.metrics().shared_cache_requests));
        let sum = |names: &[&str]| names.iter().map(|name| count(&outcomes, name)).sum::<u64>();
        let errors = sum(&["declined", "differs", "slow", "failed"]);
        let requests = errors + sum(&["used", "own", "outdated"]);
        let last_error = report.last_error.map(|(cause, time)| incident(cause, time));
        let health = match &last_error {
            _ if report.is_left_alone => "failing",
            Some(last) if last.seconds_ago < DEGRADED_SECONDS => "degraded",
            _ if requests == 0 => "idle",
            _ => "healthy",
        };
        let configured = self.sources.config.shared_cache.as_ref();
        let url = configured.and_then(|settings| settings.endpoint.as_ref());
        Some(UpstreamStats {
            name: "shared cache".into(),
            store: url.map_or("the disk tier of this user's runs".into(), ToString::to_string),
            health: health.into(),
            last_error,
            requests,
            errors,
            bytes: self.metrics().shared_cache_bytes.get(),
            mean_seconds: None,
        })
    }
}

fn incident(cause: String, time: SystemTime) -> Incident {
    Incident {
        cause,
        seconds_ago: time.elapsed().unwrap_or_default().as_secs(),
    }
}

fn busiest(directories: BTreeMap<String, Usage>) -> Vec<Prefix> {
    let mut prefixes = Vec::new();
    for (prefix, usage) in directories {
        if usage.object_bytes > 0 {
            let bytes = usage.object_bytes;
            prefixes.push(Prefix { prefix, bytes });
        }
    }
    prefixes.sort_by_key(|each| std::cmp::Reverse(each.bytes));
    prefixes.truncate(PREFIXES_SHOWN);
    prefixes
}

fn tiers(metrics: &Metrics) -> Vec<Tier> {
    let bytes = gauges(&metrics.cache_bytes, "tier");
    let capacities = gauges(&metrics.cache_capacity_bytes, "tier");
    let tier = |name: &str| {
        let capacity_bytes = *capacities.get(name).filter(|capacity| **capacity > 0.0)? as u64;
        Some(Tier {
            name: name.into(),
            bytes: bytes.get(name).map_or(0, |bytes| *bytes as u64),
            capacity_bytes,
        })
    };
    ["memory", "disk"].into_iter().filter_map(tier).collect()
}
