//! Filtering and sorting a view's rows, by what they show.

use std::cmp::Ordering;

use tui_input::Input;
use zwerm_proto::units::{parse_size, parse_span};

use super::theme::Tone;

#[derive(Default)]
pub struct Arrangement {
    /// A row must hold each of its words, and none that starts with `!`.
    pub filter: Input,
    pub only_faults: bool,
    /// The column, and whether the largest come first.
    pub order: Option<(usize, bool)>,
}

impl Arrangement {
    pub fn hides_rows(&self) -> bool {
        self.only_faults || !self.filter.value().trim().is_empty()
    }

    pub fn admits(&self, cells: &[(String, Tone)]) -> bool {
        let is_fault = |(_, tone): &(String, Tone)| matches!(tone, Tone::Warning | Tone::Bad);
        let holds = |word: &str| {
            let word = word.to_lowercase();
            cells
                .iter()
                .any(|(text, _)| text.to_lowercase().contains(&word))
        };
        let mut words = self.filter.value().split_whitespace();
        (!self.only_faults || cells.iter().any(is_fault))
            && words.all(|word| match word.strip_prefix('!') {
                Some(word) => word.is_empty() || !holds(word),
                None => holds(word),
            })
    }

    pub fn apply<T, const N: usize>(
        &self,
        items: Vec<T>,
        row: impl Fn(&T) -> [(String, Tone); N],
    ) -> Vec<T> {
        if !self.hides_rows() && self.order.is_none() {
            return items;
        }
        let keyed = items.into_iter().filter_map(|item| {
            let cells = row(&item);
            let key = self
                .order
                .and_then(|(column, _)| Key::of(&cells.get(column)?.0));
            self.admits(&cells).then_some((key, item))
        });
        let mut keyed: Vec<_> = keyed.collect();
        let is_falling = self.order.is_some_and(|(_, is_falling)| is_falling);
        keyed.sort_by(|(a, _), (b, _)| match (a, b) {
            (Some(a), Some(b)) if is_falling => b.compare(a),
            (Some(a), Some(b)) => a.compare(b),
            _ => a.is_none().cmp(&b.is_none()),
        });
        keyed.into_iter().map(|(_, item)| item).collect()
    }
}

/// A quantity sorts by its size, and a name by its words and then its number: `n2` before `n10`.
struct Key(String, f64);

impl Key {
    /// `None` for what is unknown, which always comes last.
    fn of(text: &str) -> Option<Self> {
        let mut words = text.split([' ', '%', ',', '/']);
        let (first, second) = (words.next()?, words.next().unwrap_or_default());
        let size = || {
            parse_size(&format!("{first}{second}"))
                .ok()
                .filter(|_| second.ends_with('B'))
        };
        let quantity = (size().map(|bytes| bytes as f64))
            .or_else(|| first.parse().ok().filter(|number: &f64| number.is_finite()))
            .or_else(|| parse_span(first).ok().map(|span| span.as_secs_f64()))
            .or((text == "now").then_some(0.0));
        let stem = text.trim_end_matches(|c: char| c.is_ascii_digit());
        match quantity {
            _ if text == "-" => None,
            Some(quantity) => Some(Self(String::new(), quantity)),
            None => Some(Self(
                stem.to_owned(),
                text[stem.len()..].parse().unwrap_or(-1.0),
            )),
        }
    }

    fn compare(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0).then(self.1.total_cmp(&other.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_sort_by_size_and_names_by_number() {
        let cases = [
            ["900 kB", "1.5 GB", "12 GB", "-"],
            ["now", "41s ago", "9m58s ago", "3h04m ago"],
            ["5%", "37%", "100%", "no GPU"],
            ["12 kB/s", "118 MB/s", "1.0 GB/s", "-"],
            ["gpu", "n2", "n10", "-"],
        ];
        for sorted in cases {
            let by_first = Arrangement {
                order: Some((0, false)),
                ..Arrangement::default()
            };
            let reversed = sorted.into_iter().rev().collect();
            let row = |text: &&str| [(text.to_string(), Tone::Plain)];
            assert_eq!(by_first.apply(reversed, row), sorted);
        }
    }
}
