mod loading;
mod manual;

use std::path::Path;

use super::*;

const UPSTREAM: &str = "upstreams.default.url = 's3://'\n";

fn sources(file: &Path, variables: &[(&str, &str)]) -> Sources {
    let variables = variables
        .iter()
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    Sources {
        defaults: Vec::new(),
        file: Some(file.to_owned()),
        variables,
        flags: Vec::new(),
    }
}

fn try_load(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> anyhow::Result<(Config, Vec<String>)> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    sources(saved.path(), variables).load()
}

fn load(file: &str, variables: &[(&str, &str)]) -> Config {
    try_load(format!("{UPSTREAM}{file}"), variables).unwrap().0
}

fn refusal(file: &str) -> String {
    format!("{:#}", try_load(file, &[]).expect_err(file))
}
