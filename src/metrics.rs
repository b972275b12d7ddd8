//! Every Prometheus metric. No label takes its value from a client.

use prometheus::core::Collector;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, Result,
};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const COMMIT: &str = match option_env!("NEARSIDE_COMMIT") {
    Some(commit) => commit,
    None => "unknown",
};

/// From a memory hit to a timeout, in seconds.
const LATENCY_BUCKETS: &[f64] = &[
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0,
];

/// `with_label_values` hashes and locks, so code on the hit path resolves its handles once.
pub struct Metrics {
    pub registry: Registry,

    pub requests: IntCounterVec,
    pub request_duration: HistogramVec,
    pub connections: IntGauge,
    pub broken_responses: IntCounterVec,
    pub wait_seconds: CounterVec,

    pub key_requests: IntCounterVec,
    pub key_sent_bytes: IntCounterVec,
    pub key_wait_seconds: CounterVec,
    pub key_upstream_requests: IntCounterVec,
    pub key_upstream_bytes: IntCounterVec,

    pub served_bytes: IntCounterVec,
    pub bypassed: IntCounterVec,
    pub coalesced: IntCounter,
    pub prefetch_bytes: IntCounterVec,

    pub shared_cache_requests: IntCounterVec,
    pub shared_cache_bytes: IntCounter,

    pub cache_bytes: IntGaugeVec,
    pub cache_capacity_bytes: IntGaugeVec,
    pub estimated_hit_ratio: GaugeVec,
    pub disk_errors: IntCounterVec,
    pub disk_dropped_bytes: IntCounter,

    pub upstream_requests: IntCounterVec,
    pub upstream_bytes: IntCounterVec,
    pub upstream_duration: HistogramVec,
    pub upstream_retries: IntCounterVec,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let add = Adder(Registry::new());
        #[cfg(target_os = "linux")]
        add.0
            .register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
        add.gauges(
            "build_info",
            "Always 1; the labels name the build.",
            &["version", "commit"],
        )?
        .with_label_values(&[VERSION, COMMIT])
        .set(1);
        Ok(Self {
            requests: add.counters(
                "requests_total",
                "Requests answered.",
                &["operation", "status", "cache"],
            )?,
            request_duration: add.latencies(
                "request_duration_seconds",
                "Time to the first byte of an answer.",
                &["operation", "cache"],
            )?,
            connections: add.add(IntGauge::with_opts(opts("connections", "Open client connections."))?)?,
            broken_responses: add.counters(
                "broken_responses_total",
                "Answers whose body failed after their head was sent.",
                &["cache"],
            )?,
            wait_seconds: add.seconds(
                "wait_seconds_total",
                "Time that clients spent waiting for the upstream, added up over requests.",
                &["cause"],
            )?,

            key_requests: add.counters("key_requests_total", "Requests served to a configured key.", &["key"])?,
            key_sent_bytes: add.counters(
                "key_sent_bytes_total",
                "Bytes of bodies sent to a configured key.",
                &["key"],
            )?,
            key_wait_seconds: add.seconds(
                "key_wait_seconds_total",
                "Time that a configured key spent waiting for the upstream.",
                &["key"],
            )?,
            key_upstream_requests: add.counters(
                "key_upstream_requests_total",
                "Requests sent to an upstream on behalf of a configured key.",
                &["key"],
            )?,
            key_upstream_bytes: add.counters(
                "key_upstream_bytes_total",
                "Bytes received from an upstream on behalf of a configured key.",
                &["key"],
            )?,

            served_bytes: add.counters(
                "served_bytes_total",
                "Bytes of object bodies sent to clients.",
                &["source"],
            )?,
            bypassed: add.counters(
                "bypassed_total",
                "Object reads that were relayed uncached.",
                &["reason"],
            )?,
            coalesced: add.counter("coalesced_total", "Blocks that a read found already on their way.")?,
            prefetch_bytes: add.counters(
                "prefetch_bytes_total",
                "Bytes that were prefetched, and those of them that were used.",
                &["outcome"],
            )?,

            shared_cache_requests: add.counters(
                "shared_cache_requests_total",
                "Requests for the shared cache, by what became of them.",
                &["outcome"],
            )?,
            shared_cache_bytes: add.counter("shared_cache_bytes_total", "Bytes received from the shared cache.")?,

            cache_bytes: add.gauges("cache_bytes", "Bytes that a tier holds.", &["tier"])?,
            cache_capacity_bytes: add.gauges("cache_capacity_bytes", "A tier's size, as configured.", &["tier"])?,
            estimated_hit_ratio: add.add(GaugeVec::new(
                opts(
                    "estimated_hit_ratio",
                    "Share of bytes that would have been hits, had the cache this size.",
                ),
                &["size"],
            )?)?,
            disk_errors: add.counters("disk_errors_total", "Faults of the disk tier.", &["kind"])?,
            disk_dropped_bytes: add.counter("disk_dropped_bytes_total", "Bytes that the disk tier could not take.")?,

            upstream_requests: add.counters(
                "upstream_requests_total",
                "Requests sent to an upstream; the status is \"error\" if there was no answer.",
                &["upstream", "operation", "status"],
            )?,
            upstream_bytes: add.counters(
                "upstream_bytes_total",
                "Bytes received from an upstream.",
                &["upstream"],
            )?,
            upstream_duration: add.latencies(
                "upstream_duration_seconds",
                "Time to the first byte of an upstream's answer.",
                &["upstream"],
            )?,
            upstream_retries: add.counters(
                "upstream_retries_total",
                "Reads sent again: a retry, a hedge, or to a replica.",
                &["upstream", "kind"],
            )?,

            registry: add.0,
        })
    }
}

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("nearside")
}

struct Adder(Registry);

impl Adder {
    fn add<M: Collector + Clone + 'static>(&self, metric: M) -> Result<M> {
        self.0.register(Box::new(metric.clone())).map(|()| metric)
    }

    fn counter(&self, name: &str, help: &str) -> Result<IntCounter> {
        self.add(IntCounter::with_opts(opts(name, help))?)
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        self.add(IntCounterVec::new(opts(name, help), labels)?)
    }

    fn seconds(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        self.add(CounterVec::new(opts(name, help), labels)?)
    }

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntGaugeVec> {
        self.add(IntGaugeVec::new(opts(name, help), labels)?)
    }

    fn latencies(&self, name: &str, help: &str, labels: &[&str]) -> Result<HistogramVec> {
        self.add(HistogramVec::new(
            HistogramOpts::from(opts(name, help)).buckets(LATENCY_BUCKETS.into()),
            labels,
        )?)
    }
}
