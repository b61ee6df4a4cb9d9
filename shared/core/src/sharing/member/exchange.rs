//! The exchange of an attempt: it pairs each edge with the neighbour's offer, pulls the neighbour's
//! tensors, and ends.
//!
//! All flows go into one sum as they arrive, so memory does not depend on the degree. A flow that
//! breaks off cannot be taken out again. The sum is then restarted, and the other neighbours, who
//! still hold their slots, are pulled once more.
//!
//! Start at [`Member::exchange`]. The driver's results come in through [`Member::pulled`].

use super::attempt::{Attempt, ChocoSum, Edge, Inflow, Phase};
use super::{Context, MAX_ROUND, Member};
use crate::cluster::Level;
use crate::sharing::announcement::Occupant;
use crate::sharing::ledger::EdgeFlow;
use crate::sharing::messages::{Intent, Offer, Update};
use crate::sharing::mixing::Form;
use crate::sharing::{EdgeState, Ending, Output, Pull, Request, metropolis};

/// How often a step skips forward to neighbours that are ahead, before it ends without them.
const MAX_SKIPS: u32 = 4;
/// A member skips forward to a neighbour that is more rounds ahead than this, even if its other
/// neighbours are not.
const MAX_LEAD: u64 = 4;

/// Why a pull failed.
#[derive(Clone, Debug, PartialEq)]
pub enum PullError {
    /// The neighbour no longer has those tensors, or its agent has restarted.
    Refused,
    /// The lane broke, or could not be opened.
    Broken(String),
    Stalled(String),
    /// The data is malformed or not finite.
    Corrupt,
}

/// What a neighbour's update means for an edge.
enum EdgeDecision {
    Undecided,
    /// Both ends know from each other's offers that the edge is left out.
    Idle(EdgeState),
    /// The edge is left out because of a fault, or because the neighbour has moved on.
    Dropped(EdgeState),
    /// Both ends use the edge.
    Paired(Offer),
}

/// Decides a waiting edge from the neighbour's latest update.
fn decide_edge(attempt: &Attempt, edge: &Edge, update: Option<&Update>) -> EdgeDecision {
    let Some(update) = update else {
        return EdgeDecision::Undecided;
    };
    let offer = update
        .offer
        .as_ref()
        .filter(|offer| offer.round == attempt.round);
    // An offer pairs with one attempt only, and this one may have gone to an earlier attempt.
    let is_taken = |offer: &Offer| {
        (update.claims.iter()).any(|claim| {
            claim.sender_attempt == offer.attempt && claim.recipient_attempt != attempt.number
        })
    };
    let Some(offer) = offer.filter(|offer| !is_taken(offer)) else {
        let is_offer_taken = offer.is_some();
        return if update.avoids {
            EdgeDecision::Dropped(EdgeState::Broken)
        } else if update.position > attempt.round || is_offer_taken {
            EdgeDecision::Dropped(EdgeState::Passed)
        } else {
            EdgeDecision::Undecided
        };
    };
    match (attempt.intent(edge), offer.intent) {
        (_, Intent::NotFinite) => EdgeDecision::Idle(EdgeState::NotFinite),
        (Intent::NotFinite | Intent::Declines, _) | (_, Intent::Declines) => {
            EdgeDecision::Idle(EdgeState::Declined)
        }
        (Intent::Adopts, Intent::Adopts) => EdgeDecision::Idle(EdgeState::Adopting),
        // A new member copies one neighbour only.
        (Intent::Adopts, _) if attempt.edge_inflows().next().is_some() => {
            EdgeDecision::Idle(EdgeState::Adopting)
        }
        _ => EdgeDecision::Paired(offer.clone()),
    }
}

impl Member {
    /// Advances an attempt that is exchanging.
    ///
    /// It decides each edge from the neighbour's latest update, and drops the payments to
    /// unreachable neighbours. If the sum now holds a flow that it should not, the sum is
    /// restarted. Last, it starts the missing pulls, and ends the exchange if every flow is in.
    pub(super) fn exchange(&mut self, cx: &mut Context) {
        let is_exchanging = |attempt: &mut Attempt| attempt.phase == Phase::Exchanging;
        let Some(mut attempt) = self
            .step
            .as_mut()
            .and_then(|step| step.attempt.take_if(is_exchanging))
        else {
            return;
        };
        let mut is_sum_invalid = false;
        for index in 0..attempt.edges.len() {
            is_sum_invalid |= self.review_edge(cx, &mut attempt, index);
        }
        is_sum_invalid |= self.drop_unreachable_payments(cx, &mut attempt);
        if is_sum_invalid || !attempt.can_keep_carried_flows() {
            self.restart_sum(cx, &mut attempt);
        }
        self.pull(cx, &mut attempt);
        self.conclude(cx, attempt);
    }

