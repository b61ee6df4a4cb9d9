//! A run's graph as text, as JSON, and as a file for other programs.
//!
//! Make a `Report`, and call `print_with_members`, `document` or `export`.

use clap::ValueEnum;
use serde_json::{Value, json};
use zwerm_core::cluster::{count, list};
use zwerm_core::diagnosis::{GraphMember, RunGraph};
use zwerm_core::sharing::{EdgeStatus, Graph, Topology, Vertex};

use crate::graph_metrics::GraphMetrics;
use crate::{output, show};

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    Dot,
    Edges,
}

/// A topology, laid out on a run's present members.
pub struct Report<'a> {
    run: &'a RunGraph<'a>,
    topology: Topology,
    graph: Graph,
}

impl<'a> Report<'a> {
    pub fn new(run: &'a RunGraph<'a>, topology: &Topology) -> Self {
        Self {
            run,
            topology: topology.clone(),
            graph: run.drawn(topology),
        }
    }

    pub fn title(&self) -> String {
        let vertices = match self.graph.size() {
            1 => "1 vertex".to_owned(),
            size => format!("{size} vertices"),
        };
        let edges = count(self.graph.edges().count(), "edge");
        format!("the graph {}: {vertices}, {edges}", self.topology)
    }

    pub fn print_metrics(&self) {
        let describe = |metrics: GraphMetrics| {
            format!(
                "{}, {}",
                metrics.describe_mixing(),
                metrics.describe_cut_vertices()
            )
        };
        output::line(describe(GraphMetrics::of(&self.graph, &self.graph)));
        if let Some((vacant, metrics)) = self.without_vacant() {
            let vacant = list(vacant);
            output::line(format!("with no member on {vacant}: {}", describe(metrics)));
        }
        if self.is_provisional() {
            output::line("no member is attached, so that is for one member on each node");
        }
    }

    /// Prints the graph's metrics and spread, and then a row for each vertex and each member.
    pub fn print_with_members(&self) {
        let run = self.run;
        let origin = match (run.stored, run.agreed_from().filter(|_| run.has_begun())) {
            (None, _) => "by default".to_owned(),
            (Some(stored), Some(from)) => format!("set by {}, from round {from}", stored.by),
            (Some(stored), None) => format!("set by {}", stored.by),
        };
        output::line(format!("run {} has {} ({origin})", run.name, self.title()));
        self.print_metrics();
        if let Some((first, last)) = run.spread.first().zip(run.spread.last()) {
            let [then, now] = [first, last].map(|point| show::figure(point.spread));
            output::line(format!(
                "spread {now} in round {}, from {then} in round {}",
                last.round, first.round
            ));
        }
        let vertex_rows = self
            .graph
            .vertices()
            .map(|vertex| self.row(Some(vertex), run.at(vertex)));
        let other_rows = run
            .members
            .iter()
            .filter(|member| !self.has_vertex(member))
            .map(|member| self.row(None, Some(member)));
        let header = [
            "VERTEX",
            "MEMBER",
            "STATE",
            "ROUND",
            "SENT",
            "RATE",
            "NEIGHBOURS (WEIGHT)",
        ];
        output::line("");
        output::table(header, vertex_rows.chain(other_rows));
    }

    /// The graph and its metrics, for `--json`.
    pub fn document(&self) -> Value {
        let (kind, file) = match &self.topology {
            Topology::Fixed { source, .. } => ("file".to_owned(), Some(source)),
            generated => (generated.to_string(), None),
        };
        let stored = self
            .run
            .stored
            .filter(|stored| stored.topology == self.topology);
        let metrics = GraphMetrics::of(&self.graph, &self.graph);
        let (vacant, without_vacant) = self.without_vacant().unzip();
        json!({
            "run": self.run.name,
            "kind": kind,
            "file": file,
            "vertices": self.graph.vertices().collect::<Vec<_>>(),
            "edges": self.graph.edges().collect::<Vec<_>>(),
            "connected": metrics.connected,
            "spectral_gap": metrics.spectral_gap,
            "diameter": metrics.diameter,
            "cut_vertices": metrics.cut_vertices,
            "provisional": self.is_provisional(),
            "vacant": vacant.unwrap_or_default(),
            "without_vacant": without_vacant,
            "version": stored.map(|stored| stored.version),
            "set_by": stored.map(|stored| &stored.by),
            "from_round": stored.and(self.run.agreed_from()),
        })
    }

