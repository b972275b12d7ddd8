//! Groups directories into datasets, and finds for each a glob that is safe to give a longer age.

use std::collections::BTreeMap;

use globset::GlobBuilder;

use super::trouble::{Directories, Trouble, has_data_under, trouble};
use crate::cache::{dataset, is_commit_log};
use crate::s3::Name;
use crate::server::usage::{ICEBERG_MANIFESTS, Usage, escape};

/// If a directory has more subdirectories in use than this, they are taken for parts of one dataset.
const FEW: usize = 4;

pub struct Group {
    pub root: String,
    pub usage: Usage,
    /// `None` if no rule would be safe.
    pub pattern: Option<Pattern>,
    /// The first that any of its directories has.
    pub trouble: Option<Trouble>,
}

/// Matches only names that are shaped like the data that was read.
pub struct Pattern {
    pub glob: String,
    pub covers_listings: bool,
}

/// What the directories say together.
struct Survey<'a> {
    directories: &'a Directories,
    /// How many subdirectories of each are in use.
    children: BTreeMap<&'a str, usize>,
    troubles: BTreeMap<&'a str, Trouble>,
    /// No rule may reach into these.
    avoided: BTreeMap<&'a str, &'a Usage>,
    /// The directories of tables that have a commit log.
    tables: Vec<&'a str>,
}

/// The groups that were waited for, longest wait first.
pub fn groups(directories: &Directories, is_write_once: &dyn Fn(&Name) -> bool) -> Vec<Group> {
    let survey = Survey::of(directories, is_write_once);
    let mut members = BTreeMap::<&str, Vec<&str>>::new();
    for directory in directories.keys() {
        members.entry(survey.root_of(directory)).or_default().push(directory);
    }
    let mut groups = Vec::new();
    for (root, members) in members {
        let whole = survey.group(root, &members);
        if whole.pattern.is_some() || !whole.usage.data.has_objects() || members == [root] {
            groups.push(whole);
        } else {
            groups.extend(members.iter().map(|each| survey.group(each, &[each])));
        }
    }
    groups.retain(|group| group.usage.total_wait().is_any());
    let waited = |group: &Group| group.usage.total_wait().elapsed;
    groups.sort_by(|one, other| waited(other).total_cmp(&waited(one)));
    groups
}

impl<'a> Survey<'a> {
    fn of(directories: &'a Directories, is_write_once: &dyn Fn(&Name) -> bool) -> Self {
        let mut survey = Self {
            directories,
            children: BTreeMap::new(),
            troubles: BTreeMap::new(),
            avoided: BTreeMap::new(),
            tables: Vec::new(),
        };
        for (directory, usage) in directories {
            *survey.children.entry(parent(directory)).or_default() += 1;
            let trouble = trouble(directories, directory, is_write_once);
            survey
                .troubles
                .extend(trouble.map(|trouble| (directory.as_str(), trouble)));
            let is_absent_partition = usage.data.has_partition() && !has_data_under(directories, directory);
            if trouble.is_some() || usage.has_commit_log || is_icebergs(directory) || is_absent_partition {
                survey.avoided.insert(directory, usage);
            }
            if is_commit_log(directory) && usage.has_commit_log {
                survey.tables.push(parent(directory));
            } else if usage.has_commit_log {
                survey.tables.push(directory);
            }
        }
        survey
    }

