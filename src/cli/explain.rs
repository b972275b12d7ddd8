//! `nearside explain`.

use anyhow::{Context, Result};
use http::Method;

use super::output::{counted, harmless, say, seconds};
use super::remote::Remote;
use crate::server::admin::{Explanation, Proposal};

pub async fn run(remote: &Remote, json: bool) -> Result<()> {
    let body = remote.call(Method::GET, "api/explain", None).await?.bytes().await?;
    let explanation: Explanation = serde_json::from_slice(&body).context("the answer is not this version's")?;
    if json {
        say(serde_json::to_string_pretty(&explanation)?);
        return Ok(());
    }
    for line in lines(&explanation) {
        say(harmless(&line));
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
    if !explanation.proposals.is_empty() {
        lines.extend([String::new(), "For the settings file:".into()]);
    }
    for each in &explanation.proposals {
        lines.push(String::new());
        lines.extend(as_toml(each));
    }
    lines
}

/// The settings, under comments that say why and at what risk.
pub fn as_toml(proposal: &Proposal) -> Vec<String> {
    let mut lines = vec![format!("# {}", proposal.reason)];
    if proposal.saves_seconds >= 0.001 {
        lines.push(format!(
            "# This would have saved about {}.",
            seconds(proposal.saves_seconds)
        ));
    }
    lines.push(format!("# Risk: {}", proposal.risk));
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
