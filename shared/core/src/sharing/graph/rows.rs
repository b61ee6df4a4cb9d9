//! Splits a graph file into rows of words, and deals with comments, headers and separators.
//!
//! Start at [`split`].

use super::error::ParseError;
use super::{MAX_VERTICES, Vertex};
use crate::cluster::sanitize;

/// The usual names of an edge's two ends in a header.
const END_NAMES: [[&str; 2]; 9] = [
    ["source", "target"],
    ["source", "destination"],
    ["src", "dst"],
    ["from", "to"],
    ["u", "v"],
    ["i", "j"],
    ["a", "b"],
    ["node1", "node2"],
    ["node_1", "node_2"],
];
const DELIMITERS: [char; 3] = [',', ';', '\t'];
/// How many characters of a wrong word an error shows.
const QUOTED: usize = 24;

/// A line that is neither blank nor a comment.
pub struct Row {
    pub line: usize,
    /// The number before a colon.
    pub label: Option<Vertex>,
    /// The other words. They are not parsed yet, because a third word may be a weight.
    pub words: Vec<String>,
}

/// The rows of a file.
pub struct Rows {
    pub rows: Vec<Row>,
    pub has_header: bool,
    /// Columns under a header, or networkx's attributes, were left out.
    pub has_attributes: bool,
}

/// The columns in which a table has the two ends of its edges, and their weights.
struct Header {
    delimiter: Option<char>,
    ends: [usize; 2],
    weight: Option<usize>,
    /// The number of columns that have a name.
    width: usize,
}

impl Row {
    pub fn vertices(&self) -> Result<Vec<Vertex>, ParseError> {
        let vertex = |word: &String| vertex(word, self.line);
        self.words.iter().map(vertex).collect()
    }
}

impl Header {
    /// Reads a line as a header. Returns `None` unless it names the two ends of an edge.
    fn parse(text: &str) -> Option<Self> {
        let delimiter = DELIMITERS.into_iter().find(|d| text.contains(*d));
        let names = cells(&text.to_lowercase(), delimiter);
        if words(text).first()?.parse::<u64>().is_ok() {
            return None;
        }
        let column = |name: &str| names.iter().position(|other| other == name);
        let ends = (END_NAMES.iter()).find_map(|[a, b]| Some([column(a)?, column(b)?]))?;
        Some(Self {
            delimiter,
            ends,
            weight: column("weight"),
            width: names.iter().filter(|name| !name.is_empty()).count(),
        })
    }

    /// Whether a line of a table with further columns has a vertex in both of the end columns.
    fn is_edge(&self, text: &str) -> bool {
        let cells = cells(text, self.delimiter);
        let is_vertex = |&column: &usize| cells.get(column).is_some_and(|c| vertex(c, 0).is_ok());
        self.width > 2 && self.delimiter.is_some() && self.ends.iter().all(is_vertex)
    }

    /// The words for the two ends of the edge on a line below the header.
    fn ends_of(&self, text: &str, line: usize) -> Result<Vec<String>, ParseError> {
        if self.width == 2 && self.ends == [0, 1] {
            return Ok(words(text));
        }
        let cells = cells(text, self.delimiter);
        if let Some(weight) = self.weight.and_then(|column| cells.get(column)) {
            check_weight(weight, line)?;
        }
        let ends = self.ends.iter().filter_map(|&column| cells.get(column));
        Ok(ends.filter(|cell| !cell.is_empty()).cloned().collect())
    }
}

/// Splits `text` into rows.
pub fn split(text: &str) -> Result<Rows, ParseError> {
    let text = text.replace("\r\n", "\n");
    let mut lines = Vec::new();
    let mut header: Option<(usize, Header)> = None;
    for (whole, line) in text.split(['\n', '\r']).zip(1..) {
        if let Some(cell) = whole
            .split(|c: char| c.is_whitespace() || DELIMITERS.contains(&c))
            .find(|cell| is_error_cell(cell))
        {
            let cause = format!("\"{}\" is a spreadsheet's error", shown(cell.trim()));
            return Err(ParseError::new(line, cause));
        }
        let content = whole.split(['#', '%']).next().unwrap_or_default();
        let content = content.split("//").next().unwrap_or_default();
        // In a table, a label may hold what starts a comment elsewhere.
        let is_row = header
            .as_ref()
            .is_some_and(|(_, header)| header.is_edge(whole));
        let content = if is_row { whole } else { content };
        if !words(content).is_empty() {
            header = header.or_else(|| Some((lines.len(), Header::parse(content)?)));
            lines.push((line, content));
        }
    }
    let mut found = Rows {
        rows: Vec::new(),
        has_header: header.is_some(),
        has_attributes: header.as_ref().is_some_and(|(_, header)| header.width > 2),
    };
    let is_numeric = |text| words(text).iter().all(|word| word.parse::<f64>().is_ok());
    for (at, &(line, content)) in lines.iter().enumerate() {
        let (label, words) = match &header {
            Some((start, header)) if at > *start => (None, header.ends_of(content, line)?),
            // The header itself, or a title above it.
            Some(_) if !is_numeric(content) => continue,
            _ => {
                let bare = without_attributes(content);
                found.has_attributes |= bare.len() < content.len();
                match bare.split_once(':') {
                    Some((label, rest)) => (Some(vertex(label.trim(), line)?), words(rest)),
                    None => (None, words(bare)),
                }
            }
        };
        found.rows.push(Row { line, label, words });
    }
    Ok(found)
}

