//! A table's delimiter and header, from its first rows.

use std::collections::{BTreeMap, BTreeSet};

use memchr::memmem;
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

    fn number(&self) -> Option<&String> {
        self.cells.iter().find(|cell| {
            cell.contains(|c: char| c.is_ascii_digit()) && cell.trim().parse::<f64>().is_ok()
        })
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

/// The one that gives the most rows the same number of cells. A TSV file has another than the tab
/// only if its first row does.
fn infer_delimiter(text: &[u8], start: usize, usual: u8) -> Result<u8> {
    let agreeing_rows = |delimiter: u8| {
        let rows = sample(text, start, delimiter);
        let (width, count) = mode(rows.iter().map(|row| row.cells.len()));
        let splits_first = rows.first().is_some_and(|row| row.cells.len() > 1);
        let may_be = usual != b'\t' || delimiter == usual || splits_first;
        (width > 1 && may_be).then_some(count)
    };
    let counts = DELIMITERS.map(|delimiter| (delimiter, agreeing_rows(delimiter)));
    let most = counts.iter().filter_map(|(_, count)| *count).max();
    let best = counts
        .iter()
        .filter(|(_, count)| most.is_some() && *count == most);
    match Vec::from_iter(best.map(|(delimiter, _)| *delimiter))[..] {
        [] => Ok(usual),
        [only] => Ok(only),
        ref tied if usual == b'\t' && tied.contains(&usual) => Ok(usual),
        [one, other, ..] => {
            let (line, [one, other]) = (
                Place::across(&text[..start]).line + 1,
                [one, other].map(char::from),
            );
            let text = format!("line {line}: either {one:?} or {other:?} may part the cells");
            Err(failed(text).hint("say which with --delimiter"))
        }
    }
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
    let delimiter = delimiter.map_or_else(|| infer_delimiter(text, start, usual), Ok)?;
    let (rows, mut tokenizer) = (sample(text, start, delimiter), Tokenizer::new(delimiter));
    if rows.is_empty() {
        return Ok(None);
    }
    let lines_above = |row: &Sampled| Place::across(&text[..row.start]).line;
    let (mut names, mut title_lines) = (options.column_names.clone(), 0);
    if names.is_empty() {
        let row = match options.skip_rows {
            Some(_) => &rows[0],
            None => infer_row(&rows, text)?,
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
fn infer_row<'a>(rows: &'a [Sampled], text: &[u8]) -> Result<&'a Sampled> {
    let lines_above = |row: &Sampled| Place::across(&text[..row.start]).line;
    let is_prose = |row: &Sampled| memmem::find(&text[row.start..row.end], b", ").is_some();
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
    // Either the first row is a title, or an empty row follows the header.
    if let [first, second, rest @ ..] = rows
        && (number == 0 || is_prose(second))
        && second.follows_empty_row
        && second.can_name(first.used().len())
        && second.number().is_none()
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
    if let Some(number) = row.number() {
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
