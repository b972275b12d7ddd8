//! The `nearside` program: its commands, and the process around them.

mod arguments;
mod logs;
mod serve;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use tokio::runtime::Builder;

use arguments::{Arguments, Command};

/// A thread that is stuck on a dead disk must not keep the process alive.
const THREAD_PATIENCE: Duration = Duration::from_secs(2);

pub fn run() -> ExitCode {
    match execute(Arguments::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    // This fails only if a provider is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
    // On one core, handing tasks between threads is pure cost.
    let is_single_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    let mut builder = if is_single_core { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.enable_all().build().context("cannot start the runtime")?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(settings) => serve::run(settings.into_sources()).await,
        }
    });
    runtime.shutdown_timeout(THREAD_PATIENCE);
    outcome
}
