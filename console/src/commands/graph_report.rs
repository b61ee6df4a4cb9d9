//! A run's graph as text, as JSON, and as a file.

use serde_json::{Value, json};
use zwerm_core::cluster::{count, list};
use zwerm_core::diagnosis::{ClusterState, GraphMember, RunGraph};
use zwerm_core::sharing::{EdgeStatus, Graph, Vertex, Wiring};

use crate::cli::{Global, GraphFormat};
use crate::graph_facts::Facts;
use crate::{output, show};

pub struct Report<'a> {
    run: &'a RunGraph<'a>,
    wiring: Wiring,
    graph: Graph,
}

impl<'a> Report<'a> {
    pub fn new(run: &'a RunGraph<'a>, wiring: &Wiring) -> Self {
        Self {
            run,
            wiring: wiring.clone(),
            graph: run.drawn(wiring),
        }
    }

    /// A generated graph for which there is neither a size nor a member.
    fn is_provisional(&self) -> bool {
        self.wiring.size().is_none() && self.run.seats().is_empty()
    }

    /// The vertices that have no member, and the facts of the rest, if there are such.
    fn working(&self) -> Option<(Vec<Vertex>, Facts)> {
        let (part, seats) = (self.run.working(&self.graph), self.run.seats());
        let vacant = self.graph.vertices().filter(|v| !seats.contains(v));
        (part != self.graph).then(|| (vacant.collect(), Facts::of(&part, &self.graph)))
    }

    pub fn title(&self) -> String {
        let vertices = match self.graph.size() {
            1 => "1 vertex".to_owned(),
            size => format!("{size} vertices"),
        };
        let edges = count(self.graph.edges().count(), "edge");
        format!("the graph {}: {vertices}, {edges}", self.wiring)
    }

    pub fn print_facts(&self) {
        let facts = Facts::of(&self.graph, &self.graph);
        output::line(format!("{}, {}", facts.gap_and_diameter(), facts.cuts()));
        if let Some((vacant, facts)) = self.working() {
            let (gap, cuts) = (facts.gap_and_diameter(), facts.cuts());
            output::line(format!("with no member on {}: {gap}, {cuts}", list(vacant)));
        }
        if self.is_provisional() {
            output::line("no member is attached, so that is for one member on each node");
        }
    }

    pub fn print_whole(&self) {
        let (run, name) = (self.run, self.run.name);
        let origin = match (run.stored, run.agreed_from().filter(|_| run.has_begun())) {
            (None, _) => "by default".to_owned(),
            (Some(stored), Some(from)) => format!("set by {}, from round {from}", stored.by),
            (Some(stored), None) => format!("set by {}", stored.by),
        };
        output::line(format!("run {name} has {} ({origin})", self.title()));
        self.print_facts();
        if let Some((first, last)) = run.spread.first().zip(run.spread.last()) {
            let [then, now] = [first, last].map(|point| show::figure(point.spread));
            output::line(format!(
                "spread {now} in round {}, from {then} in round {}",
                last.round, first.round
            ));
        }
        let header = [
            "VERTEX",
            "MEMBER",
            "STATE",
            "ROUND",
            "SENT",
            "RATE",
            "NEIGHBOURS (WEIGHT)",
        ];
        let placed = self
            .graph
            .vertices()
            .map(|at| self.row(Some(at), run.at(at)));
        let others = run.members.iter().filter(|member| {
            let shown = member
                .status
                .vertex
                .filter(|&at| self.graph.vertices().any(|v| v == at));
            shown
                .and_then(|at| run.at(at))
                .is_none_or(|there| there.status.id != member.status.id)
        });
        output::line("");
        output::table(
            header,
            placed.chain(others.map(|member| self.row(None, Some(member)))),
        );
    }

    fn row(&self, vertex: Option<Vertex>, member: Option<&GraphMember>) -> [String; 7] {
        let edge = |at: Vertex, to: Vertex| {
            let known = member.filter(|m| !m.is_lost()).and_then(|m| m.edge_to(to));
            match known.filter(|edge| edge.state.is_fault()) {
                Some(edge) => format!("{to} ({})", edge.state.as_str()),
                None => format!("{to} ({})", show::weight(self.graph.weight(at, to))),
            }
        };
        let neighbours = vertex.map(|at| {
            let all = self.graph.neighbours(at).iter().map(|&to| edge(at, to));
            list(all)
        });
        let live = member.filter(|member| !member.is_lost());
        let rate = |m: &GraphMember| {
            m.status
                .edges
                .iter()
                .map(|e| e.rate)
                .fold(0, u64::saturating_add)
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
            show::or_dash(live.map(rate).map(show::rate)),
            show::or_dash(neighbours),
        ]
    }

