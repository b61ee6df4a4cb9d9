//! A table's delimiter and header, from its first rows.

use std::collections::{BTreeMap, BTreeSet};

use zwerm_proto::data::CsvOptions;

use super::tokenizer::{Row, Tokenizer, line_length};
use crate::input::text::Place;
use crate::{Result, failed};

const DELIMITERS: [u8; 4] = *b",;\t|";
const SAMPLE_ROWS: usize = 50;
/// As pandas names the index column that it writes without a name.
const UNNAMED_FIRST: &str = "Unnamed: 0";

pub struct Header {
    pub tokenizer: Tokenizer,
    pub names: Vec<String>,
    /// Where the first row of data starts.
    pub end: usize,
    /// How many lines of a title were left out unasked.
    pub title_lines: u64,
}

/// A row that is not empty.
struct Sampled {
    start: usize,
    end: usize,
    cells: Vec<String>,
    follows_empty_row: bool,
}

impl Sampled {
    /// Up to its last cell that is not empty.
    fn used(&self) -> &[String] {
        let last = self.cells.iter().rposition(|cell| !cell.trim().is_empty());
        &self.cells[..last.map_or(0, |last| last + 1)]
    }

    fn filled(&self) -> usize {
        self.cells.iter().filter(|c| !c.trim().is_empty()).count()
    }

    fn can_name(&self, columns: usize) -> bool {
        let used = self.used();
        used.len() >= columns && used.iter().skip(1).all(|cell| !cell.trim().is_empty())
    }
}

fn sample(text: &[u8], mut start: usize, delimiter: u8) -> Vec<Sampled> {
    let (mut tokenizer, mut rows) = (Tokenizer::new(delimiter), Vec::new());
    tokenizer.skips_space = true;
    let mut follows_empty_row = false;
    while rows.len() < SAMPLE_ROWS {
        let rest = &text[start..];
        let length = match (tokenizer.read(rest), line_length(rest)) {
            (Row::Whole(length), _) => length,
            (_, Some(length)) if rows.is_empty() || delimiter == b'\t' => {
                tokenizer.read_unquoted(rest);
                length
            }
            (Row::Malformed, Some(length)) => {
                start += length;
                continue;
            }
            _ => break,
        };
        let cells = tokenizer.cells().map(String::from_utf8_lossy);
        let row = Sampled {
            start,
            end: start + length,
            cells: cells.map(String::from).collect(),
            follows_empty_row,
        };
        start = row.end;
        follows_empty_row = row.filled() == 0;
        rows.extend((!follows_empty_row).then_some(row));
    }
    rows
}

/// The most common of the numbers, of several the largest, and how often it occurs.
fn mode(numbers: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    numbers.for_each(|number| *counts.entry(number).or_insert(0) += 1);
    (counts.into_iter().max_by_key(|&(_, count)| count)).unwrap_or_default()
}

/// The one that gives the most rows the same number of cells, and of several the `usual` one.
fn infer_delimiter(text: &[u8], start: usize, usual: u8) -> u8 {
    let agreeing_rows = |delimiter: &u8| {
        let rows = sample(text, start, *delimiter);
        let (width, count) = mode(rows.iter().map(|row| row.cells.len()));
        if width > 1 { count } else { 0 }
    };
    let candidates = DELIMITERS.into_iter().rev().chain([usual]);
    candidates.max_by_key(agreeing_rows).unwrap_or(usual)
}

