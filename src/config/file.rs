//! The TOML file. Every value is kept as text, so that a secret that looks like a number stays as it was written.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use config::{Map, Value};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::origins::{Origins, has_named_tables};

/// Enough for tens of thousands of keys, yet a wrong path cannot fill the memory.
const MAX_FILE: u64 = 16 << 20;
/// The rest of the file is parsed again for each layer.
const MAX_LAYERS: usize = 32;

/// A small text file as editors save it: UTF-8, or UTF-16 with a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let name = path.display();
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    let length = read.with_context(|| format!("cannot read {name}"))? as u64;
    ensure!(length <= MAX_FILE, "{name} is over 16 MiB: is it the right file?");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let is_text = !is_malformed && !text.contains('\0');
    ensure!(is_text, "{name} is not UTF-8 text: save it as UTF-8");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The file as layers that set different keys.
///
/// TOML lets a table be opened only once. But people add a block such as `[cache]` to the end of a file that has one
/// already, and what they mean is clear. So each repeated header starts a new layer.
pub fn read(path: &Path, origins: &mut Origins) -> Result<Vec<Value>> {
    let text = read_text(path)?;
    let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let mut file = File { path, text, line_ends };
    let mut layers = Vec::new();
    loop {
        let repeat = DeTable::parse(&file.text)
            .err()
            .and_then(|error| file.repeated_header(&error));
        let end = repeat.filter(|_| layers.len() < MAX_LAYERS).unwrap_or(file.text.len());
        let root = DeTable::parse(&file.text[..end]).map_err(|error| file.syntax_error(&error))?;
        layers.push(file.table(&[], root.get_ref(), origins)?);
        if end == file.text.len() {
            return Ok(layers);
        }
        // What has been read is blanked and not removed, so that errors still name the right line.
        let blank = |byte| if byte == b'\n' { '\n' } else { ' ' };
        let blanked = String::from_iter(file.text[..end].bytes().map(blank));
        file.text.replace_range(..end, &blanked);
    }
}

struct File<'a> {
    path: &'a Path,
    text: String,
    line_ends: Vec<usize>,
}

impl File<'_> {
    fn lines_before(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset)
    }

    fn place(&self, offset: usize) -> String {
        format!("{}, line {}", self.path.display(), self.lines_before(offset) + 1)
    }

    /// Where the line starts, if the error is about a header that an earlier line has too.
    fn repeated_header(&self, error: &toml::de::Error) -> Option<usize> {
        let start = self.text.get(..error.span()?.start)?.rfind('\n')? + 1;
        let is_header = self.text[start..].trim_start().starts_with('[');
        (is_header && error.message().starts_with("duplicate key")).then_some(start)
    }

    /// The parser's own report quotes the line, which may hold a secret. This one quotes a key at most.
    fn syntax_error(&self, error: &toml::de::Error) -> anyhow::Error {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.lines_before(offset)).unwrap_or_default();
        let is_pasted = |each: &char| matches!(each, '\u{A0}' | '\u{2000}'..='\u{202F}' | '\u{3000}' | '\u{FEFF}');
        let hint = match line.chars().take_while(|each| *each != '#').find(is_pasted) {
            Some(each) => format!("; retype the typographic space, dash or quote U+{:04X}", each as u32),
            None => match key_of(line) {
                Some(key) => format!("; a setting is given once, and text needs quotes: {key} = \"...\""),
                None => String::new(),
            },
        };
        anyhow!("{} is not valid TOML: {}{hint}", self.place(offset), error.message())
    }

    /// `path` holds the keys that lead to the table.
    fn table(&self, path: &[&str], table: &DeTable<'_>, origins: &mut Origins) -> Result<Value> {
        let name = &path.join(".");
        let mut entries = Map::new();
        for (key, value) in table {
            let place = self.place(key.span().start);
            let key = key.get_ref();
            if !value.get_ref().is_table() && origins.has(name, key) {
                return Err(origins.error(name, key, format!("is set again in {place}; keep one of the two")));
            }
            origins.note(name, key, place);
            let path = [path, &[key.as_ref()]].concat();
            if has_placeholder(value.get_ref()) {
                let problem = format!(
                    "${{...}} is not expanded in this file; remove the setting here, and give its value in the variable {}",
                    variable_for(&path)
                );
                return Err(origins.error(name, key, problem));
            }
            let value = match value.get_ref() {
                DeValue::Table(table) => self.table(&path, table, origins)?,
                // serde would take a list for a table's values, in the order of their declaration.
                DeValue::Array(_) if name.is_empty() || has_named_tables(name) => {
                    return Err(origins.not_a_table(name, key));
                }
                DeValue::Array(items) => Vec::from_iter(items.iter().map(|item| self.scalar(item))).into(),
                _ => self.scalar(value).into(),
            };
            entries.insert(key.to_string(), value);
        }
        Ok(entries.into())
    }

    fn scalar(&self, value: &Spanned<DeValue<'_>>) -> Option<String> {
        match value.get_ref() {
            DeValue::Table(_) | DeValue::Array(_) => None,
            DeValue::String(text) => Some(text.to_string()),
            _ => self.text.get(value.span()).map(str::to_owned),
        }
    }
}

/// Whether a value holds `${NAME}` or `${NAME:-default}`, which other programs replace with a variable's value.
/// Taken as it stands, such a text would become a secret that anyone who sees the file's template knows.
fn has_placeholder(value: &DeValue<'_>) -> bool {
    match value {
        DeValue::String(text) => text.split_once("${").is_some_and(|(_, rest)| rest.contains('}')),
        DeValue::Array(items) => items.iter().any(|item| has_placeholder(item.get_ref())),
        _ => false,
    }
}

/// The environment variable that gives the setting at `path`.
fn variable_for(path: &[&str]) -> String {
    let name = path.join("__").to_uppercase().replace(['-', '.'], "_");
    format!("NEARSIDE_{}", name.escape_debug())
}

/// Only what is spelled like a setting, since a secret pasted on a line of its own may hold `=` too.
fn key_of(line: &str) -> Option<&str> {
    let (key, value) = line.split_once('=')?;
    let last = key.trim().rsplit('.').next()?;
    let is_setting = last.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    (is_setting && !value.trim_matches('=').is_empty()).then_some(key.trim())
}