    /// Drops the unfinished payments to unreachable neighbours. Returns whether one of them had
    /// begun, which invalidates the sum.
    fn drop_unreachable_payments(&mut self, cx: &Context, attempt: &mut Attempt) -> bool {
        let mut had_begun = false;
        attempt.payments.retain(|(occupant, inflow)| {
            let stays = inflow.is_fully_added || self.obstacle(cx, occupant).is_none();
            if !stays {
                self.ledger.withdraw(occupant.token, &inflow.flow);
                had_begun |= inflow.pull.is_some();
            }
            stays
        });
        had_begun
    }

    /// Advances one edge. Returns whether a flow that had begun was dropped, which invalidates the
    /// sum.
    fn review_edge(&mut self, cx: &mut Context, attempt: &mut Attempt, index: usize) -> bool {
        let edge = &attempt.edges[index];
        let Some(occupant) = edge.occupant.clone().filter(|_| edge.offered) else {
            return false;
        };
        let update = self.update_from(&occupant);
        let obstacle = self.obstacle(cx, &occupant);
        let position = update.map(|update| update.position.min(MAX_ROUND));
        let has_gone_on = |update: &Update| {
            update.position > attempt.round && update.claims_on(attempt.number).next().is_none()
        };
        let decision = match (edge.state, obstacle) {
            (EdgeState::Waiting | EdgeState::Moving, Some(state)) => EdgeDecision::Dropped(state),
            (EdgeState::Waiting, None) => decide_edge(attempt, edge, update),
            (EdgeState::Moving, None) if update.is_some_and(has_gone_on) => {
                EdgeDecision::Dropped(EdgeState::Passed)
            }
            _ => EdgeDecision::Undecided,
        };
        let is_still_pulling = |their_attempt: &u64| {
            let offer = update.and_then(|update| update.offer.as_ref());
            obstacle.is_none()
                && offer.is_some_and(|o| o.attempt == *their_attempt && !o.is_done_pulling)
        };
        attempt.edges[index].reader_attempt = edge.reader_attempt.filter(is_still_pulling);
        match decision {
            EdgeDecision::Undecided => return false,
            EdgeDecision::Idle(state) => attempt.edges[index].state = state,
            EdgeDecision::Paired(offer) => self.pair(attempt, index, &occupant, &offer),
            EdgeDecision::Dropped(state) => {
                attempt.edges[index].later_round = position.filter(|_| state == EdgeState::Passed);
                return self.drop_edge(&mut attempt.edges[index], state);
            }
        }
        if attempt.adopts {
            self.queue_update(&occupant);
        }
        self.record_progress(cx);
        false
    }

    /// Agrees to use an edge, and claims its flow in the ledger.
    fn pair(&mut self, attempt: &mut Attempt, index: usize, occupant: &Occupant, offer: &Offer) {
        let weight = metropolis(attempt.degree(), offer.degree as usize) * self.spec.method.gain();
        let edge = &mut attempt.edges[index];
        edge.reader_attempt = (!attempt.adopts && !offer.is_done_pulling).then_some(offer.attempt);
        if offer.intent == Intent::Adopts {
            edge.state = EdgeState::Adopting;
            return;
        }
        let flow = |weight| EdgeFlow {
            own_attempt: attempt.number,
            peer_attempt: offer.attempt,
            weight,
        };
        // An adopter takes the neighbour's tensors whole, and the neighbour owes nothing for that.
        let (claimed, pulled) = if attempt.adopts {
            (0.0, 1.0)
        } else {
            (weight, weight)
        };
        self.ledger.claim(occupant.token, flow(claimed));
        edge.inflow = Some(Inflow::new(flow(pulled), offer.version));
        edge.state = EdgeState::Moving;
    }

