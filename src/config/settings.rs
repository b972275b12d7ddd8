//! The settings as the rest of the program sees them. `config/nearside.toml` explains each one.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;

/// `forever`, wherever a duration is allowed.
pub const FOREVER: Duration = Duration::MAX;

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub server: Server,
    pub cache: Cache,
    pub freshness: Freshness,
    pub rules: Vec<Rule>,
    pub prefetch: Prefetch,
    pub upstreams: Vec<Upstream>,
    pub auth: Auth,
    pub log: Log,
}

#[derive(Clone, Debug)]
pub struct Server {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub drain: Duration,
    pub domain: Option<String>,
    pub tls: Option<Tls>,
}

impl Default for Server {
    fn default() -> Self {
        let loopback = |port| (Ipv4Addr::LOCALHOST, port).into();
        let drain = Duration::from_secs(25);
        Self {
            listen: loopback(9800),
            admin_listen: loopback(9801),
            drain,
            domain: None,
            tls: None,
        }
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
    pub path: PathBuf,
    pub capacity: u64,
}

#[derive(Clone, Debug)]
pub struct Freshness {
    pub max_age: Duration,
    pub range_max_age: Duration,
    pub list_max_age: Duration,
    pub stale_if_error: Duration,
    pub table_formats: bool,
}

impl Default for Freshness {
    fn default() -> Self {
        let range_max_age = Duration::from_secs(10);
        Self {
            max_age: Duration::ZERO,
            range_max_age,
            list_max_age: Duration::ZERO,
            stale_if_error: Duration::ZERO,
            table_formats: true,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Rule {
    /// Over `BUCKET/KEY`. `*` stays within one path segment; `**` crosses them.
    pub pattern: globset::GlobMatcher,
    pub max_age: Option<Duration>,
    pub range_max_age: Option<Duration>,
    pub list_max_age: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub cache: bool,
    /// Cache objects although the store says `no-store`.
    pub ignore_no_store: bool,
}

impl Rule {
    /// A rule that overrides nothing.
    pub fn new(pattern: globset::GlobMatcher) -> Self {
        Self {
            pattern,
            max_age: None,
            range_max_age: None,
            list_max_age: None,
            stale_if_error: None,
            cache: true,
            ignore_no_store: false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Prefetch {
    pub enabled: bool,
    pub trace: Option<Trace>,
}

/// Where a job's trace is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trace {
    File(PathBuf),
    /// In a bucket as clients name it.
    Object {
        bucket: String,
        key: String,
    },
}

impl Default for Prefetch {
    fn default() -> Self {
        Self {
            enabled: true,
            trace: None,
        }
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Store {
    #[default]
    S3,
    Gcs,
    Azure,
    File(PathBuf),
    Memory,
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
}

impl Auth {
    /// Whether any caller may do anything, which only a loopback listener allows.
    pub fn is_open(&self) -> bool {
        self.keys.is_empty() && self.anonymous.is_none()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    None,
    #[default]
    Read,
    Write,
    Admin,
}

#[derive(Clone, Debug, Default)]
pub struct Key {
    pub name: String,
    pub access_key_id: String,
    pub secret_access_key: SecretString,
    pub access: Access,
    /// Prefixes of `BUCKET/KEY`, each with a `/` after its bucket; `None` for everything.
    pub paths: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default)]
pub struct Log {
    pub format: LogFormat,
    /// One line for each request.
    pub access: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}
