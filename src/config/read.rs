//! From texts to [`Config`]: each section's keys, defaults and checks.

use anyhow::{Result, bail};
use globset::{GlobBuilder, GlobMatcher};

use super::table::Table;
use super::{Cache, Config, Disk, Freshness, Log, LogFormat, Prefetch, Rule, Server, Tls};
use super::{auth, cgroup, upstreams, values};

pub const SECTIONS: &[&str] = &[
    "server",
    "cache",
    "freshness",
    "rules",
    "prefetch",
    "upstreams",
    "auth",
    "log",
];
const SERVER: &[&str] = &["listen", "admin_listen", "drain", "domain", "tls_cert", "tls_key"];
const CACHE: &[&str] = &["memory", "disk_path", "disk", "disk_is_encrypted"];
const FRESHNESS: &[&str] = &[
    "max_age",
    "range_max_age",
    "list_max_age",
    "stale_if_error",
    "table_formats",
];
const RULE: &[&str] = &[
    "match",
    "max_age",
    "range_max_age",
    "list_max_age",
    "stale_if_error",
    "cache",
    "ignore_no_store",
];
const PREFETCH: &[&str] = &["enabled", "trace"];
const LOG: &[&str] = &["format", "access"];

/// Every table and its keys.
pub const SETTINGS: &[(&str, &[&str])] = &[
    ("server", SERVER),
    ("cache", CACHE),
    ("freshness", FRESHNESS),
    ("rules.NAME", RULE),
    ("prefetch", PREFETCH),
    ("upstreams.NAME", upstreams::UPSTREAM),
    ("auth", auth::AUTH),
    ("auth.keys.NAME", auth::KEY),
    ("log", LOG),
];

/// Useful on a laptop without crowding it.
const DEFAULT_DISK: u64 = 10 << 30;

pub fn is_setting(key: &str) -> bool {
    SETTINGS.iter().any(|(_, keys)| keys.contains(&key))
}

pub fn config(root: Table, warnings: &mut Vec<String>) -> Result<Config> {
    let mut root = root.only(SECTIONS)?;
    let config = Config {
        server: server(&root.table("server")?.only(SERVER)?)?,
        cache: cache(&root.table("cache")?.only(CACHE)?, cgroup::memory_limit(), warnings)?,
        freshness: freshness(&root.table("freshness")?.only(FRESHNESS)?)?,
        rules: rules(&root.named_tables("rules", RULE)?, warnings)?,
        prefetch: prefetch(&root.table("prefetch")?.only(PREFETCH)?)?,
        log: log(&root.table("log")?.only(LOG)?)?,
        auth: auth::read(root.table("auth")?.only(auth::AUTH)?)?,
        upstreams: upstreams::read(root.named_tables("upstreams", upstreams::UPSTREAM)?, warnings)?,
    };
    check_exposure(&config)?;
    Ok(config)
}

/// Refuses to lend the upstream's credentials to a whole network by accident.
fn check_exposure(config: &Config) -> Result<()> {
    let listen = config.server.listen;
    if config.auth.is_open() && !listen.ip().to_canonical().is_loopback() {
        bail!(
            "server.listen: {listen} is open to other machines, so say who may call: add keys as [auth.keys.NAME], \
             or set auth.anonymous to none, read, write or admin"
        );
    }
    Ok(())
}

fn server(table: &Table) -> Result<Server> {
    let default = Server::default();
    let server = Server {
        listen: table.value("listen", values::address)?.unwrap_or(default.listen),
        admin_listen: table
            .value("admin_listen", values::address)?
            .unwrap_or(default.admin_listen),
        drain: table.value("drain", values::duration)?.unwrap_or(default.drain),
        domain: table.value("domain", values::domain)?,
        tls: match (
            table.value("tls_cert", values::path)?,
            table.value("tls_key", values::path)?,
        ) {
            (Some(cert), Some(key)) => Some(Tls { cert, key }),
            (Some(_), None) => return Err(table.error("tls_cert", "needs server.tls_key, the private key's file")),
            (None, Some(_)) => return Err(table.error("tls_key", "needs server.tls_cert, the certificate's file")),
            (None, None) => None,
        },
    };
    if server.listen == server.admin_listen && server.listen.port() != 0 {
        return Err(table.error(
            "admin_listen",
            format!("needs a port of its own: server.listen is {}", server.listen),
        ));
    }
    Ok(server)
}

