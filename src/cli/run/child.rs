//! The command's process. It shares our terminal, stdin and process group, and gets the signals that are sent to us.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitCode, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;

pub struct Child {
    process: process::Child,
    /// Ends the command if we are killed. `None` if it could not be started.
    watcher: Option<process::Child>,
}

impl Child {
    pub fn spawn(command: &[OsString], variables: Vec<(&str, String)>) -> io::Result<Self> {
        let (program, arguments) = command.split_first().ok_or(io::ErrorKind::NotFound)?;
        let spawn = || Command::new(program).args(arguments).envs(variables).spawn();
        #[cfg(target_os = "linux")]
        let spawn = || crate::server::huge_pages::as_inherited(spawn);
        let process = spawn()?;
        let watcher = start_watcher(process.id());
        if let Err(error) = &watcher {
            tracing::warn!(%error, "the command would outlive a kill of nearside");
        }
        Ok(Self {
            process,
            watcher: watcher.ok(),
        })
    }

    pub async fn wait(mut self) -> anyhow::Result<ExitStatus> {
        // Only now, so that the command has inherited what `nohup` or a shell had us ignore.
        let mut signals = SignalsInfo::<WithOrigin>::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
        let listening = signals.handle();
        let pid = Pid::from_child(&self.process);
        std::thread::spawn(move || {
            for origin in &mut signals {
                // A key at the terminal has signalled the whole group already.
                let is_from_terminal = origin.process.is_none() && matches!(origin.signal, SIGINT | SIGQUIT);
                if let Some(signal) = Signal::from_named_raw(origin.signal).filter(|_| !is_from_terminal) {
                    let _ = kill_process(pid, signal);
                }
            }
        });
        let status = tokio::task::spawn_blocking(move || self.process.wait()).await??;
        listening.close();
        if let Some(mut watcher) = self.watcher {
            watcher.kill().and_then(|()| watcher.wait())?;
        }
        Ok(status)
    }
}

fn start_watcher(pid: u32) -> io::Result<process::Child> {
    Command::new(std::env::current_exe()?)
        .args(["watch", &pid.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
}

/// A shell stops its loop only if we die of the same signal. One that would dump our core becomes a status instead.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return (status.code().unwrap_or(1) as u8).into();
    };
    if matches!(signal, SIGHUP | SIGINT | SIGTERM | SIGKILL) {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    (128 + signal as u8).into()
}
