//! Moving selections. They are by id, so they stay put when rows come and go.

use zwerm_core::cluster::{NodeName, RunName};
use zwerm_core::diagnosis::ClusterState;

use super::model::{Drawn, Model, Tab};
use super::{desk, lens, shelf, views};
use crate::graph_facts::Facts;

/// A changing graph that is larger keeps the facts of an earlier round, which are much the same.
const QUICK_FACTS: usize = 128;

/// Moves the view's selection, or puts it on the first row if what it was on has gone.
pub fn select(model: &mut Model, by: isize) {
    let Some(cluster_state) = &model.cluster_state else {
        return;
    };
    match model.tab {
        Tab::Overview => overview(model, by),
        Tab::Steps => {
            let members = views::members(model);
            let ids = members.iter().map(|member| &member.status.id);
            model.member = moved(ids.collect(), model.member.as_ref(), by);
        }
        Tab::Training => {
            let runs = model.training_runs();
            let names = runs.iter().map(|run| run.name).collect();
            model.training_run = moved(names, model.training_run.as_ref(), by);
        }
        Tab::Graph => {
            let runs = cluster_state.run_graphs();
            let names = runs.iter().map(|run| run.name).collect();
            model.graph_run = moved(names, model.graph_run.as_ref(), 0);
            redraw_graph(model);
            let vertices = Vec::from_iter(model.drawn.iter().flat_map(|d| d.graph.vertices()));
            model.vertex = moved(vertices.iter().collect(), model.vertex.as_ref(), by);
        }
        Tab::Serving => {
            let models = cluster_state.models();
            let names = models.iter().map(|own| own.name).collect();
            model.served = moved(names, model.served.as_ref(), 0);
            let chosen = models
                .iter()
                .filter(|m| Some(m.name) == model.served.as_ref());
            let servers = chosen.flat_map(|m| &m.servers).map(|server| &server.id);
            model.server = moved(servers.collect(), model.server.as_ref(), by);
        }
        Tab::Jobs => desk::select(model, by),
        Tab::Stores => shelf::select(model, by),
        Tab::Nodes => {
            let names = views::nodes(model, cluster_state)
                .into_iter()
                .map(|n| &n.name);
            model.node = moved(names.collect(), model.node.as_ref(), by);
        }
        Tab::Log if by != 0 || model.log_back > 0 => {
            let last = views::log_length(model).saturating_sub(1);
            model.log_back = model.log_back.saturating_add_signed(-by).min(last);
        }
        Tab::Heat if by != 0 => drop(lens::shift(model, (by, 0))),
        Tab::Heat => model.lens.outdate(),
        Tab::Log => {}
    }
}

/// Keeps a log that is scrolled back on the same lines while `add` puts new ones below them.
pub fn hold_log(model: &mut Model, add: impl FnOnce(&mut Model)) {
    let before = (model.log_back > 0).then(|| views::log_length(model));
    add(model);
    model.log_back += before.map_or(0, |before| views::log_length(model) - before);
}

#[derive(Clone, PartialEq)]
enum OverviewRow {
    Finding(String),
    Run(RunName),
}

/// The findings come first, and then the runs. Until it is moved, the selection is the top one.
fn overview(model: &mut Model, by: isize) {
    let findings = views::findings(model).into_iter();
    let runs = model
        .cluster_state
        .iter()
        .flat_map(|cluster_state| views::runs(model, cluster_state));
    let rows: Vec<_> = (findings.map(|finding| OverviewRow::Finding(finding.id.clone())))
        .chain(runs.map(|run| OverviewRow::Run(run.name.clone())))
        .collect();
    let now = model.finding.clone().map(OverviewRow::Finding);
    let now = now.or(model.run.clone().map(OverviewRow::Run));
    let now = now.filter(|_| model.has_chosen);
    model.has_chosen |= by != 0;
    (model.finding, model.run) = match moved(rows.iter().collect(), now.as_ref(), by) {
        Some(OverviewRow::Finding(id)) => (Some(id), None),
        Some(OverviewRow::Run(run)) => (None, Some(run)),
        None => (None, None),
    };
}

/// The row that is `by` further on, or the first if `from` has gone.
pub fn moved<T: PartialEq + Clone>(rows: Vec<&T>, from: Option<&T>, by: isize) -> Option<T> {
    let index = rows
        .iter()
        .position(|row| Some(*row) == from)
        .unwrap_or(0)
        .saturating_add_signed(by);
    rows.get(index).or(rows.last()).map(|&row| row.clone())
}

/// For the Steps view: a member of that run, on that node if there is one.
pub fn member_of(model: &mut Model, run: Option<&RunName>, node: Option<&NodeName>) {
    let members = model.members().into_iter();
    let own = members.filter(|member| Some(&member.status.run) == run);
    let best = own.min_by_key(|member| Some(&member.node.name) != node);
    model.member = best.map(|member| member.status.id.clone());
}

/// After the last node's log comes the timeline again.
pub fn next_log(model: &mut Model) {
    let mut names = model
        .cluster_state
        .iter()
        .flat_map(ClusterState::live)
        .map(|n| &n.name);
    model.tail.node = names
        .find(|name| Some(*name) > model.tail.node.as_ref())
        .cloned();
    model.log_back = 0;
}

pub fn next_graph(model: &mut Model) {
    let runs: Vec<_> = model
        .cluster_state
        .iter()
        .flat_map(ClusterState::run_graphs)
        .collect();
    let now = runs
        .iter()
        .position(|run| Some(run.name) == model.graph_run.as_ref());
    let next = now.and_then(|now| runs.get(now + 1)).or(runs.first());
    (model.graph_run, model.vertex) = (next.map(|run| run.name.clone()), None);
}

pub fn next_model(model: &mut Model) {
    let models: Vec<_> = model
        .cluster_state
        .iter()
        .flat_map(ClusterState::models)
        .collect();
    let next = models
        .iter()
        .find(|other| Some(other.name) > model.served.as_ref());
    model.served = next.or(models.first()).map(|next| next.name.clone());
}

fn redraw_graph(model: &mut Model) {
    let earlier = model.drawn.take();
    model.drawn = model.selected_graph().map(|run| {
        let graph = run.graph();
        let working = run.working(&graph);
        let is_slow = run.wiring().changes_each_round() && graph.size() > QUICK_FACTS;
        let still_holds = |earlier: &Drawn| match is_slow {
            true => earlier.working.vertices().eq(working.vertices()),
            false => (&earlier.graph, &earlier.working) == (&graph, &working),
        };
        let facts = earlier.filter(still_holds).map(|earlier| earlier.facts);
        Drawn {
            facts: facts.unwrap_or_else(|| Facts::of(&working, &graph)),
            graph,
            working,
        }
    });
}
