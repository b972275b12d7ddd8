//! The sections as they are written, and the checks across their keys.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

use super::auth::AuthTable;
use super::field::{self, table};
use super::origins::{Origins, dotted};
use super::settings::{Cache, Config, Disk, Freshness, Log, Prefetch, Prices, Rule, Server, Tls};
use super::shared_cache::SharedCacheTable;
use super::upstreams::{self, UpstreamTable};
use super::{cgroup, values};

/// Large enough to be useful, and small enough for a laptop.
const DEFAULT_DISK: u64 = 10 << 30;

table! {
    pub struct Sections {
        server: Server,
        cache: CacheTable,
        freshness: Freshness,
        rules: BTreeMap<String, Rule>,
        prefetch: Prefetch,
        upstreams: BTreeMap<String, UpstreamTable>,
        shared_cache: SharedCacheTable,
        auth: AuthTable,
        prices: Prices,
        log: Log,
    }
}

impl Sections {
    pub fn check(self, origins: &Origins, warnings: &mut Vec<String>) -> Result<Config> {
        let config = Config {
            server: server(self.server, origins)?,
            cache: self.cache.check(cgroup::memory_limit(), origins, warnings)?,
            freshness: self.freshness,
            rules: rules(self.rules, origins, warnings)?,
            prefetch: self.prefetch,
            auth: self.auth.check(origins)?,
            upstreams: upstreams::check(self.upstreams, origins, warnings)?,
            shared_cache: self.shared_cache.check(origins)?,
            prices: self.prices,
            log: self.log,
        };
        // The upstream's credentials must not be lent to a whole network by accident.
        let listen = config.server.listen;
        if config.auth.is_open() && !listen.ip().to_canonical().is_loopback() {
            let problem = format!(
                "{listen} is open to other machines, so say who may call: add keys as [auth.keys.NAME], \
                 or set auth.anonymous to none, read, write or admin"
            );
            return Err(origins.error("server", "listen", problem));
        }
        Ok(config)
    }
}

fn server(mut server: Server, origins: &Origins) -> Result<Server> {
    let refuse = |key, problem: &str| Err(origins.error("server", key, problem));
    server.tls = match (server.tls_cert.take(), server.tls_key.take()) {
        (Some(cert), Some(key)) => Some(Tls { cert, key }),
        (Some(_), None) => return refuse("tls_cert", "needs server.tls_key, the private key's file"),
        (None, Some(_)) => return refuse("tls_key", "needs server.tls_cert, the certificate's file"),
        (None, None) => None,
    };
    if server.listen == server.admin_listen && server.listen.port() != 0 {
        let problem = format!("needs a port of its own: server.listen is {}", server.listen);
        return refuse("admin_listen", &problem);
    }
    Ok(server)
}

table! {
    pub struct CacheTable {
        memory: Option<u64> as "field::size",
        disk_path: Vec<PathBuf> as "field::directories",
        disk: Option<u64> as "field::size",
        disk_for_small_objects: Option<u64> as "field::size",
        disk_is_encrypted: bool as "field::boolean",
    }
}

impl CacheTable {
    pub fn check(self, memory_limit: Option<u64>, origins: &Origins, warnings: &mut Vec<String>) -> Result<Cache> {
        let limit = memory_limit.unwrap_or(u64::MAX);
        let default = (limit / 2).clamp(values::MIN_SIZE, Cache::default().memory);
        let memory = self.memory.unwrap_or(default);
        if memory > limit {
            let limit = bytesize::ByteSize(limit);
            let problem = format!("is over the cgroup's limit of {limit}: a full cache gets the process killed");
            warnings.push(origins.error("cache", "memory", problem).to_string());
        }
        for (key, size) in [
            ("disk", self.disk),
            ("disk_for_small_objects", self.disk_for_small_objects),
        ] {
            if size.is_none() || !self.disk_path.is_empty() {
                continue;
            }
            let problem = origins.error("cache", key, "needs cache.disk_path (--disk-path), its directory");
            if !origins.has("cache", "disk_path") {
                return Err(problem);
            }
            warnings.push(format!("{problem}; that is an empty list, so there is memory alone"));
        }
        let capacity = self.disk.unwrap_or(DEFAULT_DISK);
        let for_small_objects = self.disk_for_small_objects;
        if for_small_objects.is_some_and(|size| size > capacity) {
            let problem = format!("is more than cache.disk, which is {}", bytesize::ByteSize(capacity));
            return Err(origins.error("cache", "disk_for_small_objects", problem));
        }
        let paths = self.disk_path;
        Ok(Cache {
            memory,
            disk: (!paths.is_empty()).then_some(Disk {
                paths,
                capacity,
                for_small_objects,
            }),
            disk_is_encrypted: self.disk_is_encrypted,
        })
    }
}

fn rules(rules: BTreeMap<String, Rule>, origins: &Origins, warnings: &mut Vec<String>) -> Result<Vec<Rule>> {
    let mut owners = BTreeMap::new();
    for (name, rule) in &rules {
        let table = dotted("rules", name);
        let error = |problem| origins.error(&table, "match", problem);
        if !origins.has(&table, "match") {
            return Err(error(format!("is missing; {}", values::GLOB)));
        }
        let text = rule.pattern.glob().glob();
        if let Some(owner) = owners.insert(text, name) {
            return Err(error(format!("rules.{owner} has {text:?} too: merge the two")));
        }
        if text.ends_with('/') || !text.contains('/') && text != "**" {
            let problem = format!("{text:?} matches no object; a whole bucket or directory is BUCKET/DIRECTORY/**");
            warnings.push(error(problem).to_string());
        }
    }
    Ok(rules.into_iter().map(|(name, rule)| Rule { name, ..rule }).collect())
}
