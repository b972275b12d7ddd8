//! The settings as the rest of the program sees them. `config/nearside.toml` explains each one.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;

use super::field::{self, table};
use super::values::{self, Access, LogFormat, OtherKeys, Store, Trace};

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub server: Server,
    pub cache: Cache,
    pub freshness: Freshness,
    pub rules: Vec<Rule>,
    pub prefetch: Prefetch,
    pub upstreams: Vec<Upstream>,
    /// It is reached as an S3 store would be.
    pub shared_cache: Option<Upstream>,
    pub auth: Auth,
    pub prices: Prices,
    pub log: Log,
}

table! {
    #[derive(Clone, Debug)]
    pub struct Server {
        pub listen: SocketAddr as "field::address" = (Ipv4Addr::LOCALHOST, 9800).into(),
        pub admin_listen: SocketAddr as "field::address" = (Ipv4Addr::LOCALHOST, 9801).into(),
        pub drain: Duration as "field::duration" = Duration::from_secs(25),
        pub domain: Option<String> as "field::domain",
        pub(super) tls_cert: Option<PathBuf> as "field::path",
        pub(super) tls_key: Option<PathBuf> as "field::path",
        /// The two files, once both are known to be given.
        #[serde(skip)]
        pub tls: Option<Tls>,
    }
}

#[derive(Clone, Debug)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Cache {
    pub memory: u64,
    pub disk: Option<Disk>,
    /// Until this is true, objects that the store holds under a KMS key stay in memory alone.
    pub disk_is_encrypted: bool,
}

impl Cache {
    pub fn disk_capacity(&self) -> u64 {
        self.disk.as_ref().map_or(0, |disk| disk.capacity)
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            memory: 1 << 30,
            disk: None,
            disk_is_encrypted: false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Disk {
    /// One for each drive, and at least one.
    pub paths: Vec<PathBuf>,
    /// Of all drives together.
    pub capacity: u64,
    /// The part of `capacity` for small objects and heads. `None` leaves the choice to the disk tier.
    pub for_small_objects: Option<u64>,
}

table! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Freshness {
        pub max_age: Duration as "field::duration",
        pub range_max_age: Duration as "field::duration" = Duration::from_secs(10),
        pub list_max_age: Duration as "field::duration",
        pub stale_if_error: Duration as "field::duration",
        pub table_formats: bool as "field::boolean" = true,
        /// `run --snapshot`: whatever the store has said holds until the process ends. It is no setting, since it is
        /// a promise about one job, and would be wrong for a proxy that stays.
        #[serde(skip)]
        pub snapshot: bool,
    }
}

table! {
    #[derive(Clone, Debug)]
    pub struct Rule {
        #[serde(skip)]
        pub name: String,
        /// Over `BUCKET/KEY`. `*` stays within one path segment; `**` crosses them.
        #[serde(rename = "match")]
        pub pattern: globset::GlobMatcher as "field::glob" = values::glob("").expect("an empty glob is valid"),
        pub max_age: Option<Duration> as "field::duration",
        pub range_max_age: Option<Duration> as "field::duration",
        pub list_max_age: Option<Duration> as "field::duration",
        pub stale_if_error: Option<Duration> as "field::duration",
        pub cache: bool as "field::boolean" = true,
        /// Cache objects although the store says `no-store`.
        pub ignore_no_store: bool as "field::boolean",
    }
}

#[cfg(test)]
impl Rule {
    /// A rule that overrides nothing.
    pub fn new(pattern: globset::GlobMatcher) -> Self {
        Self {
            pattern,
            ..Self::default()
        }
    }
}

table! {
    #[derive(Clone, Debug)]
    pub struct Prefetch {
        pub enabled: bool as "field::boolean" = true,
        pub trace: Option<Trace> as "field::trace",
    }
}

#[derive(Clone, Debug, Default)]
pub struct Upstream {
    /// The table's name, and the `upstream` label of metrics.
    pub name: String,
    pub store: Store,
    /// The real bucket or container in `url`.
    pub real_bucket: Option<String>,
    /// The rest of `url`: empty, or ending in `/`.
    pub prefix: String,
    /// The bucket name that clients use; `None` for the upstream that serves every other bucket.
    pub bucket: Option<String>,
    /// Scheme, host and port, and perhaps a base path.
    pub endpoint: Option<http::Uri>,
    pub virtual_hosted: bool,
    pub region: Option<String>,
    pub credentials: Credentials,
    pub ca_file: Option<PathBuf>,
    /// Names of other upstreams.
    pub replicas: Vec<String>,
    pub options: BTreeMap<String, SecretString>,
}

impl Upstream {
    pub fn uses_aws_chain(&self) -> bool {
        self.store == Store::S3 && matches!(self.credentials, Credentials::Chain)
    }

    pub fn is_https(&self) -> bool {
        self.endpoint.as_ref().and_then(http::Uri::scheme_str) == Some("https")
    }

    /// Where the store is, with no secret.
    pub fn describe(&self) -> String {
        let place = match &self.real_bucket {
            Some(bucket) => format!("{bucket}/{}", self.prefix),
            None => String::new(),
        };
        let url = match &self.store {
            Store::S3 => format!("s3://{place}"),
            Store::Gcs => format!("gs://{place}"),
            Store::Azure => format!("az://{place}"),
            Store::File(directory) => format!("file://{}", directory.display()),
            Store::Memory => "memory://".to_owned(),
        };
        match self.endpoint.as_ref().and_then(http::Uri::authority) {
            Some(server) => format!("{url} at {server}"),
            None if self.store == Store::S3 => format!("{url} on AWS"),
            None => url,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub enum Credentials {
    /// The cloud's usual variables and identities.
    #[default]
    Chain,
    Anonymous,
    Static {
        access_key_id: String,
        secret_access_key: SecretString,
        session_token: Option<SecretString>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Auth {
    /// `None` when not set, which is not the same as `"none"`: see [`Auth::is_open`].
    pub anonymous: Option<Access>,
    pub admin_token: Option<SecretString>,
    pub keys: Vec<Key>,
    pub other_keys: OtherKeys,
}

impl Auth {
    /// Whether any caller may do anything, which only a loopback listener allows.
    pub fn is_open(&self) -> bool {
        self.keys.is_empty() && self.anonymous.is_none()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Key {
    pub name: String,
    pub access_key_id: String,
    pub secret_access_key: SecretString,
    pub access: Access,
    /// Prefixes of `BUCKET/KEY`, each with a `/` after its bucket; `None` for everything.
    pub paths: Option<Vec<String>>,
    pub identity: Identity,
}

/// Whose rights a key's requests have at the store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Identity {
    #[default]
    Proxy,
    /// The role's ARN.
    Role(String),
    /// The key itself, which the store knows too.
    Passthrough,
}

table! {
    /// What the store charges. The defaults are those of S3 Standard in us-east-1, read over the internet.
    #[derive(Clone, Debug)]
    pub struct Prices {
        pub currency: String as "field::currency" = "$".into(),
        pub per_1000_gets: f64 as "field::price" = 0.0004,
        pub per_1000_lists: f64 as "field::price" = 0.005,
        pub per_gib: f64 as "field::price" = 0.09,
    }
}

table! {
    #[derive(Clone, Debug)]
    pub struct Log {
        pub format: LogFormat as "field::log_format",
        /// One line for each request.
        pub access: bool as "field::boolean",
    }
}