/// Whether `cell` is a spreadsheet's error, such as `#DIV/0!` or `#N/A`, which would otherwise pass
/// for a comment.
fn is_error_cell(cell: &str) -> bool {
    let Some(name) = cell.trim().trim_matches('"').strip_prefix('#') else {
        return false;
    };
    let is_code = |code: &str| {
        code.starts_with(char::is_uppercase)
            && (code.chars()).all(|c| c.is_uppercase() || "/0_".contains(c))
    };
    ["N/A", "N/D", "NV"].contains(&name) || name.strip_suffix(['!', '?']).is_some_and(is_code)
}

/// Removes the attributes with which networkx ends an edge's line: `0 1 {'weight': 2}`.
fn without_attributes(text: &str) -> &str {
    match text.split_once("{'") {
        Some((edge, rest)) if words(edge).len() == 2 && rest.trim_end().ends_with('}') => edge,
        _ => text,
    }
}

/// Splits a line of a table at `delimiter`, keeping empty cells so that the columns line up.
fn cells(text: &str, delimiter: Option<char>) -> Vec<String> {
    let Some(delimiter) = delimiter else {
        return words(text);
    };
    let mut is_quoted = false;
    let ends_cell = |c: char| {
        is_quoted ^= c == '"';
        c == delimiter && !is_quoted
    };
    // Files that were joined with `cat` have a byte order mark in the middle.
    let is_padding = |c: char| c.is_whitespace() || "\"\u{feff}".contains(c);
    let cell = |cell: &str| cell.trim_matches(is_padding).to_owned();
    text.split(ends_cell).map(cell).collect()
}

/// Splits a line at any separator, and drops empty words.
fn words(text: &str) -> Vec<String> {
    let parts = |c: char| c.is_whitespace() || ",;\"'()[]{}\u{feff}\u{200b}".contains(c);
    let text = text
        .replace("--", " ")
        .replace("->", " ")
        .replace(" - ", " ");
    let mut words = Vec::new();
    for word in text.split(parts).filter(|word| !word.is_empty()) {
        match word.split_once('-') {
            Some((a, b)) if a.parse::<u64>().is_ok() => words.extend([a, b].map(str::to_owned)),
            _ => words.push(word.to_owned()),
        }
    }
    words
}

fn shown(word: &str) -> String {
    sanitize(&word.chars().take(QUOTED).collect::<String>())
}

/// Refuses a weight of 0. Weights are ignored, so a 0 meant as "no edge" would become an edge.
pub fn check_weight(word: &str, line: usize) -> Result<(), ParseError> {
    if word.replace(',', ".").parse() == Ok(0.0) {
        let error = ParseError::new(line, "this edge has the weight 0".to_owned());
        return Err(error.hint("every listed edge is used: remove the line, or the weights"));
    }
    Ok(())
}

/// Parses a vertex's number.
pub fn vertex(word: &str, line: usize) -> Result<Vertex, ParseError> {
    // Spreadsheets and numpy write whole numbers with a fraction.
    let whole = word.parse().ok().filter(|value: &f64| value.fract() == 0.0);
    let shown = shown(word);
    let cause = match whole {
        Some(value) if value < 0.0 => format!("{shown} is negative, and vertices count from 0"),
        Some(value) if value > f64::from(MAX_VERTICES) => {
            format!("{shown} is out of range: a graph has {MAX_VERTICES} vertices at most")
        }
        Some(value) => return Ok(value as Vertex),
        None => format!("\"{shown}\" is not a vertex's number"),
    };
    Err(ParseError::new(line, cause))
}
