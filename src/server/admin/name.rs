//! Which rule applies to one name, and why its object is or is not cached.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::proposals::spell;
use crate::cache::{Basis, Limits};
use crate::proxy::{Proxy, Standing};
use crate::s3::{Error, Name};

/// What `GET /api/explain?name=BUCKET/KEY` answers.
#[derive(Serialize, Deserialize)]
pub struct NameExplanation {
    pub name: String,
    /// The name of the rule that applies, if any does.
    pub rule: Option<String>,
    pub max_age: String,
    pub range_max_age: String,
    pub list_max_age: String,
    /// These two are `None` unless the object exists and may be cached.
    pub size: Option<u64>,
    pub cached_bytes: Option<u64>,
    /// The same in sentences: where the ages come from, what they mean, and what is cached or why nothing is.
    pub reasons: Vec<String>,
}

pub async fn explain_name(proxy: &Proxy, name: Name) -> Result<NameExplanation, Error> {
    if name.key().is_empty() {
        return Err(Error::invalid_argument("Name an object, as in s3://BUCKET/KEY."));
    }
    let (basis, limits) = (proxy.basis(&name), proxy.limits(&name));
    let mut explanation = NameExplanation {
        name: name.as_str().to_owned(),
        rule: basis.rule.as_ref().map(|rule| rule.name.clone()),
        max_age: spell(limits.max_age),
        range_max_age: spell(limits.range_max_age),
        list_max_age: spell(limits.list_max_age),
        size: None,
        cached_bytes: None,
        reasons: origins(&basis, &limits),
    };
    if !limits.cache {
        let verdict = "Not cached: that rule has cache = false, so every read goes to the store.";
        explanation.reasons.push(verdict.into());
        return Ok(explanation);
    }
    explanation.reasons.extend(ages(&limits));
    let standing = proxy.inspect(&name).await?;
    if let Standing::Cacheable { size, cached_bytes, .. } = standing {
        (explanation.size, explanation.cached_bytes) = (Some(size), Some(cached_bytes));
    }
    explanation.reasons.push(verdict(&standing));
    Ok(explanation)
}

fn origins(basis: &Basis, limits: &Limits) -> Vec<String> {
    let mut sentences = vec![match &basis.rule {
        Some(rule) => format!(
            "The rule rules.{} applies, since {:?} is the longest match for this name.",
            rule.name,
            rule.pattern.glob().glob()
        ),
        None => "No rule matches this name.".into(),
    }];
    if !limits.cache {
        return sentences;
    }
    let source = if basis.is_in_snapshot {
        "--snapshot"
    } else {
        "[freshness]"
    };
    sentences.push(format!("Ages that no rule sets come from {source}."));
    if limits.max_age > limits.configured_max_age {
        sentences
            .push("Table formats write a file of this name only once, so GETs get an hour (table_formats).".into());
    }
    if basis.is_commit_log {
        sentences.push("The name belongs to a table's commit log, so its listings and 404s are never cached.".into());
    }
    sentences
}

fn ages(limits: &Limits) -> [String; 4] {
    let when = |what: &str, age: Duration, setting: &str| match age {
        Duration::ZERO => format!("{what} asks the store each time ({setting} is 0s)."),
        Duration::MAX => format!("{what} asks the store only once ({setting} is forever)."),
        _ => format!(
            "{what} may rely on an answer that is up to {} old ({setting}).",
            spell(age)
        ),
    };
    [
        when("A GET that starts a read", limits.max_age, "max_age"),
        when("A HEAD", limits.configured_max_age, "max_age"),
        when("A further range", limits.range_max_age, "range_max_age"),
        when("A read of a missing object", limits.list_max_age, "list_max_age"),
    ]
}

fn verdict(standing: &Standing) -> String {
    match *standing {
        Standing::Cacheable {
            size,
            cached_bytes,
            stays_in_memory,
        } => {
            let mut text = match cached_bytes {
                _ if cached_bytes == size => format!("Cached: all {} of the current version.", ByteSize(size)),
                0 => "Not cached yet: this proxy has not read the current version, or has evicted it.".into(),
                _ => format!("Partly cached: {} of {}.", ByteSize(cached_bytes), ByteSize(size)),
            };
            if stays_in_memory {
                text.push_str(" The object is under a KMS key, so it stays off the disk (cache.disk_is_encrypted).");
            }
            text
        }
        Standing::NoStore => {
            "Not cached: the store marks the object no-store. A rule with ignore_no_store = true caches it.".into()
        }
        Standing::Uncacheable => "Not cached: the object is archived, or the store gives it no strong ETag.".into(),
        Standing::Failed(ref error) => {
            format!("Not cached: a HEAD of the object got {} {error}", error.status.as_u16())
        }
    }
}
