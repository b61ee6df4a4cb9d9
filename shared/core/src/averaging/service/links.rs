//! What the agent learns of other nodes, and of its own link.

use super::{Attached, Averaging};
use crate::averaging::directory::RESTARTED;
use crate::averaging::gauge::WORTH_MEASURING;
use crate::averaging::step::Step;
use crate::averaging::{Cut, MemberCard, MemberRole, Output};
use crate::cluster::{HealthChange, Moment, NodeId, NodeName, NodeState};

impl Averaging {
    pub fn health_changed(&mut self, now: Moment, change: &HealthChange) {
        self.set_time(now);
        let down =
            (change.state == NodeState::Down).then(|| change.reason.clone().unwrap_or_default());
        let reason = down.clone().unwrap_or_else(|| RESTARTED.to_owned());
        for card in self.cx.directory.set_health(&change.node, down) {
            if self.cx.directory.takes_part(&self.cx.node.name, &card.run) {
                let text = format!("run {}: {} was lost: {reason}", card.run, card.name);
                self.cx.outputs.push_back(Output::Note {
                    kind: "member_lost",
                    text,
                });
            }
        }
        let ban = self.cx.bans.health_changed(now, change);
        let colleague = |attached: &Attached| {
            self.cx
                .directory
                .takes_part(&change.node.name, &attached.member.spec.run)
        };
        let ban = ban.filter(|_| self.members.values().any(colleague));
        self.cx.note_ban(&change.node, Cut::Flapping, ban);
        self.settle();
    }

    /// A node that was down has left the cluster, and another may take its name.
    pub fn forget(&mut self, node: &NodeName) {
        self.cx.directory.forget(node);
        self.cx.bans.forget(node);
    }

    /// Another node has announced its members.
    pub fn cards_changed(&mut self, now: Moment, node: &NodeId, cards: Vec<MemberCard>) {
        self.set_time(now);
        if node.name != self.cx.node.name {
            self.cx.directory.set_cards(node, cards);
        }
        self.settle();
    }

    /// The result of [`Output::Survey`] in bytes a second, or `None` if it failed.
    pub fn surveyed(&mut self, now: Moment, rate: Option<u64>) {
        self.set_time(now);
        self.cx.gauge.measured(now, rate);
        self.repeat_seeks();
        self.settle();
    }

    /// Whether all that is known of a node's members says that it accepts no connections.
    pub fn is_client(&self, node: &NodeName) -> bool {
        let cards = self.cx.directory.cards_of(node);
        !cards.is_empty() && cards.iter().all(|card| card.role == MemberRole::Client)
    }

    /// Brings the members' cuts up to date, and has this node's link measured if that is due.
    pub(super) fn review_links(&mut self) {
        let cx = &mut self.cx;
        cx.bans.expire(cx.now);
        let measuring = cx.gauge.is_measuring();
        cx.check_survey();
        let mut news = false;
        if self.reviewed != cx.version() {
            for Attached { member, .. } in self.members.values_mut() {
                let cuts = cx.cuts(&member.spec.run);
                if cuts != member.cuts {
                    (member.cuts, news) = (cuts, true);
                    cx.directory.set_card(member.card());
                }
            }
            self.reviewed = cx.version();
        }
        cx.outputs.extend(news.then_some(Output::CardsChanged));
        // A training member may first have a state to load, which would spoil the figure.
        let is_settled = |Attached { member, step }: &&Attached| {
            !member.trains() || !member.follows() && (step.is_some() || member.grouped.is_some())
        };
        let settled = self.members.values().filter(is_settled);
        let specs = settled.map(|attached| &attached.member.spec);
        let unmeasured = specs.filter(|spec| match spec.role {
            MemberRole::Full => spec.bandwidth.is_none() && spec.bytes() >= WORTH_MEASURING,
            role => spec.bandwidth.is_none() && role == MemberRole::Auxiliary,
        });
        if !self
            .members
            .values()
            .any(|attached| attached.step.as_ref().is_some_and(Step::is_pressed))
        {
            unmeasured.for_each(|spec| cx.survey_if_due(&spec.run));
        }
        if news || measuring != cx.gauge.is_measuring() {
            self.repeat_seeks();
        }
    }

    fn repeat_seeks(&mut self) {
        let steps = self
            .members
            .values_mut()
            .filter_map(|attached| attached.step.as_mut());
        steps.for_each(|step| step.wishes_changed(self.cx.now));
    }
}