    /// Leaves an edge out. Returns whether its flow had begun.
    fn drop_edge(&mut self, edge: &mut Edge, state: EdgeState) -> bool {
        edge.state = state;
        edge.offered = false;
        edge.reader_attempt = None;
        let (Some(occupant), inflow) = (&edge.occupant, edge.inflow.take()) else {
            return false;
        };
        self.queue_update(occupant);
        inflow.is_some_and(|Inflow { flow, pull, .. }| {
            self.ledger.withdraw(occupant.token, &flow);
            pull.is_some()
        })
    }

    /// Clears the sum, so that every flow is pulled again.
    fn restart_sum(&mut self, cx: &mut Context, attempt: &mut Attempt) {
        attempt.carried.clear();
        for (_, inflow, _) in attempt.inflows_mut() {
            inflow.pull = None;
            inflow.is_fully_added = false;
        }
        for edge in attempt
            .edges
            .iter_mut()
            .filter(|edge| edge.inflow.is_some())
        {
            edge.state = EdgeState::Moving;
        }
        cx.out.push_back(Output::Restart {
            member: self.id(),
            kept: false,
        });
    }

    /// Starts a pull for each flow that has none.
    fn pull(&mut self, cx: &mut Context, attempt: &mut Attempt) {
        let is_choco = self.spec.method.mixes_public_copies();
        let adopts = attempt.adopts;
        let carried = std::mem::take(&mut attempt.carried);
        for (occupant, inflow, is_payment) in attempt.inflows_mut() {
            let Some(held) = self
                .ledger
                .held_slot(inflow.flow.own_attempt)
                .filter(|_| inflow.pull.is_none())
            else {
                continue;
            };
            let from_zero = (self.version, inflow.version) == (1, 1);
            // Under CHOCO a message is only the change to a public copy. That is enough if the sum
            // has the flow between the copies before it, or if those were both zero.
            let has_earlier_flow = carried.contains_key(&occupant.token) || from_zero;
            let needs_whole_copy = is_choco && (is_payment || !has_earlier_flow);
            let form = match adopts || needs_whole_copy {
                true => Form::Whole,
                false => Form::Message,
            };
            self.pulls += 1;
            inflow.pull = Some(self.pulls);
            cx.out.push_back(Output::Pull(Box::new(Pull {
                number: self.pulls,
                request: Request {
                    run: cx.run.clone(),
                    asker: self.id(),
                    vertex: self.info.occupant.vertex,
                    source: occupant.id.clone(),
                    attempt: inflow.flow.peer_attempt,
                    form,
                },
                vertex: occupant.vertex,
                attempt: held.attempt,
                slot: held.slot,
                round: held.round,
                weight: inflow.flow.weight,
            })));
        }
        attempt.carried = carried;
    }

    /// Takes the result of a pull. An error comes with whether part of the flow had been added.
    pub fn pulled(&mut self, cx: &mut Context, number: u64, result: Result<(), (PullError, bool)>) {
        let is_this_pull = |inflow: &Inflow| inflow.pull == Some(number);
        let has_this_pull =
            |attempt: &mut Attempt| attempt.inflows().any(|(_, inflow)| is_this_pull(inflow));
        let Some(mut attempt) = self
            .step
            .as_mut()
            .and_then(|step| step.attempt.take_if(has_this_pull))
        else {
            return;
        };
        let found = attempt
            .inflows_mut()
            .find(|(_, inflow, _)| is_this_pull(inflow));
        if let Some((occupant, inflow, is_payment)) = found {
            let occupant = occupant.clone();
            let flow = inflow.flow.clone();
            let state = match &result {
                Ok(()) => EdgeState::Used,
                // An idle lane may have died unnoticed, so try once more on a new one.
                Err((PullError::Broken(_), false)) if !inflow.has_failed => EdgeState::Moving,
                Err((error, _)) => self.blame(cx, &occupant, &flow, error),
            };
            inflow.is_fully_added = result.is_ok();
            inflow.has_failed = result.is_err();
            inflow.pull.take_if(|_| result.is_err());
            let is_pulled_edge =
                |edge: &&mut Edge| !is_payment && edge.occupant.as_ref() == Some(&occupant);
            match (
                attempt.edges.iter_mut().find(is_pulled_edge),
                state.is_fault(),
            ) {
                (Some(edge), true) => _ = self.drop_edge(edge, state),
                (Some(edge), false) => edge.state = state,
                (None, true) => {
                    self.ledger.withdraw(occupant.token, &flow);
                    (attempt.payments)
                        .retain(|(to, inflow)| (to, &inflow.flow) != (&occupant, &flow));
                }
                // A payment that is whole or will be retried has no edge to update.
                (None, false) => {}
            }
            self.queue_update(&occupant);
        }
        if result.is_err_and(|(_, is_partly_added)| is_partly_added) {
            self.restart_sum(cx, &mut attempt);
        }
        self.put_back(attempt);
        self.record_progress(cx);
    }

