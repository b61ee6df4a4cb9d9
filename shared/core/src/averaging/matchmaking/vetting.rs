//! What a matchmaker asks of training members: that they hold the leading state, and are enough.

use std::collections::BTreeSet;

use super::Matchmaker;
use super::assessment::Seeker;
use crate::averaging::context::Context;
use crate::averaging::lineage::{Claim, Footing, lacking_quorum, leader};
use crate::averaging::messages::{Answer, Seek};
use crate::averaging::{Fault, FaultKind};
use crate::cluster::list;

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
        let Some(leader) = leader(&claims) else {
            return false;
        };
        let refusal = |seek: &Seek| {
            let (name, theirs) = (&seek.name, leader.lineage.round);
            let claim = seek.claim()?;
            let text = match claim.footing(&leader) {
                Footing::Behind => {
                    let ours = claim.lineage.round;
                    format!("{name} is at round {ours}, and {} at {theirs}", leader.name)
                }
                Footing::Differs if due => {
                    format!("{name} and {} differ after round {theirs}", leader.name)
                }
                _ => return None,
            };
            let kind = match claim.lineage.attempt == leader.lineage.attempt {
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

/// What those seekers must wait for before they can be a group, in words that follow "waiting for".
pub(super) fn shortfall(seeks: &[&Seek], min: usize) -> Option<String> {
    let followers: Vec<_> = seeks.iter().filter(|seek| seek.follows()).collect();
    let claims: Vec<Claim> = seeks.iter().filter_map(|seek| seek.claim()).collect();
    if !followers.is_empty() && claims.len() < min {
        let names = followers.iter().map(|seek| &seek.name);
        return Some(format!("{} to catch up", list(names)));
    }
    let absent = lacking_quorum(&claims)?;
    Some(format!(
        "a majority of the last round's members, without {}",
        list(absent)
    ))
}
