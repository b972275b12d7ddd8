//! The few lines with which a run ends.

use bytesize::ByteSize;

use crate::cli::explain::as_toml;
use crate::cli::output::{counted, seconds};
use crate::cli::stats::saved;
use crate::server::admin::Status;

pub fn lines(status: &Status) -> Vec<String> {
    let stats = status.stats(false, false);
    if stats.requests == 0 {
        return vec![
            "nearside: the command sent nothing through the proxy.".into(),
            "  If it did read S3, it names an endpoint of its own, or ignores AWS_ENDPOINT_URL_S3: give it that value."
                .into(),
            "  A container has another loopback, and sudo drops the variables.".into(),
        ];
    }
    let served = ByteSize(stats.served_bytes.values().sum());
    let mut lines = vec![
        format!(
            "nearside: {}, {served} read, {} waited for the store",
            counted(stats.requests, "request"),
            seconds(stats.waited_seconds)
        ),
        format!("  saved {}", saved(&stats)),
    ];
    for each in stats.upstreams.iter().filter(|each| each.health == "failing") {
        lines.extend(
            each.last_error
                .as_ref()
                .map(|last| format!("  {} is failing: {}", each.store, last.cause)),
        );
    }
    if let Some(proposal) = status.explain().proposals.first() {
        lines.push("  the setting that would help most, in a file for --config:".into());
        lines.extend(as_toml(proposal).iter().map(|line| format!("    {line}")));
    }
    lines
}
