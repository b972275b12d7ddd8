//! Text for people.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};

/// Unlike `println!`, this does not panic when the reader has gone, as `head` does.
pub fn say(line: impl Display) {
    let _ = writeln!(stdout(), "{line}");
}

pub fn complain(line: impl Display) {
    let _ = writeln!(stderr(), "{line}");
}

/// Text from a client or a store, with nothing left in it that a terminal would obey.
pub fn harmless(text: &str) -> String {
    let spell = |each: char| {
        let sets_direction =
            matches!(each, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if each.is_control() || sets_direction {
            each.escape_default().to_string()
        } else {
            each.to_string()
        }
    };
    text.chars().map(spell).collect()
}

pub fn counted(count: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        indicatif::HumanCount(count),
        if count == 1 { "" } else { "s" }
    )
}

pub fn seconds(seconds: f64) -> String {
    if seconds < 1.0 {
        format!("{:.0} ms", 1000.0 * seconds)
    } else {
        format!("{seconds:.1} s")
    }
}
