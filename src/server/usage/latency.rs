//! How long reads took, exactly enough to print. The buckets of the Prometheus histogram are too wide for that: a read
//! of 56 ms falls into the one from 50 to 100.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Each doubling of the time has this many buckets, so a bucket's middle is within 1.1% of all that it holds.
const BUCKETS_PER_DOUBLING: f64 = 32.0;
const SHORTEST_SECONDS: f64 = 1e-6;
/// Enough for two minutes.
const BUCKETS: usize = 27 * BUCKETS_PER_DOUBLING as usize;

pub struct Latencies(Box<[AtomicU64]>);

impl Default for Latencies {
    fn default() -> Self {
        Self((0..BUCKETS).map(|_| AtomicU64::new(0)).collect())
    }
}

impl Latencies {
    pub fn record(&self, time: Duration) {
        let bucket = BUCKETS_PER_DOUBLING * (time.as_secs_f64() / SHORTEST_SECONDS).log2();
        self.0[(bucket as usize).min(BUCKETS - 1)].fetch_add(1, Relaxed);
    }

    /// The quantiles, in seconds, of what was recorded since the last call. Each is `None` if nothing was.
    pub fn take_quantiles<const N: usize>(&self, shares: [f64; N]) -> [Option<f64>; N] {
        let mut total = 0;
        let mut up_to = Vec::with_capacity(BUCKETS);
        for bucket in &self.0 {
            total += bucket.swap(0, Relaxed);
            up_to.push(total);
        }
        shares.map(|share| {
            let bucket = up_to.partition_point(|count| (*count as f64) < share * total as f64);
            (total > 0).then(|| SHORTEST_SECONDS * ((bucket as f64 + 0.5) / BUCKETS_PER_DOUBLING).exp2())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_right_to_two_digits_and_forgets_earlier_reads() {
        let latencies = Latencies::default();
        for microseconds in [[0; 10].as_slice(), &[56_000; 88], &[2_400_000; 2]].concat() {
            latencies.record(Duration::from_micros(microseconds));
        }
        let [median, tail] = latencies.take_quantiles([0.5, 0.99]).map(Option::unwrap);
        assert!((median / 0.056 - 1.0).abs() < 0.011 && (tail / 2.4 - 1.0).abs() < 0.011);
        assert_eq!(latencies.take_quantiles([0.5]), [None]);
    }
}
