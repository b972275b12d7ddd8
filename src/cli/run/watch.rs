//! A small process beside the command. Its stdin is a pipe from `run`, which closes only if that is killed.

use std::process::{Command, ExitCode};

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};

pub fn watch(command: i32) -> Result<ExitCode> {
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    let mut doomed = vec![command];
    let mut stopped = 0;
    // Each is stopped before its children are looked for, so that it makes no more.
    while stopped < doomed.len() {
        let parents = doomed[stopped..].to_vec();
        signal_all(&parents, Signal::STOP);
        stopped = doomed.len();
        let children = processes().into_iter().filter(|(_, parent)| parents.contains(parent));
        doomed.extend(children.map(|(pid, _)| pid));
    }
    signal_all(&doomed, Signal::KILL);
    Ok(ExitCode::SUCCESS)
}

fn signal_all(pids: &[i32], signal: Signal) {
    for pid in pids
        .iter()
        .filter(|pid| **pid > 1)
        .filter_map(|pid| Pid::from_raw(*pid))
    {
        let _ = kill_process(pid, signal);
    }
}

/// Each process and its parent.
fn processes() -> Vec<(i32, i32)> {
    let pair = |pid: &str, parent: &str| pid.trim().parse().ok().zip(parent.trim().parse().ok());
    if cfg!(target_os = "linux") {
        let read = |entry: std::fs::DirEntry| {
            let stat = std::fs::read(entry.path().join("stat")).ok()?;
            // The name in parentheses may hold anything.
            let parent = String::from_utf8_lossy(&stat)
                .rsplit_once(')')?
                .1
                .split(' ')
                .nth(2)?
                .to_owned();
            pair(entry.file_name().to_str()?, &parent)
        };
        return std::fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(read)
            .collect();
    }
    let table = Command::new("ps").args(["-A", "-o", "pid=", "-o", "ppid="]).output();
    let table = String::from_utf8(table.map(|done| done.stdout).unwrap_or_default()).unwrap_or_default();
    table
        .lines()
        .filter_map(|line| line.trim().split_once(' '))
        .filter_map(|(pid, parent)| pair(pid, parent))
        .collect()
}
