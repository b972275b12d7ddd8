//! Where `run` and `cache` keep the user's files.

use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

use crate::config::{Flag, Sources};

/// The origin that messages give for a default of `run`.
pub const ORIGIN: &str = "nearside run";
const DISK_TIER: &str = "disk-0";

/// `None` for a user who has no home directory.
pub fn cache() -> Option<PathBuf> {
    Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("nearside"))
}

pub fn traces(cache: &Path) -> PathBuf {
    cache.join("traces")
}

/// The traces in their folder, which may hold other files too.
pub fn trace_files(cache: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(traces(cache)).into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path());
    paths.filter(|path| path.extension() == Some("trace".as_ref()))
}

pub fn default_disk_path(cache: &Path) -> Option<Flag> {
    Some(Flag::new(ORIGIN, "cache.disk_path", cache.join(DISK_TIER).to_str()?))
}

pub fn settings_file() -> Option<PathBuf> {
    let config = etcetera::choose_base_strategy().ok()?.config_dir();
    Some(config.join("nearside").join("nearside.toml"))
}

/// Reads the user's settings file, unless `--config` names another. A link that leads nowhere counts as a file, so that
/// its settings are not dropped without a word.
pub fn use_settings_file(sources: &mut Sources) {
    if sources.file.is_none() {
        sources.file = settings_file().filter(|path| path.symlink_metadata().is_ok());
    }
}
