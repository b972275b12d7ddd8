//! The manual and the examples agree with the settings.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::*;

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[test]
fn the_annotated_file_explains_every_setting() {
    let text = std::fs::read_to_string(in_project("config/nearside.toml")).unwrap();
    let (mut table, mut explained) = (String::new(), BTreeSet::new());
    for line in text.lines().map(|line| line.trim_start_matches("# ")) {
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            table = name
                .rsplit_once('.')
                .map_or(name.to_owned(), |(parent, _)| format!("{parent}.NAME"));
        } else if let Some((key, _)) = line.split_once(" = ").filter(|(_, rest)| rest.contains(" # ")) {
            explained.insert(format!("{table}.{key}"));
        }
    }
    assert_eq!(explained, every_setting());
}

/// As the refusal of an unknown key lists them.
fn every_setting() -> BTreeSet<String> {
    let keys_of = |table: &str| {
        let message = refusal(&format!("{table}unknown = 1"));
        let (_, keys) = message.split_once(" takes ").or(message.split_once(" are ")).unwrap();
        Vec::from_iter(
            keys.replace(" or ", ", ")
                .split(", ")
                .map(|key| format!("{table}{key}")),
        )
    };
    let mut settings = BTreeSet::new();
    let mut names = keys_of("");
    while let Some(name) = names.pop() {
        if origins::has_named_tables(&name) {
            names.extend(keys_of(&format!("{name}.NAME.")));
        } else if name.contains('.') {
            settings.insert(name);
        } else {
            names.extend(keys_of(&format!("{name}.")));
        }
    }
    settings
}

#[test]
fn the_annotated_file_shows_the_defaults() {
    let (annotated, _) = sources(&in_project("config/nearside.toml"), &[]).load().unwrap();
    assert_eq!(format!("{annotated:?}"), format!("{:?}", load("", &[])));
}

#[test]
fn every_example_loads() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "secret").unwrap();
    let secret_file = regex_lite::Regex::new(r#"secret_file = "[^"]*""#).unwrap();
    for entry in std::fs::read_dir(in_project("config")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "toml") {
            let text = std::fs::read_to_string(&path).unwrap();
            let text = secret_file.replace_all(&text, format!("secret_file = {:?}", secret.path()));
            let (_, warnings) = try_load(&*text, &[]).unwrap_or_else(|error| panic!("{path:?}: {error:#}"));
            assert!(
                warnings.iter().all(|warning| warning.contains("cgroup")),
                "{path:?}: {warnings:?}"
            );
        }
    }
}

#[test]
fn the_manual_lists_every_setting() {
    let text = std::fs::read_to_string(in_project("docs/configuration.md")).unwrap();
    let mut listed = BTreeSet::new();
    for section in text.split("\n## Reloading").next().unwrap().split("### `[").skip(1) {
        let (table, rest) = section.split_once(']').unwrap();
        let cells = rest
            .lines()
            .filter_map(|line| line.strip_prefix("| `")?.split_once("` |"));
        listed.extend(
            cells
                .flat_map(|(keys, _)| keys.split("`, `"))
                .map(|key| format!("{table}.{key}")),
        );
    }
    assert_eq!(listed, every_setting());
}
