//! The binary under test.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Client, eventually};

const LISTENERS: &str = "server.listen = '127.0.0.1:0'\nserver.admin_listen = '127.0.0.1:0'\n";

pub struct Proxy {
    pub client: Client,
    home: TempDir,
    child: Child,
}

impl Proxy {
    pub async fn start(settings: &str) -> Self {
        Self::start_with(settings, &[]).await
    }

    pub async fn start_with(settings: &str, variables: &[(&str, &str)]) -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("nearside.toml"), format!("{LISTENERS}{settings}")).unwrap();
        let child = Command::new(env!("CARGO_BIN_EXE_nearside"))
            .args(["serve", "--memory", "64MiB", "--config", "nearside.toml"])
            .current_dir(&home)
            .env_clear()
            .env("HOME", home.path())
            .envs([("AWS_EC2_METADATA_DISABLED", "true"), ("PATH", "/usr/bin:/bin")])
            .envs(variables.iter().copied())
            .stderr(File::create(home.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        let mut proxy = Self {
            client: Client {
                port: 0,
                key: ("any-key", "any-secret"),
            },
            home,
            child,
        };
        eventually("the proxy logs its address", async || {
            assert!(proxy.child.try_wait().unwrap().is_none(), "the proxy did not start");
            let port = proxy
                .log()
                .split_once(" listen=127.0.0.1:")
                .and_then(|(_, rest)| rest.split_once(' ')?.0.parse().ok());
            port.map(|port| proxy.client.port = port).is_some()
        })
        .await;
        proxy
    }

    fn file(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.file("log")).unwrap()).into_owned()
    }

    /// Replaces the settings and sends SIGHUP.
    pub fn reload(&self, settings: &str) {
        fs::write(self.file("nearside.toml"), format!("{LISTENERS}{settings}")).unwrap();
        kill_process(Pid::from_child(&self.child), Signal::HUP).unwrap();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        } else {
            assert!(!self.log().contains("panicked at"), "{}", self.log());
        }
    }
}
