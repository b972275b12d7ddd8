//! Rates over the last minutes, for the status page's charts.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::counters::{Counts, count, series, sum_by};
use super::savings::hit_ratio;
use crate::metrics::Metrics;
use crate::server::usage::Ledger;

pub const SAMPLE_PERIOD: Duration = Duration::from_secs(2);
/// Five minutes.
const SAMPLES_KEPT: usize = 151;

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
    fetched_bytes: u64,
    prefetched_and_used: u64,
    /// The median and the 99th percentile of the reads since the sample before, in seconds.
    read_times: [Option<f64>; 2],
}

#[derive(Default)]
pub struct History(Mutex<VecDeque<Sample>>);

impl History {
    pub fn sample(&self, metrics: &Metrics, ledger: &Ledger) {
        let sample = Sample::of(metrics, ledger);
        let mut samples = self.0.lock();
        if samples.len() == SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back(sample);
    }

    /// Oldest first.
    pub fn points(&self) -> Vec<Point> {
        let samples = self.0.lock();
        let pairs = samples.iter().zip(samples.iter().skip(1));
        pairs.map(|(earlier, later)| later.since(earlier)).collect()
    }
}

impl Sample {
    fn of(metrics: &Metrics, ledger: &Ledger) -> Self {
        Self {
            taken: Instant::now(),
            requests: sum_by("operation", series(&metrics.requests)).values().sum(),
            served_bytes: sum_by("source", series(&metrics.served_bytes)),
            fetched_bytes: sum_by("upstream", series(&metrics.upstream_bytes)).values().sum(),
            prefetched_and_used: count(&sum_by("outcome", series(&metrics.prefetch_bytes)), "used"),
            read_times: ledger.read_times.take_quantiles([0.5, 0.99]),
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
        Point {
            seconds_ago: self.taken.elapsed().as_secs_f64(),
            hit_ratio: hit_ratio(
                &served,
                self.fetched_bytes.saturating_sub(earlier.fetched_bytes),
                self.prefetched_and_used.saturating_sub(earlier.prefetched_and_used),
            ),
            bytes_per_second: served
                .into_iter()
                .map(|(source, bytes)| (source, bytes as f64 / seconds))
                .collect(),
            requests_per_second: self.requests.saturating_sub(earlier.requests) as f64 / seconds,
            read_p50_seconds: self.read_times[0],
            read_p99_seconds: self.read_times[1],
        }
    }
}
