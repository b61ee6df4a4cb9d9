//! `zwerm doctor`: has each node test its routes to the others and its libtorch worker, and reports
//! what is wrong.
//!
//! Start at `Doctor::run`. A *route* is the way from one node to another.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use futures::StreamExt;
use serde::Serialize;
use serde_json::json;
use zwerm_core::cluster::{NodeName, NodeState, count, list};
use zwerm_core::diagnosis::{ClusterState, FindingKind, NodeInfo, diagnose};
use zwerm_proto::command::{Action, MAX_PROBED};
use zwerm_proto::console::ReplyPart;
use zwerm_proto::doctor::{Detour, DoctorReport, PathCheck};
use zwerm_proto::{Failure, FailureKind};

use super::UNHEALTHY;
use crate::client::Session;
use crate::operation::{AgentRequest, Permission, live_node_id, read_only_denial};
use crate::options::GlobalOptions;
use crate::output;

/// How many nodes run their tests at once.
const CONCURRENCY: usize = 16;
/// The least limit on open files that passes. A store's endpoint alone may take this many.
const MIN_OPEN_FILES: u64 = 4_096;

/// Test the ways between nodes, and their clocks, versions, limits and libtorch; exits 3 if one fails
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm doctor")]
pub struct Doctor {}

impl Doctor {
    /// Has the nodes run their tests, and prints the problems. The exit status says whether a check
    /// failed.
    pub async fn run(self, global: &GlobalOptions) -> Result<ExitCode> {
        let session = global.session().await?;
        if session.connection.permission == Permission::ReadOnly {
            return Err(read_only_denial().into());
        }
        let mut problems = Problems::default();
        problems.check_cluster_state(&session.cluster_state);
        let mut reports = Vec::new();
        for (node, result) in test_all_nodes(&session).await {
            match result {
                Ok(report) => reports.push((node, report)),
                Err(failure) if failure.kind == FailureKind::Denied => return Err(failure.into()),
                Err(failure) => {
                    let text = format!("{node} was not examined: {failure}");
                    let remedy = "see `zwerm why`, and its version";
                    problems.add("agent", Verdict::Failed, [node], text, remedy);
                }
            }
        }
        problems.check_workers(&reports);
        let mut routes_to: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (from, report) in &reports {
            for route in &report.paths {
                routes_to.entry(&route.to).or_default().push((*from, route));
            }
        }
        for (to, routes) in &routes_to {
            problems.check_routes(to, routes);
        }
        let routes = routes_to.values().map(Vec::len).sum();
        Ok(problems.print(global, reports.len(), routes))
    }
}

/// Tests the routes, and describes one from or to any of `nodes` that carries no calls or no lanes.
pub async fn broken_route(session: &Session, nodes: &[&NodeName]) -> Option<String> {
    for (from, result) in test_all_nodes(session).await {
        let paths = match result {
            Ok(report) => report.paths,
            Err(failure) if nodes.contains(&from) => {
                return Some(format!("{from} was not examined: {failure}"));
            }
            Err(_) => continue,
        };
        for path in paths
            .iter()
            .filter(|path| nodes.contains(&from) || nodes.contains(&&path.to))
        {
            let has_lane =
                path.detour.is_some() || path.lanes.iter().any(|(_, failure)| failure.is_none());
            if !has_lane || path.call_failure.is_some() {
                return Some(format!("{from} does not reach {}", path.to));
            }
        }
    }
    None
}

/// Each node that is up tests its routes to the others, or in a large cluster to a sample of them.
async fn test_all_nodes(session: &Session) -> Vec<(&NodeName, Result<DoctorReport, Failure>)> {
    let up: Vec<_> = session.cluster_state.up().map(|node| &node.name).collect();
    let is_on_socket = session.connection.permission == Permission::OwnNode;
    let tests = up
        .iter()
        .enumerate()
        .filter(|(_, node)| !is_on_socket || ***node == session.cluster_state.via)
        .map(async |(index, &node)| {
            let others = up.iter().cycle().skip(index + 1).take(up.len() - 1);
            let sample = others.step_by((up.len() - 1).div_ceil(MAX_PROBED).max(1));
            let peers = sample.map(|&peer| peer.clone()).collect();
            (node, test_node(session, node, peers).await)
        });
    futures::stream::iter(tests)
        .buffered(CONCURRENCY)
        .collect()
        .await
}

