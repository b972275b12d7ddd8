//! The settings that a run has unless it is given others.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};

use super::environment;
use crate::config::{Flag, Sources};

/// A disk tier has one owner, so runs at the same time each take one. Any more have memory alone.
const DISK_TIERS: usize = 4;
const TRACES_KEPT: usize = 256;
const ORIGIN: &str = "nearside run";

/// Gives the lock on the disk tier that it chose.
pub async fn add(sources: &mut Sources, command: &[OsString]) -> Option<File> {
    let mut set = |setting, value: &str| sources.defaults.push(Flag::new(ORIGIN, setting, value));
    set("server.listen", "127.0.0.1:0");
    set("server.admin_listen", "127.0.0.1:0");
    set("upstreams.default.url", "s3://");
    let endpoint = environment::store_endpoint().await;
    if let Some(endpoint) = &endpoint {
        set("upstreams.default.endpoint", endpoint);
    }

    let home = etcetera::choose_base_strategy().ok()?.cache_dir().join("nearside");
    let traces = home.join("traces");
    DirBuilder::new().recursive(true).mode(0o700).create(&traces).ok()?;
    remove_oldest(&traces);
    set("prefetch.trace", traces.join(trace_name(endpoint, command)).to_str()?);
    let (disk, lock) = (0..DISK_TIERS).find_map(|number| claim(&home, number))?;
    set("cache.disk_path", disk.to_str()?);
    Some(lock)
}

fn claim(home: &Path, number: usize) -> Option<(PathBuf, File)> {
    let lock = File::create(home.join(format!("disk-{number}.lock"))).ok()?;
    lock.try_lock().ok()?;
    Some((home.join(format!("disk-{number}")), lock))
}

/// The same command, in the same directory and against the same store, is the same job.
fn trace_name(endpoint: Option<String>, command: &[OsString]) -> String {
    let mut digest = Sha256::new_with_prefix(endpoint.unwrap_or_default());
    let directory = std::env::current_dir().unwrap_or_default().into_os_string();
    for part in std::iter::once(&directory).chain(command) {
        digest.update([0]);
        digest.update(part.as_bytes());
    }
    format!("{}.trace", hex::encode(&digest.finalize()[..12]))
}

fn remove_oldest(traces: &Path) {
    let entries = fs::read_dir(traces).into_iter().flatten().flatten();
    let dated = entries.filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())));
    let mut files: Vec<_> = dated
        .filter(|(_, path)| path.extension() == Some("trace".as_ref()))
        .collect();
    files.sort();
    for (_, path) in files.iter().rev().skip(TRACES_KEPT) {
        let _ = fs::remove_file(path);
    }
}
