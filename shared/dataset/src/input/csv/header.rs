//! Infers a CSV file's delimiter and header from its first rows, and refuses to guess when they are
//! ambiguous.

use std::collections::{BTreeMap, BTreeSet};

use memchr::memmem;
use zwerm_proto::data::CsvOptions;

use super::tokenizer::{Row, Tokenizer, line_length};
use crate::error::{Result, failed};
use crate::input::lines::TextPosition;

const DELIMITERS: [u8; 4] = *b",;\t|";
const SAMPLE_ROWS: usize = 50;
/// The name for an unnamed first column. pandas gives the same to the index column that it writes.
const UNNAMED_FIRST: &str = "Unnamed: 0";

pub struct Header {
    pub tokenizer: Tokenizer,
    pub names: Vec<String>,
    /// Where the first row of data starts.
    pub end: usize,
    /// The number of lines above the header that were skipped as a title, without `--skip-rows`.
    pub title_lines: u64,
}

/// A row that is not empty.
struct SampledRow {
    start: usize,
    end: usize,
    cells: Vec<String>,
    follows_empty_row: bool,
}

impl SampledRow {
    /// The row's cells, without the blank ones at its end.
    fn used_cells(&self) -> &[String] {
        let last = self.cells.iter().rposition(|cell| !cell.trim().is_empty());
        &self.cells[..last.map_or(0, |last| last + 1)]
    }

    fn filled_count(&self) -> usize {
        self.cells.iter().filter(|c| !c.trim().is_empty()).count()
    }

    fn first_numeric_cell(&self) -> Option<&String> {
        self.cells.iter().find(|cell| {
            cell.contains(|c: char| c.is_ascii_digit()) && cell.trim().parse::<f64>().is_ok()
        })
    }

    /// Whether the row names that many columns. Only its first cell may be blank.
    fn can_be_header(&self, columns: usize) -> bool {
        let used_cells = self.used_cells();
        used_cells.len() >= columns
            && used_cells
                .iter()
                .skip(1)
                .all(|cell| !cell.trim().is_empty())
    }
}