    pub fn document(&self) -> Value {
        let mut document = json!(Facts::of(&self.graph, &self.graph));
        let (kind, file) = match &self.wiring {
            Wiring::Fixed { source, .. } => ("file".to_owned(), Some(source)),
            generated => (generated.to_string(), None),
        };
        let stored = self
            .run
            .stored
            .filter(|stored| stored.wiring == self.wiring);
        let working = self.working();
        let fields = json!({
            "run": self.run.name,
            "kind": kind,
            "file": file,
            "vertices": self.graph.vertices().collect::<Vec<_>>(),
            "edges": self.graph.edges().collect::<Vec<_>>(),
            "provisional": self.is_provisional(),
            "vacant": working.as_ref().map_or(&[][..], |(vacant, _)| vacant),
            "without_vacant": working.as_ref().map(|(_, facts)| facts),
            "version": stored.map(|stored| stored.version),
            "set_by": stored.map(|stored| &stored.by),
            "from_round": stored.and(self.run.agreed_from()),
        });
        for (key, value) in fields.as_object().into_iter().flatten() {
            document[key] = value.clone();
        }
        document
    }

    pub fn with_members(&self, mut document: Value) -> Value {
        let member = |member: &GraphMember| {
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
        };
        document["round"] = json!(self.run.round());
        document["spread"] = json!(self.run.spread.last().map(|point| point.spread));
        document["spread_history"] = json!(self.run.spread);
        document["members"] = self.run.members.iter().map(member).collect();
        document
    }

    pub fn export(&self, format: GraphFormat) {
        let (graph, mut lines) = (&self.graph, Vec::new());
        match format {
            GraphFormat::Dot => {
                let name = self
                    .run
                    .name
                    .as_str()
                    .replace('\\', r"\\")
                    .replace('"', "\\\"");
                lines.push(format!("graph \"{name}\" {{"));
                lines.extend(graph.vertices().map(|at| match self.run.at(at) {
                    Some(member) => format!("  {at} [label=\"{at}: {}\"];", member.status.name),
                    None => format!("  {at};"),
                }));
                lines.extend(graph.edges().map(|(a, b)| format!("  {a} -- {b};")));
                lines.push("}".to_owned());
            }
            // Each edge both ways, as decentralizepy writes it.
            GraphFormat::Edges => {
                let vertices: Vec<_> = graph.vertices().collect();
                if vertices
                    .last()
                    .is_some_and(|&last| last as usize >= vertices.len())
                {
                    output::note("The vertices are numbered anew, since such a file has no gaps.");
                }
                lines.push(vertices.len().to_string());
                for (from, &at) in vertices.iter().enumerate() {
                    let index = |&to: &Vertex| vertices.partition_point(|&lower| lower < to);
                    let ends = graph.neighbours(at).iter().map(index);
                    lines.extend(ends.map(|to| format!("{from} {to}")));
                }
            }
        }
        output::verbatim(&lines.join("\n"));
    }
}

pub fn print_list(global: &Global, cluster_state: &ClusterState) {
    let runs = cluster_state.run_graphs();
    let spread = |run: &RunGraph| run.spread.last().map(|point| point.spread);
    if global.json {
        let document = |run: &RunGraph| {
            json!({
                "run": run.name,
                "graph": run.wiring().to_string(),
                "set_by": run.stored.map(|stored| &stored.by),
                "members": run.live().count(),
                "round": run.round(),
                "spread": spread(run),
            })
        };
        return output::document(
            json!({ "graphs": runs.iter().map(document).collect::<Vec<_>>() }),
        );
    }
    if runs.is_empty() {
        return output::note("No run has a graph.");
    }
    let row = |run: &RunGraph| {
        [
            run.name.to_string(),
            run.wiring().to_string(),
            show::or_dash(run.stored.map(|stored| &stored.by)),
            run.live().count().to_string(),
            run.round().to_string(),
            show::or_dash(spread(run).map(show::figure)),
        ]
    };
    let header = ["RUN", "GRAPH", "SET BY", "MEMBERS", "ROUND", "SPREAD"];
    output::table(header, runs.iter().map(row));
}
