//! The metrics as people read them: totals since the start, and rates over the last minutes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::proto::Metric;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::metrics::{COMMIT, Metrics, VERSION};

pub const SAMPLE_PERIOD: Duration = Duration::from_secs(2);
/// Five minutes.
const SAMPLES_KEPT: usize = 151;
/// An upstream's health is that of the last minute.
const SAMPLES_FOR_HEALTH: usize = 30;

type Counts = BTreeMap<String, u64>;

/// What `GET /api/stats` answers.
#[derive(Serialize, Deserialize)]
pub struct Stats {
    pub version: String,
    pub commit: String,
    pub uptime_seconds: u64,
    pub draining: bool,
    pub connections: u64,
    pub requests: u64,
    /// Object reads by `X-Cache`, in lower case.
    pub reads: Counts,
    pub served_bytes: Counts,
    /// The share of `served_bytes` that came from memory or disk.
    pub hit_ratio: Option<f64>,
    pub estimated_hit_ratio: BTreeMap<String, f64>,
    pub coalesced_blocks: u64,
    pub prefetch_bytes: Counts,
    pub tiers: Vec<Tier>,
    pub upstreams: Vec<UpstreamStats>,
    pub busiest_prefixes: Vec<Prefix>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Point>,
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
    /// `idle`, `healthy`, `degraded` or `failing`.
    pub health: String,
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

/// What happened between two samples.
#[derive(Serialize, Deserialize)]
pub struct Point {
    seconds_ago: f64,
    hit_ratio: Option<f64>,
    bytes_per_second: BTreeMap<String, f64>,
    requests_per_second: f64,
    read_p50_seconds: Option<f64>,
    read_p99_seconds: Option<f64>,
}

/// The counters at one moment.
struct Sample {
    taken: Instant,
    requests: u64,
    served_bytes: Counts,
    upstream_requests: Counts,
    upstream_errors: Counts,
    /// Upper bounds in seconds, each with the number of reads within it.
    read_latency: Vec<(f64, u64)>,
    reads: u64,
}

pub struct Recorder {
    started: Instant,
    upstreams: Vec<String>,
    samples: Mutex<VecDeque<Sample>>,
}

impl Recorder {
    pub fn new(upstreams: Vec<String>) -> Self {
        Self {
            started: Instant::now(),
            upstreams,
            samples: Mutex::default(),
        }
    }

    pub fn sample(&self, metrics: &Metrics) {
        let sample = Sample::of(metrics);
        let mut samples = self.samples.lock();
        if samples.len() == SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back(sample);
    }

    pub fn stats(&self, metrics: &Metrics, busiest_prefixes: Vec<(String, u64)>, draining: bool) -> Stats {
        let now = Sample::of(metrics);
        let reads = series(&metrics.requests).filter(is_read);
        Stats {
            version: VERSION.into(),
            commit: COMMIT.into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            draining,
            connections: metrics.connections.get().try_into().unwrap_or_default(),
            requests: now.requests,
            reads: sum_by("cache", reads),
            hit_ratio: hit_ratio(&now.served_bytes),
            estimated_hit_ratio: gauges(&metrics.estimated_hit_ratio, "size"),
            coalesced_blocks: metrics.coalesced.get(),
            prefetch_bytes: sum_by("outcome", series(&metrics.prefetch_bytes)),
            tiers: tiers(metrics),
            upstreams: self.upstreams(metrics, &now),
            busiest_prefixes: busiest_prefixes
                .into_iter()
                .map(|(prefix, bytes)| Prefix { prefix, bytes })
                .collect(),
            served_bytes: now.served_bytes,
            history: Vec::new(),
        }
    }

    /// Oldest first.
    pub fn history(&self) -> Vec<Point> {
        let samples = self.samples.lock();
        samples
            .iter()
            .zip(samples.iter().skip(1))
            .map(|(earlier, later)| later.since(earlier))
            .collect()
    }