pub fn cache(table: &Table, memory_limit: Option<u64>, warnings: &mut Vec<String>) -> Result<Cache> {
    let limit = memory_limit.unwrap_or(u64::MAX);
    let default = (limit / 2).clamp(values::MIN_SIZE, Cache::default().memory);
    let memory = table.value("memory", values::size)?.unwrap_or(default);
    if memory > limit {
        let problem = format!(
            "is over the cgroup's limit of {} MiB: a full cache gets the process killed",
            limit >> 20
        );
        warnings.push(table.error("memory", problem).to_string());
    }
    let disk = match (
        table.value("disk_path", values::path)?,
        table.value("disk", values::size)?,
    ) {
        (Some(path), capacity) => Some(Disk {
            path,
            capacity: capacity.unwrap_or(DEFAULT_DISK),
        }),
        (None, Some(_)) => return Err(table.error("disk", "needs cache.disk_path (--disk-path), the cache's folder")),
        (None, None) => None,
    };
    Ok(Cache {
        memory,
        disk,
        disk_is_encrypted: table.value("disk_is_encrypted", values::boolean)?.unwrap_or_default(),
    })
}

fn freshness(table: &Table) -> Result<Freshness> {
    let default = Freshness::default();
    Ok(Freshness {
        max_age: table.value("max_age", values::duration)?.unwrap_or(default.max_age),
        range_max_age: table
            .value("range_max_age", values::duration)?
            .unwrap_or(default.range_max_age),
        list_max_age: table
            .value("list_max_age", values::duration)?
            .unwrap_or(default.list_max_age),
        stale_if_error: table
            .value("stale_if_error", values::duration)?
            .unwrap_or(default.stale_if_error),
        table_formats: table
            .value("table_formats", values::boolean)?
            .unwrap_or(default.table_formats),
    })
}

fn rules(tables: &[(String, Table)], warnings: &mut Vec<String>) -> Result<Vec<Rule>> {
    let mut rules = Vec::<Rule>::new();
    for (_, table) in tables {
        let missing = || {
            table.error(
                "match",
                r#"is missing; expected a glob over BUCKET/KEY, as in "lake/raw/**""#,
            )
        };
        let pattern = table.value("match", glob)?.ok_or_else(missing)?;
        let text = pattern.glob().glob();
        if rules.iter().any(|rule| rule.pattern.glob().glob() == text) {
            return Err(table.error("match", format!("another rule has {text:?} too: merge the two")));
        }
        if text.ends_with('/') || !text.contains('/') && text != "**" {
            let problem = format!("{text:?} matches no object; a whole bucket or folder is BUCKET/FOLDER/**");
            warnings.push(table.error("match", problem).to_string());
        }
        rules.push(Rule {
            max_age: table.value("max_age", values::duration)?,
            range_max_age: table.value("range_max_age", values::duration)?,
            stale_if_error: table.value("stale_if_error", values::duration)?,
            cache: table.value("cache", values::boolean)?.unwrap_or(true),
            list_max_age: table.value("list_max_age", values::duration)?,
            ignore_no_store: table.value("ignore_no_store", values::boolean)?.unwrap_or_default(),
            pattern,
        });
    }
    Ok(rules)
}

fn glob(text: &str) -> Result<GlobMatcher, String> {
    let glob = GlobBuilder::new(values::without_scheme(text))
        .literal_separator(true)
        .build();
    let glob =
        glob.map_err(|error| format!(r#"{}; expected a glob over BUCKET/KEY, as in "lake/**""#, error.kind()))?;
    // `compile_matcher` panics on a pattern that is too large, where a set reports it.
    globset::GlobSet::new([&glob]).map_err(|error| error.kind().to_string())?;
    Ok(glob.compile_matcher())
}

fn prefetch(table: &Table) -> Result<Prefetch> {
    Ok(Prefetch {
        enabled: table.value("enabled", values::boolean)?.unwrap_or(true),
        trace: table.value("trace", values::trace)?,
    })
}

fn log(table: &Table) -> Result<Log> {
    let format = |text: &str| values::choice(text, &[("text", LogFormat::Text), ("json", LogFormat::Json)]);
    Ok(Log {
        format: table.value("format", format)?.unwrap_or_default(),
        access: table.value("access", values::boolean)?.unwrap_or_default(),
    })
}
