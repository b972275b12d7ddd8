//! `nearside explain`.

use anyhow::{Context, Result};
use http::Method;

use super::output::{counted, harmless, say, seconds};
use super::remote::Remote;
use crate::s3::Name;
use crate::server::admin::{Explanation, NameExplanation, Proposal, SnapshotAdvice};

const OTHER_VERSION: &str = "the answer is not this version's";

pub async fn run(remote: &Remote, json: bool) -> Result<()> {
    let body = remote.call(Method::GET, "api/explain", None).await?.bytes().await?;
    let explanation: Explanation = serde_json::from_slice(&body).context(OTHER_VERSION)?;
    if json {
        say(serde_json::to_string_pretty(&explanation)?);
        return Ok(());
    }
    for line in lines(&explanation) {
        say(harmless(&line));
    }
    Ok(())
}

pub async fn name(remote: &Remote, name: &Name, json: bool) -> Result<()> {
    let answer = remote.call(Method::GET, "api/explain", Some(("name", name))).await?;
    let explanation: NameExplanation = serde_json::from_slice(&answer.bytes().await?).context(OTHER_VERSION)?;
    if json {
        say(serde_json::to_string_pretty(&explanation)?);
        return Ok(());
    }
    say(harmless(&format!("s3://{}", explanation.name)));
    for reason in &explanation.reasons {
        say(harmless(&format!("  {reason}")));
    }
    Ok(())
}

fn lines(explanation: &Explanation) -> Vec<String> {
    if explanation.causes.is_empty() {
        return vec!["No client has waited for the store yet.".into()];
    }
    let mut lines = vec![format!(
        "Clients waited {} for the store.",
        seconds(explanation.waited_seconds)
    )];
    for each in &explanation.causes {
        let requests = counted(each.requests, "request");
        lines.push(format!(
            "{:>10}  {}: {requests}",
            seconds(each.seconds),
            meaning(&each.cause)
        ));
    }
    lines.extend([String::new(), "By prefix:".into()]);
    for each in &explanation.prefixes {
        let cause = each.causes.first().map_or("", |first| meaning(&first.cause));
        lines.push(format!(
            "{:>10}  {}  (mostly {cause})",
            seconds(each.seconds),
            each.prefix
        ));
    }
    for note in &explanation.notes {
        lines.extend([String::new(), note.clone()]);
    }
    if let Some(advice) = &explanation.snapshot {
        lines.push(String::new());
        lines.extend(snapshot_lines(advice, ""));
        lines.push(format!("Risk: {}", advice.risk));
    }
    for each in &explanation.proposals {
        lines.push(String::new());
        lines.extend(as_toml(each));
    }
    lines
}

/// A command may span lines. Only the first is indented, since the others may lie within its quotes.
pub fn snapshot_lines(advice: &SnapshotAdvice, indent: &str) -> Vec<String> {
    let text = format!("{indent}{}\n{indent}  {}", advice.reason, advice.command);
    text.lines().map(str::to_owned).collect()
}

/// The settings, under comments that say why, at what risk, and where they go.
pub fn as_toml(proposal: &Proposal) -> Vec<String> {
    let mut lines = vec![format!("# {}", proposal.reason)];
    if proposal.saves_seconds >= 0.001 {
        lines.push(format!(
            "# This would have saved about {}.",
            seconds(proposal.saves_seconds)
        ));
    }
    lines.push(format!("# Risk: {}", proposal.risk));
    lines.push(format!("# {}", proposal.placement));
    lines.extend(proposal.settings.lines().map(str::to_owned));
    lines
}

fn meaning(cause: &str) -> &str {
    match cause {
        "miss" => "bytes that were not cached",
        "revalidation" => "revalidating cached objects",
        "listing" => "listings",
        "not_found" => "objects that do not exist",
        "bypass" => "requests that are never cached",
        "write" => "writes",
        other => other,
    }
}
