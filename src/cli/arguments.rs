//! The command line. Its doc comments are the help text and the man page.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, Args, Parser, Subcommand, ValueHint};

use crate::config::{Flag, Sources};
use crate::s3::Name;

/// An S3-compatible caching proxy for data engines and training jobs
#[derive(Parser)]
#[command(name = "nearside", version = concat!(env!("CARGO_PKG_VERSION"), " (", env!("NEARSIDE_COMMIT"), ")"))]
#[command(after_help = "To cache what one job reads of the store that it would reach anyway:
  nearside run -- python job.py

To run a proxy that stays:
  nearside serve --upstream s3:// --other-keys refuse
  export AWS_ENDPOINT_URL_S3=http://127.0.0.1:9800/    # where the client runs")]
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
    /// Run one command behind a proxy of its own, and report what that saved
    ///
    /// The proxy forwards to the store that the command would have reached, with the same credentials, and refuses
    /// requests that are signed with any others. The cache stays on disk for the next run. Exits as the command does.
    #[command(mut_args = as_in_run)]
    Run {
        #[command(flatten)]
        options: RunOptions,
        #[command(flatten)]
        settings: Settings,
        #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
        command: Vec<OsString>,
    },
    /// Show where the cache of `run` is, how full it is and what it holds; or clear it
    Cache {
        #[command(subcommand)]
        action: Option<CacheAction>,
        #[command(flatten)]
        place: CachePlace,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// A helper of `run`: become its command, once it is ready for signals
    #[command(hide = true)]
    Launch {
        /// The soft limit on open descriptors; unlimited if it is not given
        #[arg(long)]
        descriptors: Option<u64>,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// A helper of `run`: print the job's keys, unless the caller names another role
    #[command(hide = true)]
    RoleKeys,
    /// A helper of `run`: tell it which signals arrive here
    #[command(hide = true)]
    Watch {
        /// Kill this process and its descendants if `run` is killed
        #[arg(long)]
        pid: Option<i32>,
        /// Only for `ps` and `pkill -f` to see
        #[arg(last = true)]
        words: Vec<OsString>,
    },
    /// Time cold and warm reads of a built-in far-away store, then stay up for your own clients
    Demo {
        #[command(flatten)]
        listeners: Listeners,
        /// Stop after the table
        #[arg(long)]
        exit: bool,
    },
    /// Try the settings, TLS files, disk folder and upstreams, and say what to fix
    ///
    /// Takes the flags and variables of serve, and exits with 0 or 1. It is safe beside a running proxy.
    Check {
        #[command(flatten)]
        settings: Settings,
        /// Also try the store's conditions, ranges, listings and multipart uploads, under a scratch prefix that is
        /// cleaned up [default: in the bucket of each upstream]
        #[arg(long, value_name = "s3://BUCKET/PREFIX", value_parser = prefix)]
        write: Option<Option<Name>>,
    },
    /// Load every object under a prefix into a running proxy, and wait for it
    Warm(Target),
    /// Make a running proxy forget a prefix, past a restart too
    Purge(Target),
    /// Show what a running proxy has served and saved
    Stats {
        #[command(flatten)]
        admin: AdminUrl,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Say what a running proxy's clients waited for, and which setting would end it
    Explain {
        /// Say instead which rule applies to this object, and why it is or is not cached
        #[arg(value_name = "s3://BUCKET/KEY", value_parser = object)]
        name: Option<Name>,
        #[command(flatten)]
        admin: AdminUrl,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man {
        /// Write it, and a page for each command, to this folder instead
        #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
        out: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct RunOptions {
    /// Ask the store about each object and listing only once, for a job whose inputs do not change while it runs
    ///
    /// The job sees nothing older than its own start, and all of its own writes. The commit logs and pointers of the
    /// table formats that Nearside knows stay fresh.
    #[arg(long, conflicts_with_all = ["max_age", "list_max_age"])]
    pub snapshot: bool,
    /// Print no report and no advice; warnings remain
    #[arg(short, long)]
    pub quiet: bool,
    /// Write what `stats --json` and `explain --json` would print to this file, as one object
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub report: Option<PathBuf>,
    /// For the Python package: what advice shows in place of this command line with --snapshot
    #[arg(long, hide = true)]
    pub snapshot_command: Option<String>,
}

/// `run` takes the flags of `serve`, but these have other defaults there.
fn as_in_run(flag: Arg) -> Arg {
    let default = match flag.get_id().as_str() {
        "config" => "~/.config/nearside/nearside.toml, if it exists",
        "upstream" => "s3://",
        "endpoint" => "the one that the command would have used",
        "listen" | "admin_listen" => "a free port on 127.0.0.1",
        "disk_path" => "~/.cache/nearside/disk-0",
        "disk" => "10GiB, or the size of the last run if that is larger",
        "trace" => "one for each command, in ~/.cache/nearside/traces",
        "other_keys" => "refuse",
        _ => return flag,
    };
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let meaning = help.split(" [default:").next().unwrap_or_default();
    flag.help(format!("{meaning} [default: {default}]"))
}

#[derive(Subcommand)]
pub enum CacheAction {
    /// Empty the cache, or give up one prefix, and free the disk; jobs may be running
    Clear {
        #[arg(value_name = "s3://BUCKET/PREFIX", value_parser = prefix)]
        prefix: Option<Name>,
    },
}

#[derive(Args)]
pub struct CachePlace {
    /// The settings of your runs [default: ~/.config/nearside/nearside.toml, if it exists]
    #[arg(short, long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    /// The --disk-path of your runs [default: ~/.cache/nearside/disk-0]
    #[arg(long, global = true, value_name = "DIR", value_hint = ValueHint::DirPath)]
    disk_path: Vec<String>,
}

impl CachePlace {
    pub fn into_sources(self) -> Sources {
        let Self { config, disk_path } = self;
        Settings {
            config,
            disk_path,
            ..Settings::default()
        }
        .into_sources()
    }
}

#[derive(Args)]
pub struct Target {
    /// The bucket as clients name it, and the start of the keys
    #[arg(value_name = "s3://BUCKET/PREFIX", value_parser = prefix)]
    pub prefix: Name,
    #[command(flatten)]
    pub admin: AdminUrl,
}

#[derive(Args)]
pub struct AdminUrl {
    /// The proxy's admin listener; its token is read from NEARSIDE_AUTH__ADMIN_TOKEN [default: http://127.0.0.1:9801]
    #[arg(long = "admin", value_name = "URL")]
    pub url: Option<String>,
}

/// The prefix is taken as it is written, as the AWS CLI takes it: `%20` is three characters.
fn prefix(text: &str) -> Result<Name, String> {
    let path = text
        .strip_prefix("s3://")
        .ok_or("expected s3://BUCKET or s3://BUCKET/PREFIX, whatever the store")?;
    if let Some((before, _)) = text.split_once('*') {
        return Err(format!("a prefix has no wildcard; {before} covers all that starts so"));
    }
    Name::parse(path).map_err(|error| error.message.into_owned())
}

fn object(text: &str) -> Result<Name, String> {
    let path = text
        .strip_prefix("s3://")
        .ok_or("expected s3://BUCKET/KEY, whatever the store")?;
    Name::parse(path).map_err(|error| error.message.into_owned())
}

/// Values stay text here, so that one parser checks them whether they come from a flag, a variable or the file.
#[derive(Args, Default)]
pub struct Settings {
    /// A TOML file of settings
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    /// The store: s3://, s3://BUCKET/PREFIX, gs://BUCKET, az://CONTAINER, file:///DIR or memory://
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// The store's address, for MinIO, R2, Ceph or another nearside
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    #[command(flatten)]
    listeners: Listeners,
    /// The memory tier's size [default: 1GiB, or half of the cgroup's limit if that is less]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// The disk tier's directory; repeat it for each drive [default: no disk tier]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    disk_path: Vec<String>,
    /// The disk tier's size, on all drives together [default: 10GiB]
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// How old an answer any read may rely on, such as 10s, 1h or forever [default: 0s]
    #[arg(long, value_name = "DURATION")]
    max_age: Option<String>,
    /// How old a listing, or a 404, may be [default: 0s]
    #[arg(long, value_name = "DURATION")]
    list_max_age: Option<String>,
    /// Where to record what is read, and to prefetch it from at the next start
    #[arg(long, value_name = "FILE|s3://BUCKET/KEY", value_hint = ValueHint::FilePath)]
    trace: Option<String>,
    /// Whether a request signed with a key that is not yours is served as you [default: accept]
    #[arg(long, value_name = "accept|refuse")]
    other_keys: Option<String>,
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
    pub fn in_memory(listeners: Listeners) -> Self {
        Self {
            upstream: Some("memory://".into()),
            listeners,
            ..Self::default()
        }
    }

    pub fn into_sources(self) -> Sources {
        let flags = [
            ("--upstream", "upstreams.default.url", self.upstream),
            ("--endpoint", "upstreams.default.endpoint", self.endpoint),
            ("--listen", "server.listen", self.listeners.listen),
            ("--admin-listen", "server.admin_listen", self.listeners.admin_listen),
            ("--memory", "cache.memory", self.memory),
            ("--disk", "cache.disk", self.disk),
            ("--max-age", "freshness.max_age", self.max_age),
            ("--list-max-age", "freshness.list_max_age", self.list_max_age),
            ("--trace", "prefetch.trace", self.trace),
            ("--other-keys", "auth.other_keys", self.other_keys),
        ];
        let given = |(name, setting, value): (_, _, Option<String>)| Some(Flag::new(name, setting, value?));
        let mut flags = Vec::from_iter(flags.into_iter().filter_map(given));
        if !self.disk_path.is_empty() {
            flags.push(Flag::new("--disk-path", "cache.disk_path", self.disk_path));
        }
        Sources {
            file: self.config,
            variables: std::env::vars_os().collect(),
            flags,
            defaults: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_flag_sets_a_setting() {
        Arguments::command().debug_assert();
        let line = "nearside serve --upstream s3://lake --endpoint http://127.0.0.1:1 --listen 127.0.0.1:2 \
                    --admin-listen 127.0.0.1:3 --memory 4MiB --disk-path five --disk 6MiB --max-age 7s \
                    --list-max-age 8s --trace nine --disk-path 1,0 --other-keys refuse";
        let Command::Serve(settings) = Arguments::parse_from(line.split(' ')).command else {
            panic!("not serve")
        };
        let (config, _) = Sources {
            variables: Vec::new(),
            ..settings.into_sources()
        }
        .load()
        .unwrap();
        let (upstream, disk) = (&config.upstreams[0], config.cache.disk.unwrap());
        assert_eq!(
            (
                upstream.bucket.as_deref(),
                upstream.endpoint.as_ref().unwrap().port_u16()
            ),
            (Some("lake"), Some(1))
        );
        assert_eq!((config.server.listen.port(), config.server.admin_listen.port()), (2, 3));
        assert_eq!(
            (config.cache.memory, disk.paths, disk.capacity),
            (4 << 20, vec!["five".into(), "1,0".into()], 6 << 20)
        );
        assert_eq!(config.auth.other_keys, crate::config::OtherKeys::Refuse);
        assert_eq!(config.freshness.max_age.as_secs(), 7);
        assert_eq!(config.freshness.list_max_age.as_secs(), 8);
        assert_eq!(config.prefetch.trace, Some(crate::config::Trace::File("nine".into())));
    }

    #[test]
    fn a_bucket_alone_is_not_a_prefix_of_other_buckets() {
        assert_eq!(prefix("s3://lake").unwrap().as_str(), "lake/");
        assert_eq!(prefix("s3://lake/a%20b//").unwrap().as_str(), "lake/a%20b//");
        assert!(prefix("s3://").is_err() && prefix("lake/raw").is_err());
    }
}
