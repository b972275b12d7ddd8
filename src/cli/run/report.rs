//! The few lines with which a run ends, and the file of `--report`.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde_json::Value;

use super::advice;
use crate::cli::output::{counted, seconds};
use crate::cli::stats::{money, saved};
use crate::server::Refusals;
use crate::server::admin::{Stats, Status};

/// For the clients that no variable can lead to the proxy safely. docs/jobs.md has the same lines.
const LINES_FOR_CLIENTS: [(&str, &str); 7] = [
    ("DuckDB", r#"duckdb.sql(os.environ["NEARSIDE_DUCKDB_SECRET"])"#),
    (
        "pyarrow",
        r#"S3FileSystem(endpoint_override=os.environ["NEARSIDE_ENDPOINT_URL"])"#,
    ),
    (
        "Iceberg",
        r#"load_catalog(**options | {"s3.endpoint": os.environ["NEARSIDE_ENDPOINT_URL"]})"#,
    ),
    ("DataFusion", "AmazonS3(bucket, allow_http=True)"),
    (
        "Spark",
        r#"--conf spark.hadoop.fs.s3a.endpoint="$NEARSIDE_ENDPOINT_URL" --conf spark.hadoop.fs.s3a.path.style.access=true"#,
    ),
    (
        "rclone",
        r#"--s3-endpoint "$NEARSIDE_ENDPOINT_URL" --s3-force-path-style"#,
    ),
    ("GDAL before 3.11, to go direct", "env -u AWS_S3_ENDPOINT COMMAND"),
];
const NO_TRAFFIC_FROM_PYTHON: [&str; 2] = [
    "nearside: the clients sent nothing through the proxy.",
    "  If they did read S3, they went direct: give them the proxy's storage_options(), or pass environment=True.",
];
/// A URL is presigned without a request, so the proxy cannot know whether the job made one.
const PRESIGNED: &str = "  URLs that the command presigned, if any, no longer work: presign outside nearside run";

/// Polars and others follow the variable that `run` sets, whatever endpoint their code names.
const NOT_THE_JOBS_STORE: &str =
    "    If the command's code names another store, give that to nearside run with --endpoint.";

/// How the command ended.
pub struct Outcome {
    pub has_succeeded: bool,
    pub duration: Duration,
    pub refusals: Option<Refusals>,
    /// The command only kept the proxy up for `nearside.Proxy`, whose clients run in another process.
    pub is_for_python: bool,
}

pub fn lines(status: &Status, outcome: Outcome) -> Vec<String> {
    let stats = status.stats(false, false);
    let has_traffic = stats.requests > 0 || stats.warmed.objects > 0;
    let mut lines = if has_traffic {
        traffic(&stats)
    } else if outcome.is_for_python {
        NO_TRAFFIC_FROM_PYTHON.map(str::to_owned).to_vec()
    } else {
        no_traffic()
    };
    lines.push(PRESIGNED.into());
    if let Some(Refusals { count, message }) = outcome.refusals {
        lines.push(format!("  refused {}. {message}", counted(count, "request")));
    } else if let Some(last) = &stats.last_failure {
        let failed = counted(stats.failed_requests, "request");
        lines.push(format!("  {failed} failed; the last time, {}", last.cause));
    }
    // What a failed job waited for says little about the job as it should have run.
    if outcome.has_succeeded {
        lines.extend(advice::at_the_end(&status.explain(), outcome.duration));
    }
    lines
}

/// Fails now for a path that cannot be written, and not after a long job. An earlier report stays until [`write`].
pub fn check_file(path: &Path) -> Result<()> {
    let opened = File::options().append(true).create(true).open(path);
    opened.map(drop).with_context(|| cannot_write(path))
}

pub fn write(path: &Path, status: &Status) -> Result<()> {
    let mut report = serde_json::Map::new();
    for part in [
        serde_json::to_value(status.stats(true, false))?,
        serde_json::to_value(status.explain())?,
    ] {
        if let Value::Object(fields) = part {
            report.extend(fields);
        }
    }
    fs::write(path, serde_json::to_string_pretty(&report)? + "\n").with_context(|| cannot_write(path))
}

fn cannot_write(path: &Path) -> String {
    format!("--report: cannot write {}", path.display())
}

fn no_traffic() -> Vec<String> {
    let mut lines = vec![
        "nearside: the command sent nothing through the proxy.".into(),
        "  If it did read S3, it went direct: it names an endpoint of its own, or its client needs one of these lines."
            .into(),
    ];
    lines.extend(LINES_FOR_CLIENTS.map(|(client, line)| format!("    {client}: {line}")));
    lines.push("  A container has another loopback, and sudo drops the variables.".into());
    lines
}

fn traffic(stats: &Stats) -> Vec<String> {
    let mut figures = Vec::new();
    if stats.warmed.objects > 0 {
        let objects = counted(stats.warmed.objects, "object");
        figures.push(format!("warmed {objects} ({})", ByteSize(stats.warmed.bytes)));
    }
    if stats.requests > 0 {
        figures.extend([
            counted(stats.requests, "request"),
            format!("{} read", ByteSize(stats.served_bytes.values().sum())),
            format!("{} waited for the store", seconds(stats.waited_seconds)),
        ]);
    }
    let mut lines = vec![format!("nearside: {}", figures.join(", "))];
    if [stats.saved.bytes, stats.saved.gets, stats.saved.lists] != [0; 3] {
        lines.push(format!("  saved {}: {}", saved(&stats.saved), money(&stats.saved)));
        lines.extend(stats.saved.reason.iter().map(|reason| format!("    {reason}")));
    }
    for each in stats.upstreams.iter().filter(|each| each.health == "failing") {
        if let Some(last) = &each.last_error {
            lines.push(format!("  {} is failing: {}", each.store, last.cause));
            lines.push(NOT_THE_JOBS_STORE.into());
        }
    }
    lines
}
