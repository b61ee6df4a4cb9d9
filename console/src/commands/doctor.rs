//! `zwerm doctor`: has each node try its ways to the others and its worker, and compares them.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use futures::StreamExt;
use serde::Serialize;
use serde_json::json;
use zwerm_core::cluster::{NodeName, NodeState, count, list};
use zwerm_core::diagnosis::{ClusterState, FindingKind, NodeInfo, diagnose};
use zwerm_proto::checkup::{Checkup, Detour, Way};
use zwerm_proto::command::{Action, MAX_PROBED};
use zwerm_proto::console::Said;
use zwerm_proto::{Failure, FailureKind};

use super::look::UNHEALTHY;
use super::session::Session;
use crate::cli::Global;
use crate::orders::{Order, Reach, known_node, read_only_denial};
use crate::output;

const AT_ONCE: usize = 16;
/// A store's endpoint alone takes this many connections.
const DESCRIPTORS: u64 = 4_096;

#[derive(Serialize)]
struct Problem {
    check: &'static str,
    /// Otherwise it is a warning, with which the cluster can work.
    failed: bool,
    nodes: Vec<NodeName>,
    text: String,
    remedy: String,
}

#[derive(Default)]
struct Problems(Vec<Problem>);

pub async fn run(global: &Global) -> Result<ExitCode> {
    let session = &Session::open(global).await?;
    let (cluster_state, reach) = (&session.cluster_state, session.link.reach);
    if reach == Reach::ReadOnly {
        return Err(read_only_denial().into());
    }
    let up: Vec<_> = cluster_state.up().collect();
    let is_asked =
        |(_, node): &(usize, &&NodeInfo)| reach != Reach::OwnNode || node.name == cluster_state.via;
    let asking = up
        .iter()
        .enumerate()
        .filter(is_asked)
        .map(async |(index, node)| {
            let others = up.iter().cycle().skip(index + 1).take(up.len() - 1);
            let sample = others.step_by((up.len() - 1).div_ceil(MAX_PROBED).max(1));
            let peers = sample.map(|peer| peer.name.clone()).collect();
            (&node.name, examine(session, &node.name, peers).await)
        });
    let checkups: Vec<_> = futures::stream::iter(asking)
        .buffered(AT_ONCE)
        .collect()
        .await;
    let (mut problems, mut ways) = (Problems::default(), 0);
    problems.of_cluster_state(cluster_state);
    let mut answered = Vec::new();
    for (node, checkup) in checkups {
        match checkup {
            Ok(checkup) => answered.push((node, checkup)),
            Err(failure) if failure.kind == FailureKind::Denied => return Err(failure.into()),
            Err(failure) => {
                let text = format!("{node} was not examined: {failure}");
                problems.add(
                    "agent",
                    true,
                    [node],
                    text,
                    "see `zwerm why`, and its version",
                );
            }
        }
    }
    problems.of_workers(&answered);
    let mut by_target = BTreeMap::<_, Vec<_>>::new();
    for (from, checkup) in &answered {
        ways += checkup.ways.len();
        (checkup.ways.iter())
            .for_each(|way| by_target.entry(&way.to).or_default().push((*from, way)));
    }
    (by_target.iter()).for_each(|(to, ways)| problems.of_ways(to, ways));
    Ok(problems.print(global, answered.len(), ways))
}

async fn examine(
    session: &Session,
    node: &NodeName,
    peers: Vec<NodeName>,
) -> Result<Checkup, Failure> {
    let (target, action) = (
        known_node(&session.cluster_state, node)?,
        Action::Examine { peers },
    );
    let mut stream = session.stream(&Order { target, action }).await?;
    while let Some(said) = stream.next().await? {
        if let Said::Checkup { checkup } = said {
            return Ok(checkup);
        }
    }
    Err(FailureKind::Failed.because("it gave no answer"))
}

fn tried(way: &Way) -> String {
    let failures = way
        .lanes
        .iter()
        .filter_map(|(at, why)| Some(format!("{at} ({})", why.as_ref()?)));
    match way.lanes.is_empty() {
        true => "no address of it is known".to_owned(),
        false => format!("tried {}", list(failures)),
    }
}

