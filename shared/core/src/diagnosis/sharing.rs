//! Findings about sharing runs: NaN, a graph in pieces, and edges that are broken or one-sided.

use std::collections::{BTreeMap, BTreeSet};

use super::{ClusterState, Finding, FindingKind, GraphMember, Remedy, RunGraph, Severity};
use crate::cluster::{MemberName, list, shell_word};
use crate::sharing::{Balance, EdgeState, Ending};

/// The findings of every sharing run that has begun.
pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    let mut findings = Vec::new();
    for run in cluster.run_graphs().iter().filter(|run| run.has_begun()) {
        findings.extend(run.live().filter_map(|member| not_finite(run, member)));
        findings.extend(vacant_vertices(run));
        findings.extend(broken_edges(cluster, run));
        findings.extend(one_sided(run));
    }
    findings
}

/// Builds a warning about some `members` of the run, with the action that shows its graph.
fn finding<'a>(
    run: &RunGraph,
    (kind, id): (FindingKind, String),
    members: impl IntoIterator<Item = &'a MemberName>,
    text: String,
    remedy: String,
) -> Finding {
    let nodes: BTreeSet<_> = members.into_iter().map(MemberName::node).collect();
    let name = run.name;
    let text = format!("run {}: {text}", run.name);
    Finding::new(format!("{id}:{name}"), kind, text, remedy)
        .in_run(name)
        .with_remedies([Remedy::ShowGraph(name.clone())])
        .on(nodes)
}

fn not_finite(run: &RunGraph, member: &GraphMember) -> Option<Finding> {
    let Ending::NotFinite { text, .. } = &member.status.last.as_ref()?.ending else {
        return None;
    };
    let name = &member.status.name;
    Some(finding(
        run,
        (FindingKind::NotFinite, format!("not_finite:{name}")),
        [name],
        text.clone(),
        "its neighbours go on without it; restore its tensors, or restart it".to_owned(),
    ))
}

/// The finding for vacant vertices, which may have split the graph.
fn vacant_vertices(run: &RunGraph) -> Option<Finding> {
    let graph = run.graph();
    let flag = format!("--run {}", shell_word(run.name.as_str()));
    let active_vertices = run.active_vertices();
    let empty: Vec<_> = graph
        .vertices()
        .filter(|v| !active_vertices.contains(v))
        .collect();
    let names = empty.iter().filter_map(|&v| Some(&run.at(v)?.status.name));
    let vacant = match empty.len() {
        0 => return None,
        1 => format!("vertex {} has no member", list(&empty)),
        _ => format!("vertices {} have no members", list(&empty)),
    };
    let rewire = format!("`zwerm graph set {flag} --kind ring` closes the gaps");
    let finding = match run.working(&graph).describe_parts() {
        Some(parts) => finding(
            run,
            (FindingKind::GraphSplit, "graph".to_owned()),
            names,
            format!("{vacant}, which leaves {parts}"),
            format!("the parts drift apart until the missing are back; {rewire}"),
        ),
        None => Finding {
            severity: Severity::Note,
            ..finding(
                run,
                (FindingKind::VertexVacant, "graph".to_owned()),
                names,
                vacant,
                format!("the others keep that weight for themselves; {rewire}"),
            )
        },
    };
    Some(finding.with_remedies([Remedy::RewireAsRing(run.name.clone())]))
}

/// The findings for broken edges between two members whose nodes are up.
fn broken_edges(cluster: &ClusterState, run: &RunGraph) -> Vec<Finding> {
    let mut pairs = BTreeSet::new();
    for member in run
        .live()
        .filter(|member| member.status.step.is_some() || is_recent(member))
    {
        let is_cut = |state| matches!(state, EdgeState::Broken | EdgeState::Lost);
        let edges = member.status.edges.iter().filter(|edge| is_cut(edge.state));
        let is_up = |name: &&MemberName| cluster.is_up(&name.node());
        for other in edges.filter_map(|edge| edge.member.as_ref()).filter(is_up) {
            let own = &member.status.name;
            pairs.insert((own.min(other), own.max(other)));
        }
    }
    let describe = |(a, b): (&MemberName, &MemberName)| {
        finding(
            run,
            (FindingKind::LinkCut, format!("edge:{a}:{b}")),
            [a, b],
            format!("{a} and {b} could not reach each other, and left their edge out"),
            "`zwerm allreduce --probe 100MB` tests the links".to_owned(),
        )
    };
    pairs.into_iter().map(describe).collect()
}

/// Whether the member has had a round within the last minute.
fn is_recent(member: &GraphMember) -> bool {
    (member.status.round_ago)
        .is_some_and(|ago| (ago + member.node.sharing_age).as_secs_f64() < 60.0)
}

/// The findings for edges that only one end has used.
fn one_sided(run: &RunGraph) -> Vec<Finding> {
    // The key is the end that used the edge, the other end, and the round. The value says whether
    // the use is certain.
    let mut edges = BTreeMap::<_, bool>::new();
    for member in run.live() {
        for open in &member.status.unsettled {
            let (own, other) = (&member.status.name, &open.member);
            let (user, debtor) = match open.balance {
                Balance::Owed | Balance::Unconfirmed => (own, other),
                Balance::Owes | Balance::Unknown => (other, own),
            };
            *edges.entry((user, debtor, open.round)).or_default() |= open.balance.is_one_sided();
        }
    }
    let describe =
        |((user, debtor, round), is_certain): ((&MemberName, &MemberName, u64), bool)| {
            let (severity, verb) = match is_certain {
                true => (Severity::Warning, "used"),
                false => (Severity::Note, "may have used"),
            };
            Finding {
                severity,
                ..finding(
                    run,
                    (
                        FindingKind::EdgeOneSided,
                        format!("one_sided:{user}:{debtor}:{round}"),
                    ),
                    [user, debtor],
                    format!("in round {round}, only {user} {verb} its edge with {debtor}"),
                    format!(
                        "that moves the mean until {debtor} makes it up, when the two next meet"
                    ),
                )
            }
        };
    edges.into_iter().map(describe).collect()
}
