//! What a matchmaker asks of training members: that they hold the leading state, and are enough.

use std::collections::BTreeSet;

use crate::averaging::{Fault, FaultKind, Message};
use crate::averaging::config::RESEND;
use crate::averaging::context::Context;
use crate::averaging::leader::Lead;
use crate::averaging::lineage::Footing;
use crate::averaging::messages::{Answer, ProxyRequest, Seek};
use crate::averaging::voting::{Mandate, Verdict, decide};
use crate::cluster::{MemberName, Moment, NodeId, Voter, list};
use super::Matchmaker;
use super::assessment::{Seeker, end_of_wait};

impl Matchmaker {
    /// Sends those that must catch up away, and says whether there were any. Until a group is
    /// `due`, the holders of one round's states cannot be counted.
    pub(super) fn refuse_stale(&mut self, cx: &mut Context, due: bool) -> bool {
        let mut claims: Vec<_> = self.seekers().filter_map(Seek::claim).collect();
        let seekers = claims.len();
        if seekers == 0 {
            return false;
        }
        let present: BTreeSet<_> = self.pool.iter().map(Seeker::member).collect();
        let absent = cx
            .claims(&self.run, self.pool[0].seek.fingerprint)
            .filter(|claim| !present.contains(claim.id));
        claims.extend(absent);
        let Some(lead) = Lead::among(cx, &self.run, &claims) else {
            return false;
        };
        let refusal = |seek: &Seek| {
            let (name, source, own) = (&seek.name, lead.source(), seek.claim()?.lineage);
            let (ours, theirs) = (own.position.round, lead.position.round);
            let text = match lead.footing(own) {
                Footing::Behind => format!("{name} is at round {ours}, and {source} at {theirs}"),
                Footing::Differs if due => {
                    format!("{name} and {source} differ after round {theirs}")
                }
                Footing::Diverged | Footing::Foreign if due => {
                    format!("round {ours} of {name} is not in the history of {source}")
                }
                _ => return None,
            };
            let kind = match own.position.is_same(lead.position) {
                true => FaultKind::Drifted,
                false => FaultKind::Behind,
            };
            Some((seek.ticket.clone(), Fault::of(kind, name, text)))
        };
        let refusals: Vec<_> = self.seekers().filter_map(refusal).collect();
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
    /// Follows the words "waiting for".
    pub text: String,
    pub awaited: Vec<MemberName>,
    pub lacks_quorum: bool,
    /// When the group starts all the same.
    pub until: Option<Moment>,
    /// The agents that can remove it, and what they must be asked.
    pub request: Option<(BTreeSet<NodeId>, Box<ProxyRequest>)>,
}

impl Obstacle {
    fn of_proxies(voters: Vec<Voter>, request: ProxyRequest) -> Self {
        let agents = voters.iter().map(|voter| voter.id.node.clone()).collect();
        let awaited: Vec<_> = voters.into_iter().map(|voter| voter.name).collect();
        Self {
            text: format!("the agent of {} to pass on its vote", list(&awaited)),
            awaited,
            lacks_quorum: true,
            until: None,
            request: Some((agents, Box::new(request))),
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
    /// The seekers' own repeats bring the next try.
    pub(super) fn ask_for_proxies(&mut self, cx: &mut Context, obstacle: &Obstacle) {
        let is_due = self.asked.is_none_or(|at| cx.now - at >= RESEND * 0.5);
        if let Some((agents, request)) = obstacle.request.as_ref().filter(|_| is_due) {
            self.asked = Some(cx.now);
            for agent in agents {
                cx.send(agent, Message::AskProxy(request.clone()));
            }
        }
    }

    /// Whether those seekers can be a group. The mandate is for a run that has a history.
    pub(super) fn admit(
        &self,
        cx: &Context,
        seeks: &[&Seek],
        min: usize,
    ) -> Result<Option<Box<Mandate>>, Obstacle> {
        let followers: Vec<_> = seeks.iter().filter(|seek| seek.follows()).collect();
        if !followers.is_empty() && seeks.iter().filter_map(|seek| seek.claim()).count() < min {
            let names = followers.iter().map(|seek| &seek.name);
            return Err(format!("{} to catch up", list(names)).into());
        }
        let until = end_of_wait(&self.pool, cx.config.assembly);
        match decide(cx, &self.run, seeks) {
            None => Ok(None),
            Some(Verdict::Wait(absent)) => Err(Obstacle {
                text: format!(
                    "a majority of the last round's members, without {}",
                    list(&absent)
                ),
                awaited: absent,
                lacks_quorum: true,
                ..Obstacle::default()
            }),
            Some(Verdict::Go(mandate)) if mandate.expected.is_empty() || cx.now >= until => {
                match mandate.lacks {
                    Some((voters, request)) => Err(Obstacle::of_proxies(voters, request)),
                    None => Ok(Some(mandate)),
                }
            }
            Some(Verdict::Go(mandate)) => Err(Obstacle {
                text: format!(
                    "{} to start again, perhaps with a newer state",
                    list(&mandate.expected)
                ),
                awaited: mandate.expected,
                until: Some(until),
                ..Obstacle::default()
            }),
        }
    }
}
