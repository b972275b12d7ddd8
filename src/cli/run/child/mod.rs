//! The command's process, which should notice no difference from being started by `env`.
//!
//! It shares our terminal, descriptors and process group. Three small processes of this same program help with the rest:
//!
//! - The *launcher* (`launch`) is started before we touch any signal, so it inherits what our caller ignored and
//!   blocked. Once we are ready for signals, it becomes the command.
//! - Two *witnesses* (`witness`), one inside our process group and one outside, tell us which signals they got. The
//!   system does not say whether a signal was sent to us alone, and `relay` must pass on only those that were.
//!   `copies` matches their signals with ours.
//! - The witness outside the group is also the *watcher* (`watch`), which ends the command if we are killed.
//!
//! `orphans` does the duty of a container's first process. `signals`, `processes` and `program` serve the others.
//!
//! There are three small differences from `env`. SIGPIPE always starts at its default. A signal that is sent to us
//! alone reaches the command 0.1 s later. And a command that makes its own process group cannot read the terminal.

mod copies;
mod launch;
mod orphans;
mod processes;
mod program;
mod relay;
mod signals;
mod watch;
mod witness;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};

use rustix::process::getpid;
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGPROF, SIGTERM, SIGUSR1, SIGUSR2, SIGVTALRM};

use launch::Launcher;
pub use launch::launch;
use relay::Relay;
pub use watch::watch;

pub struct Child {
    launcher: Launcher,
    relay: Relay,
}

impl Child {
    /// A variable without a value is removed. If this process is killed before [`Self::wait`] returns, the command is
    /// killed too and `folder` is removed.
    ///
    /// Nothing may listen for a signal before this is called, or the command would not inherit that it was ignored.
    pub fn spawn(
        command: &[OsString],
        variables: Vec<(String, Option<String>)>,
        folder: Option<&Path>,
    ) -> io::Result<Self> {
        // The error must not read as if the command were missing.
        let unprepared = |error| io::Error::other(format!("nearside cannot start its own helper: {error}"));
        let launcher = Launcher::start(command, variables).map_err(unprepared)?;
        let relay = Relay::start(launcher.pid(), command, folder).map_err(unprepared)?;
        if let Err(error) = launcher.release() {
            relay.finish();
            return Err(error);
        }
        Ok(Self { launcher, relay })
    }

    /// The inner error says why the command could not be executed.
    pub async fn wait(mut self) -> anyhow::Result<io::Result<ExitStatus>> {
        orphans::keep_collecting(self.relay.processes())?;
        let waiting = tokio::task::spawn_blocking(move || {
            let status = self.relay.until_exit()?;
            self.relay.finish();
            Ok(self.launcher.check_exec().map(|()| status))
        });
        waiting.await?
    }
}

/// A shell stops its loop only if we die of the same signal. One that would dump our core becomes a status instead.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return (status.code().unwrap_or(1) as u8).into();
    };
    let leaves_no_core = matches!(
        signal,
        SIGHUP | SIGINT | SIGTERM | SIGKILL | SIGPIPE | SIGALRM | SIGVTALRM | SIGPROF | SIGUSR1 | SIGUSR2
    );
    // A container's first process cannot die of its own signal, and the library would then abort.
    if leaves_no_core && !getpid().is_init() {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    (128 + signal as u8).into()
}
