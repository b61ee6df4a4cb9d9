//! Parses a graph file: an edge list or an adjacency list, as programs write them or people type
//! them.
//!
//! Start at [`parse`]. A *layout* here is the way in which a file lists its edges.

use std::collections::BTreeSet;

use super::error::ParseError;
use super::rows::{self, Row, check_weight, vertex};
use super::{Graph, MAX_VERTICES, Topology, Vertex};
use crate::cluster::{count, sanitize};

/// The layout that a file's name suggests. Its contents may overrule that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Two vertices on each line.
    Edges,
    /// A line for each vertex, with its neighbours.
    Adjacency,
}

/// A graph that was read from a file.
#[derive(Debug)]
pub struct Parsed {
    pub topology: Topology,
    /// The file gives its edges weights or other attributes, which were left out.
    pub has_attributes: bool,
}

/// The edges of a file, each as its line and its two ends.
type Listed = Vec<(usize, Vertex, Vertex)>;
/// The number of vertices, and the line that gives it.
type Size = Option<(usize, Vertex)>;
/// One interpretation of a file.
type Reading = Result<(Size, Listed), ParseError>;

/// Parses `text` by the layout that fits it best. `source` is the file's name, for display.
///
/// Labels (`0: 1 2`) or a header settle the layout, as do two columns in an edge list. Otherwise
/// each adjacency layout is tried, and `format` decides only if none fits.
pub fn parse(text: &str, format: Format, source: &str) -> Result<Parsed, ParseError> {
    let file = rows::split(text)?;
    let rows = &file.rows[..];
    let Some(first) = rows.first() else {
        return Err(ParseError::new(None, "it holds no graph".to_owned()));
    };
    let counted = match &first.words[..] {
        [size] if first.label.is_none() => Some((first.line, vertex(size, first.line)?)),
        _ => None,
    };
    let body = &rows[usize::from(counted.is_some())..];
    let finish = |(size, listed): (Size, Listed), has_weights: bool| -> Result<_, ParseError> {
        Ok(Parsed {
            topology: build(size, listed, source)?,
            has_attributes: file.has_attributes || has_weights,
        })
    };
    let is_wide = |width| !body.is_empty() && body.iter().all(|row| row.words.len() == width);
    let is_plain_edge_list = format == Format::Edges && is_wide(2);
    if rows.iter().any(|row| row.label.is_some()) {
        return finish((counted, labelled(body)?), false);
    } else if file.has_header || is_plain_edge_list {
        return finish((counted, pairs(body, 2)?), false);
    }
    // The other layouts are ambiguous. A reading in which every edge is listed at both its ends
    // does not come about by accident, so it wins.
    let readings = [
        adjacency(counted, body).ok(),
        networkx(rows),
        adjacency(None, rows).ok(),
    ];
    let mut symmetric = (readings.into_iter().flatten()).filter(|(_, listed)| is_symmetric(listed));
    if let Some(parsed) = symmetric.find_map(|reading| finish(reading, false).ok()) {
        return Ok(parsed);
    } else if format == Format::Edges && is_wide(3) {
        return finish((counted, pairs(body, 3)?), true);
    }
    // networkx lists each edge once, so its last vertex stands alone.
    let ends_alone = rows.last().is_some_and(|row| row.words.len() == 1);
    match (networkx(rows).filter(|_| ends_alone), format) {
        (Some(reading), _) => finish(reading, false),
        (None, Format::Edges) => finish((counted, pairs(body, 2)?), false),
        (None, Format::Adjacency) => finish(adjacency(counted, body)?, false),
    }
}