    /// The directory's dataset, or a directory above that if what clients did shows the dataset to be a part of it.
    fn root_of(&self, directory: &'a str) -> &'a str {
        if self.avoided.contains_key(directory) {
            return directory;
        }
        let dataset = dataset(directory);
        let mut end = widest_root(directory).len();
        for segment in directory[end..].split_inclusive('/') {
            if end >= dataset.len() || self.is_split_into_parts(&directory[..end]) {
                break;
            }
            end += segment.len();
        }
        &directory[..end]
    }

    /// Whether many of its subdirectories are in use, or one listing of it has named the objects in them.
    fn is_split_into_parts(&self, directory: &str) -> bool {
        let has_many_children = self.children.get(directory).is_some_and(|count| *count > FEW);
        let usage = self.directories.get(directory);
        has_many_children || usage.is_some_and(|usage| usage.data.has_objects_in_subdirectories())
    }

    fn group(&self, root: &str, members: &[&str]) -> Group {
        let mut usage = Usage::default();
        for member in members {
            if let Some(own) = self.directories.get(*member) {
                usage.add(&member[root.len()..], own);
            }
        }
        let trouble = members.iter().find_map(|member| self.troubles.get(member).copied());
        let pattern = if is_icebergs(root) && trouble.is_none() {
            manifests(root, &usage)
        } else {
            self.pattern(root, &usage)
        };
        Group {
            root: root.to_owned(),
            pattern,
            trouble,
            usage,
        }
    }

    fn pattern(&self, root: &str, usage: &Usage) -> Option<Pattern> {
        usage.data.sample_of_a_set()?;
        let objects = usage.data.object_globs();
        // A client that only lists is watching the directory, and not reading it.
        if objects.is_empty() || usage.object_bytes == 0 || !root.contains('/') || !self.is_safe(root, usage) {
            return None;
        }
        // A cached listing hides new names, so listings are left out of the rule in three cases. Where clients write,
        // other machines probably do too. Where clients use names that are not data, a new name may be a lock. And in
        // a table, a writer that sees a commit in the log but not that commit's files in a listing would drop those
        // files.
        let is_in_a_table = self.tables.iter().any(|table| root.starts_with(table));
        let mut endings = Vec::new();
        if !(usage.has_writes || usage.has_new_names || usage.has_other_names || is_in_a_table) {
            endings = usage.data.listing_globs();
        }
        let covers_listings = !endings.is_empty();
        endings.extend(objects);
        let glob = one_glob(root, &endings)?;
        Some(Pattern { glob, covers_listings })
    }

    /// Whether the shapes in `usage` stay out of every avoided directory.
    fn is_safe(&self, root: &str, usage: &Usage) -> bool {
        let mut reached = Vec::new();
        for below in usage.data.directory_globs() {
            match GlobBuilder::new(&(escape(root) + below))
                .literal_separator(true)
                .build()
            {
                Ok(glob) => reached.push(glob.compile_matcher()),
                Err(_) => return false,
            }
        }
        !self.avoided.iter().any(|(directory, usage)| {
            // With `levels_below`, the row also stands for directories under it, and any of them may be the unsafe one.
            let overlaps = root.starts_with(directory) || directory.starts_with(root);
            overlaps && (usage.levels_below > 0 || reached.iter().any(|glob| glob.is_match(directory)))
        })
    }
}

/// How far up a directory may be grouped. A rule for a whole bucket would reach too much, so the bucket's first
/// directory stays. Programs keep their own state in directories like `_temporary/`, so those stay too.
fn widest_root(directory: &str) -> &str {
    let mut walked = 0;
    let mut kept = 0;
    for (level, segment) in directory.split_inclusive('/').enumerate() {
        walked += segment.len();
        if level < 2 || segment.starts_with('_') {
            kept = walked;
        }
    }
    &directory[..kept]
}

fn parent(directory: &str) -> &str {
    let inner = directory.strip_suffix('/').unwrap_or(directory);
    inner.rfind('/').map_or("", |slash| &directory[..=slash])
}

/// Iceberg keeps its pointers in `metadata/`, so that directory is avoided even if no pointer was read.
fn is_icebergs(directory: &str) -> bool {
    directory.ends_with("/metadata/")
}

/// The only names in Iceberg's `metadata/` that may have an age.
fn manifests(root: &str, usage: &Usage) -> Option<Pattern> {
    usage.data.sample_of_a_set()?;
    let mut endings = usage.data.object_globs();
    endings.retain(|ending| ICEBERG_MANIFESTS.contains(&ending.as_str()));
    Some(Pattern {
        glob: one_glob(root, &endings)?,
        covers_listings: false,
    })
}

fn one_glob(root: &str, endings: &[String]) -> Option<String> {
    match endings {
        [] => None,
        [only] => Some(format!("{}{only}", escape(root))),
        _ => Some(format!("{}{{{}}}", escape(root), endings.join(","))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each path is a large object that was read, or with a final slash a listing. A `!` marks its directory as changed.
    fn patterns(paths: &[&str]) -> Vec<String> {
        let mut directories = Directories::new();
        for path in paths {
            let name = Name::parse(path.trim_start_matches('!')).unwrap();
            let usage = directories.entry(name.folder().to_owned()).or_default();
            usage.waits[0].requests += 1;
            usage.has_changed |= path.starts_with('!');
            usage.has_commit_log |= is_commit_log(name.key());
            if path.ends_with('/') {
                usage.data.add_listing();
            } else {
                usage.object_bytes += 1 << 20;
                usage.has_other_names |= !usage.data.add_object(name.folder(), &name, 1 << 20);
            }
        }
        let patterns = groups(&directories, &|_| false)
            .into_iter()
            .filter_map(|group| group.pattern);
        patterns.map(|pattern| pattern.glob).collect()
    }

    #[test]
    fn partitions_and_classes_make_one_rule() {
        assert_eq!(
            patterns(&["b/t/", "b/t/day=1/part-0.csv", "b/t/day=2/part-1.csv"]),
            ["b/t/{,day=*/part-[0-9]*.csv}"]
        );
        let classes = ('a'..='z').flat_map(|class| [format!("b/s/{class}/"), format!("b/s/{class}/1.jpg")]);
        let classes = Vec::from_iter(classes);
        assert_eq!(
            patterns(&Vec::from_iter(classes.iter().map(String::as_str))),
            ["b/s/[!_.]*/[0-9]*.jpg"]
        );
        assert_eq!(patterns(&["b/a.h5", "b/a*,/1.tar"]), ["b/a.h5", "b/a[*][,]/[0-9]*.tar"]);
    }

    #[test]
    fn datasets_under_one_numbered_directory_get_a_rule_each() {
        assert_eq!(
            patterns(&["b/w/v2/orders/7/1.orc", "b/w/v2/users/1.orc"]),
            ["b/w/v2/orders/[0-9]*/[0-9]*.orc", "b/w/v2/users/[0-9]*.orc"]
        );
        assert_eq!(patterns(&["b/day=1/1.csv"]), ["b/day=1/[0-9]*.csv"]);
    }

    #[test]
    fn no_rule_covers_a_commit_log_or_what_has_changed() {
        assert_eq!(
            patterns(&["b/w/t1/data/1.orc", "b/w/t1/metadata/1.avro"]),
            ["b/w/t1/data/[0-9]*.orc"]
        );
        assert_eq!(
            patterns(&["b/t/day=1/1.csv", "!b/t/day=2/1.csv"]),
            ["b/t/day=1/[0-9]*.csv"]
        );
        assert_eq!(
            patterns(&[
                "b/t/metadata/a5-m0.avro",
                "b/t/metadata/v1.metadata.json",
                "b/t/metadata/1.avro"
            ]),
            ["b/t/metadata/*-m[0-9]*.avro"]
        );
    }

    #[test]
    fn listings_are_covered_only_where_nothing_but_data_is_in_use() {
        let listed = ["b/t/day=1/", "b/t/day=1/1.orc"];
        assert_eq!(patterns(&listed), ["b/t/{day=*/,day=*/[0-9]*.orc}"]);
        for other in ["b/t/.hoodie/hoodie.properties", "b/t/day=1/LOCK"] {
            assert_eq!(patterns(&[listed[0], listed[1], other]), ["b/t/day=*/[0-9]*.orc"]);
        }
    }
}
