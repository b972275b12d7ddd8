//! Finds the commit that `--version` and `nearside_build_info` name.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-env-changed=NEARSIDE_COMMIT");
    let given = env::var("NEARSIDE_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given
        .or_else(from_package)
        .or_else(from_git)
        .unwrap_or_else(|| "unknown".into());
    println!(
        "cargo::rustc-env=NEARSIDE_COMMIT={}",
        commit.trim().chars().take(12).collect::<String>()
    );
}

/// `cargo package` records the commit in this file.
fn from_package() -> Option<String> {
    let info = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(info.split_once("\"sha1\"")?.1.split('"').nth(1)?.to_owned())
}

fn from_git() -> Option<String> {
    // Without this, sources unpacked inside some other repository would take its commit.
    if !Path::new(".git").exists() {
        return None;
    }
    // A debug build keeps the commit of its first build, since following it would recompile after every commit.
    if env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        let branch = git(&["symbolic-ref", "-q", "HEAD"]);
        for name in ["HEAD", "logs/HEAD"].into_iter().chain(branch.as_deref()) {
            if let Some(file) = git(&["rev-parse", "--git-path", name]).filter(|file| Path::new(file).exists()) {
                println!("cargo::rerun-if-changed={file}");
            }
        }
    }
    git(&["rev-parse", "HEAD"])
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git")
        .args(arguments)
        .output()
        .ok()
        .filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}
