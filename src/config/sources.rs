//! Where settings come from: flags win over variables, which win over the file.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::table::{Entry, Table, Value};
use super::{Config, read};

const PREFIX: &str = "NEARSIDE_";
/// Room for tens of thousands of keys, yet a wrong path cannot fill the memory.
const MAX_FILE: u64 = 16 << 20;

/// Kept for the life of the process, so that a reload reads the file again under the same variables and flags.
#[derive(Clone, Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    pub variables: Vec<(OsString, OsString)>,
    pub flags: Vec<Flag>,
}

#[derive(Clone)]
pub struct Flag {
    pub name: &'static str,
    /// The dotted name of the setting that it overrides.
    pub setting: &'static str,
    pub value: String,
}

impl Sources {
    /// The settings, and warnings about those that have no effect.
    pub fn load(&self) -> Result<(Config, Vec<String>)> {
        let mut table = self.file.as_deref().map(read_file).transpose()?.unwrap_or_default();
        let mut warnings = Vec::new();
        for (name, value) in &self.variables {
            let Some((name, rest)) = name.to_str().and_then(|name| Some((name, name.strip_prefix(PREFIX)?))) else {
                continue;
            };
            if rest.contains("__") {
                let value = value.to_str().with_context(|| format!("{name} is not UTF-8"))?;
                table.set(&rest.split("__").collect::<Vec<_>>(), value, name)?;
            } else if lacks_an_underscore(rest) {
                warnings.push(format!(
                    "{name} is ignored: two underscores go between a section and its key"
                ));
            }
        }
        for flag in &self.flags {
            table.set(&flag.setting.split('.').collect::<Vec<_>>(), &flag.value, flag.name)?;
        }
        Ok((read::config(table, &mut warnings)?, warnings))
    }
}

/// Kubernetes injects `NEARSIDE_CACHE_PORT` and the like for a Service named nearside-cache: those are no typos.
fn lacks_an_underscore(name: &str) -> bool {
    let names_section = name
        .split_once('_')
        .is_some_and(|(first, _)| read::SECTIONS.contains(&&*first.to_lowercase()));
    names_section && !name.contains("_PORT") && !name.contains("_SERVICE_")
}

/// A small text file as editors save it: UTF-8, or UTF-16 with a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    if read.with_context(|| format!("cannot read {}", path.display()))? as u64 > MAX_FILE {
        bail!(
            "{} is over {} MiB: is it the right file?",
            path.display(),
            MAX_FILE >> 20
        );
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks::<2>() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit))
            .collect::<Result<String, _>>()
            .ok(),
        _ => None,
    };
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    let text = text.filter(|text| !text.contains('\0'));
    let text = text.with_context(|| format!("{} is not UTF-8 text: save it as UTF-8", path.display()))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn read_file(path: &Path) -> Result<Table> {
    let text = read_text(path)?;
    let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let file = File {
        path,
        text: &text,
        line_ends,
    };
    file.table(
        DeTable::parse(&text)
            .map_err(|error| file.syntax_error(&error))?
            .get_ref(),
    )
}

struct File<'a> {
    path: &'a Path,
    text: &'a str,
    line_ends: Vec<usize>,
}

impl File<'_> {
    fn lines_before(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset)
    }

    fn place(&self, offset: usize) -> String {
        format!("{}, line {}", self.path.display(), self.lines_before(offset) + 1)
    }

    /// The parser's own report quotes the line, which may hold a secret. This one quotes the key at most.
    fn syntax_error(&self, error: &toml::de::Error) -> anyhow::Error {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.lines_before(offset)).unwrap_or_default();
        let is_key = |key: &&str| key.rsplit('.').next().is_some_and(read::is_setting);
        let key = line.split_once('=').map(|(key, _)| key.trim()).filter(is_key);
        let is_pasted = |each: &char| matches!(each, '\u{A0}' | '\u{2000}'..='\u{202F}' | '\u{3000}' | '\u{FEFF}');
        let pasted = line.chars().take_while(|each| *each != '#').find(is_pasted);
        let hint = match (pasted, key) {
            (Some(each), _) => format!(
                "; retype the typographic space, dash or quote U+{:04X}",
                u32::from(each)
            ),
            (None, Some(key)) => format!("; a setting is given once, and text needs quotes: {key} = \"...\""),
            (None, None) => String::new(),
        };
        anyhow!("{} is not valid TOML: {}{hint}", self.place(offset), error.message())
    }

    fn table(&self, table: &DeTable<'_>) -> Result<Table> {
        let mut entries = Vec::new();
        for (key, value) in table {
            let (name, origin) = (key.get_ref().to_string(), self.place(key.span().start));
            let value = match value.get_ref() {
                DeValue::Table(table) => Value::Table(self.table(table)?),
                DeValue::Array(items) => {
                    let items = items.iter().map(|item| self.scalar(item)).collect::<Option<_>>();
                    Value::List(items.with_context(|| {
                        format!("{name} ({origin}): a list holds only text; name each table, as in [{name}.NAME]")
                    })?)
                }
                _ => Value::Text(self.scalar(value).unwrap_or_default()),
            };
            entries.push(Entry { name, origin, value });
        }
        Ok(Table::of(entries))
    }

    fn scalar(&self, value: &Spanned<DeValue<'_>>) -> Option<String> {
        match value.get_ref() {
            DeValue::Table(_) | DeValue::Array(_) => None,
            DeValue::String(text) => Some(text.to_string()),
            _ => self.text.get(value.span()).map(str::to_owned),
        }
    }
}
