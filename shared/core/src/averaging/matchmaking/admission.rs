//! Admission of training members to a group.
//!
//! [`Matchmaker::refuse_stale`] checks that they hold the leading state, and [`Matchmaker::admit`]
//! that they have a quorum.

use std::collections::BTreeSet;

use super::Matchmaker;
use super::assessment::{Candidate, end_of_wait};
use crate::averaging::config::RESEND_INTERVAL;
use crate::averaging::context::Context;
use crate::averaging::leader::LeadingState;
use crate::averaging::lineage::Relation;
use crate::averaging::messages::{Answer, GroupRequest, ProxyRequest};
use crate::averaging::voting::{Approval, VoteResult, decide};
use crate::averaging::{Fault, FaultKind, Message};
use crate::cluster::{MemberName, Moment, NodeId, Voter, list};

impl Matchmaker {
    /// Refuses the candidates that must catch up first, and returns whether there were any. States
    /// of the same round are compared only once a group is `due`, when their holders can be
    /// counted.
    pub(super) fn refuse_stale(&mut self, cx: &mut Context, due: bool) -> bool {
        let mut claims: Vec<_> = self.candidates().filter_map(GroupRequest::claim).collect();
        let candidates = claims.len();
        if candidates == 0 {
            return false;
        }
        let present: BTreeSet<_> = self.pool.iter().map(Candidate::member).collect();
        let absent = cx
            .claims(&self.run, self.pool[0].request.fingerprint)
            .filter(|claim| !present.contains(claim.id));
        claims.extend(absent);
        let Some(leader_state) = LeadingState::among(cx, &self.run, &claims) else {
            return false;
        };
        let refusal = |request: &GroupRequest| {
            let name = &request.name;
            let source = leader_state.source();
            let own = request.claim()?.lineage;
            let (ours, theirs) = (own.position.round, leader_state.position.round);
            let text = match leader_state.relation(own) {
                Relation::Behind => format!("{name} is at round {ours}, and {source} at {theirs}"),
                Relation::Differs if due => {
                    format!("{name} and {source} differ after round {theirs}")
                }
                Relation::Diverged | Relation::Foreign if due => {
                    format!("round {ours} of {name} is not in the history of {source}")
                }
                _ => return None,
            };
            let kind = match own.position.is_same(leader_state.position) {
                true => FaultKind::Drifted,
                false => FaultKind::Behind,
            };
            Some((request.ticket.clone(), Fault::of(kind, name, text)))
        };
        let refusals: Vec<_> = self.candidates().filter_map(refusal).collect();
        let any = !refusals.is_empty();
        for (ticket, fault) in refusals {
            self.close(cx, &ticket, Answer::Refused { fault });
        }
        any
    }
}

/// What holds up a group that is due.
#[derive(Default)]
pub(super) struct Obstacle {
    /// A description that follows the words "waiting for".
    pub text: String,
    /// The members whose return or vote would remove the obstacle.
    pub awaited: Vec<MemberName>,
    pub lacks_quorum: bool,
    /// When the group starts despite the obstacle.
    pub until: Option<Moment>,
    /// The agents whose proxies would remove the obstacle, and the request to send them.
    pub proxy_request: Option<(BTreeSet<NodeId>, Box<ProxyRequest>)>,
}

impl Obstacle {
    fn of_proxies(voters: Vec<Voter>, proxy_request: ProxyRequest) -> Self {
        let agents = voters.iter().map(|voter| voter.id.node.clone()).collect();
        let awaited: Vec<_> = voters.into_iter().map(|voter| voter.name).collect();
        Self {
            text: format!("the agent of {} to pass on its vote", list(&awaited)),
            awaited,
            lacks_quorum: true,
            until: None,
            proxy_request: Some((agents, Box::new(proxy_request))),
        }
    }
}

impl From<String> for Obstacle {
    fn from(text: String) -> Self {
        Self {
            text,
            ..Self::default()
        }
    }
}

impl Matchmaker {
    /// Asks for the proxies that a group lacks. The candidates' repeated requests cause the
    /// retries.
    pub(super) fn ask_for_proxies(&mut self, cx: &mut Context, obstacle: &Obstacle) {
        let is_due = self
            .asked
            .is_none_or(|at| cx.now - at >= RESEND_INTERVAL * 0.5);
        if let Some((agents, proxy_request)) = obstacle.proxy_request.as_ref().filter(|_| is_due) {
            self.asked = Some(cx.now);
            for agent in agents {
                cx.send(agent, Message::AskProxy(proxy_request.clone()));
            }
        }
    }

    /// Decides whether those candidates may form a group. A run that keeps a history gets an
    /// approval.
    pub(super) fn admit(
        &self,
        cx: &Context,
        requests: &[&GroupRequest],
        min: usize,
    ) -> Result<Option<Box<Approval>>, Obstacle> {
        let followers: Vec<_> = requests
            .iter()
            .filter(|request| request.follows())
            .collect();
        if !followers.is_empty()
            && requests
                .iter()
                .filter_map(|request| request.claim())
                .count()
                < min
        {
            let names = followers.iter().map(|request| &request.name);
            return Err(format!("{} to catch up", list(names)).into());
        }
        let until = end_of_wait(&self.pool, cx.config.assembly);
        match decide(cx, &self.run, requests) {
            None => Ok(None),
            Some(VoteResult::Wait(absent)) => Err(Obstacle {
                text: format!(
                    "a majority of the last round's members, without {}",
                    list(&absent)
                ),
                awaited: absent,
                lacks_quorum: true,
                ..Obstacle::default()
            }),
            Some(VoteResult::Approved(approval))
                if approval.expected.is_empty() || cx.now >= until =>
            {
                match approval.missing_proxies {
                    Some((voters, proxy_request)) => {
                        Err(Obstacle::of_proxies(voters, proxy_request))
                    }
                    None => Ok(Some(approval)),
                }
            }
            Some(VoteResult::Approved(approval)) => Err(Obstacle {
                text: format!(
                    "{} to start again, perhaps with a newer state",
                    list(&approval.expected)
                ),
                awaited: approval.expected,
                until: Some(until),
                ..Obstacle::default()
            }),
        }
    }
}
