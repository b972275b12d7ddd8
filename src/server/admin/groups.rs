//! Groups directories into data sets, and finds for each a glob that is safe to give a longer age.

use std::collections::{BTreeMap, BTreeSet};

use globset::GlobBuilder;

use crate::server::usage::Usage;

/// With more subdirectories in use than this, they are parts of one data set.
const FEW: usize = 4;
/// A directory of any name but those of commit logs, which all start with one of these two.
const DATA_DIRECTORY: &str = "[!_.]*/";

pub type Directories = BTreeMap<String, Usage>;

pub struct Group {
    pub root: String,
    pub usage: Usage,
    /// A name that it covers.
    pub sample: String,
    /// Matches objects only at the depths that were read. `None` if no rule would be safe.
    pub pattern: Option<String>,
}

/// The groups that were waited for, longest wait first.
pub fn groups(directories: &Directories) -> Vec<Group> {
    let mut children = BTreeMap::<&str, usize>::new();
    for directory in directories.keys() {
        *children.entry(parent(directory)).or_default() += 1;
    }
    let mut members = BTreeMap::<&str, Vec<&str>>::new();
    for (directory, usage) in directories {
        let root = if is_unsafe(directory, usage) {
            directory
        } else {
            root_of(directory, &children)
        };
        members.entry(root).or_default().push(directory);
    }
    let mut groups = Vec::new();
    for (root, members) in members {
        let whole = group(root, &members, directories);
        if whole.pattern.is_some() || members == [root] {
            groups.push(whole);
        } else {
            groups.extend(members.iter().map(|each| group(each, &[each], directories)));
        }
    }
    groups.retain(|group| group.usage.total_wait().requests > 0);
    let waited = |group: &Group| group.usage.total_wait().elapsed;
    groups.sort_by(|one, other| waited(other).total_cmp(&waited(one)));
    groups
}

fn group(root: &str, members: &[&str], directories: &Directories) -> Group {
    let usages = || {
        members
            .iter()
            .filter_map(|member| Some((*member, directories.get(*member)?)))
    };
    let mut depths = BTreeSet::new();
    for (member, usage) in usages() {
        let depth = member[root.len()..].matches('/').count();
        depths.extend(depth..=depth + usize::from(usage.levels_below));
    }
    let endings: Vec<_> = depths.iter().map(|depth| DATA_DIRECTORY.repeat(*depth) + "*").collect();
    let pattern = match &endings[..] {
        [only] => format!("{}{only}", escape(root)),
        _ => format!("{}{{{}}}", escape(root), endings.join(",")),
    };
    Group {
        root: root.to_owned(),
        usage: Usage::sum(usages().map(|(_, usage)| usage)),
        sample: format!("{}x", members.last().unwrap_or(&root)),
        pattern: Some(pattern).filter(|pattern| is_printable(root) && is_safe(pattern, root, directories)),
    }
}

/// The directory above its partitions and numbered parts, but not the bucket itself.
fn root_of<'a>(directory: &'a str, children: &BTreeMap<&str, usize>) -> &'a str {
    let mut end = 0;
    for (level, segment) in directory.split_inclusive('/').enumerate() {
        let is_numbered = segment.contains(|each: char| each.is_ascii_digit() || each == '=');
        let has_many_siblings = children.get(&directory[..end]).is_some_and(|count| *count > FEW);
        if level >= 2 && (is_numbered || has_many_siblings) && !directory[end - 1..].contains("/_") {
            break;
        }
        end += segment.len();
    }
    &directory[..end]
}

fn parent(directory: &str) -> &str {
    let inner = directory.strip_suffix('/').unwrap_or(directory);
    inner.rfind('/').map_or("", |slash| &directory[..=slash])
}

/// Iceberg keeps its pointers in `metadata/`, whether or not one was read.
fn is_unsafe(directory: &str, usage: &Usage) -> bool {
    usage.has_changed || usage.has_commit_log || directory.ends_with("/metadata/")
}

fn is_safe(pattern: &str, root: &str, directories: &Directories) -> bool {
    let Ok(glob) = GlobBuilder::new(pattern).literal_separator(true).build() else {
        return false;
    };
    let glob = glob.compile_matcher();
    let mut avoided = directories
        .iter()
        .filter(|(directory, usage)| is_unsafe(directory, usage));
    let is_covered = |(directory, usage): (&String, &Usage)| {
        let overlaps = root.starts_with(directory) || directory.starts_with(root);
        glob.is_match(format!("{directory}x")) || usage.levels_below > 0 && overlaps
    };
    root.contains('/') && !avoided.any(is_covered)
}

fn escape(text: &str) -> String {
    globset::escape(text).replace('\\', "\\\\")
}

/// Whether what a person pastes is what they see.
fn is_printable(text: &str) -> bool {
    text.chars()
        .all(|each| each.is_alphanumeric() || each.is_ascii_graphic() || each == ' ')
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A `!` before a directory marks it as changed.
    fn patterns(directories: &[&str]) -> Vec<String> {
        let entry = |text: &&str| {
            let mut usage = Usage::default();
            usage.waits[0].requests = 1;
            usage.has_changed = text.starts_with('!');
            usage.has_commit_log = crate::cache::is_commit_log(text);
            (text.trim_start_matches('!').to_owned(), usage)
        };
        let groups = groups(&directories.iter().map(entry).collect());
        groups.into_iter().filter_map(|group| group.pattern).collect()
    }

    #[test]
    fn partitions_and_classes_make_one_rule() {
        assert_eq!(patterns(&["b/t/", "b/t/day=1/", "b/t/day=2/"]), ["b/t/{*,[!_.]*/*}"]);
        assert_eq!(
            patterns(&["b/s/ant/", "b/s/bee/", "b/s/cat/", "b/s/dog/", "b/s/elk/"]),
            ["b/s/[!_.]*/*"]
        );
        assert_eq!(patterns(&["b/", "b/a*/"]), ["b/*", "b/a[*]/*"]);
    }

    #[test]
    fn no_rule_covers_a_commit_log_or_what_has_changed() {
        assert_eq!(patterns(&["b/t/_delta_log/", "b/t/day=1/"]), ["b/t/[!_.]*/*"]);
        assert_eq!(patterns(&["b/w/t1/data/", "b/w/t1/metadata/"]), ["b/w/t1/data/*"]);
        assert_eq!(patterns(&["b/t/day=1/", "!b/t/day=2/"]), ["b/t/day=1/*"]);
        assert_eq!(patterns(&["b/\u{202e}/"]), [""; 0]);
    }
}
