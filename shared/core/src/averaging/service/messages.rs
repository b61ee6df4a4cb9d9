//! Routes each incoming message to the step or the matchmaker that it is for.
//!
//! Start at [`Averaging::dispatch`].

use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::Averaging;
use crate::averaging::commit::{AttemptRecord, CommitState};
use crate::averaging::matchmaking::Matchmaker;
use crate::averaging::messages::{Recipient, Report, Ticket};
use crate::averaging::step::ReportEffect;
use crate::averaging::{Message, Schema};
use crate::cluster::NodeId;

/// The most runs that one agent is the matchmaker of. Requests for further runs are ignored.
const MAX_RUNS: usize = 1_024;

impl Averaging {
    /// Handles one message. A message that names another sender than `from` is dropped.
    pub(super) fn dispatch(&mut self, from: &NodeId, message: Message) {
        match message {
            Message::GroupRequest(request) if request.ticket.member.node == *from => {
                let has_room = self.matchmakers.len() < MAX_RUNS;
                let matchmaker = match self.matchmakers.entry(request.run.clone()) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) if has_room => {
                        entry.insert(Matchmaker::new(request.run.clone()))
                    }
                    Entry::Vacant(_) => return,
                };
                self.matchmaker_scheduler.wake(request.run.clone());
                matchmaker.on_request(&mut self.cx, *request);
            }
            Message::Withdraw { run, ticket } if ticket.member.node == *from => {
                if let Some(matchmaker) = self.matchmakers.get_mut(&run) {
                    matchmaker.withdraw(self.cx.now, &ticket);
                    self.matchmaker_scheduler.wake(run);
                }
            }
            Message::Answer { tickets, answer } => {
                for ticket in tickets {
                    self.step_scheduler.wake(ticket.member.serial);
                    self.drive(ticket.member.serial, |cx, member, step| {
                        step.answer(cx, member, &ticket, answer.clone())
                    });
                }
            }
            Message::Describe { run, fingerprint } => {
                let mut schemas = self
                    .members
                    .values()
                    .map(|attached| &attached.member.spec.schema);
                if let Some(schema) = schemas.find(|schema| schema.fingerprint() == fingerprint) {
                    let Schema { layout, codec } = schema.clone();
                    self.cx
                        .send(from, Message::Description { run, layout, codec });
                }
            }
            Message::Description { run, layout, codec } => {
                if let Some(matchmaker) = self.matchmakers.get_mut(&run) {
                    matchmaker.learn(Schema { layout, codec });
                    self.matchmaker_scheduler.wake(run);
                }
            }
            Message::AskProxy(request) => self.consider_proxy(&request),
            // This node is the report's hub, and passes it on.
            Message::Report(report) if report.via.as_ref() == Some(&self.cx.node) => {
                let to = report.node.clone();
                if report.from.member.node == *from && to.name != self.cx.node.name {
                    self.cx.send(&to, Message::Report(report));
                }
            }
            // The report is for this node, and comes from its hub or else from its author.
            Message::Report(report)
                if report.via.as_ref().unwrap_or(&report.from.member.node) == from =>
            {
                self.route_report(&report)
            }
            _ => {}
        }
    }

    /// Gives a report to the steps that it is for. For a recipient whose attempt is over, replies
    /// with the logged outcome.
    fn route_report(&mut self, report: &Arc<Report>) {
        let is_for_this_incarnation = report.node == self.cx.node;
        let mut outcomes_told = Vec::new();
        for recipient in &report.to {
            let attached = self.members.by_serial(recipient.member);
            let step = attached.and_then(|attached| attached.step.as_mut());
            let effect = match step.filter(|_| is_for_this_incarnation) {
                Some(step) => step.receive(self.cx.now, recipient.ticket, report),
                None => ReportEffect::Stale,
            };
            if effect == ReportEffect::Changed {
                self.step_scheduler.wake(recipient.member);
            }
            if effect != ReportEffect::Stale || report.commit_state.is_final() {
                continue;
            }
            let ticket = recipient.ticket_on(&report.node);
            let record = self.logged_outcome(&ticket, report);
            // One member's reply with the outcome is enough, unless the asker has given up on that
            // member.
            if let Some(record) = record
                .as_ref()
                .filter(|it| it.commit_state != CommitState::Gone)
            {
                if outcomes_told.contains(&record.commit_state) {
                    continue;
                }
                if !report.lost.contains(&recipient.rank) {
                    outcomes_told.push(record.commit_state);
                }
            }
            let reply = Report {
                attempt: report.attempt.clone(),
                from: ticket,
                rank: recipient.rank,
                node: report.from.member.node.clone(),
                to: vec![Recipient::new(report.rank, &report.from)],
                commit_state: record
                    .as_ref()
                    .map_or(CommitState::Gone, |record| record.commit_state),
                weight: record.as_ref().and_then(|record| record.weight),
                fault: record.and_then(|record| record.fault),
                moved: 0,
                lost: Vec::new(),
                via: report.via.clone(),
                gather: None,
            };
            self.cx
                .send(&reply.first_hop(), Message::Report(reply.into()));
        }
    }

    /// How the report's attempt ended for the member with that ticket, if this agent remembers it.
    fn logged_outcome(&self, ticket: &Ticket, report: &Report) -> Option<AttemptRecord> {
        let attempt_log = match self.members.get(&ticket.member) {
            Some(attached) => &attached.member.attempt_log,
            None => self.departed.get(&ticket.member)?,
        };
        Some(attempt_log.recall(&report.attempt, ticket.number))
    }
}