/// Reads an edge from each row. With a `width` of 3, each row ends in a weight.
fn pairs(rows: &[Row], width: usize) -> Result<Listed, ParseError> {
    let pair = |row: &Row| match &row.words[..] {
        [a, b, weight @ ..] if row.words.len() == width => {
            let edge = (row.line, vertex(a, row.line)?, vertex(b, row.line)?);
            (weight.iter()).try_for_each(|weight| check_weight(weight, row.line))?;
            Ok(edge)
        }
        _ => {
            let found = count(row.vertices()?.len(), "number");
            let cause = format!("an edge is two vertices, and this line has {found}");
            Err(ParseError::new(row.line, cause).hint(
                "give every edge a weight or none; a file with a line for each vertex must end \
                 in .adj",
            ))
        }
    };
    rows.iter().map(pair).collect()
}

/// Reads rows of the form `VERTEX: NEIGHBOURS`.
fn labelled(rows: &[Row]) -> Result<Listed, ParseError> {
    let mut listed = Listed::new();
    for row in rows {
        let cause = || "it does not start with \"VERTEX:\", as other lines do".to_owned();
        let from = row
            .label
            .ok_or_else(|| ParseError::new(row.line, cause()))?;
        listed.extend(row.vertices()?.into_iter().map(|to| (row.line, from, to)));
    }
    Ok(listed)
}

/// Reads an adjacency list in which row `n` holds the neighbours of vertex `n`.
fn adjacency(counted: Size, rows: &[Row]) -> Reading {
    let mut listed = Listed::new();
    for (row, from) in rows.iter().zip(0..) {
        listed.extend(row.vertices()?.into_iter().map(|to| (row.line, from, to)));
    }
    let found = rows.len().min(u32::MAX as usize) as u32;
    if let Some((line, size)) =
        counted.filter(|&(_, size)| size != found && (size, found) != (1, 0))
    {
        let follow = count(rows.len(), "line");
        let cause = format!("it says that there are {size} vertices, and has {follow} for them");
        return Err(ParseError::new(line, cause));
    }
    let size = counted.or(rows.last().map(|last| (last.line, found)));
    Ok((size, listed))
}

/// Reads networkx's adjacency list: each vertex starts one line, and its neighbours follow.
fn networkx(rows: &[Row]) -> Option<(Size, Listed)> {
    let mut heads = BTreeSet::new();
    let mut listed = Listed::new();
    for row in rows {
        let vertices = row.vertices().ok()?;
        let (&from, neighbours) = vertices.split_first()?;
        heads.insert(from).then_some(())?;
        listed.extend(neighbours.iter().map(|&to| (row.line, from, to)));
    }
    let is_whole = rows[0].words.len() > 1 && listed.iter().all(|(_, _, to)| heads.contains(to));
    is_whole.then_some((None, listed))
}

fn is_symmetric(listed: &Listed) -> bool {
    let all: BTreeSet<_> = listed.iter().map(|&(_, a, b)| (a, b)).collect();
    all.iter().all(|&(a, b)| all.contains(&(b, a)))
}