    /// As `document`, with the run's members and spread.
    pub fn document_with_members(&self) -> Value {
        let members = self.run.members.iter().map(|member| {
            let status = member.status;
            let edges: &[EdgeStatus] = if member.is_lost() { &[] } else { &status.edges };
            json!({
                "name": status.name,
                "node": member.node.name,
                "vertex": status.vertex,
                "state": member.state().replace(' ', "_"),
                "codec": status.method,
                "round": status.round,
                "lag": self.run.lag(member),
                "waiting_for": member.wait().map_or(&[][..], |wait| &wait.who),
                "wait": member.wait().map(|wait| &wait.text),
                "sent": status.sent,
                "neighbours": edges,
                "unsettled": status.unsettled,
                "age": member.node.sharing_age,
            })
        });
        let mut document = self.document();
        document["round"] = json!(self.run.round());
        document["spread"] = json!(self.run.spread.last().map(|point| point.spread));
        document["spread_history"] = json!(self.run.spread);
        document["members"] = members.collect();
        document
    }

    /// Prints only the graph, in a format that other programs read.
    pub fn export(&self, format: ExportFormat) {
        let lines = match format {
            ExportFormat::Dot => self.dot_lines(),
            ExportFormat::Edges => self.edge_lines(),
        };
        output::verbatim(&lines.join("\n"));
    }

    fn dot_lines(&self) -> Vec<String> {
        let name = self.run.name.as_str();
        let escaped = name.replace('\\', r"\\").replace('"', "\\\"");
        let mut lines = vec![format!("graph \"{escaped}\" {{")];
        lines.extend(self.graph.vertices().map(|at| match self.run.at(at) {
            Some(member) => format!("  {at} [label=\"{at}: {}\"];", member.status.name),
            None => format!("  {at};"),
        }));
        lines.extend(self.graph.edges().map(|(a, b)| format!("  {a} -- {b};")));
        lines.push("}".to_owned());
        lines
    }

    /// decentralizepy's format: the number of vertices, and then each edge in both directions.
    fn edge_lines(&self) -> Vec<String> {
        let vertices: Vec<_> = self.graph.vertices().collect();
        if vertices
            .last()
            .is_some_and(|&last| last as usize >= vertices.len())
        {
            output::note("The vertices are numbered anew, since such a file has no gaps.");
        }
        let index_of = |&vertex: &Vertex| vertices.partition_point(|&lower| lower < vertex);
        let mut lines = vec![vertices.len().to_string()];
        for (from, &vertex) in vertices.iter().enumerate() {
            let neighbours = self.graph.neighbours(vertex).iter().map(index_of);
            lines.extend(neighbours.map(|to| format!("{from} {to}")));
        }
        lines
    }

    /// Whether the graph's size is a guess: it has no `--size`, and no member is attached yet.
    fn is_provisional(&self) -> bool {
        self.topology.size().is_none() && self.run.active_vertices().is_empty()
    }

    /// The vertices that have no member, and the metrics of the graph without them. `None` if no
    /// vertex is vacant.
    fn without_vacant(&self) -> Option<(Vec<Vertex>, GraphMetrics)> {
        let working = self.run.working(&self.graph);
        let occupied = self.run.active_vertices();
        let vacant = self
            .graph
            .vertices()
            .filter(|vertex| !occupied.contains(vertex));
        (working != self.graph).then(|| (vacant.collect(), GraphMetrics::of(&working, &self.graph)))
    }

    /// Whether this member occupies a vertex of the graph.
    fn has_vertex(&self, member: &GraphMember) -> bool {
        let Some(vertex) = member.status.vertex else {
            return false;
        };
        let occupant = self.run.at(vertex).map(|occupant| &occupant.status.id);
        self.graph.vertices().any(|other| other == vertex) && occupant == Some(&member.status.id)
    }

    /// One row of the table. A vertex may have no member, and a member no vertex.
    fn row(&self, vertex: Option<Vertex>, member: Option<&GraphMember>) -> [String; 7] {
        let live = member.filter(|member| !member.is_lost());
        let describe_edge = |from: Vertex, to: Vertex| match live.and_then(|live| live.edge_to(to))
        {
            Some(edge) if edge.state.is_fault() => format!("{to} ({})", edge.state.as_str()),
            _ => format!("{to} ({})", show::weight(self.graph.weight(from, to))),
        };
        let neighbours = vertex.map(|from| {
            let neighbours = self.graph.neighbours(from).iter();
            list(neighbours.map(|&to| describe_edge(from, to)))
        });
        let total_rate = |member: &GraphMember| {
            let rates = member.status.edges.iter().map(|edge| edge.rate);
            rates.fold(0, u64::saturating_add)
        };
        let state = |member: &GraphMember| match member.wait() {
            Some(wait) if !wait.who.is_empty() => format!("waits for {}", list(&wait.who)),
            _ => member.state().to_owned(),
        };
        [
            show::or_dash(vertex),
            show::or_dash(member.map(|member| &member.status.name)),
            member.map_or("vacant".to_owned(), state),
            show::or_dash(member.map(|member| member.status.round)),
            show::or_dash(member.map(|member| show::size(member.status.sent))),
            show::or_dash(live.map(total_rate).map(show::rate)),
            show::or_dash(neighbours),
        ]
    }
}
