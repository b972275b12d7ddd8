//! `[upstreams.NAME]`: the stores, and which buckets each one serves.
//!
//! No message quotes a URL, since people put passwords and tokens in them.

use anyhow::{Result, bail};
use percent_encoding::percent_decode_str;

use super::table::{Table, is_same_name};
use super::{Credentials, Store, Upstream, auth, values};

#[rustfmt::skip]
pub const UPSTREAM: &[&str] = &[
    "url", "bucket", "endpoint", "virtual_hosted", "region", "access_key_id", "secret_access_key", "secret_file",
    "session_token", "anonymous", "ca_file", "replicas", "options",
];

const URLS: &str =
    "expected s3://, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX, file:///DIR or memory://";

pub fn read(mut tables: Vec<(String, Table)>, warnings: &mut Vec<String>) -> Result<Vec<Upstream>> {
    if tables.is_empty() {
        bail!("no upstream: pass --upstream URL (s3:// serves every bucket), or set url under [upstreams.NAME]");
    }
    let names: Vec<String> = tables.iter().map(|(name, _)| name.clone()).collect();
    let mut upstreams = Vec::new();
    for (name, table) in &mut tables {
        let upstream = upstream(name, table, &names)?;
        for key in table.keys().filter(|key| !applies(key, &upstream.store)) {
            warnings.push(table.error(key, "has no effect on this kind of store").to_string());
        }
        upstreams.push(upstream);
    }
    arrange(upstreams)
}

fn upstream(name: &str, table: &mut Table, names: &[String]) -> Result<Upstream> {
    let mut upstream = table
        .value("url", url)?
        .ok_or_else(|| table.error("url", format!("is missing; {URLS}")))?;
    upstream.name = name.to_owned();
    upstream.bucket = table
        .value("bucket", values::bucket)?
        .or_else(|| upstream.real_bucket.clone());
    upstream.endpoint = table.value("endpoint", endpoint)?;
    upstream.virtual_hosted = table.value("virtual_hosted", values::boolean)?.unwrap_or_default();
    upstream.region = table.value("region", values::region)?;
    upstream.credentials = credentials(table)?;
    upstream.ca_file = table.value("ca_file", values::path)?;
    upstream.replicas = table
        .list("replicas", |text| replica(text, name, names))?
        .unwrap_or_default();
    let options = table.table("options")?;
    for key in options.keys() {
        let value = options.value(key, |text| Ok(text.into()))?;
        upstream.options.extend(value.map(|value| (key.to_lowercase(), value)));
    }
    Ok(upstream)
}

fn applies(key: &str, store: &Store) -> bool {
    match key {
        "url" | "bucket" | "replicas" => true,
        "endpoint" | "anonymous" | "ca_file" => matches!(store, Store::S3 | Store::Gcs | Store::Azure),
        "options" => matches!(store, Store::Gcs | Store::Azure),
        _ => *store == Store::S3,
    }
}

fn url(text: &str) -> Result<Upstream, String> {
    let (scheme, rest) = text.trim().split_once("://").ok_or(URLS)?;
    let store = match &*scheme.to_ascii_lowercase() {
        "s3" | "s3a" => Store::S3,
        "gs" => Store::Gcs,
        "az" => Store::Azure,
        "file" => {
            return Ok(Upstream {
                store: folder(rest)?,
                ..Upstream::default()
            });
        }
        "memory" if matches!(rest, "" | "/") => Store::Memory,
        "http" | "https" => return Err(format!("{URLS}; a server's address goes in endpoint (--endpoint)")),
        _ => return Err(URLS.into()),
    };
    if matches!(rest, "" | "/") {
        return Ok(Upstream {
            store,
            ..Upstream::default()
        });
    }
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let bucket = values::bucket(bucket).ok().filter(|bucket| !bucket.contains(':'));
    let bucket = bucket.ok_or("expected a bucket's name after ://; a host goes in endpoint, a key in access_key_id")?;
    if prefix
        .split_terminator('/')
        .any(|segment| matches!(segment, "" | "." | ".."))
    {
        return Err("expected a prefix with no empty, . or .. segment".into());
    }
    let prefix = prefix
        .split_terminator('/')
        .flat_map(|segment| [segment, "/"])
        .collect();
    Ok(Upstream {
        store,
        real_bucket: Some(bucket),
        prefix,
        ..Upstream::default()
    })
}

