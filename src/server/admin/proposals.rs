//! The rule that would end the wait for a dataset, written so that it takes nothing from the rules that are running.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::groups::Group;
use crate::config::{FOREVER, Rule};
use crate::proxy::Proxy;
use crate::s3::Name;
use crate::server::usage::Cause;

/// Objects in use are revalidated in the background, so a longer age would gain little.
const PROPOSED_AGE: &str = "5m";
/// The hour that GETs of such names have anyway. A rule with less would shorten it.
const WRITE_ONCE_AGE: &str = "1h";
pub const ENOUGH_REQUESTS: u64 = 20;

#[derive(Serialize, Deserialize)]
pub struct Proposal {
    pub reason: String,
    /// TOML for the settings file.
    pub settings: String,
    /// Where the TOML goes, and what makes it count.
    pub placement: String,
    pub risk: String,
    /// Of the time waited so far, as far as that can be told.
    pub saves_seconds: f64,
}

/// What a proxy that was started by `nearside run` has to know for its advice.
pub struct RunContext {
    /// The settings file that the next such run would read.
    pub settings_file: String,
    /// The same run with `--snapshot`. `None` if this one has that flag.
    pub snapshot_command: Option<String>,
}

/// A new rule can be added anywhere, and SIGHUP applies it. Any other setting may have a value already, and is fixed
/// while the proxy runs.
pub fn placement(run: Option<&RunContext>, is_rule: bool) -> String {
    let file = run.map_or("the file that --config names", |run| &run.settings_file);
    match (is_rule, run) {
        (true, Some(_)) => format!("Add this to the end of {file}, for the next run."),
        (true, None) => format!("Add this to the end of {file}, and send the proxy SIGHUP."),
        (false, _) => format!("Set this in {file}, in place of any earlier value or flag, and restart."),
    }
}

pub struct Proposer<'a> {
    placement: String,
    /// How long reads and listings have waited in the directories that were proposed an age.
    pub seconds_without_an_age: f64,
    proxy: &'a Proxy,
    /// Longest pattern first.
    rules: Vec<Rule>,
    /// Of running and proposed rules, in lower case.
    names: BTreeSet<String>,
}

impl<'a> Proposer<'a> {
    pub fn new(proxy: &'a Proxy, run: Option<&RunContext>) -> Self {
        let rules = proxy.rules();
        let names = rules.iter().map(|rule| rule.name.to_lowercase()).collect();
        Self {
            placement: placement(run, true),
            seconds_without_an_age: 0.0,
            proxy,
            rules,
            names,
        }
    }

    /// The error is a note that says why no rule is proposed. It is `None` if there is nothing worth saying.
    pub fn rule_for(&mut self, group: &Group) -> Result<Proposal, Option<String>> {
        let Group { root, usage, .. } = group;
        let (Some(pattern), Some(sample)) = (&group.pattern, usage.data.sample_of_a_set()) else {
            return Err(why_unsafe(group));
        };
        let limits = self.proxy.limits(sample);
        let waited_for = |causes: [Cause; 2]| causes.iter().any(|cause| usage.wait(*cause).requests > 0);
        let lacks_list_age =
            pattern.covers_listings && waited_for([Cause::Listing, Cause::NotFound]) && limits.list_max_age.is_zero();
        let lacks_age = limits.configured_max_age.is_zero()
            && (lacks_list_age || usage.has_no_store || waited_for([Cause::Miss, Cause::Revalidation]));
        if !limits.cache || !(lacks_age || lacks_list_age || usage.has_no_store) {
            return Err(None);
        }

        let age = if limits.is_write_once {
            WRITE_ONCE_AGE
        } else {
            PROPOSED_AGE
        };
        let mut added = Vec::new();
        let mut reason = format!("Each listing under {root} asks the store, and nothing there was seen to change.");
        if lacks_age {
            added.push(format!("max_age = \"{age}\""));
            reason = format!(
                "The store is asked each time a client starts to read an object under {root}, and none was seen to change."
            );
        }
        if lacks_list_age {
            added.push(format!("list_max_age = \"{age}\""));
        }
        let late = format!("that goes around the proxy shows up to {age} late");
        let mut risks = match (lacks_age, lacks_list_age) {
            (true, true) => vec![format!("An overwrite or delete {late}, and so does a new object.")],
            (true, false) => vec![format!("An overwrite or delete {late}.")],
            (false, true) => vec![format!("A new object {late}, and so do changes to a listing.")],
            (false, false) => Vec::new(),
        };
        let mut saves_seconds = usage.wait(Cause::Revalidation).elapsed;
        if lacks_list_age {
            saves_seconds += usage.repeats.elapsed;
        }
        if usage.has_no_store {
            added.push("ignore_no_store = true".into());
            risks.push("Objects that their owner marked no-store are kept.".into());
            reason = format!("The store marks objects under {root} no-store, so none is cached.");
            saves_seconds += usage.repeated_bypasses.elapsed;
        } else if usage.wait(Cause::Miss).requests >= ENOUGH_REQUESTS {
            reason.push_str(" With an allowed age, first reads can be prefetched too.");
        }

        let kept = self.settings_to_keep(root, sample, &pattern.glob, &added)?;
        let mut lines = vec![
            format!("[rules.{}]", self.new_name(root)),
            format!("match = {}", quoted(&pattern.glob)),
        ];
        lines.extend(added.into_iter().chain(kept));
        if lacks_age || lacks_list_age {
            self.seconds_without_an_age += usage.total_wait().elapsed - usage.wait(Cause::Write).elapsed;
        }
        Ok(Proposal {
            placement: self.placement.clone(),
            reason,
            settings: lines.join("\n"),
            risk: risks.join(" "),
            saves_seconds,
        })
    }

