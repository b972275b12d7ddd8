//! `[upstreams.NAME]`: the stores, and which buckets each one serves.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use secrecy::SecretString;
use serde::Deserialize;

use super::auth;
use super::field::{self, table};
use super::origins::{Origins, dotted, is_same_name};
use super::settings::{Credentials, Upstream};
use super::values::{Location, Store, URLS};

table! {
    pub struct UpstreamTable {
        url: Option<Location> as "field::location",
        bucket: Option<String> as "field::bucket",
        endpoint: Option<http::Uri> as "field::endpoint",
        virtual_hosted: bool as "field::boolean",
        region: Option<String> as "field::region",
        access_key_id: Option<String> as "field::access_key_id",
        secret_access_key: Option<SecretString> as "field::secret",
        secret_file: Option<SecretString> as "field::secret_file",
        session_token: Option<SecretString> as "field::token",
        anonymous: bool as "field::boolean",
        ca_file: Option<PathBuf> as "field::path",
        replicas: Vec<String> as "field::list",
        options: BTreeMap<String, Verbatim>,
    }
}

#[derive(Deserialize)]
struct Verbatim(#[serde(deserialize_with = "field::verbatim")] SecretString);

pub fn check(
    tables: BTreeMap<String, UpstreamTable>,
    origins: &Origins,
    warnings: &mut Vec<String>,
) -> Result<Vec<Upstream>> {
    if tables.is_empty() {
        bail!("no upstream: pass --upstream URL (s3:// serves every bucket), or set url under [upstreams.NAME]");
    }
    let names = Vec::from_iter(tables.keys().cloned());
    let mut upstreams = Vec::new();
    for (name, keys) in tables {
        let table = dotted("upstreams", &name);
        let error = |key: &str, problem: &str| origins.error(&table, key, problem);
        let upstream = keys.check(name, &names, error)?;
        for key in origins.keys(&table).filter(|key| !applies(key, &upstream.store)) {
            warnings.push(error(key, "has no effect on this kind of store").to_string());
        }
        upstreams.push(upstream);
    }
    arrange(upstreams)
}

impl UpstreamTable {
    fn check(self, name: String, names: &[String], error: impl Fn(&str, &str) -> anyhow::Error) -> Result<Upstream> {
        let url = self.url.ok_or_else(|| error("url", &format!("is missing; {URLS}")))?;
        let credentials = match auth::key_pair(self.access_key_id, self.secret_access_key, self.secret_file, &error)? {
            Some(_) if self.anonymous => return Err(error("anonymous", "give either this or access_key_id, not both")),
            Some((access_key_id, secret_access_key)) => Credentials::Static {
                access_key_id,
                secret_access_key,
                session_token: self.session_token,
            },
            None if self.session_token.is_some() => {
                return Err(error("session_token", "needs access_key_id and secret_access_key too"));
            }
            None if self.anonymous => Credentials::Anonymous,
            None => Credentials::Chain,
        };
        let replicas: Result<_, _> = self.replicas.iter().map(|text| replica(text, &name, names)).collect();
        let options = self.options.into_iter();
        Ok(Upstream {
            name,
            store: url.store,
            bucket: self.bucket.or_else(|| url.bucket.clone()),
            real_bucket: url.bucket,
            prefix: url.prefix,
            endpoint: self.endpoint,
            virtual_hosted: self.virtual_hosted,
            region: self.region,
            credentials,
            ca_file: self.ca_file,
            replicas: replicas.map_err(|problem| error("replicas", &problem))?,
            options: options.map(|(key, value)| (key.to_lowercase(), value.0)).collect(),
        })
    }
}

fn applies(key: &str, store: &Store) -> bool {
    match key {
        "url" | "bucket" | "replicas" => true,
        "endpoint" | "anonymous" | "ca_file" => matches!(store, Store::S3 | Store::Gcs | Store::Azure),
        "options" => matches!(store, Store::Gcs | Store::Azure),
        _ => *store == Store::S3,
    }
}

fn replica(text: &str, own_name: &str, names: &[String]) -> Result<String, String> {
    let others = Vec::from_iter(names.iter().filter(|name| *name != own_name).cloned());
    let exact = others.iter().find(|name| *name == text);
    match exact.or_else(|| others.iter().find(|name| is_same_name(name, text))) {
        Some(name) => Ok(name.clone()),
        None if others.is_empty() => Err("expected the name of another [upstreams.NAME], and there is none".into()),
        None => Err(format!("expected the name of another upstream: {}", others.join(", "))),
    }
}

/// One upstream decides for each bucket. Only its own replicas may have the same bucket name, and they come after it.
fn arrange(upstreams: Vec<Upstream>) -> Result<Vec<Upstream>> {
    let is_behind_a_primary = |replica: &Upstream| {
        let leads = |other: &Upstream| other.bucket == replica.bucket && other.replicas.contains(&replica.name);
        replica.replicas.is_empty() && upstreams.iter().any(leads)
    };
    let (behind, leading): (Vec<_>, Vec<_>) = upstreams.iter().cloned().partition(is_behind_a_primary);
    let mut owners = BTreeMap::new();
    for Upstream { name, bucket, .. } in &leading {
        if let Some(owner) = owners.insert(bucket, name) {
            let what = match bucket {
                Some(bucket) => format!("the bucket {bucket:?}"),
                None => "every bucket".into(),
            };
            bail!("upstreams.{owner} and upstreams.{name} both serve {what}: rename one with bucket = \"NAME\"");
        }
    }
    Ok([leading, behind].concat())
}
