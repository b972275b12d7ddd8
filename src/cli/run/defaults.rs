//! The settings that a run has unless it is given others.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::disk_size;
use super::store::{CallersStore, Endpoint};
use crate::cli::home::{self, ORIGIN};
use crate::config::{Config, Flag, Sources, Store, Upstream};
use crate::proxy::check_trace_file;
use crate::upstream::aws::SharedFiles;

/// Earlier releases gave one of these to each further run at the same time.
const FORMER_TIERS: [&str; 3] = ["disk-1", "disk-2", "disk-3"];
const TRACES_KEPT: usize = 256;

pub struct Settings {
    pub config: Config,
    pub warnings: Vec<String>,
    /// The user has named another store than the one that the command would have reached.
    pub names_another_store: bool,
}

pub async fn load(
    mut sources: Sources,
    store: &CallersStore,
    files: &SharedFiles,
    command: &[OsString],
) -> Result<Settings> {
    let defaults = &mut sources.defaults;
    defaults.push(Flag::new(ORIGIN, "server.listen", "127.0.0.1:0"));
    defaults.push(Flag::new(ORIGIN, "server.admin_listen", "127.0.0.1:0"));
    defaults.push(Flag::new(ORIGIN, "auth.other_keys", "refuse"));
    defaults.push(Flag::new(ORIGIN, "upstreams.default.url", "s3://"));
    let callers_store = settings_for(store, files);
    defaults.extend(callers_store.clone());
    use_cache_directory(defaults, &trace_name(store.endpoint.url(), command)).await;

    let (mut config, mut warnings) = sources.load()?;
    // With the caller's credentials, `--upstream s3://lake` names a bucket of the caller's store.
    let lacks_endpoint = |each: &Upstream| each.name == "default" && each.uses_aws_chain() && each.endpoint.is_none();
    if !callers_store.is_empty() && config.upstreams.iter().any(lacks_endpoint) {
        sources.flags.extend(callers_store);
        (config, warnings) = sources.load()?;
    }
    if let Some(size) = disk_size::last_if_larger(config.cache.disk.as_ref()).await {
        sources.defaults.push(Flag::new(ORIGIN, "cache.disk", size.to_string()));
        (config, warnings) = sources.load()?;
    }
    let is_callers = |each: &Upstream| {
        let endpoint = each.endpoint.as_ref().map(ToString::to_string);
        each.store == Store::S3 && endpoint.map_or(Endpoint::Aws, Endpoint::Custom) == store.endpoint
    };
    Ok(Settings {
        names_another_store: !config.upstreams.iter().all(is_callers),
        config,
        warnings,
    })
}

/// The settings that point the default upstream at the caller's store. AWS itself needs none.
fn settings_for(store: &CallersStore, files: &SharedFiles) -> Vec<Flag> {
    let Some(url) = store.endpoint.url() else {
        return Vec::new();
    };
    let mut flags = vec![Flag::new(ORIGIN, "upstreams.default.endpoint", url)];
    if files.s3_setting("addressing_style") == Some("virtual") {
        flags.push(Flag::new(ORIGIN, "upstreams.default.virtual_hosted", "true"));
    }
    flags
}

/// Chooses the trace and the disk tier.
async fn use_cache_directory(defaults: &mut Vec<Flag>, trace_name: &str) -> Option<()> {
    let home = home::cache()?;
    let traces = home::traces(&home);
    DirBuilder::new().recursive(true).mode(0o700).create(&traces).ok()?;
    super::cache_tag::write(&home);
    remove_oldest_traces(&home);
    let trace = traces.join(trace_name);
    // Only `run` writes a file of this name, so one that is not a trace is damaged, and may be removed.
    if check_trace_file(&trace).await.is_ok() || fs::remove_file(&trace).is_ok() {
        defaults.push(Flag::new(ORIGIN, "prefetch.trace", trace.to_str()?));
    }
    defaults.push(home::default_disk_path(&home)?);
    for name in FORMER_TIERS {
        remove_unless_in_use(&home, name);
    }
    Some(())
}

fn remove_unless_in_use(home: &Path, tier: &str) {
    let (path, lock) = (home.join(tier), home.join(format!("{tier}.lock")));
    // Only a tier that `run` made has such a file beside it. A run of an earlier release may still hold it.
    let Ok(held) = File::open(&lock) else { return };
    if held.try_lock().is_ok() {
        let _ = fs::remove_dir_all(path);
        let _ = fs::remove_file(lock);
    }
}

/// The same command, in the same directory and against the same store, is the same job.
fn trace_name(endpoint: Option<&str>, command: &[OsString]) -> String {
    let mut digest = Sha256::new_with_prefix(endpoint.unwrap_or_default());
    let directory = std::env::current_dir().unwrap_or_default().into_os_string();
    for part in std::iter::once(&directory).chain(command) {
        digest.update([0]);
        digest.update(part.as_bytes());
    }
    format!("{}.trace", hex::encode(&digest.finalize()[..12]))
}

fn remove_oldest_traces(cache: &Path) {
    let dated = home::trace_files(cache).filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path)));
    let mut files = Vec::from_iter(dated);
    files.sort();
    for (_, path) in files.iter().rev().skip(TRACES_KEPT) {
        let _ = fs::remove_file(path);
    }
}
