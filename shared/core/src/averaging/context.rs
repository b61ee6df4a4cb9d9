//! What the parts of the averaging machine share while they handle one input.
//!
//! Nearly every function of averaging takes a [`Context`], as `cx`.

use std::collections::VecDeque;

use super::cuts::Bans;
use super::directory::Directory;
use super::lineage::StateClaim;
use super::link_estimator::LinkEstimator;
use super::messages::{Answer, Ticket};
use super::registry::RunRegistry;
use super::run_record::Proxy;
use super::{
    Config, Cut, Cuts, MAX_GROUP, MemberInfo, Message, Output, RunRecord, StoredCheckpoint,
};
use crate::cluster::{Duration, MemberId, Moment, NodeId, NodeName, RunName};
use crate::tensor::Fingerprint;

/// The clock, the shared knowledge and the output queue of one agent's averaging.
pub(super) struct Context {
    pub now: Moment,
    pub node: NodeId,
    pub config: Config,
    /// Which members are attached where, and which nodes are down.
    pub directory: Directory,
    /// This agent's records of training runs, which outlast its restarts.
    pub registry: RunRegistry,
    /// The nodes that are up but unreliable, and are avoided for a while.
    pub bans: Bans,
    pub link_estimator: LinkEstimator,
    pub outputs: VecDeque<Output>,
    /// Messages from this agent to itself, handled before the input returns.
    pub loopback: VecDeque<Message>,
    /// The matchmakers' answers that have yet to be sent, each with its recipients.
    answers: Vec<(Vec<Ticket>, Answer)>,
    /// The last number that [`Self::serial`] has given out.
    serial: u64,
}

impl Context {
    pub fn new(now: Moment, node: NodeId, config: Config) -> Self {
        Self {
            now,
            node,
            config,
            directory: Directory::default(),
            registry: RunRegistry::default(),
            bans: Bans::default(),
            link_estimator: LinkEstimator::default(),
            outputs: VecDeque::new(),
            loopback: VecDeque::new(),
            answers: Vec::new(),
            serial: 0,
        }
    }

    /// Queues a message: in `loopback` if it is for this agent, and otherwise as an output.
    pub fn send(&mut self, to: &NodeId, message: Message) {
        if to.name == self.node.name {
            self.loopback.push_back(message);
        } else {
            self.outputs.push_back(Output::Send {
                to: to.name.clone(),
                message,
            });
        }
    }

    /// Queues a matchmaker's answer. Members of one agent that get the same answer share a message,
    /// since an answer grows with the size of the group.
    pub fn answer(&mut self, ticket: &Ticket, answer: Answer) {
        let shared = self.answers.iter_mut().rfind(|(tickets, queued)| {
            tickets[0].member.node == ticket.member.node && *queued == answer
        });
        match shared {
            Some((tickets, _)) => tickets.push(ticket.clone()),
            None => self.answers.push((vec![ticket.clone()], answer)),
        }
    }

    /// Sends the answers that [`Self::answer`] has queued.
    pub fn send_answers(&mut self) {
        for (tickets, answer) in std::mem::take(&mut self.answers) {
            let node = tickets[0].member.node.clone();
            self.send(&node, Message::Answer { tickets, answer });
        }
    }

    /// The nodes of a run that this node cannot exchange with, or avoids.
    pub fn cuts(&self, run: &RunName) -> Cuts {
        let silent = self.directory.down().map(|node| (node, Cut::Silent));
        let of_run = self
            .bans
            .all()
            .chain(silent)
            .filter(|(node, _)| self.directory.takes_part(node, run));
        of_run
            .take(MAX_GROUP)
            .map(|(node, cut)| (node.clone(), cut))
            .collect()
    }

    /// The training states that a run's members with that schema hold, and could give to others.
    pub fn claims<'a>(
        &'a self,
        run: &'a RunName,
        fingerprint: Fingerprint,
    ) -> impl Iterator<Item = StateClaim<'a>> {
        (self.directory.live(run))
            .filter(move |info| info.fingerprint == fingerprint)
            .filter(|info| !info.frozen && !self.bans.has(&info.id.node.name))
            .filter_map(MemberInfo::claim)
    }

    /// This agent's record of a run, and the records that other agents announce.
    pub fn records<'a>(&'a self, run: &'a RunName) -> impl Iterator<Item = &'a RunRecord> {
        let all = self
            .registry
            .records()
            .iter()
            .chain(self.directory.records());
        all.filter(move |record| record.run == *run)
    }

    /// The checkpoints of a run that could be fetched, each with its node.
    pub fn stored<'a>(
        &'a self,
        run: &'a RunName,
    ) -> impl Iterator<Item = (&'a NodeName, &'a StoredCheckpoint)> + Clone {
        let own = self
            .registry
            .stored
            .iter()
            .map(|own| (&self.node.name, own));
        (own.chain(self.directory.stored())).filter(move |(_, stored)| stored.run == *run)
    }

    /// Whether this agent would know if `member` were still attached. If so, a member that is not
    /// in the directory has left, and is not just unreachable.
    pub fn has_seen_leave(&self, member: &MemberId) -> bool {
        member.node.name == self.node.name || self.directory.has_announced_since(member)
    }

    /// Whether `member` is known to have left the run.
    pub fn has_left(&self, run: &RunName, member: &MemberId) -> bool {
        self.has_seen_leave(member) && self.directory.live(run).all(|info| info.id != *member)
    }

    /// Whether the holder of `proxy` may still use it, or may have used it while unreachable.
    pub fn is_in_force(&self, run: &RunName, proxy: &Proxy) -> bool {
        let holder = &proxy.holder.id;
        let is_dismissed = (self.records(run)).any(|record| record.dismissed.contains(holder));
        !is_dismissed && !self.has_left(run, holder)
    }

    /// A counter that grows whenever a node's health or a ban changes.
    pub fn health_version(&self) -> u64 {
        self.directory.health_version + self.bans.version
    }

    /// Logs an event for a ban, if one began.
    pub fn log_ban(&mut self, node: &NodeId, cut: Cut, lasts: Option<Duration>) {
        if let Some(lasts) = lasts {
            let (own, node) = (&self.node.name, &node.name);
            let text = format!("{node} {}: {own} avoids it for {lasts}", cut.as_str());
            self.outputs.push_back(Output::Event {
                kind: "node_avoided",
                text,
            });
        }
    }

    /// A number that this incarnation of the agent has not used yet, for an id or a ticket.
    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
