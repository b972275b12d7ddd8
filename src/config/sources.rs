//! Where settings come from: flags win over variables, which win over the file.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use config::{Map, Value};

use super::file;
use super::origins::{Origins, dotted, is_same_name};
use super::sections::Sections;
use super::settings::Config;

/// Every layer hangs below this key, since `config` takes a key at its root for a path expression.
const ROOT: &str = "settings";
/// More than any setting has.
const MAX_DEPTH: usize = 8;

/// Kept for the life of the process, so that a reload reads the file again under the same variables and flags.
#[derive(Clone, Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    pub variables: Vec<(OsString, OsString)>,
    pub flags: Vec<Flag>,
    /// Each default applies only if nothing else gives its setting. A default for an upstream applies only if no other
    /// upstream is configured.
    pub defaults: Vec<Flag>,
}

#[derive(Clone)]
pub struct Flag {
    name: &'static str,
    /// The dotted name of the setting that it overrides.
    setting: &'static str,
    value: Value,
}

impl Flag {
    pub fn new(name: &'static str, setting: &'static str, value: impl Into<Value>) -> Self {
        let value = value.into();
        Self { name, setting, value }
    }
}

impl Sources {
    /// The settings, and warnings about those that have no effect.
    pub fn load(&self) -> Result<(Config, Vec<String>)> {
        let mut origins = Origins::default();
        let mut warnings = Vec::new();
        let mut layers = Vec::new();
        if let Some(path) = &self.file {
            layers.extend(file::read(path, &mut origins)?);
        }
        for (name, value) in &self.variables {
            let name = name.to_str().unwrap_or_default();
            let rest = name.strip_prefix("NEARSIDE_").unwrap_or_default();
            if rest.contains("__") {
                let value = value.to_str().with_context(|| format!("{name} is not UTF-8"))?;
                layers.push(layer(rest.splitn(MAX_DEPTH, "__"), value.into(), name, &mut origins)?);
            } else if lacks_an_underscore(rest) {
                let advice = "two underscores go between a section and its key";
                warnings.push(format!("{name} is ignored: {advice}"));
            }
        }
        for Flag { name, setting, value } in &self.flags {
            layers.push(layer(setting.split('.'), value.clone(), name, &mut origins)?);
        }
        let has_own_store = origins
            .keys("upstreams")
            .any(|name| name != "default" || is_given("upstreams.default.url", &origins));
        for Flag { name, setting, value } in &self.defaults {
            if !(is_given(setting, &origins) || has_own_store && setting.starts_with("upstreams.")) {
                layers.push(layer(setting.split('.'), value.clone(), name, &mut origins)?);
            }
        }
        let sections = merge(layers)?.try_deserialize::<Sections>();
        let sections = sections.map_err(|error| origins.explain(error))?;
        Ok((sections.check(&origins, &mut warnings)?, warnings))
    }
}

fn is_given(setting: &str, origins: &Origins) -> bool {
    let (table, key) = setting.rsplit_once('.').unwrap_or_default();
    origins.has(table, key)
}

/// One value in its tables, under the names that earlier layers gave them.
fn layer<'a>(path: impl Iterator<Item = &'a str>, value: Value, origin: &str, origins: &mut Origins) -> Result<Value> {
    let mut path = path.peekable();
    let mut table = String::new();
    let mut keys = Vec::new();
    while let Some(name) = path.next() {
        let known = Vec::from_iter(origins.keys(&table).filter(|key| is_same_name(key, name)).cloned());
        if let [one, other, ..] = &known[..] {
            bail!("{origin} could mean {one:?} or {other:?}: rename one of them");
        }
        let key = known.first().cloned().unwrap_or_else(|| name.to_lowercase());
        if known.is_empty() || path.peek().is_none() {
            origins.note(&table, &key, origin.to_owned());
        }
        table = dotted(&table, &key);
        keys.push(key);
    }
    let nest = |inner, key| Value::from(Map::from([(key, inner)]));
    Ok(keys.into_iter().rfold(value, nest))
}

fn merge(layers: Vec<Value>) -> Result<Value> {
    let mut builder = config::Config::builder().set_default(ROOT, Map::<String, Value>::new())?;
    for layer in layers {
        builder = builder.add_source(config::Config::builder().set_override(ROOT, layer)?.build()?);
    }
    Ok(builder.build()?.get(ROOT)?)
}

/// Whether a variable looks like a setting with `_` typed for `__`. Kubernetes injects `NEARSIDE_CACHE_PORT` and the
/// like for a Service named nearside-cache, and those must not be taken for typos.
fn lacks_an_underscore(name: &str) -> bool {
    let Some((first, _)) = name.split_once('_') else {
        return false;
    };
    let is_section = serde_json::from_value::<Sections>(serde_json::json!({ first.to_lowercase(): {} })).is_ok();
    is_section && !name.contains("_PORT") && !name.contains("_SERVICE_")
}