/// Has one node test its worker and its routes to `peers`, and returns its report.
async fn test_node(
    session: &Session,
    node: &NodeName,
    peers: Vec<NodeName>,
) -> Result<DoctorReport, Failure> {
    let request = AgentRequest {
        target: live_node_id(&session.cluster_state, node)?,
        action: Action::RunDoctor { peers },
    };
    let mut replies = session.stream(request).await?;
    while let Some(reply) = replies.next().await? {
        if let ReplyPart::Doctor { report } = reply {
            return Ok(report);
        }
    }
    Err(FailureKind::Failed.because("it gave no answer"))
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Failed,
    /// The cluster can work in spite of it.
    Warning,
}

/// One check's failure or warning, in the form that `--json` prints.
#[derive(Serialize)]
struct Problem {
    /// The name of the check, such as `lanes` or `clocks`.
    check: &'static str,
    /// False for a mere warning.
    failed: bool,
    nodes: Vec<NodeName>,
    text: String,
    remedy: String,
}

#[derive(Default)]
struct Problems(Vec<Problem>);

impl Problems {
    fn add<'a>(
        &mut self,
        check: &'static str,
        verdict: Verdict,
        nodes: impl IntoIterator<Item = &'a NodeName>,
        text: String,
        remedy: impl Into<String>,
    ) {
        self.0.push(Problem {
            check,
            failed: verdict == Verdict::Failed,
            nodes: nodes.into_iter().cloned().collect(),
            text,
            remedy: remedy.into(),
        });
    }

    /// Adds the problems that need no test: nodes that are down, clocks, versions and limits.
    fn check_cluster_state(&mut self, cluster_state: &ClusterState) {
        for finding in diagnose(cluster_state) {
            let (check, verdict) = match finding.kind {
                FindingKind::NodeDown | FindingKind::NodeSuspect => ("agent", Verdict::Failed),
                FindingKind::DiskFull | FindingKind::DescriptorsLow => ("limits", Verdict::Failed),
                FindingKind::NodeDiffers if finding.id == "differs:clock" => {
                    ("clocks", Verdict::Warning)
                }
                FindingKind::NodeDiffers => ("versions", Verdict::Warning),
                _ => continue,
            };
            self.add(check, verdict, &finding.nodes, finding.text, finding.remedy);
        }
        let open_file_limit = |node: &NodeInfo| Some(node.readings()?.descriptors?.1);
        let low: Vec<_> = cluster_state
            .nodes
            .iter()
            .filter(|node| node.state != NodeState::Down)
            .filter(|node| open_file_limit(node).is_some_and(|limit| limit < MIN_OPEN_FILES))
            .map(|node| &node.name)
            .collect();
        if !low.is_empty() {
            let text = format!("{} may open fewer than {MIN_OPEN_FILES} files", list(&low));
            let remedy = "raise the limit (LimitNOFILE, or ulimit -Hn), and restart zwermd";
            self.add("limits", Verdict::Warning, low, text, remedy);
        }
    }

    /// Adds the problems of libtorch workers. Nodes that fail for the same reason make one problem.
    fn check_workers(&mut self, reports: &[(&NodeName, DoctorReport)]) {
        let mut nodes_by_cause: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (node, report) in reports {
            let cause = match &report.worker {
                Ok(devices) => devices.trouble.as_ref(),
                Err(cause) => Some(cause),
            };
            if let Some(cause) = cause {
                let worker_starts = report.worker.is_ok();
                nodes_by_cause
                    .entry((worker_starts, cause))
                    .or_default()
                    .push(*node);
            }
        }
        for ((worker_starts, cause), nodes) in nodes_by_cause {
            let effect = match worker_starts {
                true => "cannot use a GPU",
                false => "cannot serve a model",
            };
            let text = format!("{} {effect}: {cause}", list(&nodes));
            let remedy = "put zwerm-torch beside zwermd, and run `zwermd fetch-libtorch` there";
            self.add("libtorch", Verdict::Warning, nodes, text, remedy);
        }
    }

    /// Adds the problems of reaching the node `to`. `routes` are the other nodes' attempts.
    fn check_routes(&mut self, to: &NodeName, routes: &[(&NodeName, &PathCheck)]) {
        let is_undialable =
            |route: &PathCheck| route.lanes.iter().all(|(_, failure)| failure.is_some());
        let undialable = routes.iter().filter(|(_, route)| is_undialable(route));
        let (indirect, cut): (Vec<_>, Vec<_>) =
            undialable.partition(|(_, route)| route.detour.is_some());
        let remedy = format!(
            "open that port to them; behind a port mapping, start {to} with --advertise HOST:PORT"
        );
        if let Some((_, route)) = cut.first() {
            let from = cut.iter().map(|(from, _)| *from);
            let text = format!(
                "{} cannot open a lane to {to}: {}",
                list(from.clone()),
                describe_attempts(route)
            );
            self.add(
                "lanes",
                Verdict::Failed,
                [to].into_iter().chain(from),
                text,
                &remedy,
            );
        }
        if let Some((_, route)) = indirect.first() {
            let from = indirect.iter().map(|(from, _)| *from);
            let relays: Vec<_> = indirect
                .iter()
                .filter_map(|(from, route)| match &route.detour {
                    Some(Detour::Relayed { relay }) => Some(format!("{relay} relays for {from}")),
                    _ => None,
                })
                .collect();
            let mut text = format!(
                "{} cannot dial {to}: {}. It dials out instead",
                list(from.clone()),
                describe_attempts(route)
            );
            if !relays.is_empty() {
                text += &format!(", and {}", list(relays));
            }
            let remedy = format!("nothing, unless a relay is too slow; then {remedy}");
            self.add(
                "lanes",
                Verdict::Warning,
                [to].into_iter().chain(from),
                text,
                remedy,
            );
        }
        for (from, route) in routes.iter().filter(|(_, route)| !is_undialable(route)) {
            if let Some(cause) = &route.call_failure {
                let text = format!("{from} opens lanes to {to}, but cannot call it: {cause}");
                let remedy = format!("see `zwerm logs {to} --level debug`");
                self.add("calls", Verdict::Failed, [to, *from], text, remedy);
            }
        }
    }

    /// Prints the problems, and returns the exit status. `nodes` and `routes` are how many were
    /// tested.
    fn print(self, global: &GlobalOptions, nodes: usize, routes: usize) -> ExitCode {
        let Self(mut problems) = self;
        problems.sort_by_key(|problem| !problem.failed);
        let ok = problems.iter().all(|problem| !problem.failed);
        if global.json {
            output::print_json(
                json!({ "ok": ok, "nodes": nodes, "ways": routes, "problems": problems }),
            );
        } else {
            for problem in &problems {
                let word = if problem.failed { "failed" } else { "warning" };
                output::line(format!("{word}: {}", problem.text));
                output::line(format!("  try: {}", problem.remedy));
            }
            output::line(format!(
                "Checked {} and {} between them, with clocks, versions, limits and libtorch: {}.",
                count(nodes, "node"),
                count(routes, "way"),
                count(problems.len(), "problem")
            ));
        }
        ExitCode::from(if ok { 0 } else { UNHEALTHY })
    }
}

/// Each address that was dialled, and why that failed.
fn describe_attempts(route: &PathCheck) -> String {
    let failures = route
        .lanes
        .iter()
        .filter_map(|(address, cause)| Some(format!("{address} ({})", cause.as_ref()?)));
    match route.lanes.is_empty() {
        true => "no address of it is known".to_owned(),
        false => format!("tried {}", list(failures)),
    }
}
