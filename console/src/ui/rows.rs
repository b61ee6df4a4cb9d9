//! Filtering, sorting and selecting the rows of a view. Filters and sorts go by the text that the
//! rows show.
//!
//! A view passes its items through `RowFilter::apply`, and keeps its selection with
//! `move_selection`.

use std::cmp::Ordering;

use tui_input::Input;
use zwerm_proto::units::{parse_duration, parse_size};

use crate::theme::Tone;

/// What the keys `/`, `f` and `o` have set for one view.
#[derive(Default)]
pub struct RowFilter {
    /// A row must hold each of these words, and none of those that start with `!`.
    pub words: Input,
    /// A row must have a cell in the colour of a warning or an error.
    pub only_faults: bool,
    pub sort: Option<Sort>,
}

#[derive(Clone, Copy, Default)]
pub struct Sort {
    pub column: usize,
    pub is_descending: bool,
}

impl RowFilter {
    pub fn hides_rows(&self) -> bool {
        self.only_faults || !self.words.value().trim().is_empty()
    }

    pub fn show_all(&mut self) {
        self.words.reset();
        self.only_faults = false;
    }

    /// Sorts by the next column, of `columns` in all. After the last column, turns sorting off.
    pub fn sort_by_next(&mut self, columns: usize) {
        let column = self.sort.map_or(0, |sort| sort.column + 1);
        self.sort = (column < columns).then_some(Sort {
            column,
            is_descending: false,
        });
    }

    pub fn reverse_sort(&mut self) {
        let sort = self.sort.get_or_insert_default();
        sort.is_descending = !sort.is_descending;
    }

    /// Whether a row with these cells is shown.
    pub fn admits(&self, cells: &[(String, Tone)]) -> bool {
        let is_fault = |(_, tone): &(String, Tone)| matches!(tone, Tone::Warning | Tone::Bad);
        if self.only_faults && !cells.iter().any(is_fault) {
            return false;
        }
        let holds = |word: &str| {
            let word = word.to_lowercase();
            cells
                .iter()
                .any(|(text, _)| text.to_lowercase().contains(&word))
        };
        let mut words = self.words.value().split_whitespace();
        words.all(|word| match word.strip_prefix('!') {
            Some(word) => word.is_empty() || !holds(word),
            None => holds(word),
        })
    }

    /// Filters and sorts items by the cells that `row` gives each.
    pub fn apply<T, const N: usize>(
        &self,
        items: Vec<T>,
        row: impl Fn(&T) -> [(String, Tone); N],
    ) -> Vec<T> {
        if !self.hides_rows() && self.sort.is_none() {
            return items;
        }
        let mut keyed = Vec::new();
        for item in items {
            let cells = row(&item);
            if self.admits(&cells) {
                let cell = self.sort.and_then(|sort| cells.get(sort.column));
                keyed.push((cell.and_then(|(text, _)| SortKey::of(text)), item));
            }
        }
        let is_descending = self.sort.is_some_and(|sort| sort.is_descending);
        keyed.sort_by(|(a, _), (b, _)| match (a, b) {
            (Some(a), Some(b)) if is_descending => b.compare(a),
            (Some(a), Some(b)) => a.compare(b),
            _ => a.is_none().cmp(&b.is_none()),
        });
        keyed.into_iter().map(|(_, item)| item).collect()
    }
}

/// A quantity sorts by its size. A name sorts by its stem and then its number: `n2` before `n10`.
struct SortKey {
    stem: String,
    number: f64,
}

impl SortKey {
    /// `None` for an unknown value, which always sorts last.
    fn of(text: &str) -> Option<Self> {
        if text == "-" {
            return None;
        }
        if let Some(number) = parse_quantity(text) {
            return Some(Self {
                stem: String::new(),
                number,
            });
        }
        let stem = text.trim_end_matches(|c: char| c.is_ascii_digit());
        Some(Self {
            stem: stem.to_owned(),
            number: text[stem.len()..].parse().unwrap_or(-1.0),
        })
    }

    fn compare(&self, other: &Self) -> Ordering {
        let by_stem = self.stem.cmp(&other.stem);
        by_stem.then(self.number.total_cmp(&other.number))
    }
}

/// The size, number or duration that a cell starts with.
fn parse_quantity(text: &str) -> Option<f64> {
    let mut words = text.split([' ', '%', ',', '/']);
    let first = words.next()?;
    if let Some(unit) = words.next().filter(|unit| unit.ends_with('B'))
        && let Ok(bytes) = parse_size(&format!("{first}{unit}"))
    {
        return Some(bytes as f64);
    }
    let number = first.parse().ok().filter(|number: &f64| number.is_finite());
    number
        .or_else(|| Some(parse_duration(first).ok()?.as_secs_f64()))
        .or((text == "now").then_some(0.0))
}

/// Moves a selection down by `by` rows, or up if negative. A selection is a row's id, so it stays
/// put when other rows come and go. If the selected row has gone, the move starts from the first
/// row.
pub fn move_selection<'a, T: PartialEq + Clone + 'a>(
    selected: &mut Option<T>,
    ids: impl IntoIterator<Item = &'a T>,
    by: isize,
) {
    let ids: Vec<_> = ids.into_iter().collect();
    let index = ids.iter().position(|id| Some(*id) == selected.as_ref());
    let index = index.unwrap_or(0).saturating_add_signed(by);
    *selected = ids.get(index).or(ids.last()).map(|&id| id.clone());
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
        let mut filter = RowFilter::default();
        filter.sort_by_next(1);
        for sorted in cases {
            let reversed = sorted.into_iter().rev().collect();
            let row = |text: &&str| [(text.to_string(), Tone::Plain)];
            assert_eq!(filter.apply(reversed, row), sorted);
        }
    }
}
