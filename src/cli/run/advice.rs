//! When a run gives advice, and the command that it gives.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::cli::explain::{as_toml, snapshot_lines};
use crate::cli::output::{complain, harmless, seconds};
use crate::server::admin::{Explanation, Status};

/// A job that has waited for the store for less of its time than this gets no advice at its end.
const NOTABLE_SHARE: f64 = 0.05;
/// A job that has waited for more of the time since the last look is only waiting, and is told while it runs.
const MOSTLY_WAITING: f64 = 0.5;
const BETWEEN_LOOKS: Duration = Duration::from_secs(10);
const PROPOSALS_SHOWN: usize = 3;

/// Where `--snapshot` is safe it is all the advice, since it does the work of every proposed age.
pub fn at_the_end(explanation: &Explanation, duration: Duration) -> Vec<String> {
    if !explanation.has_many_waits() || explanation.waited_seconds < NOTABLE_SHARE * duration.as_secs_f64() {
        return Vec::new();
    }
    if let Some(advice) = &explanation.snapshot {
        return snapshot_lines(advice, "  ");
    }
    let proposals = explanation.proposals.iter().take(PROPOSALS_SHOWN);
    proposals.flat_map(as_toml).map(|line| format!("  {line}")).collect()
}

/// Tells of `--snapshot` once, so that nobody sits through a long job to hear that it could have been short.
pub async fn while_running(status: Arc<Status>) {
    let started = Instant::now();
    let mut waited_before = 0.0;
    loop {
        sleep(BETWEEN_LOOKS).await;
        let waited = status.waited_seconds();
        if waited - std::mem::replace(&mut waited_before, waited) < MOSTLY_WAITING * BETWEEN_LOOKS.as_secs_f64() {
            continue;
        }
        let explanation = status.explain();
        if let Some(advice) = explanation.snapshot.as_ref().filter(|_| explanation.has_many_waits()) {
            let (waited, so_far) = (seconds(waited), seconds(started.elapsed().as_secs_f64()));
            complain(format!(
                "nearside: the job has waited for the store for {waited} of its first {so_far}"
            ));
            snapshot_lines(advice, "  ")
                .iter()
                .for_each(|line| complain(harmless(line)));
            return;
        }
    }
}

/// This process's own command line with `--snapshot`, as a shell would take it.
///
/// The flags for ages are left out, since `--snapshot` takes their place. A word that could not be printed as it is
/// would make another command of the line, so the command is then only hinted at.
pub fn snapshot_command(arguments: &[OsString], command: &[OsString]) -> String {
    const AGES: [&str; 2] = ["--max-age", "--list-max-age"];
    // The first two words are the program and `run`.
    let flags = arguments.get(2..arguments.len() - command.len()).unwrap_or_default();
    let mut words = ["nearside", "run", "--snapshot"].map(|word| Some(word.into())).to_vec();
    let mut flags = flags.iter().filter(|word| *word != "--");
    while let Some(flag) = flags.next() {
        let name = flag.to_str().unwrap_or_default();
        if AGES.contains(&name) {
            flags.next();
        } else if !name.split_once('=').is_some_and(|(name, _)| AGES.contains(&name)) {
            words.push(quoted(flag));
        }
    }
    words.push(Some("--".into()));
    words.extend(command.iter().map(quoted));
    match words.into_iter().collect::<Option<Vec<_>>>() {
        Some(words) => words.join(" "),
        None => "nearside run --snapshot -- COMMAND".into(),
    }
}

fn quoted(word: &OsString) -> Option<String> {
    let word = word.to_str()?;
    let is_printable = word.split('\n').all(|line| harmless(line) == line);
    is_printable.then_some(shlex::try_quote(word).ok()?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proposed(flags: &[&str], command: &[&str]) -> String {
        let words = |words: &[&str]| Vec::from_iter(words.iter().map(OsString::from));
        snapshot_command(
            &words(&[&["/bin/nearside", "run"], flags, command].concat()),
            &words(command),
        )
    }

    #[test]
    fn the_proposed_command_is_the_same_job() {
        let command = ["python", "-c", "print('$HOME')\nexit()", "--", "--max-age", ""];
        let line = proposed(
            &["--max-age", "1s", "--memory", "2 GiB", "--list-max-age=1s", "--"],
            &command,
        );
        let expected = [
            &["nearside", "run", "--snapshot", "--memory", "2 GiB", "--"][..],
            &command,
        ]
        .concat();
        assert_eq!(shlex::split(&line).unwrap(), expected);
        assert_eq!(proposed(&[], &["make"]), "nearside run --snapshot -- make");
        assert!(proposed(&[], &["echo", "\u{1b}[2J"]).ends_with("COMMAND"));
    }
}
