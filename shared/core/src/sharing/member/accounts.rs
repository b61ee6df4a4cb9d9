//! Closes the ledger's accounts: those that a neighbour's update settles, and those with a
//! neighbour that is not coming back, which are written off.
//!
//! Start at [`Member::review_accounts`].

use super::contacts::SILENCE_LIMIT;
use super::{Context, Member};
use crate::cluster::{Duration, Level, MemberName};
use crate::sharing::announcement::{Occupant, TrainerToken};

/// An account with a member that has not been heard of for this long is written off.
const WRITE_OFF_AFTER: Duration = Duration::from_secs(3_600);

impl Member {
    /// Closes the accounts that are settled, and writes off those with members that have gone.
    pub(super) fn review_accounts(&mut self, cx: &mut Context) {
        let peers: Vec<_> = self.ledger.peers().cloned().collect();
        for peer in &peers {
            let occupant = cx.membership.find(peer.token).unwrap_or(peer);
            self.ledger.update_peer_id(occupant);
            let silence = self.measure_silence(cx.now, occupant);
            let contact = self.contacts.get(&occupant.token);
            if let Some(update) = contact.and_then(|contact| contact.latest_update()) {
                let forgiving = !self.spec.method.keeps_the_mean();
                self.ledger.reconcile(update, forgiving);
            }
            if let Some(cause) = self.cause_to_give_up(cx, occupant, silence) {
                self.give_up_on(cx, occupant.token, cause);
            }
        }
    }

    /// Why `peer`, which has been silent for `silence`, will never settle its accounts. Returns
    /// `None` if it still may.
    fn cause_to_give_up(
        &self,
        cx: &Context,
        peer: &Occupant,
        silence: Duration,
    ) -> Option<&'static str> {
        if cx.membership.find(peer.token).is_some() {
            return None;
        }
        let is_unknown = !cx.membership.knows(peer.token);
        // This agent knows at first hand which members its own node has.
        let was_on_this_node = peer.id.node == self.info.occupant.id.node;
        let has_left = was_on_this_node || cx.directory.has_left(cx.run, &peer.id);
        let is_vertex_taken = cx.membership.occupants.contains_key(&peer.vertex);
        if is_unknown && has_left {
            Some("it has left")
        } else if is_unknown && is_vertex_taken && silence >= SILENCE_LIMIT {
            Some("another has taken its place")
        } else if silence >= WRITE_OFF_AFTER {
            Some("it has not come back")
        } else {
            None
        }
    }

    /// Writes off the accounts of past attempts with a trainer.
    fn give_up_on(&mut self, cx: &mut Context, token: TrainerToken, cause: &str) {
        let open = self.ledger.unsettled(|token| self.update_of(token));
        for (.., unsettled) in open.filter(|(_, peer, _)| peer.token == token) {
            if unsettled.balance.is_one_sided() {
                self.log_write_off(cx, &unsettled.member, unsettled.round, cause);
            }
        }
        let last_ended = self.ledger.last_ended_attempt;
        (self.ledger).forget(|attempt, peer| peer.token == token && attempt <= last_ended);
    }

    /// Logs that a one-sided edge will never be compensated.
    pub(super) fn log_write_off(
        &self,
        cx: &mut Context,
        peer: &MemberName,
        round: u64,
        cause: &str,
    ) {
        let own = &self.info.occupant.name;
        let text = format!("{own} gives up evening out round {round} with {peer}: {cause}");
        cx.log_event(Level::Warning, "edge_written_off", text);
    }
}
