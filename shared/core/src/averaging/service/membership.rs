//! Inputs about other nodes: their health, and the members that they announce.
//!
//! The news goes into the *directory*, this agent's view of which members are attached where. A
//! node that keeps falling silent also gets a *ban*, and is avoided for a while. Each input then
//! runs the main loop, [`Averaging::settle`], in which [`Averaging::review_directory`] passes the
//! changes on to this agent's members and matchmakers.

use super::Averaging;
use super::members::Attached;
use crate::averaging::directory::{Change, RESTARTED};
use crate::averaging::{Cut, MemberList, MemberRole, Output};
use crate::cluster::{HealthChange, Moment, NodeId, NodeName, NodeState, RunName};

impl Averaging {
    /// Takes a verdict of the failure detector.
    pub fn health_changed(&mut self, now: Moment, change: &HealthChange) {
        self.set_time(now);
        let down_reason =
            (change.state == NodeState::Down).then(|| change.reason.clone().unwrap_or_default());
        // Members are lost when their node goes down, or when a later incarnation replaces theirs.
        // So if a node that is not down has lost any, its agent has restarted.
        let loss_reason = down_reason.clone().unwrap_or_else(|| RESTARTED.to_owned());
        let lost_members = self.cx.directory.set_health(&change.node, down_reason);
        for info in lost_members {
            if self.cx.directory.takes_part(&self.cx.node.name, &info.run) {
                let text = format!("run {}: {} was lost: {loss_reason}", info.run, info.name);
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
        // The ban holds in any case, but is logged only if it concerns a member here.
        let ban_to_log = ban.filter(|_| self.members.values().any(shares_a_run));
        self.cx.log_ban(&change.node, Cut::Flapping, ban_to_log);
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

    /// Whether a node has members, and all of them are clients, which accept no connections.
    pub fn is_client(&self, node: &NodeName) -> bool {
        let mut infos = self.cx.directory.infos_of(node).peekable();
        infos.peek().is_some() && infos.all(|info| info.role == MemberRole::Client)
    }

    /// Wakes the members and matchmakers of each run that has changed since the last call. Returns
    /// whether the cuts of any member here have changed.
    pub(super) fn review_directory(&mut self) -> bool {
        let mut changes = std::mem::take(&mut self.cx.directory.changes);
        // A change to a node's health or to a ban may concern any run.
        if self.reviewed_health_version != self.cx.health_version() {
            self.reviewed_health_version = self.cx.health_version();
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
        cuts_changed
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
            // Once enough members for a full group have attached, any that are missing later have
            // left. The group request says so, and the matchmaker need not wait for them.
            let full_group_size = member.spec.target;
            let have_all_attached = full_group_size.is_some_and(|size| newcomers >= size);
            if have_all_attached && !member.saw_all_attach {
                member.saw_all_attach = true;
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
}
