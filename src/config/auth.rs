//! `[auth]`: who may call the proxy.

use std::collections::HashMap;

use anyhow::Result;
use secrecy::SecretString;

use super::sources::read_text;
use super::table::Table;
use super::{Access, Auth, Key, values};

pub const AUTH: &[&str] = &["anonymous", "admin_token", "keys"];
pub const KEY: &[&str] = &["access_key_id", "secret_access_key", "secret_file", "access", "paths"];

const LEVELS: [(&str, Access); 4] = [
    ("none", Access::None),
    ("read", Access::Read),
    ("write", Access::Write),
    ("admin", Access::Admin),
];

pub fn read(mut table: Table) -> Result<Auth> {
    let (mut keys, mut owners) = (Vec::new(), HashMap::new());
    for (name, table) in table.named_tables("keys", KEY)? {
        let missing = || {
            table.error(
                "access_key_id",
                "is missing; a key needs it and secret_access_key or secret_file",
            )
        };
        let (access_key_id, secret_access_key) = key_pair(&table)?.ok_or_else(missing)?;
        if let Some(owner) = owners.insert(access_key_id.clone(), name.clone()) {
            return Err(table.error(
                "access_key_id",
                format!("auth.keys.{owner} has the same; each key needs its own"),
            ));
        }
        let access = table
            .value("access", |text| values::choice(text, &LEVELS[1..]))?
            .unwrap_or(Access::Read);
        keys.push(Key {
            name,
            access_key_id,
            secret_access_key,
            access,
            paths: table.list("paths", path)?,
        });
    }
    Ok(Auth {
        anonymous: table.value("anonymous", |text| values::choice(text, &LEVELS))?,
        admin_token: table.value("admin_token", values::secret)?,
        keys,
    })
}

/// An access key's id and secret, of a client or of an upstream: both or neither.
pub fn key_pair(table: &Table) -> Result<Option<(String, SecretString)>> {
    let from_file =
        |text: &str| values::secret(&read_text(&values::path(text)?).map_err(|error| format!("{error:#}"))?);
    let secret = match (
        table.value("secret_access_key", values::secret)?,
        table.has("secret_file"),
    ) {
        (Some(_), true) => return Err(table.error("secret_file", "give either this or secret_access_key, not both")),
        (Some(secret), false) => Some(secret),
        (None, _) => table.value("secret_file", from_file)?,
    };
    match (table.value("access_key_id", values::access_key_id)?, secret) {
        (Some(_), None) => Err(table.error("access_key_id", "needs secret_access_key or secret_file beside it")),
        (None, Some(_)) => Err(table.error("access_key_id", "is missing, though its secret is given")),
        (id, secret) => Ok(id.zip(secret)),
    }
}

/// `lake` becomes `lake/`, or it would also open `lakehouse`.
fn path(text: &str) -> Result<String, String> {
    let path = values::without_scheme(text);
    let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
    if values::bucket(bucket).is_err() || prefix.ends_with('*') {
        return Err(format!(
            r#"{text:?} is not valid; expected BUCKET/PREFIX with no wildcard, as in "lake/raw/""#
        ));
    }
    Ok(format!("{bucket}/{prefix}"))
}
