//! The Nodes view: each node's health and hardware, and the keys that drain or forget a node.

use std::collections::BTreeSet;

use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::{NodeName, NodeState, count};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_proto::Failure;

use crate::commands::node::{Drain, Forget, Resume};
use crate::operation::find_node;
use crate::show;
use crate::theme::Tone;
use crate::ui::actions;
use crate::ui::rows::move_selection;
use crate::ui::shared::{Plan, Shared};
use crate::ui::view::{KeyHint, KeyResult, Outcome, Subject, View, ViewContext};
use crate::ui::widgets::{Table, Text, lines, panel, plain, severity_mark, wrap_toned};

/// The most costs that the question before a drain lists.
const MAX_COSTS: usize = 8;

#[derive(Default)]
pub struct NodesView {
    selected: Option<NodeName>,
}

impl NodesView {
    fn selected_name(&self) -> Result<&NodeName, Failure> {
        self.selected
            .as_ref()
            .ok_or_else(|| actions::cannot("select a node"))
    }

    /// The key `d`: asks whether to drain the selected node, with the costs, or to resume a drained
    /// one.
    fn drain_or_resume(&self, shared: &Shared) -> KeyResult {
        let name = self.selected_name()?;
        let cluster_state = shared.live_cluster_state()?;
        if cluster_state.drains.contains_key(name) {
            let question = vec![format!("Have {name} take work again?")];
            let plan = shared.plan(&Resume::new(name.clone()))?;
            return Ok(Outcome::Confirm(question, plan));
        }
        let mut question = vec![format!("Drain {name}?")];
        let costs = cluster_state.cost_of_draining(find_node(cluster_state, name)?);
        for cost in costs.iter().take(MAX_COSTS) {
            question.push(format!("  {}", show::cost(cost)));
        }
        let mut plan = shared.plan(&Drain::new(name.clone()))?;
        // The command takes a checkpoint before it ends a task's trainers.
        if find_node(cluster_state, name)?
            .trainers
            .iter()
            .any(|trainer| trainer.task.is_some())
        {
            plan = Plan::command(plan.shell_line);
        }
        Ok(Outcome::Confirm(question, plan))
    }

    fn forget(&self, shared: &Shared) -> KeyResult {
        let name = self.selected_name()?;
        let question = vec![format!("Remove {name} from the cluster?")];
        let plan = shared.plan(&Forget::new(name.clone()))?;
        Ok(Outcome::Confirm(question, plan))
    }
}

impl View for NodesView {
    fn title(&self) -> &'static str {
        "Nodes"
    }

    fn help(&self) -> &'static [&'static str] {
        &["d drains or resumes, X forgets, Enter follows the agent's log"]
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        &[
            ("Enter", "log"),
            ("d", "drain"),
            ("X", "forget"),
            ("/", "filter"),
            ("o", "sort"),
            ("f", "faults"),
            ("p", "probe"),
        ]
    }

    fn sort_columns(&self) -> Vec<&'static str> {
        show::NODE_COLUMNS.into()
    }

    fn move_selection(&mut self, by: isize, context: &ViewContext, cluster_state: &ClusterState) {
        let nodes = shown_nodes(context, cluster_state);
        move_selection(&mut self.selected, nodes.iter().map(|node| &node.name), by);
    }

    fn select(&mut self, subject: &Subject, _: &ViewContext) -> bool {
        let Subject::Node(node) = subject else {
            return false;
        };
        if node.is_some() {
            self.selected = node.clone();
        }
        true
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        match key {
            KeyCode::Enter => Ok(Outcome::Open(Subject::Log(self.selected.clone()))),
            KeyCode::Char('d') => self.drain_or_resume(context),
            KeyCode::Char('X') => self.forget(context),
            KeyCode::Char('K') => {
                actions::kill_node(context, |name| Some(name) == self.selected.as_ref())
            }
            _ => Ok(Outcome::Ignored),
        }
    }

    fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
    ) {
        let theme = context.theme;
        let nodes = shown_nodes(context, cluster_state);
        let selected = nodes
            .iter()
            .position(|node| Some(&node.name) == self.selected.as_ref());
        let width = usize::from(area.width.saturating_sub(4));
        let (details_title, details) = match selected.map(|index| nodes[index]) {
            Some(node) => (
                node.name.as_str(),
                details(context, cluster_state, node, width),
            ),
            None if context.filter.only_faults => ("No node is at fault", Vec::new()),
            None => ("No node matches", Vec::new()),
        };
        // The table is guaranteed up to half the view. The details may take the rest.
        let table_height = (nodes.len().min(1_000) as u16 + 3).min(area.height / 2);
        let details_height = match area.height {
            ..14 => 0,
            height => (details.len().clamp(7, 1_000) as u16 + 2).min(height - table_height),
        };
        let [top, bottom] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(details_height)]).areas(area);
        let mut title = count(cluster_state.nodes.len(), "node");
        if context.filter.hides_rows() {
            title = format!("{} of {title}", nodes.len());
        }
        let inside = panel(frame, top, theme, &title);
        let table = Table {
            columns: show::NODE_COLUMNS.map(|heading| (heading, 0)),
            items: &nodes,
            selected,
        };
        let at_fault = context.nodes_at_fault();
        table.draw(frame, inside, theme, |node| {
            row(cluster_state, node, &at_fault)
        });
        let inside = panel(frame, bottom, theme, details_title);
        lines(frame, inside, theme, &details);
    }
}

fn shown_nodes<'a>(context: &ViewContext, cluster_state: &'a ClusterState) -> Vec<&'a NodeInfo> {
    let at_fault = context.nodes_at_fault();
    let all = cluster_state.nodes.iter().collect();
    context
        .filter
        .apply(all, |node| row(cluster_state, node, &at_fault))
}

fn row(cluster_state: &ClusterState, node: &NodeInfo, at_fault: &BTreeSet<&NodeName>) -> [Text; 9] {
    let mut cells = show::node_row(cluster_state, node).map(plain);
    let [_, (state, state_tone), ..] = &mut cells;
    *state_tone = match node.state {
        _ if cluster_state.drains.contains_key(&node.name) => Tone::Busy,
        NodeState::Up if at_fault.contains(&node.name) => {
            *state += " ~";
            Tone::Warning
        }
        NodeState::Up => Tone::Good,
        NodeState::Suspect => Tone::Warning,
        NodeState::Down => Tone::Bad,
    };
    cells
}

/// The first findings that name the node, and then its agent and hardware.
fn details(
    shared: &Shared,
    cluster_state: &ClusterState,
    node: &NodeInfo,
    width: usize,
) -> Vec<Text> {
    let findings = shared
        .findings
        .iter()
        .filter(|finding| finding.nodes.contains(&node.name))
        .take(3)
        .map(|finding| severity_mark(finding.severity, &finding.text));
    let facts = show::node_details(cluster_state, node)
        .into_iter()
        .map(plain);
    wrap_toned(findings.chain(facts), width, "  ")
}