    fn upstreams(&self, metrics: &Metrics, now: &Sample) -> Vec<UpstreamStats> {
        let bytes = sum_by("upstream", series(&metrics.upstream_bytes));
        let latencies: Vec<Metric> = series(&metrics.upstream_duration).collect();
        let samples = self.samples.lock();
        let earlier = samples
            .get(samples.len().saturating_sub(SAMPLES_FOR_HEALTH))
            .unwrap_or(now);
        let describe = |name: &String| {
            let (requests, errors) = (count(&now.upstream_requests, name), count(&now.upstream_errors, name));
            let recent_requests = requests.saturating_sub(count(&earlier.upstream_requests, name));
            let recent_errors = errors.saturating_sub(count(&earlier.upstream_errors, name));
            let latency = latencies
                .iter()
                .find(|each| label(each, "upstream") == name)
                .map(Metric::get_histogram);
            UpstreamStats {
                name: name.clone(),
                health: health(ratio(recent_errors as f64, recent_requests)).into(),
                requests,
                errors,
                bytes: count(&bytes, name),
                mean_seconds: latency.and_then(|all| ratio(all.get_sample_sum(), all.get_sample_count())),
            }
        };
        self.upstreams.iter().map(describe).collect()
    }
}

impl Sample {
    fn of(metrics: &Metrics) -> Self {
        let (mut read_latency, mut reads) = (Vec::new(), 0);
        for each in series(&metrics.request_duration).filter(is_read) {
            let histogram = each.get_histogram();
            reads += histogram.get_sample_count();
            read_latency.resize(histogram.get_bucket().len(), (0.0, 0));
            for ((bound, within), bucket) in read_latency.iter_mut().zip(histogram.get_bucket()) {
                (*bound, *within) = (bucket.upper_bound(), *within + bucket.cumulative_count());
            }
        }
        let has_failed = |each: &Metric| label(each, "status") == "error" || label(each, "status").starts_with('5');
        Self {
            taken: Instant::now(),
            requests: sum_by("operation", series(&metrics.requests)).values().sum(),
            served_bytes: sum_by("source", series(&metrics.served_bytes)),
            upstream_requests: sum_by("upstream", series(&metrics.upstream_requests)),
            upstream_errors: sum_by("upstream", series(&metrics.upstream_requests).filter(has_failed)),
            read_latency,
            reads,
        }
    }

    fn since(&self, earlier: &Self) -> Point {
        let seconds = (self.taken - earlier.taken).as_secs_f64().max(0.001);
        let grown = |(source, bytes): (&String, &u64)| {
            (
                source.clone(),
                bytes.saturating_sub(count(&earlier.served_bytes, source)),
            )
        };
        let served: Counts = self.served_bytes.iter().map(grown).collect();
        let before = earlier
            .read_latency
            .iter()
            .map(|(_, within)| *within)
            .chain(std::iter::repeat(0));
        let latency = self.read_latency.iter().zip(before);
        let latency: Vec<_> = latency
            .map(|((bound, within), before)| (*bound, within.saturating_sub(before)))
            .collect();
        let reads = self.reads.saturating_sub(earlier.reads);
        Point {
            seconds_ago: self.taken.elapsed().as_secs_f64(),
            hit_ratio: hit_ratio(&served),
            bytes_per_second: served
                .into_iter()
                .map(|(source, bytes)| (source, bytes as f64 / seconds))
                .collect(),
            requests_per_second: self.requests.saturating_sub(earlier.requests) as f64 / seconds,
            read_p50_seconds: quantile(0.5, &latency, reads),
            read_p99_seconds: quantile(0.99, &latency, reads),
        }
    }
}

/// Interpolates within a bucket, as Prometheus does.
fn quantile(share: f64, buckets: &[(f64, u64)], total: u64) -> Option<f64> {
    let rank = (total > 0).then_some(share * total as f64)?;
    let (mut lower, mut below) = (0.0, 0.0);
    for (upper, within) in buckets.iter().map(|(upper, within)| (*upper, *within as f64)) {
        if within >= rank {
            return Some(lower + (upper - lower) * (rank - below) / (within - below));
        }
        (lower, below) = (upper, within);
    }
    Some(lower)
}

fn health(error_ratio: Option<f64>) -> &'static str {
    match error_ratio {
        None => "idle",
        Some(..0.01) => "healthy",
        Some(..0.5) => "degraded",
        Some(_) => "failing",
    }
}