fn folder(rest: &str) -> Result<Store, String> {
    let path = percent_decode_str(rest.strip_prefix("localhost").unwrap_or(rest))
        .decode_utf8()
        .ok();
    let path = path.filter(|path| path.starts_with('/'));
    Ok(Store::File(
        path.ok_or("expected file:///DIR, with three slashes and an absolute path")?
            .as_ref()
            .into(),
    ))
}

fn endpoint(text: &str) -> Result<http::Uri, String> {
    let expected = "expected http://HOST:PORT or https://HOST, with no password or query";
    let is_plain = |url: &url::Url| {
        let has_extras = !url.username().is_empty() || url.password().or(url.query()).or(url.fragment()).is_some();
        matches!(url.scheme(), "http" | "https") && !has_extras
    };
    let url = url::Url::parse(text.trim()).ok().filter(is_plain).ok_or(expected)?;
    url.as_str().trim_end_matches('/').parse().map_err(|_| expected.into())
}

fn credentials(table: &Table) -> Result<Credentials> {
    let session_token = table
        .value("session_token", |text| match text.trim() {
            "" => Ok(None),
            text => values::secret(text).map(Some),
        })?
        .flatten();
    match (
        auth::key_pair(table)?,
        table.value("anonymous", values::boolean)?.unwrap_or_default(),
    ) {
        (Some(_), true) => Err(table.error("anonymous", "give either this or access_key_id, not both")),
        (Some((access_key_id, secret_access_key)), false) => Ok(Credentials::Static {
            access_key_id,
            secret_access_key,
            session_token,
        }),
        (None, _) if session_token.is_some() => {
            Err(table.error("session_token", "needs access_key_id and secret_access_key beside it"))
        }
        (None, true) => Ok(Credentials::Anonymous),
        (None, false) => Ok(Credentials::Chain),
    }
}

fn replica(text: &str, own_name: &str, names: &[String]) -> Result<String, String> {
    let others: Vec<&str> = names
        .iter()
        .map(String::as_str)
        .filter(|name| *name != own_name)
        .collect();
    let found = others
        .iter()
        .find(|name| **name == text)
        .or_else(|| others.iter().find(|name| is_same_name(name, text)));
    found
        .map(|name| (*name).to_owned())
        .ok_or_else(|| match others.as_slice() {
            [] => "expected the name of another [upstreams.NAME] table, and there is none".to_owned(),
            _ => format!("expected the name of another upstream: {}", others.join(", ")),
        })
}

/// One upstream decides for each bucket. Only its own replicas may have the same bucket name, and they come after it.
fn arrange(upstreams: Vec<Upstream>) -> Result<Vec<Upstream>> {
    let is_behind_a_primary = |replica: &Upstream| {
        let leads = |other: &Upstream| other.replicas.contains(&replica.name);
        upstreams
            .iter()
            .any(|other| other.bucket == replica.bucket && leads(other) && replica.replicas.is_empty())
    };
    let (behind, mut leading): (Vec<_>, Vec<_>) = upstreams.iter().cloned().partition(is_behind_a_primary);
    for (position, upstream) in leading.iter().enumerate() {
        if let Some(first) = leading
            .iter()
            .take(position)
            .find(|other| other.bucket == upstream.bucket)
        {
            let what = upstream
                .bucket
                .as_ref()
                .map_or("every bucket".into(), |name| format!("the bucket {name:?}"));
            let (first, second) = (&first.name, &upstream.name);
            bail!("upstreams.{first} and upstreams.{second} both serve {what}: rename one with bucket = \"NAME\"");
        }
    }
    leading.extend(behind);
    Ok(leading)
}
