//! Graph files, as programs write them and as people type them.

use std::collections::BTreeSet;
use std::fmt;

use super::{Graph, MAX_VERTICES, Vertex, Wiring};
use crate::cluster::{clean, count};

/// A first line of only these words names a table's columns.
const HEADINGS: [&str; 12] = [
    "source", "target", "src", "dst", "from", "to", "u", "v", "i", "j", "node1", "node2",
];
/// As much of a wrong word as is shown.
const QUOTED: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Two vertices on each line.
    Edges,
    /// A line for each vertex, with its neighbours.
    Adjacency,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub struct ParseError {
    pub line: Option<usize>,
    pub cause: String,
    pub hint: Option<&'static str>,
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl ParseError {
    fn new(line: impl Into<Option<usize>>, cause: String) -> Self {
        Self {
            line: line.into(),
            cause,
            hint: None,
        }
    }

    fn hint(self, hint: impl Into<Option<&'static str>>) -> Self {
        Self {
            hint: hint.into(),
            ..self
        }
    }
}

/// A line that holds anything.
struct Row {
    line: usize,
    /// The number before a colon.
    label: Option<Vertex>,
    numbers: Vec<Vertex>,
}

type Listed = Vec<(usize, Vertex, Vertex)>;

/// `source` names the file in what is shown later.
pub fn parse(text: &str, format: Format, source: &str) -> Result<Wiring, ParseError> {
    let rows = rows(text)?;
    let Some(first) = rows.first() else {
        return Err(ParseError::new(None, "it holds no graph".to_owned()));
    };
    let counted = match first.numbers[..] {
        [size] if first.label.is_none() => Some((first.line, size)),
        _ => None,
    };
    let body = &rows[usize::from(counted.is_some())..];
    let fixed = |size, listed| build(size, listed, source);
    if rows.iter().any(|row| row.label.is_some()) {
        return fixed(counted, labelled(body)?);
    }
    if format == Format::Edges {
        return fixed(counted, pairs(body)?);
    }
    let with_count = adjacency(counted, body).and_then(|(size, listed)| fixed(size, listed));
    // A first line of one number may also be vertex 0's only neighbour. That reading is taken only
    // if every edge is then listed at both its ends, which a wrong count would not bring about.
    with_count.or_else(|error| {
        let uncounted = adjacency(None, &rows).ok();
        let uncounted = uncounted.filter(|(_, listed)| is_symmetric(listed));
        uncounted.map_or(Err(error), |(size, listed)| fixed(size, listed))
    })
}

fn rows(text: &str) -> Result<Vec<Row>, ParseError> {
    let mut rows = Vec::new();
    for (whole, line) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let said = whole.split(['#', '%']).next().unwrap_or_default();
        let said = said.split("//").next().unwrap_or_default();
        let is_heading = |word: &str| HEADINGS.contains(&&*word.to_lowercase());
        if rows.len() < 2 && words(said).iter().all(|word| is_heading(word)) {
            continue;
        }
        let numbers = |text| -> Result<Vec<_>, _> {
            words(text).iter().map(|word| number(word, line)).collect()
        };
        let (label, numbers) = match said.split_once(':') {
            Some((label, rest)) => (Some(number(label.trim(), line)?), numbers(rest)?),
            None => (None, numbers(said)?),
        };
        if label.is_some() || !numbers.is_empty() {
            rows.push(Row {
                line,
                label,
                numbers,
            });
        }
    }
    Ok(rows)
}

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

