//! `zwerm graph`: set, show, list and clear the graph on which a run's members gossip.
//!
//! `set` and `clear` both make a `set_graph_request`, and send it with `send_and_settle`.

mod report;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, RunName, list, shell_word};
use zwerm_core::diagnosis::{ClusterState, RunGraph};
use zwerm_core::sharing::{self, Format, Kind, MAX_VERTICES, Topology};
use zwerm_local::files;
use zwerm_proto::command::Action;
use zwerm_proto::{Failure, FailureKind};

use self::report::{ExportFormat, Report};
use super::parsing::one_of;
use super::sending::print_dry_run;
use crate::client::Session;
use crate::operation::{AgentRequest, Planner};
use crate::options::GlobalOptions;
use crate::{output, show};

/// How long to wait for a change to reach all nodes. This leaves time to declare a silent node
/// down, and then to agree without that node.
const SETTLE_LIMIT: Duration = Duration::from_secs(12);

/// Show or set the graph on which a run's members mix with their neighbours
#[derive(Subcommand)]
pub enum Command {
    Set(Set),
    Show(Show),
    List(List),
    Clear(Clear),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        match self {
            Self::Set(command) => command.run(global).await,
            Self::Show(command) => command.run(global).await,
            Self::List(command) => command.run(global).await,
            Self::Clear(command) => command.run(global).await,
        }
    }
}

/// Set a run's graph, before its trainers come or while they run
#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true)), after_help = "\
Examples:
  zwerm graph set --run g --kind regular --degree 3 --dry-run
  zwerm graph set --run g --file lab.edges")]
pub struct Set {
    #[arg(long, value_name = "R")]
    run: RunName,
    /// On this machine: two vertices a line, or if it ends in .adj, a line for each vertex
    #[arg(long, value_name = "F", group = "what", conflicts_with_all = ["degree", "seed", "size"])]
    file: Option<PathBuf>,
    /// Drawn on the members that there are; changing is a new regular graph each round
    #[arg(long, group = "what", value_parser = one_of(Kind::ALL, Kind::as_str))]
    kind: Option<Kind>,
    /// For regular, small-world and changing [default: 4]
    #[arg(long, value_name = "D", value_parser = clap::value_parser!(u32).range(2..i64::from(MAX_VERTICES)))]
    degree: Option<u32>,
    /// For regular, small-world and changing [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many members the first round waits for [default: until none has come for 3s]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_VERTICES)))]
    size: Option<u32>,
    /// Only give the new graph's spectral gap, diameter and cut vertices
    #[arg(long)]
    dry_run: bool,
}

impl Set {
    /// Sets the graph, and prints its metrics. It asks first if a member would have no vertex.
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let run = &self.run;
        let topology = self.topology()?;
        let mut session = global.session().await?;
        let graph = session.cluster_state.run_graph(run);
        let left_out: Vec<_> = graph
            .live()
            .map(|member| member.status)
            .filter(|member| member.vertex.is_some_and(|at| at >= topology.room()))
            .map(|member| member.name.clone())
            .collect();
        if self.dry_run {
            let report = Report::new(&graph, &topology);
            if global.json {
                let mut document = report.document();
                document["dry_run"] = json!(true);
                document["left_out"] = json!(left_out);
                output::print_json(document);
                return Ok(());
            }
            output::line(format!("run {run} would have {}", report.title()));
            report.print_metrics();
            if !left_out.is_empty() {
                output::line(format!("it has no vertex for {}", list(&left_out)));
            }
            return Ok(());
        }
        let request = set_graph_request(&session.planner()?, run, Some(&topology))?;
        if !left_out.is_empty() {
            let members = list(&left_out);
            global.confirm(&format!("leave {members} of run {run} without a vertex"))?;
        }
        send_and_settle(&mut session, request, run, Some(&topology)).await?;
        let graph = session.cluster_state.run_graph(run);
        let report = Report::new(&graph, &topology);
        if global.json {
            output::print_json(report.document());
        } else {
            let first_round = graph.agreed_from().filter(|_| graph.has_begun());
            let from = first_round.map_or(String::new(), |round| format!("from round {round}, "));
            output::line(format!("{from}run {run} has {}", report.title()));
            report.print_metrics();
        }
        Ok(())
    }

    /// The graph that the arguments describe: from a file, or of a generated kind.
    fn topology(&self) -> Result<Topology, Failure> {
        if let Some(path) = &self.file {
            return read_graph_file(path);
        }
        let kind = self.kind.unwrap_or(Kind::Ring);
        if self.degree.is_some() && !kind.is_random() {
            let text = format!("--degree is for regular, small-world and changing, not for {kind}");
            return Err(Failure::usage(text));
        }
        Ok(Topology::Generated {
            kind,
            degree: self.degree.unwrap_or(Kind::DEFAULT_DEGREE),
            seed: self.seed.unwrap_or(0),
            size: self.size,
        })
    }
}