fn tiers(metrics: &Metrics) -> Vec<Tier> {
    let (bytes, capacities) = (
        gauges(&metrics.cache_bytes, "tier"),
        gauges(&metrics.cache_capacity_bytes, "tier"),
    );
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

fn hit_ratio(served: &Counts) -> Option<f64> {
    ratio(
        (count(served, "memory") + count(served, "disk")) as f64,
        served.values().sum(),
    )
}

fn ratio(part: f64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part / whole as f64)
}

fn is_read(series: &Metric) -> bool {
    matches!(label(series, "operation"), "GetObject" | "HeadObject")
}

fn count(counts: &Counts, name: &str) -> u64 {
    counts.get(name).copied().unwrap_or_default()
}

fn series(metric: &dyn Collector) -> impl Iterator<Item = Metric> + use<> {
    metric.collect().into_iter().flat_map(|mut family| family.take_metric())
}

fn label<'a>(series: &'a Metric, name: &str) -> &'a str {
    series
        .get_label()
        .iter()
        .find(|pair| pair.name() == name)
        .map_or("", |pair| pair.value())
}

fn sum_by(name: &str, counters: impl Iterator<Item = Metric>) -> Counts {
    let mut sums = Counts::new();
    for counter in counters.filter(|counter| !label(counter, name).is_empty()) {
        *sums.entry(label(&counter, name).into()).or_default() += counter.get_counter().get_value() as u64;
    }
    sums
}

fn gauges(metric: &dyn Collector, name: &str) -> BTreeMap<String, f64> {
    let values = series(metric).map(|gauge| (label(&gauge, name).into(), gauge.get_gauge().get_value()));
    values.filter(|(_, value)| value.is_finite()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn step(recorder: &Recorder, metrics: &Metrics) {
        tokio::time::advance(SAMPLE_PERIOD).await;
        recorder.sample(metrics);
    }

    #[tokio::test(start_paused = true)]
    async fn a_point_shows_its_own_interval_and_history_is_bounded() {
        let (metrics, recorder) = (Metrics::new().unwrap(), Recorder::new(Vec::new()));
        let serve = |source, bytes, seconds| {
            metrics.served_bytes.with_label_values(&[source]).inc_by(bytes);
            metrics
                .request_duration
                .with_label_values(&["GetObject", "hit"])
                .observe(seconds);
        };
        serve("upstream", 600, 3.0);
        step(&recorder, &metrics).await;
        serve("memory", 300, 0.002);
        serve("upstream", 100, 0.07);
        step(&recorder, &metrics).await;
        let point = recorder.history().remove(0);
        assert_eq!((point.hit_ratio, point.bytes_per_second["memory"]), (Some(0.75), 150.0));
        assert_eq!(point.read_p50_seconds, Some(0.0025));
        assert!((0.05..0.1).contains(&point.read_p99_seconds.unwrap()));
        assert_eq!(recorder.stats(&metrics, Vec::new(), false).hit_ratio, Some(0.3));
        for _ in 0..2 * SAMPLES_KEPT {
            step(&recorder, &metrics).await;
        }
        assert_eq!(recorder.history().len(), SAMPLES_KEPT - 1);
        assert!(
            recorder
                .history()
                .iter()
                .all(|point| point.hit_ratio.or(point.read_p50_seconds).is_none())
        );
    }

    #[tokio::test(start_paused = true)]
    async fn health_forgets_old_errors() {
        let (metrics, recorder) = (Metrics::new().unwrap(), Recorder::new(vec!["aws".into()]));
        let health_after = |status, requests| {
            metrics
                .upstream_requests
                .with_label_values(&["aws", "GetObject", status])
                .inc_by(requests);
            recorder.stats(&metrics, Vec::new(), false).upstreams.remove(0).health
        };
        step(&recorder, &metrics).await;
        assert_eq!([health_after("200", 0), health_after("error", 5)], ["idle", "failing"]);
        assert_eq!(health_after("200", 20), "degraded");
        for _ in 0..SAMPLES_FOR_HEALTH {
            step(&recorder, &metrics).await;
        }
        assert_eq!(health_after("404", 1), "healthy");
    }
}
