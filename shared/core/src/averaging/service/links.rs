//! Inputs about other nodes (their health and their members) and about this node's link.
//!
//! [`Averaging::health_changed`] and [`Averaging::member_list_changed`] put the news into the
//! directory, and [`Averaging::review_links`] acts on it.

use std::collections::BTreeSet;

use super::Averaging;
use super::members::Attached;
use crate::averaging::directory::{Change, RESTARTED};
use crate::averaging::step::Step;
use crate::averaging::{Cut, MemberList, MemberRole, Output};
use crate::cluster::{HealthChange, Moment, NodeId, NodeName, NodeState, RunName};

impl Averaging {
    /// Takes a verdict of the failure detector.
    pub fn health_changed(&mut self, now: Moment, change: &HealthChange) {
        self.set_time(now);
        let down =
            (change.state == NodeState::Down).then(|| change.reason.clone().unwrap_or_default());
        let reason = down.clone().unwrap_or_else(|| RESTARTED.to_owned());
        for info in self.cx.directory.set_health(&change.node, down) {
            if self.cx.directory.takes_part(&self.cx.node.name, &info.run) {
                let text = format!("run {}: {} was lost: {reason}", info.run, info.name);
                self.cx.outputs.push_back(Output::Event {
                    kind: "member_lost",
                    text,
                });
            }
        }
        let ban = self.cx.bans.health_changed(now, change);
        let shares_a_run = |attached: &Attached| {
            self.cx
                .directory
                .takes_part(&change.node.name, &attached.member.spec.run)
        };
        let ban = ban.filter(|_| self.members.values().any(shares_a_run));
        self.cx.log_ban(&change.node, Cut::Flapping, ban);
        self.settle();
    }

    /// Forgets a node that has been removed from the cluster. Another may take its name.
    pub fn forget(&mut self, node: &NodeName) {
        self.cx.directory.forget(node);
        self.cx.bans.forget(node);
        let runs: Vec<_> = self.records().iter().map(|own| own.run.clone()).collect();
        for run in runs {
            self.dismiss_all(&run, |name| name.node() == *node);
        }
        self.settle();
    }

    /// Takes the member list that another node has announced.
    pub fn member_list_changed(&mut self, now: Moment, node: &NodeId, member_list: MemberList) {
        self.set_time(now);
        if node.name != self.cx.node.name {
            self.cx.directory.set_member_list(node, member_list);
            let runs: Vec<_> = self.cx.directory.changes.keys().cloned().collect();
            for run in &runs {
                self.update_record(run);
            }
        }
        self.settle();
    }

    /// Takes the result of [`Output::MeasureLink`] in bytes a second, or `None` if it failed.
    pub fn link_measured(&mut self, now: Moment, rate: Option<u64>) {
        self.set_time(now);
        self.cx.link_estimator.measured(now, rate);
        self.repeat_requests();
        self.settle();
    }

    /// Whether a node has members, and all of them are clients, which accept no connections.
    pub fn is_client(&self, node: &NodeName) -> bool {
        let mut infos = self.cx.directory.infos_of(node).peekable();
        infos.peek().is_some() && infos.all(|info| info.role == MemberRole::Client)
    }

    /// Acts on what has changed in the directory, and has this node's link measured if that is due.
    pub(super) fn review_links(&mut self) {
        self.cx.bans.expire(self.cx.now);
        let was_measuring = self.cx.link_estimator.is_measuring();
        self.cx.check_measurement();
        let mut changes = std::mem::take(&mut self.cx.directory.changes);
        if self.reviewed != self.cx.health_version() {
            self.reviewed = self.cx.health_version();
            let runs = self.members.runs().chain(self.matchmakers.keys());
            changes.extend(runs.map(|run| (run.clone(), Change::Membership)));
        }
        let mut cuts_changed = false;
        for (run, change) in changes {
            if change == Change::Membership {
                cuts_changed |= self.review_members(&run);
            }
            self.matchmaker_scheduler.wake(run);
        }
        if cuts_changed {
            self.cx.outputs.push_back(Output::AnnouncementChanged);
        }
        if self.measuring_members > 0 {
            self.measure_if_due();
        }
        if cuts_changed || was_measuring != self.cx.link_estimator.is_measuring() {
            self.repeat_requests();
        }
    }

    /// Updates this agent's members of a run after its membership changed. Returns whether their
    /// cuts have changed.
    fn review_members(&mut self, run: &RunName) -> bool {
        let cuts = self.cx.cuts(run);
        let live = self.cx.directory.live(run);
        // Members that have had rounds may be of a former start of the run, and about to leave.
        let newcomers = live
            .filter(|info| info.role != MemberRole::Auxiliary && info.round == 0)
            .count();
        let mut cuts_changed = false;
        for serial in self.members.serials_in(run) {
            let Some(Attached { member, step }) = self.members.by_serial(serial) else {
                continue;
            };
            if !member.saw_all && member.spec.target.is_some_and(|target| newcomers >= target) {
                member.saw_all = true;
                if let Some(step) = step {
                    step.request_changed(self.cx.now);
                }
            }
            if member.cuts != cuts {
                member.cuts = cuts.clone();
                cuts_changed = true;
                self.cx.directory.set_info(member.info());
            }
            self.step_scheduler.wake(serial);
        }
        cuts_changed
    }

    fn measure_if_due(&mut self) {
        let is_urgent = |attached: &Attached| attached.step.as_ref().is_some_and(Step::is_urgent);
        if self.members.values().any(is_urgent) {
            return;
        }
        // A training member may first have a state to load, which would distort the measurement.
        let is_settled = |Attached { member, step }: &&Attached| {
            let has_stepped = step.is_some() || member.grouped.is_some();
            let has_its_state = has_stepped && !member.follows();
            !member.trains() || has_its_state
        };
        let settled = self.members.values().filter(is_settled);
        let specs = settled.map(|attached| &attached.member.spec);
        let unmeasured = specs.filter(|spec| spec.needs_measurement());
        for run in unmeasured.map(|spec| &spec.run).collect::<BTreeSet<_>>() {
            self.cx.measure_if_due(run);
        }
    }

    /// Makes every searching step send its request again at once.
    fn repeat_requests(&mut self) {
        for Attached { member, step } in self.members.values_mut() {
            if let Some(step) = step {
                step.request_changed(self.cx.now);
                self.step_scheduler.wake(member.id.serial);
            }
        }
    }
}