    /// Only the longest matching rule applies, so a new one must repeat the rule that it replaces, and replace no other.
    fn settings_to_keep(
        &self,
        root: &str,
        sample: &Name,
        pattern: &str,
        added: &[String],
    ) -> Result<Vec<String>, String> {
        let advice = added.join(" and ");
        for rule in &self.rules {
            let name = &rule.name;
            let text = rule.pattern.glob().glob();
            let covers_all = text == "**"
                || text
                    .strip_suffix("**")
                    .is_some_and(|start| start.ends_with('/') && root.starts_with(start));
            if text.len() >= pattern.len() && rule.pattern.is_match(sample.as_str()) {
                return Err(format!("{root} is under rules.{name}, where {advice} would help."));
            }
            if covers_all {
                return Ok(lines_of(rule, added));
            }
            if text.len() <= pattern.len() && may_match_under(text, root) {
                return Err(format!(
                    "For {root}, {advice} would help, but a new rule could override rules.{name}."
                ));
            }
        }
        Ok(Vec::new())
    }

    fn new_name(&mut self, root: &str) -> String {
        let stem = root
            .trim_end_matches('/')
            .replace(|each: char| !each.is_ascii_alphanumeric(), "_");
        let mut name = stem.clone();
        for number in 2.. {
            if self.names.insert(name.to_lowercase()) {
                break;
            }
            name = format!("{stem}_{number}");
        }
        name
    }
}

/// Judged by the pattern's text up to its first wildcard.
fn may_match_under(pattern: &str, root: &str) -> bool {
    let literal = pattern.split(['*', '?', '[', '{', '\\']).next().unwrap_or_default();
    let rest = &pattern[literal.len()..];
    let goes_deeper = rest.contains('/') || rest.contains("**");
    match root.strip_prefix(literal) {
        Some(below) => goes_deeper || below.is_empty(),
        None => literal.starts_with(root),
    }
}

/// What `rule` sets, but for the keys of `added`.
fn lines_of(rule: &Rule, added: &[String]) -> Vec<String> {
    let ages = [
        ("max_age", rule.max_age),
        ("range_max_age", rule.range_max_age),
        ("list_max_age", rule.list_max_age),
        ("stale_if_error", rule.stale_if_error),
    ];
    let mut settings = Vec::new();
    for (key, age) in ages {
        if let Some(age) = age {
            settings.push((key, format!("\"{}\"", spell(age))));
        }
    }
    if rule.ignore_no_store {
        settings.push(("ignore_no_store", "true".into()));
    }
    settings
        .into_iter()
        .filter(|(key, _)| !added.iter().any(|line| line.starts_with(key)))
        .map(|(key, value)| format!("{key} = {value}"))
        .collect()
}

/// A TOML string. A person will paste it, so characters that are invisible or reorder the line are spelled as escapes.
fn quoted(text: &str) -> String {
    let spell = |each: char| {
        // After a letter, `escape_debug` lets a combining mark stand, as scripts such as Devanagari need.
        let is_visible = format!("a{each}").escape_debug().count() == 2;
        match each {
            '"' | '\\' => format!("\\{each}"),
            _ if is_visible || each == '\'' => each.to_string(),
            _ => format!("\\U{:08X}", u32::from(each)),
        }
    };
    format!("\"{}\"", String::from_iter(text.chars().map(spell)))
}

pub fn spell(age: Duration) -> String {
    if age == FOREVER {
        "forever".into()
    } else {
        humantime::format_duration(age).to_string()
    }
}

fn why_unsafe(group: &Group) -> Option<String> {
    let Group { root, usage, .. } = group;
    if usage.has_commit_log {
        return Some(format!(
            "{root} holds a table's commit log. Readers look there for new commits, so Nearside proposes no rule for this prefix."
        ));
    }
    let why = if let Some(trouble) = group.trouble {
        trouble.describe()
    } else if usage.has_other_names && usage.total_wait().requests >= ENOUGH_REQUESTS {
        "has names that could be locks, logs or pointers"
    } else {
        return None;
    };
    Some(format!("{root} {why}, so Nearside proposes no rule for this prefix."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_script_is_quoted_as_it_stands_and_what_is_invisible_as_an_escape() {
        assert_eq!(quoted("b/हिन्दी/🙂'/*"), "\"b/हिन्दी/🙂'/*\"");
        let hostile = "می\u{200c}رود\u{202e}\n\"\\\u{7f}";
        assert!(!quoted(hostile).contains(['\u{200c}', '\u{202e}', '\n']));
        let parsed = String::deserialize(toml::de::ValueDeserializer::parse(&quoted(hostile)).unwrap());
        assert_eq!(parsed.unwrap(), hostile);
    }

    #[test]
    fn a_rule_may_match_under_a_root_unless_its_text_rules_that_out() {
        let may = |pattern| may_match_under(pattern, "b/t/");
        assert_eq!(["**/*.json", "b/*/*.json", "b/t/*.json", "b/t/x"].map(may), [true; 4]);
        assert_eq!(["b/*.json", "b/u/**", "c/t/*", "b/tt/*"].map(may), [false; 4]);
    }
}
