//! The life of a run.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use tempfile::TempDir;
use tracing::level_filters::LevelFilter;

use super::child::{Child, exit_like};
use super::environment::{self, Variables};
use super::identity::Identity;
use super::store::CallersStore;
use super::{defaults, report};
use crate::cli::logs;
use crate::cli::output::{complain, harmless};
use crate::cli::serve::Signals;
use crate::config::Sources;
use crate::proxy::Ending;
use crate::server::Instance;
use crate::upstream::aws::SharedFiles;

/// The exit codes with which a shell says that a command cannot be executed, or was not found.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

pub async fn run(sources: Sources, command: &[OsString]) -> Result<ExitCode> {
    let files = SharedFiles::load()?;
    let mut store = CallersStore::find(&files)?;
    let mut settings = defaults::load(sources, &store, &files, command).await?;
    store.is_replaced = settings.names_another_store;
    logs::start(settings.config.log.format, LevelFilter::WARN);
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
    let mut notices = Vec::from_iter(store.notice_of_shared_key(&files));
    let identity = Identity::find(&files, &mut settings.config, &mut notices).await?;
    let instance = Instance::start_as_run(&settings.config, identity.own_keys.clone()).await?;

    let mut variables = Variables::default();
    let folder = identity.hand_over(&files, &mut variables).await?;
    environment::describe_proxy(&instance, &identity.made_up, &mut variables);
    notices.extend(environment::lead_sdks(&instance, &store, &files, &mut variables));
    environment::lead_others(&instance, &store, &mut variables);
    for notice in notices {
        complain(harmless(&format!("nearside: {notice}")));
    }

    let outcome = match Child::spawn(command, variables.0, folder.as_ref().map(TempDir::path)) {
        Ok(child) => child.wait().await?,
        Err(error) => Err(error),
    };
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
    for line in report::lines(&instance.status, identity.own_keys.refusals()) {
        complain(harmless(&line));
    }
    Ok(exit_like(status))
}
