//! Gathers what the proxy has done and how it is doing, for `stats`, `explain`, `run` and the status page.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use parking_lot::Mutex;
use prometheus::proto::Metric;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::counters::{count, gauges, is_read, label, ratio, series, sum_by};
use super::explain::{Explanation, explain};
use super::history::{History, SAMPLE_PERIOD};
use super::proposals::RunContext;
use super::savings::{Saved, Traffic, hit_ratio};
use super::stats::{Incident, Prefix, Stats, Tier, UpstreamStats, Warmed};
use crate::config::{Access, Auth, Config, OtherKeys};
use crate::metrics::{COMMIT, Metrics, VERSION};
use crate::proxy::Proxy;
use crate::server::usage::{Ledger, Usage, is_failure};
use crate::upstream::{Health, HealthStatus, Upstream};

const PREFIXES_SHOWN: usize = 20;
/// A store that works again counts as degraded for this long after its last error.
const DEGRADED_SECONDS: u64 = 60;
/// While the status page is open, a store that has not been heard from for this long is probed.
const PROBE_AFTER: Duration = Duration::from_secs(5);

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
    client_keys: Mutex<&'static str>,
    warmed: Mutex<Warmed>,
    /// Held while probes are under way, so that many open pages send no more of them than one.
    probing: Arc<tokio::sync::Mutex<()>>,
    pub run: OnceLock<RunContext>,
    /// See [`Stats::note`].
    pub note: OnceLock<String>,
}

impl Status {
    pub fn new(sources: Sources) -> Self {
        Self {
            started: Instant::now(),
            history: History::default(),
            client_keys: Mutex::new(client_keys(&sources.config.auth)),
            warmed: Mutex::default(),
            probing: Arc::default(),
            run: OnceLock::new(),
            note: OnceLock::new(),
            sources,
        }
    }

    pub(super) fn reload(&self, config: &Config) {
        *self.client_keys.lock() = client_keys(&config.auth);
    }

    pub(super) fn count_warmed(&self, bytes: u64) {
        let mut warmed = self.warmed.lock();
        warmed.objects += 1;
        warmed.bytes += bytes;
    }

    /// Probes the stores that have been silent, in the background.
    pub(super) fn probe(self: &Arc<Self>) {
        let Ok(turn) = self.probing.clone().try_lock_owned() else {
            return;
        };
        let status = self.clone();
        tokio::spawn(async move {
            let is_silent = |upstream: &dyn Upstream| {
                let checked = upstream.health().and_then(|health| health.report().checked);
                checked.is_none_or(|time| time.elapsed() >= PROBE_AFTER)
            };
            let Sources { config, upstreams, .. } = &status.sources;
            let silent = upstreams
                .iter()
                .zip(&config.upstreams)
                .filter(|(each, _)| is_silent(&***each));
            join_all(silent.map(|(upstream, settings)| upstream.probe(settings))).await;
            drop(turn);
        });
    }

