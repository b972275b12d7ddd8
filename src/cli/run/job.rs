//! The life of a run.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use tempfile::TempDir;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::level_filters::LevelFilter;

use super::child::{Child, exit_like};
use super::environment::{self, Variables};
use super::identity::Identity;
use super::store::CallersStore;
use super::{advice, defaults, disk_size, report};
use crate::cli::arguments::RunOptions;
use crate::cli::output::{complain, harmless};
use crate::cli::serve::Signals;
use crate::cli::{home, logs};
use crate::config::Sources;
use crate::proxy::Ending;
use crate::server::Instance;
use crate::server::admin::RunContext;
use crate::upstream::aws::SharedFiles;

/// The exit codes with which a shell says that a command cannot be executed, or was not found.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

pub async fn run(mut sources: Sources, options: &RunOptions, command: &[OsString]) -> Result<ExitCode> {
    home::use_settings_file(&mut sources);
    let context = context(&sources, options, command);
    let files = SharedFiles::load()?;
    let mut store = CallersStore::find(&files)?;
    let mut settings = defaults::load(sources, &store, &files, command).await?;
    store.is_replaced = settings.names_another_store;
    settings.config.freshness.snapshot = options.snapshot;
    if let Some(path) = &options.report {
        report::check_file(path)?;
    }
    logs::start(settings.config.log.format, LevelFilter::WARN);
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
    let mut notices = Vec::from_iter(store.notice_of_shared_key(&files));
    notices.extend(disk_size::notice_of_shrinking(settings.config.cache.disk.as_ref()).await);
    let identity = Identity::find(&files, &mut settings.config, &mut notices).await?;
    let instance = Instance::start_as_run(&settings.config, identity.own_keys.clone()).await?;
    instance.status.run.get_or_init(|| context);

    let mut variables = Variables::default();
    let folder = identity.hand_over(&files, &mut variables).await?;
    environment::describe_proxy(&instance, &identity.made_up, &mut variables);
    notices.extend(environment::lead_sdks(&instance, &store, &files, &mut variables));
    environment::lead_others(&instance, &store, &mut variables);
    for notice in notices {
        complain(harmless(&format!("nearside: {notice}")));
    }

    let started = Instant::now();
    let advising =
        (!options.quiet).then(|| AbortOnDropHandle::new(tokio::spawn(advice::while_running(instance.status.clone()))));
    let outcome = match Child::spawn(command, variables.0, folder.as_ref().map(TempDir::path)) {
        Ok(child) => child.wait().await?,
        Err(error) => Err(error),
    };
    let duration = started.elapsed();
    drop(advising);
    let status = match outcome {
        Ok(status) => status,
        Err(error) => {
            let program = command
                .first()
                .map(|program| program.to_string_lossy())
                .unwrap_or_default();
            complain(harmless(&format!("nearside: cannot run {program}: {error}")));
            return Ok(if error.kind() == ErrorKind::NotFound {
                NOT_FOUND
            } else {
                CANNOT_RUN
            }
            .into());
        }
    };
    // The folder of credentials is removed now. With the command gone, nothing would remove it if this process were
    // killed.
    drop(folder);
    // What the command has left running may still be reading.
    let mut signals = Signals::listen()?;
    tokio::select! {
        () = instance.drain() => {}
        () = signals.stop() => {}
    }
    let ending = if status.success() {
        Ending::Finished
    } else {
        Ending::Unfinished
    };
    instance.flush(ending).await;
    if !options.quiet {
        let outcome = report::Outcome {
            has_succeeded: status.success(),
            duration,
            is_for_python: options.snapshot_command.is_some(),
            refusals: identity.own_keys.refusals(),
        };
        report::lines(&instance.status, outcome)
            .iter()
            .for_each(|line| complain(harmless(line)));
    }
    if let Some(Err(error)) = options
        .report
        .as_ref()
        .map(|path| report::write(path, &instance.status))
    {
        complain(harmless(&format!("nearside: {error:#}")));
    }
    Ok(exit_like(status))
}

fn context(sources: &Sources, options: &RunOptions, command: &[OsString]) -> RunContext {
    let file = sources.file.clone().or_else(home::settings_file);
    let own_line = || advice::snapshot_command(&Vec::from_iter(std::env::args_os()), command);
    RunContext {
        settings_file: file.map_or("a file for --config".into(), |path| path.display().to_string()),
        snapshot_command: (!options.snapshot).then(|| options.snapshot_command.clone().unwrap_or_else(own_line)),
    }
}