impl Problems {
    fn add<'a>(
        &mut self,
        check: &'static str,
        failed: bool,
        nodes: impl IntoIterator<Item = &'a NodeName>,
        text: String,
        remedy: impl Into<String>,
    ) {
        self.0.push(Problem {
            check,
            failed,
            nodes: nodes.into_iter().cloned().collect(),
            text,
            remedy: remedy.into(),
        });
    }

    fn of_cluster_state(&mut self, cluster_state: &ClusterState) {
        for found in diagnose(cluster_state) {
            let (check, failed) = match found.kind {
                FindingKind::NodeDown | FindingKind::NodeSuspect => ("agent", true),
                FindingKind::DiskFull | FindingKind::DescriptorsLow => ("limits", true),
                FindingKind::NodeDiffers if found.id == "differs:clock" => ("clocks", false),
                FindingKind::NodeDiffers => ("versions", false),
                _ => continue,
            };
            self.add(check, failed, &found.nodes, found.text, found.remedy);
        }
        let limit = |node: &NodeInfo| Some(node.readings()?.descriptors?.1);
        let live = cluster_state
            .nodes
            .iter()
            .filter(|n| n.state != NodeState::Down);
        let low = live.filter(|node| limit(node).is_some_and(|limit| limit < DESCRIPTORS));
        let low: Vec<_> = low.map(|node| &node.name).collect();
        if !low.is_empty() {
            let text = format!("{} may open fewer than {DESCRIPTORS} files", list(&low));
            let remedy = "raise the limit (LimitNOFILE, or ulimit -Hn), and restart zwermd";
            self.add("limits", false, low, text, remedy);
        }
    }

    fn of_workers(&mut self, checkups: &[(&NodeName, Checkup)]) {
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for (node, checkup) in checkups {
            let trouble = match &checkup.worker {
                Ok(devices) => devices.trouble.as_ref().map(|cause| (true, cause)),
                Err(cause) => Some((false, cause)),
            };
            trouble.inspect(|key| by_cause.entry(*key).or_default().push(*node));
        }
        for ((runs, cause), nodes) in by_cause {
            let lack = if runs {
                "cannot use a GPU"
            } else {
                "cannot serve a model"
            };
            let text = format!("{} {lack}: {cause}", list(&nodes));
            let remedy = "put zwerm-torch beside zwermd, and run `zwermd fetch-libtorch` there";
            self.add("libtorch", false, nodes, text, remedy);
        }
    }

    fn of_ways(&mut self, to: &NodeName, ways: &[(&NodeName, &Way)]) {
        let is_shut = |way: &Way| way.lanes.iter().all(|(_, failure)| failure.is_some());
        let shut = ways.iter().filter(|(_, way)| is_shut(way));
        let (detoured, cut): (Vec<_>, Vec<_>) = shut.partition(|(_, way)| way.detour.is_some());
        let remedy = format!(
            "open that port to them; behind a port mapping, start {to} with --advertise HOST:PORT"
        );
        if let Some((_, way)) = cut.first() {
            let from = cut.iter().map(|(from, _)| *from);
            let text = format!(
                "{} cannot open a lane to {to}: {}",
                list(from.clone()),
                tried(way)
            );
            self.add("lanes", true, [to].into_iter().chain(from), text, &remedy);
        }
        if let Some((_, way)) = detoured.first() {
            let from = detoured.iter().map(|(from, _)| *from);
            let relayed = detoured.iter().filter_map(|(from, way)| match &way.detour {
                Some(Detour::Relayed { relay }) => Some(format!("{relay} relays for {from}")),
                _ => None,
            });
            let instead = match relayed.collect::<Vec<_>>() {
                relayed if relayed.is_empty() => "It dials out instead".to_owned(),
                relayed => format!("It dials out instead, and {}", list(relayed)),
            };
            let text = format!(
                "{} cannot dial {to}: {}. {instead}",
                list(from.clone()),
                tried(way)
            );
            let remedy = format!("nothing, unless a relay is too slow; then {remedy}");
            self.add("lanes", false, [to].into_iter().chain(from), text, remedy);
        }
        for (from, way) in ways.iter().filter(|(_, way)| !is_shut(way)) {
            if let Some(cause) = &way.call_failure {
                let text = format!("{from} opens lanes to {to}, but cannot call it: {cause}");
                let remedy = format!("see `zwerm logs {to} --level debug`");
                self.add("calls", true, [to, *from], text, remedy);
            }
        }
    }

    fn print(mut self, global: &Global, nodes: usize, ways: usize) -> ExitCode {
        self.0.sort_by_key(|problem| !problem.failed);
        let ok = self.0.iter().all(|problem| !problem.failed);
        if global.json {
            output::document(json!({ "ok": ok, "nodes": nodes, "ways": ways, "problems": self.0 }));
        } else {
            for problem in &self.0 {
                let word = if problem.failed { "failed" } else { "warning" };
                output::line(format!("{word}: {}", problem.text));
                output::line(format!("  try: {}", problem.remedy));
            }
            output::line(format!(
                "Checked {} and {} between them, with clocks, versions, limits and libtorch: {}.",
                count(nodes, "node"),
                count(ways, "way"),
                count(self.0.len(), "problem"),
            ));
        }
        ExitCode::from(if ok { 0 } else { UNHEALTHY })
    }
}