/// Parses the first non-empty rows from `start` with the given delimiter.
fn sample_rows(text: &[u8], mut start: usize, delimiter: u8) -> Vec<SampledRow> {
    let mut tokenizer = Tokenizer::new(delimiter);
    let mut rows = Vec::new();
    tokenizer.skips_space = true;
    let mut follows_empty_row = false;
    while rows.len() < SAMPLE_ROWS {
        let rest = &text[start..];
        let length = match (tokenizer.read(rest), line_length(rest)) {
            (Row::Complete(length), _) => length,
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
        let row = SampledRow {
            start,
            end: start + length,
            cells: cells.map(String::from).collect(),
            follows_empty_row,
        };
        start = row.end;
        follows_empty_row = row.filled_count() == 0;
        if !follows_empty_row {
            rows.push(row);
        }
    }
    rows
}

/// Returns the most common number and its count. A tie goes to the largest number.
fn mode(numbers: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for number in numbers {
        *counts.entry(number).or_insert(0) += 1;
    }
    (counts.into_iter().max_by_key(|&(_, count)| count)).unwrap_or_default()
}

/// Picks the delimiter that gives the most rows the same number of cells. For a TSV file, another
/// delimiter than the tab must also split the first row.
fn infer_delimiter(text: &[u8], start: usize, default_delimiter: u8) -> Result<u8> {
    let agreeing_rows = |delimiter: u8| {
        let rows = sample_rows(text, start, delimiter);
        let (width, count) = mode(rows.iter().map(|row| row.cells.len()));
        let splits_first = rows.first().is_some_and(|row| row.cells.len() > 1);
        let is_plausible =
            default_delimiter != b'\t' || delimiter == default_delimiter || splits_first;
        (width > 1 && is_plausible).then_some(count)
    };
    let counts = DELIMITERS.map(|delimiter| (delimiter, agreeing_rows(delimiter)));
    let most = counts.iter().filter_map(|(_, count)| *count).max();
    let best = counts
        .iter()
        .filter(|(_, count)| most.is_some() && *count == most);
    match Vec::from_iter(best.map(|(delimiter, _)| *delimiter))[..] {
        [] => Ok(default_delimiter),
        [only] => Ok(only),
        ref tied if default_delimiter == b'\t' && tied.contains(&default_delimiter) => {
            Ok(default_delimiter)
        }
        [one, other, ..] => {
            let line = TextPosition::after(&text[..start]).line + 1;
            let [one, other] = [one, other].map(char::from);
            let text = format!("line {line}: either {one:?} or {other:?} may part the cells");
            Err(failed(text).hint("say which with --delimiter"))
        }
    }
}

/// Finds the header at the start of `text`. Returns `None` if there are no rows. An error's message
/// starts with the line number.
pub fn find(text: &[u8], default_delimiter: u8, options: &CsvOptions) -> Result<Option<Header>> {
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
    let delimiter =
        delimiter.map_or_else(|| infer_delimiter(text, start, default_delimiter), Ok)?;
    let rows = sample_rows(text, start, delimiter);
    let mut tokenizer = Tokenizer::new(delimiter);
    if rows.is_empty() {
        return Ok(None);
    }
    let lines_above = |row: &SampledRow| TextPosition::after(&text[..row.start]).line;
    let mut names = options.column_names.clone();
    let mut title_lines = 0;
    if names.is_empty() {
        let row = match options.skip_rows {
            Some(_) => &rows[0],
            None => infer_header_row(&rows, text)?,
        };
        if row.start != rows[0].start {
            title_lines = lines_above(row);
        }
        tokenizer.read(&text[row.start..]);
        let is_spaced = |cell: &[u8]| cell.is_empty() || cell.starts_with(b" ");
        let skips_space = tokenizer.cells().skip(1).all(is_spaced);
        tokenizer.skips_space = skips_space && row.used_cells().len() > 1;
        let line = lines_above(row) + 1;
        let raw = &text[row.start..];
        let is_text = std::str::from_utf8(&text[row.start..row.end]).is_ok();
        if !is_text || !matches!(tokenizer.read(raw), Row::Complete(_)) {
            let cause = if is_text {
                "has a misplaced quote"
            } else {
                "is not UTF-8"
            };
            return Err(failed(format!("line {line}: the header {cause}")));
        }
        let cells = tokenizer.cells().take(row.used_cells().len());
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

/// Picks the header: the first row, or the row below a title and an empty row.
fn infer_header_row<'a>(rows: &'a [SampledRow], text: &[u8]) -> Result<&'a SampledRow> {
    let lines_above = |row: &SampledRow| TextPosition::after(&text[..row.start]).line;
    let is_prose = |row: &SampledRow| memmem::find(&text[row.start..row.end], b", ").is_some();
    let (columns, _) = mode(rows.iter().map(|row| row.used_cells().len()));
    let number = rows
        .iter()
        .position(|row| row.can_be_header(columns))
        .unwrap_or(0);
    let row = &rows[number];
    let line = lines_above(&rows[0]) + 1;
    let is_title =
        |row: &SampledRow| row.filled_count() < columns && row.filled_count() <= 2.max(columns / 2);
    if number > 0 && !(row.follows_empty_row && rows[..number].iter().all(is_title)) {
        let named = rows[0].filled_count();
        let above = lines_above(row);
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
    // Either the first row is a title, or an empty row follows the header.
    if let [first, second, rest @ ..] = rows
        && (number == 0 || is_prose(second))
        && second.follows_empty_row
        && second.can_be_header(first.used_cells().len())
        && second.first_numeric_cell().is_none()
        && rest.iter().any(|row| !row.follows_empty_row)
    {
        let above = lines_above(second);
        return Err(failed(format!(
            "line {line} stands above an empty row: it may be a title, or the header"
        ))
        .hint(format!(
            "--skip-rows {} takes it as the header, and --skip-rows {above} line {}",
            line - 1,
            above + 1
        )));
    }
    if let Some(number) = row.first_numeric_cell() {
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

/// Refuses empty or repeated column names.
fn check_names(names: &[String], line: u64) -> Result<()> {
    let mut seen = BTreeSet::new();
    let bad_name = (1..)
        .zip(names)
        .find(|(_, name)| name.is_empty() || !seen.insert(*name));
    let cause = match bad_name {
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
