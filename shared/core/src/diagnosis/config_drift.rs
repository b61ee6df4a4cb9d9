//! Findings about config drift: nodes that differ from most in version, setting, driver or clock.

use std::collections::{BTreeMap, BTreeSet};

use super::{ClusterState, Finding, FindingKind, NodeInfo, Severity};
use crate::cluster::{Duration, NodeName, NodeSummary, list};

/// A clock counts as right within this many seconds of the median.
const CLOCK_SLACK: f64 = 5.0;

/// A note for each aspect in which the nodes that are up differ.
pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    let summaries = cluster.up().filter_map(|n| Some((n, n.summary.as_ref()?)));
    let nodes: Vec<_> = summaries.collect();
    let by = |aspect: &str, value: &dyn Fn(&NodeSummary) -> Option<String>| {
        let values = nodes.iter().filter_map(|(n, s)| Some((value(s)?, &n.name)));
        minority(aspect, values)
    };
    let driver = |summary: &NodeSummary| summary.readings.as_ref()?.gpus.as_ref()?.driver.clone();
    let mut findings = vec![
        by("version", &|summary| Some(summary.version.clone())),
        by("GPU driver", &driver),
        clocks(cluster),
    ];
    let keys: BTreeSet<_> = nodes.iter().flat_map(|(_, s)| s.settings.keys()).collect();
    for key in keys.into_iter().take(16) {
        let value = |summary: &NodeSummary| {
            let own = summary.settings.get(key).cloned();
            Some(own.unwrap_or_else(|| "the default".to_owned()))
        };
        findings.push(by(key, &value));
    }
    findings.into_iter().flatten().collect()
}

/// A finding that names the nodes whose value of `aspect` is not the most common one.
fn minority<'a>(
    aspect: &str,
    values: impl Iterator<Item = (String, &'a NodeName)>,
) -> Option<Finding> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (value, node) in values {
        groups.entry(value).or_default().push(node);
    }
    let usual = groups
        .iter()
        .max_by_key(|(_, nodes)| nodes.len())?
        .0
        .clone();
    let most = groups.remove(&usual)?.len();
    let odd = groups.iter().take(3);
    let odd = odd.map(|(value, nodes)| format!("{value} on {}", list(nodes)));
    let text = format!(
        "{aspect} is {}, and {usual} on the other {most}",
        odd.collect::<Vec<_>>().join(", ")
    );
    let remedy = "make them alike, unless that is meant";
    let finding = Finding::new(
        format!("differs:{aspect}"),
        FindingKind::NodeDiffers,
        text,
        remedy,
    );
    let nodes = groups.values().flatten().map(|&node| node.clone());
    (!groups.is_empty()).then(|| finding.with_severity(Severity::Note).on(nodes))
}

/// A finding that names the nodes whose wall clocks are off.
fn clocks(cluster: &ClusterState) -> Option<Finding> {
    let offset = |node: &NodeInfo| Some((cluster.clock_offset(node)?, node.name.clone()));
    let mut offsets: Vec<_> = cluster.up().filter_map(offset).collect();
    offsets.sort_by(|a, b| a.0.abs().total_cmp(&b.0.abs()));
    let near = |mark: f64, offset: f64| (offset - mark).abs() <= CLOCK_SLACK;
    // With no majority against it, the viewing agent's clock is taken to be right.
    let usual = offsets.get(offsets.len().checked_sub(1)? / 2)?.0;
    offsets.retain(|(offset, _)| !near(usual, *offset));
    let describe = |(offset, node): &(f64, NodeName)| {
        let way = if *offset > usual { "ahead" } else { "behind" };
        format!("{node} is {} {way}", Duration::from((offset - usual).abs()))
    };
    let text = format!("clocks differ: {}", list(offsets.iter().map(describe)));
    let remedy = "run NTP there: the order of events and the expiry of invitations depend on it";
    let finding = Finding::new(
        "differs:clock".to_owned(),
        FindingKind::NodeDiffers,
        text,
        remedy,
    );
    let nodes = offsets.iter().map(|(_, node)| node.clone());
    (!offsets.is_empty()).then(|| finding.with_severity(Severity::Note).on(nodes))
}