/// Reads a list of edges, or an adjacency list if the file's name ends in `.adj`.
fn read_graph_file(path: &Path) -> Result<Topology, Failure> {
    let invalid =
        |cause: &dyn std::fmt::Display| Failure::usage(format!("{}: {cause}", path.display()));
    let text = files::read_text(path).map_err(|error| invalid(&error))?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // Editors on Windows may save `ring.adj` as `ring.adj.txt`.
    let is_adjacency = name
        .to_lowercase()
        .trim_end_matches(".txt")
        .ends_with(".adj");
    let format = match is_adjacency {
        true => Format::Adjacency,
        false => Format::Edges,
    };
    let parsed = sharing::parse(&text, format, &name).map_err(|error| Failure {
        hint: error.hint.map(str::to_owned),
        ..invalid(&error)
    })?;
    if parsed.has_attributes {
        output::note(format!(
            "note: only the edges of {name} are used, not their weights or other columns"
        ));
    }
    Ok(parsed.topology)
}

/// Show a run's graph, its members, and how far apart their models are
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm graph show --run g --format dot")]
pub struct Show {
    #[arg(long, value_name = "R")]
    run: RunName,
    /// Print only the graph, for Graphviz or as a file of edges
    #[arg(long, value_enum)]
    format: Option<ExportFormat>,
}

impl Show {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let cluster_state = global.session().await?.cluster_state;
        let graph = cluster_state.run_graph(&self.run);
        if graph.stored.is_none() && graph.members.is_empty() {
            return Err(no_graph(&cluster_state, &self.run).into());
        }
        let report = Report::new(&graph, &graph.topology());
        match self.format {
            Some(format) => report.export(format),
            None if global.json => output::print_json(report.document_with_members()),
            None => report.print_with_members(),
        }
        Ok(())
    }
}

/// List the runs that have a graph, or members that mix
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm graph list")]
pub struct List {}

impl List {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let cluster_state = global.session().await?.cluster_state;
        let runs = cluster_state.run_graphs();
        let spread = |run: &RunGraph| run.spread.last().map(|point| point.spread);
        if global.json {
            let graphs = runs.iter().map(|run| {
                json!({
                    "run": run.name,
                    "graph": run.topology().to_string(),
                    "set_by": run.stored.map(|stored| &stored.by),
                    "members": run.live().count(),
                    "round": run.round(),
                    "spread": spread(run),
                })
            });
            output::print_json(json!({ "graphs": graphs.collect::<Value>() }));
        } else if runs.is_empty() {
            output::note("No run has a graph.");
        } else {
            let rows = runs.iter().map(|run| {
                [
                    run.name.to_string(),
                    run.topology().to_string(),
                    show::or_dash(run.stored.map(|stored| &stored.by)),
                    run.live().count().to_string(),
                    run.round().to_string(),
                    show::or_dash(spread(run).map(show::figure)),
                ]
            });
            let header = ["RUN", "GRAPH", "SET BY", "MEMBERS", "ROUND", "SPREAD"];
            output::table(header, rows);
        }
        Ok(())
    }
}

