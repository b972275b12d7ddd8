//! `nearside cache`: shows and clears what `run` keeps on disk.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde::Serialize;
use tracing::level_filters::LevelFilter;

use super::output::{complain, counted, harmless, say};
use super::{home, logs};
use crate::cache::{Contents, DiskTier};
use crate::config::{Disk, Flag, Sources};
use crate::s3::Name;
use crate::server::Visitor;

const PREFIXES_SHOWN: usize = 15;

/// What `--json` prints.
#[derive(Serialize)]
struct Summary {
    /// The folder that holds the disk tier, or the first of `disk_paths` if the settings name them.
    path: PathBuf,
    disk_paths: Vec<PathBuf>,
    bytes: u64,
    capacity_bytes: u64,
    traces: u64,
    #[serde(flatten)]
    contents: Contents,
}

pub async fn show(sources: Sources, json: bool) -> Result<()> {
    let (disk, bytes) = find(sources)?;
    let mut contents = Contents::default();
    if bytes > 0 {
        // Where the cache is and how full needs no help from a run, so those are shown in any case.
        match look(&disk).await {
            Ok(found) => contents = found,
            Err(error) => complain(harmless(&format!(
                "warning: cannot tell what is in the cache: {error:#}"
            ))),
        }
    }
    let first = disk.paths.first().cloned().unwrap_or_default();
    let summary = Summary {
        path: home::cache().filter(|home| first.starts_with(home)).unwrap_or(first),
        disk_paths: disk.paths,
        bytes,
        capacity_bytes: disk.capacity,
        traces: home::cache().map_or(0, |home| home::trace_files(&home).count() as u64),
        contents,
    };
    if json {
        say(serde_json::to_string_pretty(&summary)?);
    } else {
        lines(&summary).iter().for_each(|line| say(harmless(line)));
    }
    Ok(())
}

pub async fn clear(sources: Sources, prefix: Option<Name>) -> Result<()> {
    // The traces belong with the cache that runs use unless they are told otherwise.
    let is_usual_cache = sources.file.is_none() && sources.flags.is_empty();
    let (disk, before) = find(sources)?;
    if before > 0 {
        let visitor = Visitor::enter(&disk).await?;
        let cleared = visitor.clear(prefix.as_ref().map_or("", Name::as_str)).await;
        visitor.leave().await;
        cleared.context("cannot clear the cache")?;
    }
    if prefix.is_none() && is_usual_cache {
        remove_traces()?;
    }
    let after = DiskTier::measure(&disk)?;
    let freed = ByteSize(before.saturating_sub(after));
    say(match prefix {
        None => format!("cleared the cache: {freed} freed"),
        Some(prefix) => format!(
            "cleared s3://{}: {freed} freed; any space that it shared with other data will be reused",
            harmless(prefix.as_str())
        ),
    });
    Ok(())
}

/// The disk tier that a run would use, and the bytes that it takes.
fn find(mut sources: Sources) -> Result<(Disk, u64)> {
    home::use_settings_file(&mut sources);
    // No store is asked, but the settings are not valid without one.
    sources
        .defaults
        .push(Flag::new(home::ORIGIN, "upstreams.default.url", "s3://"));
    sources
        .defaults
        .extend(home::cache().and_then(|home| home::default_disk_path(&home)));
    let (config, _) = sources.load()?;
    logs::start(config.log.format, LevelFilter::WARN);
    let missing = "runs have no disk tier: there is no home directory, or cache.disk_path is an empty list";
    let disk = config.cache.disk.context(missing)?;
    let bytes = DiskTier::measure(&disk).context("cannot measure the cache")?;
    Ok((Visitor::as_last_opened(&disk, bytes), bytes))
}

async fn look(disk: &Disk) -> Result<Contents> {
    let visitor = Visitor::enter(disk).await?;
    let contents = visitor.contents().await;
    visitor.leave().await;
    contents
}

/// Traces hold the names of what was read, and would fetch it all again at a job's next start.
fn remove_traces() -> Result<()> {
    for path in home::cache().iter().flat_map(|home| home::trace_files(home)) {
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => outcome.with_context(|| format!("cannot remove {}", path.display()))?,
        }
    }
    Ok(())
}

fn lines(summary: &Summary) -> Vec<String> {
    let Contents {
        prefixes,
        small_object_bytes,
    } = &summary.contents;
    let mut lines = vec![format!(
        "{}: {} of {}, and {}",
        summary.path.display(),
        ByteSize(summary.bytes),
        ByteSize(summary.capacity_bytes),
        counted(summary.traces, "trace")
    )];
    let row = |bytes: u64, what: &str| format!("{:>11}  {what}", ByteSize(bytes).to_string());
    let mut rest = summary.bytes.saturating_sub(*small_object_bytes);
    for each in prefixes.iter().take(PREFIXES_SHOWN) {
        rest = rest.saturating_sub(each.bytes);
        let objects = counted(each.objects, "object");
        lines.push(row(each.bytes, &format!("s3://{} ({objects})", each.prefix)));
    }
    if *small_object_bytes > 0 {
        lines.push(row(
            *small_object_bytes,
            "objects of up to 16 KiB, and the headers of all",
        ));
    }
    if rest > summary.bytes / 100 {
        lines.push(row(rest, "other objects, and space that new data will take first"));
    }
    lines
}
