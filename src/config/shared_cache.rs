//! `[shared_cache]`: other proxies, which are asked for bytes before the store is.

use std::path::PathBuf;

use anyhow::Result;
use secrecy::SecretString;

use super::auth;
use super::field::{self, table};
use super::origins::Origins;
use super::settings::{Credentials, Upstream};

const TABLE: &str = "shared_cache";

table! {
    pub struct SharedCacheTable {
        url: Option<http::Uri> as "field::endpoint",
        access_key_id: Option<String> as "field::access_key_id",
        secret_access_key: Option<SecretString> as "field::secret",
        secret_file: Option<SecretString> as "field::secret_file",
        ca_file: Option<PathBuf> as "field::path",
    }
}

impl SharedCacheTable {
    pub fn check(self, origins: &Origins) -> Result<Option<Upstream>> {
        let error = |key: &str, problem: &str| origins.error(TABLE, key, problem);
        let Some(url) = self.url else {
            return match origins.keys(TABLE).next() {
                Some(key) => Err(error(key, "needs shared_cache.url, as in http://HOST:PORT")),
                None => Ok(None),
            };
        };
        // Without a key of its own it gets unsigned requests, and never the credentials that are meant for the store.
        let credentials = match auth::key_pair(self.access_key_id, self.secret_access_key, self.secret_file, error)? {
            Some((access_key_id, secret_access_key)) => Credentials::Static {
                access_key_id,
                secret_access_key,
                session_token: None,
            },
            None => Credentials::Anonymous,
        };
        Ok(Some(Upstream {
            name: TABLE.into(),
            endpoint: Some(url),
            // A proxy accepts a signature for any region.
            region: Some("us-east-1".into()),
            credentials,
            ca_file: self.ca_file,
            ..Upstream::default()
        }))
    }
}