/// `None` for a file without rows. An error's message starts with the line.
pub fn find(text: &[u8], usual: u8, options: &CsvOptions) -> Result<Option<Header>> {
    let mut start = 0;
    for _ in 0..options.skip_rows.unwrap_or(0) {
        let Some(length) = line_length(&text[start..]) else {
            return Ok(None);
        };
        start += length;
    }
    let mut delimiter = options.delimiter;
    // Excel's way to name the delimiter.
    if let [b's', b'e', b'p', b'=', named, b'\n' | b'\r', ..] = text[start..] {
        delimiter = delimiter.or(Some(named));
        start += line_length(&text[start..]).unwrap_or(0);
    }
    let delimiter = delimiter.unwrap_or_else(|| infer_delimiter(text, start, usual));
    let (rows, mut tokenizer) = (sample(text, start, delimiter), Tokenizer::new(delimiter));
    if rows.is_empty() {
        return Ok(None);
    }
    let lines_above = |row: &Sampled| Place::across(&text[..row.start]).line;
    let (mut names, mut title_lines) = (options.column_names.clone(), 0);
    if names.is_empty() {
        let row = match options.skip_rows {
            Some(_) => &rows[0],
            None => infer_row(&rows, lines_above)?,
        };
        if row.start != rows[0].start {
            title_lines = lines_above(row);
        }
        tokenizer.read(&text[row.start..]);
        let is_spaced = |cell: &[u8]| cell.is_empty() || cell.starts_with(b" ");
        let skips_space = tokenizer.cells().skip(1).all(is_spaced);
        tokenizer.skips_space = skips_space && row.used().len() > 1;
        let line = lines_above(row) + 1;
        let raw = &text[row.start..];
        let is_text = std::str::from_utf8(&text[row.start..row.end]).is_ok();
        if !is_text || !matches!(tokenizer.read(raw), Row::Whole(_)) {
            let cause = if is_text {
                "has a misplaced quote"
            } else {
                "is not UTF-8"
            };
            return Err(failed(format!("line {line}: the header {cause}")));
        }
        let cells = tokenizer.cells().take(row.used().len());
        names = cells
            .map(|cell| String::from_utf8_lossy(cell).trim().to_owned())
            .collect();
        if let Some(first) = names.first_mut().filter(|name| name.is_empty()) {
            UNNAMED_FIRST.clone_into(first);
        }
        check_names(&names, line)?;
        start = row.end;
    }
    Ok(Some(Header {
        tokenizer,
        names,
        end: start,
        title_lines,
    }))
}

/// The first row, or the one below a title that an empty row sets apart.
fn infer_row(rows: &[Sampled], lines_above: impl Fn(&Sampled) -> u64) -> Result<&Sampled> {
    let (columns, _) = mode(rows.iter().map(|row| row.used().len()));
    let number = rows
        .iter()
        .position(|row| row.can_name(columns))
        .unwrap_or(0);
    let (row, line) = (&rows[number], lines_above(&rows[0]) + 1);
    let is_title = |row: &Sampled| row.filled() < columns && row.filled() <= 2.max(columns / 2);
    if number > 0 && !(row.follows_empty_row && rows[..number].iter().all(is_title)) {
        let (named, above) = (rows[0].filled(), lines_above(row));
        return Err(failed(format!(
            "line {line} names only {named} of the {columns} columns below it: it looks like a \
             title above the header"
        ))
        .hint(format!(
            "--skip-rows {above} takes line {} as the header; or give the --delimiter, or quote the \
             cells that hold it",
            above + 1
        )));
    }
    let is_number = |cell: &&String| {
        cell.contains(|c: char| c.is_ascii_digit()) && cell.trim().parse::<f64>().is_ok()
    };
    if let Some(number) = row.cells.iter().find(is_number) {
        let above = lines_above(row);
        return Err(failed(format!(
            "line {} holds the number {number}: it looks like data, and not like a header",
            above + 1
        ))
        .hint(format!(
            "give --column-names A,B if there is no header, or --skip-rows {above} if this is it"
        )));
    }
    Ok(row)
}

fn check_names(names: &[String], line: u64) -> Result<()> {
    let mut seen = BTreeSet::new();
    let wrong = (1..)
        .zip(names)
        .find(|(_, name)| name.is_empty() || !seen.insert(*name));
    let cause = match wrong {
        None => return Ok(()),
        Some((number, name)) if name.is_empty() => format!("gives column {number} no name"),
        Some((_, name)) => format!("names \"{name}\" twice"),
    };
    Err(
        failed(format!("line {line}: the header {cause}")).hint(format!(
            "mend it, or give --skip-rows {line} and your own --column-names A,B"
        )),
    )
}
