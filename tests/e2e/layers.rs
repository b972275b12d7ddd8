//! Imports point one way, down the list in `docs/architecture.md`.

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 8] = ["cli", "server", "proxy", "cache", "upstream", "s3", "metrics", "config"];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(folder) => folder.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(
            path.extension()
                .is_some_and(|kind| kind == "rs")
                .then(|| path.to_owned()),
        ),
    }
}

#[test]
fn no_layer_names_one_above_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in sources(&src) {
        let top = Path::new(file.strip_prefix(&src).unwrap().iter().next().unwrap())
            .file_stem()
            .unwrap();
        if top == "lib" || top == "main" {
            continue;
        }
        let own = LAYERS
            .iter()
            .position(|layer| top == *layer)
            .unwrap_or_else(|| panic!("{top:?} is in no layer"));
        let text = fs::read_to_string(&file).unwrap();
        let grouped = text
            .split("crate::{")
            .skip(1)
            .flat_map(|rest| rest.split(';').next().unwrap().split(','));
        for path in text.split("crate::").skip(1).chain(grouped) {
            let named = path
                .trim_start()
                .split(|each: char| !each.is_alphanumeric())
                .next()
                .unwrap();
            assert!(!LAYERS[..own].contains(&named), "{} imports {named}", file.display());
        }
    }
}
