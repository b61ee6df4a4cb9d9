//! Inputs and queries about this agent's run records: see [`crate::averaging::registry`].
//!
//! [`Averaging::update_record`] learns from other agents' announcements, and
//! [`Averaging::review_records`] has the changes saved and announced.

use super::Averaging;
use super::members::Attached;
use crate::averaging::directory::Change;
use crate::averaging::messages::ProxyRequest;
use crate::averaging::run_record::Proxy;
use crate::averaging::{Lineage, MemberInfo, Output, RunRecord, StoredCheckpoint};
use crate::cluster::{MemberId, MemberName, Moment, Position, RunName, Voter, latest};

impl Averaging {
    /// The records to save, which must outlast this agent.
    pub fn records(&self) -> &[RunRecord] {
        self.cx.registry.records()
    }

    /// The latest position of a run that any agent remembers.
    pub fn tip<'a>(&'a self, run: &'a RunName) -> Option<&'a Position> {
        latest(self.cx.records(run).map(|record| &record.tip))
    }

    /// Loads the records of this agent's last incarnation. Call this before any member attaches.
    pub fn restore_records(&mut self, now: Moment, records: Vec<RunRecord>) {
        self.cx.registry.restore(now, records);
    }

    /// Notes that `records` are on disk.
    pub fn records_saved(&mut self, now: Moment, records: &[RunRecord]) {
        self.set_time(now);
        self.cx.registry.note_saved(records);
        self.settle();
    }

    /// Sets the checkpoints that this node keeps.
    pub fn set_stored(&mut self, now: Moment, stored: Vec<StoredCheckpoint>) {
        self.set_time(now);
        if stored != self.cx.registry.stored {
            self.cx.registry.stored = stored;
            self.cx.outputs.push_back(Output::AnnouncementChanged);
            self.wake_matchmakers();
        }
        self.settle();
    }

    /// Notes that all members of the run have closed, at `position`.
    pub fn end_run(&mut self, now: Moment, run: &RunName, position: &Position) {
        self.set_time(now);
        self.cx.registry.end(run, position);
        self.settle();
    }

    /// Notes that an operator says a member is gone. Returns whether the run's quorum counted it.
    pub fn dismiss(&mut self, now: Moment, run: &RunName, name: &MemberName) -> bool {
        self.set_time(now);
        let was_voter = self.dismiss_all(run, |voter| voter == name);
        self.settle();
        was_voter
    }

    /// Forgets a run that has no members here. Returns whether this agent had a record of it.
    pub fn forget_run(&mut self, now: Moment, run: &RunName) -> bool {
        self.set_time(now);
        let had_record = self.cx.registry.forget(run);
        self.settle();
        had_record
    }

    /// As `detach`, for a member whose trainer lives on, and waits to attach again.
    pub fn suspend(&mut self, now: Moment, id: &MemberId, what_happened: &str) {
        let member = self.members.get(id).map(|attached| &attached.member);
        if let Some((member, voter)) = member.and_then(|own| Some((own, own.voter()?))) {
            self.cx.registry.suspend(&member.spec.run, voter);
        }
        self.detach(now, id, what_happened);
    }

    /// Whether any agent's record says that it has granted its proxy to that member.
    pub fn holds_proxy(&self, run: &RunName, name: &MemberName) -> bool {
        self.proxy_holders(run).iter().any(|own| own.name == *name)
    }

    fn proxy_holders(&self, run: &RunName) -> Vec<Voter> {
        let proxies = self.cx.records(run).flat_map(|record| &record.proxy);
        proxies.map(|proxy| proxy.holder.clone()).collect()
    }

    /// Takes the voters and proxy holders for which `is_gone` holds out of the run's quorum.
    /// Returns whether there were any.
    pub(super) fn dismiss_all(
        &mut self,
        run: &RunName,
        is_gone: impl Fn(&MemberName) -> bool,
    ) -> bool {
        let holders = self.proxy_holders(run);
        self.cx.registry.dismiss(run, &holders, is_gone)
    }

