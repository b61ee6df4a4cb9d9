//! Counts the proxies that a group holds, and works out which it must still ask for.
//!
//! A *proxy* is an agent's grant of its absent voters' votes to one group. Start at
//! [`Election::missing_proxies`].

use super::Election;
use super::count::{Attendance, Count};
use crate::averaging::messages::ProxyRequest;
use crate::averaging::quorum::is_quorum;
use crate::averaging::run_record::Proxy;
use crate::cluster::{Position, Voter};

impl<'a> Election<'a> {
    /// The voters whose proxies the group needs for a quorum, and the request for them.
    pub(super) fn missing_proxies(
        &self,
        tip: &Position,
        last: &Count,
    ) -> Option<(Vec<Voter>, ProxyRequest)> {
        use Attendance::{Dismissed, Present, Released, Succeeded, Unsure};
        // If no voter counts any more, the voters' agents must still choose between two groups.
        let count = match last.0.is_empty() {
            true => Count(tip.voters.iter().map(|voter| (voter, Released)).collect()),
            false => last.without(Dismissed),
        };
        let held = |(voter, own)| match matches!(own, Unsure | Succeeded) || self.has_proxy(voter) {
            true => (voter, Present),
            false => (voter, own),
        };
        let count = Count(count.0.into_iter().map(held).collect());
        if count.0.is_empty() || count.has_quorum(|own| own == Present) {
            return None;
        }
        let first = self.group.iter().find_map(|request| request.claim())?;
        let members = self
            .group
            .iter()
            .map(|request| request.ticket.member.clone());
        let proxy_request = ProxyRequest {
            run: self.run.clone(),
            tip: tip.clone(),
            holder: Voter {
                name: first.name.clone(),
                id: first.id.clone(),
            },
            group: members.collect(),
        };
        let lacking = count.without(Present).0.into_iter();
        Some((
            lacking.map(|(voter, _)| voter.clone()).collect(),
            proxy_request,
        ))
    }

    /// The valid proxies for the round after `tip`.
    pub(super) fn proxies_at(&self, tip: Option<&Position>) -> Vec<&'a Proxy> {
        let proxies = self.records.iter().flat_map(|record| &record.proxy);
        let proxies = proxies.filter(|own| tip.is_some_and(|tip| tip.is_same(&own.after)));
        let counts =
            |own: &&Proxy| self.is_in_group(&own.holder) || self.cx.is_in_force(self.run, own);
        proxies.filter(counts).collect()
    }

    /// Forgets other groups' proxies if this group's own are a quorum of the tip's voters. Groups
    /// that ask at the same moment can split the proxies, and would else wait for each other.
    pub(super) fn forget_outvoted_proxies(&mut self, tip: &Position) {
        let held = tip.voters.iter().filter(|voter| self.has_proxy(voter));
        let has_first = (tip.voters.first()).is_some_and(|voter| self.has_proxy(voter));
        if is_quorum(held.count(), tip.voters.len(), has_first) {
            let own = self.proxies.iter().copied();
            self.proxies = own
                .filter(|proxy| self.is_in_group(&proxy.holder))
                .collect();
        }
    }

    /// Whether this group holds a saved proxy for `voter`.
    fn has_proxy(&self, voter: &Voter) -> bool {
        (self.proxies_of(voter)).any(|proxy| !proxy.is_pending && self.is_in_group(&proxy.holder))
    }

    /// The member of another group that holds the proxy for `voter`.
    pub(super) fn proxy_elsewhere(&self, voter: &Voter) -> Option<&'a Voter> {
        let mut holders = self.proxies_of(voter).map(|proxy| &proxy.holder);
        holders.find(|holder| !self.is_in_group(holder))
    }

    fn proxies_of(&self, voter: &Voter) -> impl Iterator<Item = &'a Proxy> {
        (self.proxies.iter().copied()).filter(|proxy| proxy.of == voter.id.node.name)
    }

    fn is_in_group(&self, holder: &Voter) -> bool {
        (self.group.iter()).any(|request| request.ticket.member == holder.id)
    }
}