fn number(word: &str, line: usize) -> Result<Vertex, ParseError> {
    // Spreadsheets and numpy write whole numbers with a fraction.
    let whole = word.parse().ok().filter(|value: &f64| value.fract() == 0.0);
    let shown = clean(&word.chars().take(QUOTED).collect::<String>());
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

fn pairs(rows: &[Row]) -> Result<Listed, ParseError> {
    let pair = |row: &Row| match row.numbers[..] {
        [a, b] => Ok((row.line, a, b)),
        ref others => {
            let found = count(others.len(), "number");
            let cause = format!("an edge is two vertices, and this line has {found}");
            Err(ParseError::new(row.line, cause).hint(
                "edges take no weights, and a file with a line for each vertex must end in .adj",
            ))
        }
    };
    rows.iter().map(pair).collect()
}

fn labelled(rows: &[Row]) -> Result<Listed, ParseError> {
    let mut listed = Listed::new();
    for row in rows {
        let cause = || "it does not start with \"VERTEX:\", as other lines do".to_owned();
        let from = row
            .label
            .ok_or_else(|| ParseError::new(row.line, cause()))?;
        listed.extend(row.numbers.iter().map(|&to| (row.line, from, to)));
    }
    Ok(listed)
}

type Size = Option<(usize, Vertex)>;

fn adjacency(counted: Size, rows: &[Row]) -> Result<(Size, Listed), ParseError> {
    let found = rows.len().min(u32::MAX as usize) as u32;
    if let Some((line, size)) =
        counted.filter(|&(_, size)| size != found && (size, found) != (1, 0))
    {
        let follow = count(rows.len(), "line");
        let cause = format!("it says that there are {size} vertices, and has {follow} for them");
        return Err(ParseError::new(line, cause));
    }
    let of = |(row, from): (&Row, Vertex)| {
        let edges = row.numbers.iter().map(|&to| (row.line, from, to));
        edges.collect::<Vec<_>>()
    };
    let size = counted.or(rows.last().map(|last| (last.line, found)));
    Ok((size, rows.iter().zip(0..).flat_map(of).collect()))
}

fn is_symmetric(listed: &Listed) -> bool {
    let all: BTreeSet<_> = listed.iter().map(|&(_, a, b)| (a, b)).collect();
    all.iter().all(|&(a, b)| all.contains(&(b, a)))
}

fn build(counted: Size, listed: Listed, source: &str) -> Result<Wiring, ParseError> {
    let ends = || listed.iter().flat_map(|&(_, a, b)| [a, b]);
    let highest = ends().max().unwrap_or(0);
    let size = counted.map_or((highest + 1).min(MAX_VERTICES), |(_, size)| size);
    if let Some((line, _)) = counted.filter(|_| !(1..=MAX_VERTICES).contains(&size)) {
        let cause = format!("a graph has 1 to {MAX_VERTICES} vertices, not {size}");
        return Err(ParseError::new(line, cause));
    }
    let from_one = (ends().min() == Some(1)).then_some("vertices count from 0, not from 1");
    for &(line, a, b) in &listed {
        let (vertex, last) = (a.max(b), size - 1);
        if vertex > last {
            let cause = format!("vertex {vertex} is out of range: the vertices are 0 to {last}");
            return Err(ParseError::new(line, cause).hint(from_one));
        }
        if a == b {
            let cause = format!("vertex {a} is joined to itself (a self-loop)");
            return Err(ParseError::new(line, cause));
        }
    }
    let graph = Graph::new(0..size, listed.iter().map(|&(_, a, b)| (a, b)));
    let wiring = Wiring::Fixed {
        size,
        edges: graph.edges().collect(),
        source: clean(source),
    };
    let checked = wiring.check();
    checked.map_err(|cause| ParseError::new(None, cause).hint(from_one))?;
    Ok(wiring)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Format::{Adjacency, Edges};
    use super::*;

    #[test]
    fn one_graph_reads_alike_however_it_is_typed() {
        let files = [
            (Edges, "4\n0 1\n1 0\n1 2\n2 1\n1 3\n2 3\n3 1\n3 2"),
            (Edges, "0 1\n1 2\n1 3\n3 2\n"),
            (
                Edges,
                "\u{feff}# lab\r\n\r\n4 # nodes\r\n0\t1\r\n 1,2\r\n1, 3 // far\r\n2;3\r\n",
            ),
            (Edges, "4,\r0-1\r1 - 2\r1 -- 3\r2 -> 3\r,\r"),
            (
                Edges,
                "Source,Target\n\"0\",\"1\"\n(1, 2)\n[1,\u{a0}3],\n2 3 {}\n",
            ),
            (Edges, "0.0e+00 1.0e+00\n1.0 2.0\n01 3\n2 3\n"),
            (Edges, "0: 1\n1: 2, 3\n2: 3\n3:\n"),
            (Adjacency, "4\n1\n0 2 3\n1 3\n1 2"),
            (
                Adjacency,
                "4\r\n\r\n1 # a leaf\r\n0,2,3\r\n\r\n1\t3\r\n1 2\r\n\r\n",
            ),
            (Adjacency, "1\n0 2 3\n1 3\n1 2\n"),
            (Adjacency, "4\n0: 1\n1: 0 2 3\n2: 1 3\n3: 1 2\n"),
        ];
        for (format, text) in files {
            let graph = parse(text, format, "f").unwrap().graph(&[], 0);
            let edges: Vec<_> = graph.edges().collect();
            assert_eq!(edges, [(0, 1), (1, 2), (1, 3), (2, 3)], "{text:?}");
            assert_eq!(graph.size(), 4);
        }
    }

    #[test]
    fn a_leaf_on_the_first_line_is_not_taken_for_the_count() {
        let graph = parse("2\n2\n0 1\n", Adjacency, "f").unwrap().graph(&[], 0);
        assert_eq!(graph.edges().collect::<Vec<_>>(), [(0, 2), (1, 2)]);
        for format in [Edges, Adjacency] {
            assert_eq!(parse("1\n", format, "f").unwrap().size(), Some(1));
        }
    }

    #[test]
    fn a_wrong_file_gets_its_line_and_cause() {
        let files = [
            (Edges, "3\n\n0 1\n1 3\n", "line 4: vertex 3 is out of range"),
            (
                Edges,
                "3\r\n0 1\r\n2 2\r\n",
                "line 3: vertex 2 is joined to itself",
            ),
            (
                Edges,
                "3\n0 1\n1 x\n",
                "line 3: \"x\" is not a vertex's number",
            ),
            (Edges, "3\n0 1\n1 -2\n", "line 3: -2 is negative"),
            (Edges, "3\n0 1 0.5\n", "line 2: \"0.5\" is not"),
            (Edges, "3\n0 1 2\n", "line 2: an edge is two vertices"),
            (Edges, "3\n0 1\n2\n", "line 3: an edge is two vertices"),
            (
                Edges,
                "99999999999\n0 1\n",
                "line 1: 99999999999 is out of range",
            ),
            (Edges, "0\n", "line 1: a graph has 1 to 1024 vertices"),
            (
                Edges,
                "5\n0 1\n2 3\n",
                "3 parts: {0 and 1}, {2 and 3} and {4}",
            ),
            (Edges, "# nothing\n", "it holds no graph"),
            (Edges, "0: 1\n1 2\n", "line 2: it does not start with"),
            (
                Adjacency,
                "3\n1\n0 2\n",
                "line 1: it says that there are 3 vertices",
            ),
            (
                Adjacency,
                "2\n1\n0 2\n1\n0\n",
                "line 1: it says that there are 2 vertices",
            ),
            (
                Adjacency,
                "3\n1\n0 2\n7\n",
                "line 4: vertex 7 is out of range",
            ),
        ];
        for (format, text, words) in files {
            let error = parse(text, format, "f").unwrap_err().to_string();
            assert!(error.contains(words), "{text:?} gives {error}");
        }
        let from_one = parse("3\n1 2\n2 3\n", Edges, "f").unwrap_err();
        assert_eq!(from_one.hint, Some("vertices count from 0, not from 1"));
    }

    proptest! {
        #[test]
        fn whatever_is_accepted_is_a_sound_graph(text in "[0-4 \n,:#-]{0,40}", adjacent: bool) {
            if let Ok(wiring) = parse(&text, if adjacent { Adjacency } else { Edges }, "f") {
                prop_assert_eq!(wiring.check(), Ok(()));
            }
        }
    }
}