/// Forget a run's graph; its members then form a ring
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm graph clear --run g")]
pub struct Clear {
    #[arg(long, value_name = "R")]
    run: RunName,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Clear {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let run = &self.run;
        let mut session = global.session().await?;
        if session.cluster_state.run_graph(run).stored.is_none() {
            return Err(no_graph(&session.cluster_state, run).into());
        }
        let request = set_graph_request(&session.planner()?, run, None)?;
        if self.dry_run {
            print_dry_run(global, &[request]);
            return Ok(());
        }
        global.confirm(&format!("forget the graph of run {run}"))?;
        send_and_settle(&mut session, request, run, None).await?;
        match global.json {
            true => output::print_json(json!({ "run": run, "cleared": true })),
            false => output::line(format!("cleared the graph of run {run}")),
        }
        Ok(())
    }
}

fn no_graph(cluster_state: &ClusterState, run: &RunName) -> Failure {
    let failure = FailureKind::Failed.because(format!("run \"{run}\" has no graph"));
    match cluster_state.run_graphs() {
        runs if runs.is_empty() => failure.hint(format!(
            "`zwerm graph set --run {} --kind ring` sets one",
            shell_word(run.as_str())
        )),
        runs => failure.hint(format!(
            "these have: {}",
            list(runs.iter().map(|run| run.name))
        )),
    }
}

/// The request that sets a run's graph, or with no topology clears it. Any agent can take it.
pub fn set_graph_request(
    planner: &Planner,
    run: &RunName,
    topology: Option<&Topology>,
) -> Result<AgentRequest, Failure> {
    planner.check_whole_cluster("a graph")?;
    Ok(AgentRequest {
        target: planner.any_target()?,
        action: Action::SetGraph {
            run: run.clone(),
            topology: topology.cloned(),
        },
    })
}

/// Sends a request from [`set_graph_request`]. Returns when every node that is up has saved the
/// graph, and the run's nodes have agreed on the first round that uses it.
pub async fn send_and_settle(
    session: &mut Session,
    request: AgentRequest,
    run: &RunName,
    topology: Option<&Topology>,
) -> Result<(), Failure> {
    let version_of = |graph: &RunGraph| graph.stored.map(|stored| stored.version);
    let old_version = version_of(&session.cluster_state.run_graph(run));
    let began = Instant::now();
    session.send_all(&[request]).await?;
    loop {
        session.next_cluster_state().await?;
        let graph = session.cluster_state.run_graph(run);
        let version = version_of(&graph);
        let has_changed = version != old_version;
        if has_changed && graph.stored.map(|stored| &stored.topology) != topology {
            let by = graph.stored.map_or("another operator", |stored| &stored.by);
            let text = format!("the graph of run {run} was changed at the same time, by {by}");
            return Err(FailureKind::Failed.because(text));
        }
        // A cleared graph shows no version, but its removal has the next one.
        let new_version = version
            .filter(|_| has_changed)
            .unwrap_or(old_version.unwrap_or(0) + 1);
        let unsaved: Vec<_> = session
            .cluster_state
            .up()
            .filter(|node| node.sharing.saved.get(run) < Some(&new_version))
            .map(|node| &node.name)
            .collect();
        let is_agreed = graph.live().next().is_none() || graph.agreed_from().is_some();
        if has_changed && unsaved.is_empty() && is_agreed {
            return Ok(());
        }
        if Duration::from(began.elapsed()) > SETTLE_LIMIT {
            let obstacle = match unsaved.is_empty() {
                true => "the run's nodes have not agreed on its first round".to_owned(),
                false => format!("{} did not say that it is on disk", list(unsaved)),
            };
            let text = format!("the graph was sent, and {obstacle} within {SETTLE_LIMIT}");
            return Err(FailureKind::TimedOut
                .because(text)
                .hint("`zwerm events` may say why"));
        }
    }
}