/// Checks the edges, and makes a topology of them.
fn build(counted: Size, listed: Listed, source: &str) -> Result<Topology, ParseError> {
    let ends = || listed.iter().flat_map(|&(_, a, b)| [a, b]);
    let highest = ends().max().unwrap_or(0);
    let size = counted.map_or((highest + 1).min(MAX_VERTICES), |(_, size)| size);
    if let Some((line, _)) = counted.filter(|_| !(1..=MAX_VERTICES).contains(&size)) {
        let cause = format!("a graph has 1 to {MAX_VERTICES} vertices, not {size}");
        return Err(ParseError::new(line, cause));
    }
    let from_one = (ends().min() == Some(1)).then_some("vertices count from 0, not from 1");
    for &(line, a, b) in &listed {
        let vertex = a.max(b);
        let last = size - 1;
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
    let topology = Topology::Fixed {
        size,
        edges: graph.edges().collect(),
        source: sanitize(source),
    };
    let checked = topology.check();
    checked.map_err(|cause| ParseError::new(None, cause).hint(from_one))?;
    Ok(topology)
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
            (Edges, "0,1,0.5\n1,2,2\n1,3,1\n2,3,7\n"),
            (
                Edges,
                "source,target,weight\n0,1,0.5\n1,2,\n,,\n1,3,1\n2,3,7\n",
            ),
            (
                Edges,
                "Lab: racks;;\n;;\nLabel;Source;Target\n\"a;b\";0;1\nc;1;2\n;1;3\nd;2;3\n",
            ),
            (
                Edges,
                "id,u,v\nrack #1,0,1\n# a note\n#2,1,2\n5%,1,3\nx,2,3\n",
            ),
            (Edges, ",source,target\n0,0,1\n1,1,2\n2,1,3\n3,2,3\n"),
            (Edges, "0 1 {'weight': 2}\n1 2 {}\n1 3 {'a': 'b'}\n2 3 {}\n"),
            (Edges, "#-c\n# GMT Mon\n# \n0 1\n1 2 3\n2 3\n3\n"),
            (Adjacency, "0 1\n1 2 3\n2 3\n3\n"),
            (Adjacency, "3 1 2\n2 1\n1 0\n0\n"),
            (Adjacency, "0 1\n1 0 2 3\n2 1 3\n3 1 2\n"),
        ];
        for (format, text) in files {
            let graph = parse(text, format, "f").unwrap().topology.graph(&[], 0);
            let edges: Vec<_> = graph.edges().collect();
            assert_eq!(edges, [(0, 1), (1, 2), (1, 3), (2, 3)], "{text:?}");
            assert_eq!(graph.size(), 4);
        }
    }

    #[test]
    fn a_leaf_on_the_first_line_is_not_taken_for_the_count() {
        let graph = parse("2\n2\n0 1\n", Adjacency, "f")
            .unwrap()
            .topology
            .graph(&[], 0);
        assert_eq!(graph.edges().collect::<Vec<_>>(), [(0, 2), (1, 2)]);
        for format in [Edges, Adjacency] {
            assert_eq!(parse("1\n", format, "f").unwrap().topology.size(), Some(1));
        }
    }

    #[test]
    fn three_columns_are_weighted_edges_unless_they_are_an_adjacency_list() {
        let read = |text| {
            let parsed = parse(text, Edges, "f").unwrap();
            let edges = parsed.topology.graph(&[], 0).edges().count();
            (edges, parsed.has_attributes)
        };
        assert_eq!(read("0 1 3\n1 2 3\n2 3 1\n3 0 1\n"), (4, true));
        assert_eq!(read("4\n1 2 3\n0 2 3\n0 1 3\n0 1 2\n"), (6, false));
        assert_eq!(read("0 1 3\n1 0 2\n2 1 3\n3 0 2\n"), (4, false));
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
            (Edges, "3\n0 1 0.5\n1 2\n", "line 2: \"0.5\" is not"),
            (Edges, "3\n0 1 2\n1 2\n", "line 2: an edge is two vertices"),
            (
                Edges,
                "0,1,1\n1,2,0\n",
                "line 2: this edge has the weight 0",
            ),
            (
                Edges,
                "u,v,weight\n0,1,0.0\n",
                "line 2: this edge has the weight 0",
            ),
            (
                Edges,
                "u,v,weight\n0,1,1\n1,,2\n",
                "line 3: an edge is two vertices",
            ),
            (
                Edges,
                "0,1\n#DIV/0!,2\n1,2\n",
                "line 2: \"#DIV/0!\" is a spreadsheet's",
            ),
            (
                Edges,
                "0;1\n1;2\n\"#N/A\";#N/A\n",
                "line 3: \"\"#N/A\"\" is a",
            ),
            (
                Adjacency,
                "1,2,#REF!\n0\n0\n",
                "line 1: \"#REF!\" is a spreadsheet's",
            ),
            (Edges, "0 1\n1 2\n2 #REF!\n", "line 3: \"#REF!\" is a"),
            (Edges, "u;v;weight\n0;1;0,0\n", "line 2: this edge has"),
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
            if let Ok(parsed) = parse(&text, if adjacent { Adjacency } else { Edges }, "f") {
                prop_assert_eq!(parsed.topology.check(), Ok(()));
            }
        }
    }
}