    /// Handles a failed pull, and returns the state that the edge ends in.
    fn blame(
        &mut self,
        cx: &mut Context,
        occupant: &Occupant,
        flow: &EdgeFlow,
        error: &PullError,
    ) -> EdgeState {
        match error {
            PullError::Broken(cause) | PullError::Stalled(cause) => {
                if self.breaks_again(cx, occupant) || matches!(error, PullError::Stalled(_)) {
                    self.avoid(cx, occupant, cause);
                }
                EdgeState::Broken
            }
            PullError::Refused => EdgeState::Passed,
            PullError::Corrupt => {
                // That flow can never be had, so no later attempt must try to pay it.
                (self.ledger).forget(|attempt, peer| {
                    (attempt, peer.token) == (flow.own_attempt, occupant.token)
                });
                let own = &self.info.occupant.name;
                let name = &occupant.name;
                let text = format!("{name} sent NaN or infinity to {own}, which left it out");
                cx.log_event(Level::Error, "not_finite", text);
                EdgeState::NotFinite
            }
        }
    }

    /// Ends the exchange if every edge is decided, or skips to a later round if all neighbours are
    /// ahead.
    fn conclude(&mut self, cx: &mut Context, mut attempt: Attempt) {
        let is_done = !attempt.edges.iter().any(Edge::awaits_neighbour)
            && attempt.inflows().all(|(_, inflow)| inflow.is_fully_added);
        if let Some(round) = attempt.round_to_skip_to()
            && let Some(step) = &mut self.step
            && step.skips < MAX_SKIPS
        {
            step.skips += 1;
            self.put_back(attempt);
            self.close_attempt(cx, false);
            self.round = round;
            return;
        }
        let ending = attempt.not_finite.clone().map(|text| Ending::NotFinite {
            round: attempt.round,
            text,
        });
        if is_done {
            attempt.phase = Phase::Ready;
            cx.out
                .push_back(Output::Instruction(self.info.occupant.id.clone()));
        }
        self.put_back(attempt);
        if let Some(ending) = ending.filter(|_| is_done) {
            self.finish(cx, ending);
        }
    }

    /// Closes the attempt. `is_completed` says that the member has completed its round with it.
    pub(super) fn close_attempt(&mut self, cx: &mut Context, is_completed: bool) {
        self.queue_updates();
        let edges = self.edges(cx.now);
        let Some(attempt) = self.step.as_mut().and_then(|step| step.attempt.take()) else {
            return;
        };
        self.ledger.close(is_completed);
        cx.out.push_back(Output::Halt { member: self.id() });
        if attempt.phase == Phase::Packing {
            // Whether the public copy has changed is unknown, so skip a version.
            self.version += 2;
            self.choco_sum = None;
        }
        if !is_completed {
            return;
        }
        self.last_completed_attempt = attempt.number;
        self.report_round(cx, &attempt, edges);
        let furthest = attempt
            .edges
            .iter()
            .filter_map(|edge| edge.later_round)
            .max();
        self.alone = attempt.had_no_neighbour();
        self.round = (furthest.filter(|&ahead| ahead > attempt.round + MAX_LEAD))
            .unwrap_or(attempt.round + u64::from(!self.alone));
        if attempt.adopts {
            let has_adopted = attempt.edge_inflows().next().is_some();
            self.adoptions = if has_adopted { 0 } else { self.adoptions - 1 };
            self.version = 0;
        } else if self.spec.method.mixes_public_copies() && attempt.payments.is_empty() {
            self.choco_sum = Some(ChocoSum {
                version: self.version,
                terms: (attempt
                    .edge_inflows()
                    .map(|(occupant, inflow)| (occupant.token, inflow.choco_term())))
                .collect(),
            });
        }
    }

    /// Returns an attempt that was taken out of the step.
    fn put_back(&mut self, attempt: Attempt) {
        if let Some(step) = &mut self.step {
            step.attempt = Some(attempt);
        }
    }

    pub(super) fn record_progress(&mut self, cx: &Context) {
        if let Some(step) = &mut self.step {
            step.last_progress = cx.now;
        }
    }
}
