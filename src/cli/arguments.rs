//! The command line. Its doc comments are the help text and the man page.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueHint};

use crate::config::{Flag, Sources};

/// An S3-compatible caching proxy for data engines and training jobs
#[derive(Parser)]
#[command(name = "nearside", version = concat!(env!("CARGO_PKG_VERSION"), " (", env!("NEARSIDE_COMMIT"), ")"))]
#[command(after_help = "To cache every bucket that your AWS credentials reach:
  nearside serve --upstream s3://
  export AWS_ENDPOINT_URL=http://127.0.0.1:9800    # where the client runs")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the proxy
    ///
    /// Flags win over NEARSIDE_SECTION__KEY variables, which win over the file. SIGTERM lets running requests finish.
    /// SIGHUP reloads keys, the admin token, freshness, rules and certificates.
    Serve(Settings),
}

/// Values stay text here, so that one parser checks them whether they come from a flag, a variable or the file.
#[derive(Args, Default)]
pub struct Settings {
    /// A TOML file of settings
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    /// The store: s3://, s3://BUCKET/PREFIX, gs://BUCKET, az://CONTAINER, file:///DIR or memory://
    #[arg(long, value_name = "URL")]
    pub upstream: Option<String>,
    /// The store's address, for MinIO, R2, Ceph or another nearside
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    #[command(flatten)]
    pub listeners: Listeners,
    /// The memory tier's size [default: 1GiB, or half of the cgroup's limit if that is less]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// The disk tier's folder [default: no disk tier]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    disk_path: Option<String>,
    /// The disk tier's size [default: 10GiB]
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// How old an answer any read may rely on, such as 10s, 1h or forever [default: 0s]
    #[arg(long, value_name = "DURATION")]
    max_age: Option<String>,
}

#[derive(Args, Default)]
pub struct Listeners {
    /// Where S3 clients connect [default: 127.0.0.1:9800]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Where metrics, health checks and the status page are [default: 127.0.0.1:9801]
    #[arg(long, value_name = "ADDR")]
    admin_listen: Option<String>,
}

impl Settings {
    pub fn into_sources(self) -> Sources {
        let flags = [
            ("--upstream", "upstreams.default.url", self.upstream),
            ("--endpoint", "upstreams.default.endpoint", self.endpoint),
            ("--listen", "server.listen", self.listeners.listen),
            ("--admin-listen", "server.admin_listen", self.listeners.admin_listen),
            ("--memory", "cache.memory", self.memory),
            ("--disk-path", "cache.disk_path", self.disk_path),
            ("--disk", "cache.disk", self.disk),
            ("--max-age", "freshness.max_age", self.max_age),
        ];
        let flags = flags.into_iter().filter_map(|(name, setting, value)| Some(Flag { name, setting, value: value? }));
        Sources { file: self.config, variables: std::env::vars_os().collect(), flags: flags.collect() }
    }
}
