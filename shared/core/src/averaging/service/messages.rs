//! Handing each message to the step or the matchmaker that it is for.

use std::collections::btree_map::Entry;

use super::Averaging;
use crate::averaging::commit::Standing;
use crate::averaging::matchmaking::Matchmaker;
use crate::averaging::messages::Report;
use crate::averaging::{Message, Schema};
use crate::cluster::NodeId;

/// The most runs that one agent makes groups for. Seekers of further ones are ignored.
const MAX_RUNS: usize = 1_024;

impl Averaging {
    pub(super) fn dispatch(&mut self, from: &NodeId, message: Message) {
        match message {
            Message::Seek(seek) if seek.ticket.member.node == *from => {
                let has_room = self.matchmakers.len() < MAX_RUNS;
                let matchmaker = match self.matchmakers.entry(seek.run.clone()) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) if has_room => {
                        entry.insert(Matchmaker::new(seek.run.clone()))
                    }
                    Entry::Vacant(_) => return,
                };
                matchmaker.seek(&mut self.cx, *seek);
            }
            Message::Withdraw { run, ticket } if ticket.member.node == *from => {
                if let Some(matchmaker) = self.matchmakers.get_mut(&run) {
                    matchmaker.withdraw(self.cx.now, &ticket);
                }
            }
            Message::Answer { ticket, answer } => {
                self.drive(&ticket.member, |cx, member, step| {
                    step.answer(cx, member, &ticket, answer)
                });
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
                }
            }
            Message::Report(report) if report.via.as_ref() == Some(&self.cx.node) => {
                let to = report.to.member.node.clone();
                if report.from.member.node == *from && to.name != self.cx.node.name {
                    self.cx.send(&to, Message::Report(report));
                }
            }
            Message::Report(report)
                if report.via.as_ref().unwrap_or(&report.from.member.node) == from =>
            {
                self.route_report(report)
            }
            _ => {}
        }
    }

    /// Gives a report to the step it is for, or answers it from memory.
    fn route_report(&mut self, report: Report) {
        let id = report.to.member.clone();
        let stale = match self
            .members
            .get_mut(&id)
            .and_then(|attached| attached.step.as_mut())
        {
            Some(step) => step.receive(self.cx.now, report),
            None => Some(report),
        };
        let Some(report) = stale.filter(|report| !report.standing.is_final()) else {
            return;
        };
        let attached = self
            .members
            .get(&id)
            .map(|attached| &attached.member.verdicts);
        let departed = self.departed.iter().find(|(member, _)| *member == id);
        let verdicts = attached.or(departed.map(|(_, verdicts)| verdicts));
        let verdict = verdicts.map(|verdicts| verdicts.recall(&report.attempt, report.to.number));
        let reply = Report {
            attempt: report.attempt,
            from: report.to,
            to: report.from,
            standing: verdict
                .as_ref()
                .map_or(Standing::Gone, |verdict| verdict.standing),
            weight: verdict.as_ref().and_then(|verdict| verdict.weight),
            fault: verdict.and_then(|verdict| verdict.fault),
            moved: 0,
            lost: Vec::new(),
            via: report.via,
            gather: None,
        };
        self.cx.send(&reply.first_hop(), Message::Report(reply));
    }
}
