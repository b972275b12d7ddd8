//! `nearside warm`.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use http::Method;
use indicatif::{ProgressBar, ProgressStyle};

use super::output::{complain, counted, harmless, say};
use super::remote::Remote;
use crate::s3::Name;
use crate::server::admin::Progress;

const MAX_LINE: usize = 1 << 20;

pub async fn run(remote: &Remote, prefix: &Name) -> Result<()> {
    let started = Instant::now();
    let response = remote.call(Method::POST, "api/warm", Some(("prefix", prefix))).await?;
    // It draws nothing unless stderr is a terminal.
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {msg}")?;
    let bar = ProgressBar::new(0).with_style(style);
    let mut has_warned = false;
    let outcome = follow(response, |progress| {
        bar.set_length(progress.listed_bytes);
        bar.set_position(progress.loaded_bytes);
        bar.set_message(format!(
            "{} of {}",
            progress.loaded_objects,
            counted(progress.listed_objects, "object")
        ));
        if progress.listed_bytes > progress.capacity_bytes && !std::mem::replace(&mut has_warned, true) {
            let capacity = ByteSize(progress.capacity_bytes);
            let warning = format!("warning: the data exceeds the cache's {capacity}, so only a part of it will stay");
            bar.suspend(|| complain(warning));
        }
    })
    .await;
    bar.finish_and_clear();
    summarise(&outcome?, prefix, started)
}

/// Shows each report, and returns the last.
async fn follow(mut response: reqwest::Response, mut show: impl FnMut(&Progress)) -> Result<Progress> {
    const GONE: &str = "the proxy stopped before it had finished";
    let mut pending = Vec::new();
    loop {
        ensure!(pending.len() < MAX_LINE, "the answer is not a progress report");
        pending.extend(response.chunk().await.context(GONE)?.context(GONE)?);
        while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
            let line: Vec<u8> = pending.drain(..=end).collect();
            let progress: Progress = serde_json::from_slice(&line).context("the answer is not a progress report")?;
            show(&progress);
            if progress.done {
                return Ok(progress);
            }
        }
    }
}

fn summarise(progress: &Progress, prefix: &Name, started: Instant) -> Result<()> {
    let url = format!("s3://{}", harmless(prefix.as_str()));
    let seconds = started.elapsed().as_secs_f64();
    if progress.listed_objects > 0 || progress.listing_error.is_none() {
        let objects = counted(progress.loaded_objects, "object");
        let size = ByteSize(progress.loaded_bytes);
        say(format!("warmed {objects} ({size}) under {url} in {seconds:.1} s"));
    }
    progress
        .failures
        .iter()
        .for_each(|failure| complain(format!("failed: {}", harmless(failure))));
    if let Some(error) = &progress.listing_error {
        bail!("cannot list {url}: {}", harmless(error));
    }
    if progress.listed_objects == 0 {
        complain(format!("warning: no object's name starts with {url}"));
    }
    ensure!(
        progress.failed_objects == 0,
        "{} could not be loaded",
        counted(progress.failed_objects, "object")
    );
    Ok(())
}
