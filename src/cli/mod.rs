//! The `nearside` program: its commands, and the process around them.

mod arguments;
mod cache;
mod check;
mod demo;
mod explain;
mod home;
mod logs;
mod output;
mod remote;
mod run;
mod serve;
mod stats;
mod warm;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{CommandFactory, Parser};
use http::Method;
use tokio::runtime::Builder;

use arguments::{Arguments, CacheAction, Command, Target};
use output::{complain, harmless, say};
use remote::Remote;

/// A thread that is stuck on a dead disk must not keep the process alive.
const THREAD_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let outcome = match Arguments::parse().command {
        // The helpers of `run` must have no threads, and must leave their signals and variables as they got them.
        Command::Launch { descriptors, command } => run::launch(descriptors, &command),
        Command::Watch { pid, .. } => run::watch(pid),
        command => in_runtime(command),
    };
    match outcome {
        Ok(code) => code,
        Err(error) => {
            complain(format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn in_runtime(command: Command) -> Result<ExitCode> {
    // `run` keeps `AWS_ENDPOINT_URL`, since there it names the job's store and not this proxy.
    if !matches!(command, Command::Run { .. }) {
        crate::upstream::shed_endpoint_variable().context("cannot start over without AWS_ENDPOINT_URL: unset it")?;
    }
    // This fails only if a provider is installed already.
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    grow_descriptor_table();
    // On one core, handing tasks between threads is pure cost.
    let is_single_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    let mut builder = if is_single_core {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    // Enough for a folder, DNS and a few others. Each drive of the disk tier has threads of its own.
    builder.max_blocking_threads(48);
    let runtime = builder.enable_all().build().context("cannot start the runtime")?;
    let outcome = runtime.block_on(execute(command));
    runtime.shutdown_timeout(THREAD_TIMEOUT);
    outcome
}

/// Linux doubles a process's table of descriptors whenever it is full. Once the process has several threads, each
/// doubling holds up all new connections for 10 to 20 ms, and a cold scan meets three of them. So the table is grown
/// before the first thread starts, by briefly opening a descriptor with a high number.
fn grow_descriptor_table() {
    const HIGHEST: u64 = 4095;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let highest = limit.map_or(HIGHEST, |limit| HIGHEST.min(limit.saturating_sub(1)));
    drop(rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest as i32));
}

async fn execute(command: Command) -> Result<ExitCode> {
    let done = match command {
        Command::Run {
            options,
            settings,
            command,
        } => return run::run(settings.into_sources(), &options, &command).await,
        Command::Cache { action, place, json } => match action {
            Some(CacheAction::Clear { prefix }) => cache::clear(place.into_sources(), prefix).await,
            None => cache::show(place.into_sources(), json).await,
        },
        Command::Launch { .. } | Command::Watch { .. } => bail!("a helper of `run` cannot share a runtime"),
        Command::RoleKeys => run::print_role_keys().await,
        Command::Serve(settings) => serve::run(settings.into_sources()).await,
        Command::Demo { listeners, exit } => demo::run(listeners, exit).await,
        Command::Check { settings, write } => check::run(settings.into_sources(), write).await,
        Command::Warm(Target { prefix, admin }) => warm::run(&Remote::new(admin.url)?, &prefix).await,
        Command::Purge(target) => purge(target).await,
        Command::Stats { admin, json } => stats::run(&Remote::new(admin.url)?, json).await,
        Command::Explain { name, admin, json } => match name {
            Some(name) => explain::name(&Remote::new(admin.url)?, &name, json).await,
            None => explain::run(&Remote::new(admin.url)?, json).await,
        },
        Command::Completions { shell } => completions(shell),
        Command::Man { out } => manual(out.as_deref()),
    };
    done.map(|()| ExitCode::SUCCESS)
}

async fn purge(Target { prefix, admin }: Target) -> Result<()> {
    Remote::new(admin.url)?
        .call(Method::POST, "api/purge", Some(("prefix", &prefix)))
        .await?;
    say(format!("purged s3://{}", harmless(prefix.as_str())));
    Ok(())
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "nearside", &mut script);
    say(String::from_utf8(script)?.trim_end());
    Ok(())
}

fn manual(folder: Option<&Path>) -> Result<()> {
    if let Some(folder) = folder {
        let written =
            std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Arguments::command(), folder));
        return written.with_context(|| format!("cannot write to {}", folder.display()));
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(Arguments::command()).render(&mut page)?;
    say(String::from_utf8(page)?.trim_end());
    Ok(())
}
