//! Text for people: making remote text safe to show, and the wording of lists and counts.
//!
//! Any text from a peer, a trainer or a file goes through [`sanitize`] before it is shown.

use std::borrow::Cow;
use std::fmt::Display;

/// The most characters of remote text that are shown.
const MAX_CHARS: usize = 2_000;
/// The most names that a sentence spells out.
const MAX_LISTED: usize = 6;

/// The prefixes of a token, a credential and an authority key.
pub const SECRET_PREFIXES: [&str; 3] = ["zwerm1-", "zwerm-credential1-", "zwerm-authority1-"];
/// The fewest characters after a prefix that count as a secret: more than any name has, and fewer
/// than any secret.
const SHORTEST_SECRET: usize = 65;

/// Cuts each secret down to its prefix. An error message may quote a secret that was given in the
/// wrong place.
pub fn redact(text: &str) -> Cow<'_, str> {
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
    let mut redacted = String::new();
    let mut copied = 0;
    for (at, _) in text.match_indices("zwerm") {
        let prefix = SECRET_PREFIXES.iter().find(|p| text[at..].starts_with(**p));
        let Some(start) = prefix.filter(|_| at >= copied).map(|p| at + p.len()) else {
            continue;
        };
        let length = text[start..].bytes().take_while(is_base64).count();
        if length >= SHORTEST_SECRET {
            redacted.extend([&text[copied..start], "(secret)"]);
            copied = start + length;
        }
    }
    match copied {
        0 => text.into(),
        _ => (redacted + &text[copied..]).into(),
    }
}

/// Replaces secrets and whatever could move a terminal's cursor or reorder its text, and caps the
/// length.
pub fn sanitize(text: &str) -> String {
    let text = redact(text);
    let harmless = |c: char| match c {
        '\n' | '\t' => ' ',
        c if is_unprintable(c) => char::REPLACEMENT_CHARACTER,
        c => c,
    };
    let mut chars = text.chars();
    let mut sanitized: String = chars.by_ref().take(MAX_CHARS).map(harmless).collect();
    if chars.next().is_some() {
        sanitized.push_str("...");
    }
    sanitized
}

/// Cuts a text down to that many characters, and marks the cut.
pub fn shorten(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text.to_owned(),
    }
}

pub(super) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Words a list as `a`, `a and b` or `a, b and c`. A long list ends in `and 12 more`.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let mut words: Vec<_> = items
        .by_ref()
        .take(MAX_LISTED)
        .map(|item| item.to_string())
        .collect();
    match items.count() {
        0 => {}
        more => words.push(format!("{more} more")),
    }
    match words.split_last() {
        None => "nobody".to_owned(),
        Some((only, [])) => only.clone(),
        Some((last, rest)) => format!("{} and {last}", rest.join(", ")),
    }
}

/// Words a count as `1 step` or `3 steps`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Shows a size in at most three digits: `150 MB`, `1.5 GB`.
pub fn show_size(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut units = ["B", "kB", "MB", "GB", "TB", "PB", "EB"].into_iter();
    while value >= 999.5 {
        value /= 1e3;
        units.next();
    }
    let decimals = usize::from(value < 9.95 && bytes >= 1_000);
    format!("{value:.decimals$} {}", units.next().unwrap_or_default())
}

/// Quotes a word so that a command can be pasted into a shell as it stands.
pub fn shell_word(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "._-:/".contains(c);
    match !word.is_empty() && word.chars().all(plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_do_not_survive_cleaning() {
        assert_eq!(
            sanitize("a\x1b[2Jb\n数\u{202e}"),
            "a\u{fffd}[2Jb 数\u{fffd}"
        );
        assert_eq!(sanitize(&"x".repeat(9_000)).len(), MAX_CHARS + 3);
    }

    #[test]
    fn secrets_do_not_survive_cleaning() {
        let body = "zwerm1-aB_9".repeat(9);
        let text = format!("é zwerm1-{body}: zwerm1-lab 'zwerm-authority1-{body}");
        let meant = "é zwerm1-(secret): zwerm1-lab 'zwerm-authority1-(secret)";
        assert_eq!(sanitize(&text), meant);
    }

    #[test]
    fn sizes_have_three_digits_at_most() {
        let shown = [7, 999, 1_000, 9_960, 999_600, 118_000_000, u64::MAX].map(show_size);
        let meant = [
            "7 B", "999 B", "1.0 kB", "10 kB", "1.0 MB", "118 MB", "18 EB",
        ];
        assert_eq!(shown, meant);
    }

    #[test]
    fn lists_read_as_sentences() {
        assert_eq!(list(1..=1), "1");
        assert_eq!(list(1..=3), "1, 2 and 3");
        assert_eq!(list(1..=9), "1, 2, 3, 4, 5, 6 and 3 more");
    }
}
