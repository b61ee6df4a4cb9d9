//! `zwerm graph`: set, show, list and clear.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use serde_json::json;
use zwerm_core::cluster::{Duration, NodeName, RunName, list, shell_word};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_core::sharing::{self, Format, Kind, Wiring};
use zwerm_local::files;
use zwerm_proto::{Failure, FailureKind};

use super::graph_report::{self, Report};
use super::session::{Session, print_dry_run};
use crate::cli::{Global, GraphCommand, GraphSet};
use crate::orders::{Operation, Order};
use crate::output;

/// Longer than it takes to count a silent node down, and then to agree without it.
const SETTLE_LIMIT: Duration = Duration::from_secs(12);

pub async fn run(global: &Global, command: GraphCommand) -> Result<()> {
    match command {
        GraphCommand::Set(arguments) => set(global, arguments).await,
        GraphCommand::Clear { run, dry_run } => clear(global, run, dry_run).await,
        GraphCommand::List => {
            graph_report::print_list(global, &Session::open(global).await?.cluster_state);
            Ok(())
        }
        GraphCommand::Show { run, format } => {
            let cluster_state = Session::open(global).await?.cluster_state;
            let graph = cluster_state.run_graph(&run);
            if graph.stored.is_none() && graph.members.is_empty() {
                return Err(unknown(&cluster_state, &run).into());
            }
            let report = Report::new(&graph, &graph.wiring());
            match format {
                Some(format) => report.export(format),
                None if global.json => output::document(report.with_members(report.document())),
                None => report.print_whole(),
            }
            Ok(())
        }
    }
}

fn unknown(cluster_state: &ClusterState, run: &RunName) -> Failure {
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

fn read(path: &Path) -> Result<Wiring, Failure> {
    let wrong = |cause: &dyn std::fmt::Display| {
        FailureKind::Usage.because(format!("{}: {cause}", path.display()))
    };
    let text = files::read_text(path).map_err(|error| wrong(&error))?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // Windows adds .txt to a name that was typed whole.
    let format = match name
        .to_lowercase()
        .trim_end_matches(".txt")
        .ends_with(".adj")
    {
        true => Format::Adjacency,
        false => Format::Edges,
    };
    let parsed = sharing::parse(&text, format, &name).map_err(|error| Failure {
        hint: error.hint.map(str::to_owned),
        ..wrong(&error)
    })?;
    if parsed.has_attributes {
        output::note(format!(
            "note: only the edges of {name} are used, not their weights or other columns"
        ));
    }
    Ok(parsed.wiring)
}

fn wiring(arguments: &GraphSet) -> Result<Wiring, Failure> {
    let kind = arguments.kind.unwrap_or(Kind::Ring);
    if arguments.degree.is_some() && !kind.is_random() {
        let text = format!("--degree is for regular, small-world and changing, not for {kind}");
        return Err(FailureKind::Usage.because(text));
    }
    let generated = Wiring::Generated {
        kind,
        degree: arguments.degree.unwrap_or(Kind::DEFAULT_DEGREE),
        seed: arguments.seed.unwrap_or(0),
        size: arguments.size,
    };
    arguments.file.as_deref().map_or(Ok(generated), read)
}

async fn set(global: &Global, arguments: GraphSet) -> Result<()> {
    let (wiring, run) = (wiring(&arguments)?, &arguments.run);
    let mut session = Session::open(global).await?;
    let graph = session.cluster_state.run_graph(run);
    let is_left_out = |vertex: Option<u32>| vertex.is_some_and(|at| at >= wiring.room());
    let left_out = graph.live().filter(|m| is_left_out(m.status.vertex));
    let left_out: Vec<_> = left_out.map(|member| member.status.name.clone()).collect();
    if arguments.dry_run {
        let report = Report::new(&graph, &wiring);
        let mut document = report.document();
        (document["dry_run"], document["left_out"]) = (json!(true), json!(left_out));
        if global.json {
            output::document(document);
            return Ok(());
        }
        output::line(format!("run {run} would have {}", report.title()));
        report.print_facts();
        if !left_out.is_empty() {
            output::line(format!("it has no vertex for {}", list(&left_out)));
        }
        return Ok(());
    }
    let orders = session.plan(&Operation::SetGraph(run.clone(), Some(wiring.clone())))?;
    if !left_out.is_empty() {
        let deed = format!("leave {} of run {run} without a vertex", list(&left_out));
        output::confirm(global.yes, &deed)?;
    }
    store(&mut session, run, Some(&wiring), &orders).await?;
    let graph = session.cluster_state.run_graph(run);
    let report = Report::new(&graph, &wiring);
    if global.json {
        output::document(report.document());
    } else {
        let from = graph.agreed_from().filter(|_| graph.has_begun());
        let from = from.map_or(String::new(), |round| format!("from round {round}, "));
        output::line(format!("{from}run {run} has {}", report.title()));
        report.print_facts();
    }
    Ok(())
}

async fn clear(global: &Global, run: RunName, dry_run: bool) -> Result<()> {
    let mut session = Session::open(global).await?;
    if session.cluster_state.run_graph(&run).stored.is_none() {
        return Err(unknown(&session.cluster_state, &run).into());
    }
    let orders = session.plan(&Operation::SetGraph(run.clone(), None))?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    output::confirm(global.yes, &format!("forget the graph of run {run}"))?;
    store(&mut session, &run, None, &orders).await?;
    match global.json {
        true => output::document(json!({ "run": run, "cleared": true })),
        false => output::line(format!("cleared the graph of run {run}")),
    }
    Ok(())
}

/// Returns when every node that is up has the graph on its disk, and the run's nodes have agreed on
/// its first round.
pub async fn store(
    session: &mut Session,
    run: &RunName,
    wiring: Option<&Wiring>,
    orders: &[Order],
) -> Result<(), Failure> {
    let version_in =
        |cluster_state: &ClusterState| cluster_state.run_graph(run).stored.map(|s| s.version);
    let (before, began) = (version_in(&session.cluster_state), Instant::now());
    for result in session.execute(orders).await? {
        result?;
    }
    loop {
        session.next_cluster_state().await?;
        let (cluster_state, is_late) = (
            &session.cluster_state,
            Duration::from(began.elapsed()) > SETTLE_LIMIT,
        );
        let (graph, version) = (cluster_state.run_graph(run), version_in(cluster_state));
        if version != before && graph.stored.map(|stored| &stored.wiring) != wiring {
            let by = graph.stored.map_or("another operator", |stored| &stored.by);
            let text = format!("the graph of run {run} was changed at the same time, by {by}");
            return Err(FailureKind::Failed.because(text));
        }
        let least = version
            .filter(|_| version != before)
            .or(before.map(|v| v + 1));
        let lacks = |node: &&NodeInfo| node.sharing.saved.get(run) < Some(&least.unwrap_or(1));
        let lacking: Vec<&NodeName> = cluster_state.up().filter(lacks).map(|n| &n.name).collect();
        let is_agreed = graph.live().next().is_none() || graph.agreed_from().is_some();
        if version != before && lacking.is_empty() && is_agreed {
            return Ok(());
        }
        if is_late {
            let text = match lacking.is_empty() {
                true => "the run's nodes have not agreed on its first round".to_owned(),
                false => format!("{} did not say that it is on disk", list(lacking)),
            };
            return Err(FailureKind::TimedOut
                .because(format!(
                    "the graph was sent, and {text} within {SETTLE_LIMIT}"
                ))
                .hint("`zwerm events` may say why; an agent may be too old for graphs"));
        }
    }
}