    /// Grants a *proxy*, which lets one group count this agent's dead voters towards its quorum.
    ///
    /// It is refused if the run has moved on, another proxy is in force, or a member here may be in
    /// another group.
    pub(super) fn consider_proxy(&mut self, request: &ProxyRequest) {
        let ProxyRequest {
            run,
            tip,
            holder,
            group,
        } = request;
        self.cx.registry.ensure_record(run);
        self.cx.registry.advance(run, tip);
        let Some(record) = self.cx.registry.get(run) else {
            return;
        };
        let has_moved_on = record.tip.history == tip.history && record.tip.is_later_than(tip);
        let granted = record.proxy.as_ref().filter(|own| own.after.is_same(tip));
        let still_stands =
            |own: &Proxy| group.contains(&own.holder.id) || self.cx.is_in_force(run, own);
        let is_rival = |Attached { member, step }: &Attached| {
            let is_at_work =
                (step.as_ref()).is_some_and(|step| step.has_tensors() || !member.frozen);
            let votes = member.spec.run == *run && member.voter().is_some() && !member.follows();
            votes && is_at_work && !group.contains(&member.id)
        };
        let is_request_stale = has_moved_on || self.cx.has_left(run, &holder.id);
        let are_votes_taken =
            granted.is_some_and(still_stands) || self.members.values().any(is_rival);
        if is_request_stale || are_votes_taken {
            return;
        }
        let proxy = Proxy {
            of: self.cx.node.name.clone(),
            after: tip.without_voters(),
            holder: holder.clone(),
            is_pending: true,
        };
        self.cx.registry.give_proxy(self.cx.now, run, proxy);
    }

    /// Brings this agent's record of a run up to date with the directory.
    pub(super) fn update_record(&mut self, run: &RunName) {
        let directory = &self.cx.directory;
        let registry = &mut self.cx.registry;
        if directory
            .live(run)
            .any(|info| info.lineage.as_ref().is_some_and(Lineage::is_voter))
        {
            registry.ensure_record(run);
        }
        if registry.get(run).is_none() {
            return;
        }
        for record in directory.records().filter(|record| record.run == *run) {
            registry.merge(record);
        }
        for lineage in directory.all(run).filter_map(|info| info.lineage.as_ref()) {
            // A checkpoint of another history says nothing of this run, until the run continues
            // from it.
            let history = registry.get(run).map(|record| record.tip.history);
            if lineage.is_voter() || history == Some(lineage.position.history) {
                registry.advance(run, &lineage.position);
            }
        }
    }

    /// Drops lapsed proxies, handles the registry's timers, and has changes saved and announced.
    pub(super) fn review_records(&mut self) {
        // Drop a lapsed proxy now: once its holder's node is down, nobody could tell that it had
        // lapsed.
        let has_lapsed = |record: &&RunRecord| {
            (record.proxy.as_ref()).is_some_and(|own| self.cx.has_left(&record.run, &own.holder.id))
        };
        let lapsed = self.records().iter().filter(has_lapsed);
        for run in lapsed.map(|own| own.run.clone()).collect::<Vec<_>>() {
            self.cx.registry.drop_proxy(&run);
        }
        let directory = &self.cx.directory;
        let registry = &mut self.cx.registry;
        registry.review(self.cx.now, |record| {
            let is_at_work = |info: &MemberInfo| {
                !info.frozen && info.lineage.as_ref().is_some_and(Lineage::is_voter)
            };
            directory.live(&record.run).any(is_at_work)
        });
        if std::mem::take(&mut registry.is_dirty) {
            let outputs = [Output::RecordsChanged, Output::AnnouncementChanged];
            self.cx.outputs.extend(outputs);
            self.wake_matchmakers();
        }
    }

    fn wake_matchmakers(&mut self) {
        for run in self.matchmakers.keys() {
            self.cx.directory.note(run.clone(), Change::Progress);
        }
    }
}