    pub async fn keep_sampling(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(SAMPLE_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.history.sample(self.metrics(), &self.sources.ledger);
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

    pub fn waited_seconds(&self) -> f64 {
        Usage::sum(self.sources.ledger.by_directory().values())
            .total_wait()
            .elapsed
    }

    pub fn explain(&self) -> Explanation {
        let Sources {
            config, proxy, ledger, ..
        } = &self.sources;
        explain(
            &self.stats(false, false),
            &ledger.by_directory(),
            config,
            proxy,
            self.run.get(),
        )
    }

    pub fn stats(&self, with_names: bool, with_history: bool) -> Stats {
        let Sources {
            config,
            proxy,
            ledger,
            metrics,
            ..
        } = &self.sources;
        proxy.update_gauges();
        let directories = ledger.by_directory();
        let total = Usage::sum(directories.values());
        let upstreams = self.upstreams();
        let healths = self.sources.upstreams.iter().filter_map(|each| each.health());
        let error_bytes = healths.map(|health| health.report().error_bytes).sum();
        let warmed = *self.warmed.lock();
        let traffic = Traffic {
            to_clients: total.object_bytes + total.other_bytes,
            from_upstreams: u64::saturating_sub(upstreams.iter().map(|each| each.bytes).sum(), error_bytes),
            warmed: warmed.bytes,
        };
        let served_bytes = sum_by("source", series(&metrics.served_bytes));
        let prefetch_bytes = sum_by("outcome", series(&metrics.prefetch_bytes));
        // Listings are fetched too, but are no part of what was served.
        let fetched_objects = traffic.from_upstreams.saturating_sub(total.other_bytes);
        let has_failed = |each: &Metric| label(each, "status").parse().is_ok_and(is_failure);
        let requests = || series(&metrics.requests);
        let failures = ledger.failures();
        Stats {
            version: VERSION.into(),
            commit: COMMIT.into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            draining: self.is_draining(),
            endpoint: self.endpoint(),
            client_keys: self.client_keys.lock().to_string(),
            note: self.note.get().cloned(),
            connections: metrics.connections.get().try_into().unwrap_or_default(),
            requests: sum_by("operation", requests()).values().sum(),
            failed_requests: failures.as_ref().map_or(0, |all| all.count),
            last_failure: failures.map(|last| incident(last.cause, last.time)),
            reads: sum_by("cache", requests().filter(|each| is_read(each) && !has_failed(each))),
            saved: Saved::of(&traffic, metrics, &config.prices),
            warmed,
            waited_seconds: total.total_wait().elapsed,
            hit_ratio: hit_ratio(&served_bytes, fetched_objects, count(&prefetch_bytes, "used")),
            served_bytes,
            estimated_hit_ratio: gauges(&metrics.estimated_hit_ratio, "size"),
            coalesced_blocks: metrics.coalesced.get(),
            prefetch_bytes,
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
            let health = health(report.status, last_error.as_ref());
            let latency = metrics.upstream_duration.with_label_values(&[&settings.name]);
            all.push(UpstreamStats {
                name: settings.name.clone(),
                store: settings.describe(),
                health,
                checked_seconds_ago: report.checked.map(|time| time.elapsed().as_secs()),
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
        let status = match requests {
            _ if report.is_left_alone => HealthStatus::Failing,
            0 => HealthStatus::Unknown,
            _ => HealthStatus::Working,
        };
        let configured = self.sources.config.shared_cache.as_ref();
        let url = configured.and_then(|settings| settings.endpoint.as_ref());
        Some(UpstreamStats {
            name: "shared cache".into(),
            store: url.map_or("the disk tier of this user's runs".into(), ToString::to_string),
            health: health(status, last_error.as_ref()),
            checked_seconds_ago: None,
            last_error,
            requests,
            errors,
            bytes: self.metrics().shared_cache_bytes.get(),
            mean_seconds: None,
        })
    }
}

fn health(status: HealthStatus, last_error: Option<&Incident>) -> String {
    let word = match status {
        HealthStatus::Unknown => "idle",
        HealthStatus::Working if last_error.is_some_and(|last| last.seconds_ago < DEGRADED_SECONDS) => "degraded",
        HealthStatus::Working => "healthy",
        HealthStatus::Failing | HealthStatus::Refusing => "failing",
    };
    word.into()
}

fn client_keys(auth: &Auth) -> &'static str {
    match auth.anonymous {
        None if auth.is_open() && auth.other_keys == OtherKeys::Refuse => {
            "Clients keep their usual AWS credentials. Other keys, and other users of this machine, are refused."
        }
        None if auth.is_open() => "Any access key will do, but only for the user who runs this proxy.",
        None | Some(Access::None) => "Clients need one of the keys under [auth.keys] in this proxy's settings.",
        Some(_) => "Unsigned requests may do what auth.anonymous allows. More takes a key under [auth.keys].",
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
