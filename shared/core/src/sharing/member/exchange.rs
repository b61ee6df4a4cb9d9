//! An open turn: pairing each edge with the neighbour's offer, pulling, and ending.
//!
//! All flows go into one sum as they arrive, so memory does not depend on the degree. A flow that
//! breaks off cannot be taken out again. The sum is then started afresh, and the other neighbours,
//! who still hold their slots, are pulled once more.

use super::turn::{Basis, Edge, Inflow, Phase, Turn};
use super::{Cx, LAST_ROUND, Member};
use crate::cluster::Level;
use crate::sharing::cards::Seat;
use crate::sharing::ledger::Debt;
use crate::sharing::messages::{Offer, Stance, Word};
use crate::sharing::mixing::Form;
use crate::sharing::{EdgeState, Ending, Output, Pull, Request, metropolis};

/// A step follows neighbours that are ahead this often at most, and then ends without them.
const MAX_LEAPS: u32 = 4;
/// A neighbour that is further ahead is caught up with even if others are not ahead.
const MAX_LEAD: u64 = 4;

/// Why a pull failed.
#[derive(Clone, Debug, PartialEq)]
pub enum Trouble {
    /// The neighbour no longer has those tensors, or its agent has restarted.
    Refused,
    /// The lane broke, or could not be opened.
    Broken(String),
    Stalled(String),
    /// What came is malformed or not finite.
    Spoilt,
}

/// What a neighbour's word means for an edge.
enum Verdict {
    Undecided,
    /// Both ends know that it is left out, each from the other's offer.
    Idle(EdgeState),
    Dropped(EdgeState),
    Paired(Offer),
}

fn judge(turn: &Turn, edge: &Edge, word: Option<&Word>) -> Verdict {
    let Some(word) = word else {
        return Verdict::Undecided;
    };
    let offer = word
        .offer
        .as_ref()
        .filter(|offer| offer.round == turn.round);
    let is_taken = |offer: &Offer| {
        (word.claims.iter()).any(|claim| claim.own == offer.turn && claim.other != turn.number)
    };
    let Some(offer) = offer.filter(|offer| !is_taken(offer)) else {
        return match word.position > turn.round || offer.is_some() {
            _ if word.avoids => Verdict::Dropped(EdgeState::Broken),
            true => Verdict::Dropped(EdgeState::Passed),
            false => Verdict::Undecided,
        };
    };
    match (turn.stance(edge), offer.stance) {
        (_, Stance::NotFinite) => Verdict::Idle(EdgeState::NotFinite),
        (Stance::NotFinite | Stance::Declines, _) | (_, Stance::Declines) => {
            Verdict::Idle(EdgeState::Declined)
        }
        (Stance::Adopts, Stance::Adopts) => Verdict::Idle(EdgeState::Adopting),
        (Stance::Adopts, _) if turn.mixed().next().is_some() => Verdict::Idle(EdgeState::Adopting),
        _ => Verdict::Paired(offer.clone()),
    }
}

impl Member {
    pub(super) fn exchange(&mut self, cx: &mut Cx) {
        let is_on = |turn: &mut Turn| turn.phase == Phase::Exchanging;
        let Some(mut turn) = self.step.as_mut().and_then(|step| step.turn.take_if(is_on)) else {
            return;
        };
        let mut spoilt = false;
        for index in 0..turn.edges.len() {
            spoilt |= self.review_edge(cx, &mut turn, index);
        }
        turn.payments.retain(|(seat, inflow)| {
            let stays = inflow.is_whole || self.obstacle(cx, seat).is_none();
            if !stays {
                (self.ledger).withdraw(seat.token, inflow.flow.own, inflow.flow.other);
                spoilt |= inflow.pull.is_some();
            }
            stays
        });
        let continues = |(token, link)| {
            turn.edge_to(token).is_some_and(|edge| match &edge.inflow {
                Some(inflow) => inflow.follows(link),
                None => edge.state == EdgeState::Waiting,
            })
        };
        if spoilt || !turn.carried.iter().map(|(t, l)| (*t, l)).all(continues) {
            self.start_afresh(cx, &mut turn);
        }
        self.pull(cx, &mut turn);
        self.conclude(cx, turn);
    }

    /// Says whether a flow that had begun is given up.
    fn review_edge(&mut self, cx: &mut Cx, turn: &mut Turn, index: usize) -> bool {
        let edge = &turn.edges[index];
        let Some(seat) = edge.seat.clone().filter(|_| edge.offered) else {
            return false;
        };
        let (word, obstacle) = (self.word_from(&seat), self.obstacle(cx, &seat));
        let position = word.map(|word| word.position.min(LAST_ROUND));
        let has_gone_on = |word: &Word| {
            word.position > turn.round && word.claims_on(turn.number).next().is_none()
        };
        let verdict = match (edge.state, obstacle) {
            (EdgeState::Waiting | EdgeState::Moving, Some(state)) => Verdict::Dropped(state),
            (EdgeState::Waiting, None) => judge(turn, edge, word),
            (EdgeState::Moving, None) if word.is_some_and(has_gone_on) => {
                Verdict::Dropped(EdgeState::Passed)
            }
            _ => Verdict::Undecided,
        };
        let still_takes = |their_turn: &u64| {
            let offer = word.and_then(|word| word.offer.as_ref());
            obstacle.is_none() && offer.is_some_and(|o| o.turn == *their_turn && !o.served)
        };
        turn.edges[index].serves = edge.serves.filter(still_takes);
        match verdict {
            Verdict::Undecided => return false,
            Verdict::Idle(state) => turn.edges[index].state = state,
            Verdict::Paired(offer) => self.pair(turn, index, &seat, &offer),
            Verdict::Dropped(state) => {
                turn.edges[index].ahead = position.filter(|_| state == EdgeState::Passed);
                return self.drop_edge(&mut turn.edges[index], state);
            }
        }
        if turn.adopts {
            self.tell(&seat);
        }
        self.stir(cx);
        false
    }

    fn pair(&mut self, turn: &mut Turn, index: usize, seat: &Seat, offer: &Offer) {
        let weight = metropolis(turn.degree(), offer.degree as usize) * self.spec.method.gain();
        let edge = &mut turn.edges[index];
        edge.serves = (!turn.adopts && !offer.served).then_some(offer.turn);
        if offer.stance == Stance::Adopts {
            edge.state = EdgeState::Adopting;
            return;
        }
        let flow = |weight| Debt {
            own: turn.number,
            other: offer.turn,
            weight,
        };
        let (claimed, pulled) = if turn.adopts {
            (0.0, 1.0)
        } else {
            (weight, weight)
        };
        self.ledger.claim(seat.token, flow(claimed));
        edge.inflow = Some(Inflow::new(flow(pulled), offer.version));
        edge.state = EdgeState::Moving;
    }

    /// Says whether its flow had begun.
    fn drop_edge(&mut self, edge: &mut Edge, state: EdgeState) -> bool {
        (edge.state, edge.offered, edge.serves) = (state, false, None);
        let (Some(seat), inflow) = (&edge.seat, edge.inflow.take()) else {
            return false;
        };
        self.tell(seat);
        inflow.is_some_and(|Inflow { flow, pull, .. }| {
            self.ledger.withdraw(seat.token, flow.own, flow.other);
            pull.is_some()
        })
    }

    fn start_afresh(&mut self, cx: &mut Cx, turn: &mut Turn) {
        turn.carried.clear();
        for (_, inflow, _) in turn.inflows_mut() {
            (inflow.pull, inflow.is_whole) = (None, false);
        }
        for edge in turn.edges.iter_mut().filter(|edge| edge.inflow.is_some()) {
            edge.state = EdgeState::Moving;
        }
        cx.out.push_back(Output::Restart {
            member: self.id(),
            kept: false,
        });
    }

    fn pull(&mut self, cx: &mut Cx, turn: &mut Turn) {
        let (is_choco, adopts) = (self.spec.method.mixes_public_copies(), turn.adopts);
        let carried = std::mem::take(&mut turn.carried);
        for (seat, inflow, is_payment) in turn.inflows_mut() {
            let Some(hold) = self
                .ledger
                .hold(inflow.flow.own)
                .filter(|_| inflow.pull.is_none())
            else {
                continue;
            };
            let from_zero = (self.version, inflow.version) == (1, 1);
            let by_changes = !is_payment && (carried.contains_key(&seat.token) || from_zero);
            let form = match adopts || is_choco && !by_changes {
                true => Form::Whole,
                false => Form::Message,
            };
            self.pulls += 1;
            inflow.pull = Some((self.pulls, form));
            cx.out.push_back(Output::Pull(Box::new(Pull {
                number: self.pulls,
                request: Request {
                    run: cx.run.clone(),
                    asker: self.id(),
                    vertex: self.card.seat.vertex,
                    source: seat.id.clone(),
                    turn: inflow.flow.other,
                    form,
                },
                vertex: seat.vertex,
                turn: hold.turn,
                slot: hold.slot,
                round: hold.round,
                weight: inflow.flow.weight,
            })));
        }
        turn.carried = carried;
    }

    /// With a failure comes whether any of the flow had been added.
    pub fn pulled(&mut self, cx: &mut Cx, number: u64, result: Result<(), (Trouble, bool)>) {
        let is_it = |inflow: &Inflow| inflow.pull.is_some_and(|(pull, _)| pull == number);
        let has_it = |turn: &mut Turn| turn.inflows().any(|(_, inflow)| is_it(inflow));
        let Some(mut turn) = self
            .step
            .as_mut()
            .and_then(|step| step.turn.take_if(has_it))
        else {
            return;
        };
        let found = turn.inflows_mut().find(|(_, inflow, _)| is_it(inflow));
        if let Some((seat, inflow, is_payment)) = found {
            let (seat, flow) = (seat.clone(), inflow.flow.clone());
            let state = match &result {
                Ok(()) => EdgeState::Used,
                // A lane that had been idle may have died unseen, so a new one is tried.
                Err((Trouble::Broken(_), false)) if !inflow.has_failed => EdgeState::Moving,
                Err((trouble, _)) => self.blame(cx, &seat, &flow, trouble),
            };
            (inflow.is_whole, inflow.has_failed) = (result.is_ok(), result.is_err());
            inflow.pull.take_if(|_| result.is_err());
            let is_its = |edge: &&mut Edge| !is_payment && edge.seat.as_ref() == Some(&seat);
            match (turn.edges.iter_mut().find(is_its), state.is_fault()) {
                (Some(edge), true) => _ = self.drop_edge(edge, state),
                (Some(edge), false) => edge.state = state,
                (None, true) => {
                    self.ledger.withdraw(seat.token, flow.own, flow.other);
                    (turn.payments).retain(|(to, inflow)| (to, &inflow.flow) != (&seat, &flow));
                }
                (None, false) => {}
            }
            self.tell(&seat);
        }
        if result.is_err_and(|(_, is_touched)| is_touched) {
            self.start_afresh(cx, &mut turn);
        }
        self.put_back(turn);
        self.stir(cx);
    }

    fn blame(&mut self, cx: &mut Cx, seat: &Seat, flow: &Debt, trouble: &Trouble) -> EdgeState {
        match trouble {
            Trouble::Broken(cause) | Trouble::Stalled(cause) => {
                if self.breaks_again(cx, seat) || matches!(trouble, Trouble::Stalled(_)) {
                    self.avoid(cx, seat, cause);
                }
                EdgeState::Broken
            }
            Trouble::Refused => EdgeState::Passed,
            Trouble::Spoilt => {
                // That flow can never be had, so no later turn must try to pay it.
                (self.ledger).forget(|turn, peer| (turn, peer.token) == (flow.own, seat.token));
                let (own, name) = (&self.card.seat.name, &seat.name);
                let text = format!("{name} sent NaN or infinity to {own}, which left it out");
                cx.note(Level::Error, "not_finite", text);
                EdgeState::NotFinite
            }
        }
    }

    fn conclude(&mut self, cx: &mut Cx, mut turn: Turn) {
        let is_open = |edge: &Edge| edge.state == EdgeState::Waiting || edge.serves.is_some();
        let is_done = !turn.edges.iter().any(is_open) && turn.inflows().all(|(_, i)| i.is_whole);
        let nearest = turn.edges.iter().filter_map(|edge| edge.ahead).min();
        // Payments for the very round that it failed in make up that round.
        let is_behind =
            |&nearest: &u64| nearest > turn.round + u64::from(!turn.payments.is_empty());
        let leap = nearest.filter(|_| turn.edges.iter().all(|edge| !edge.offered));
        let leaps = self.step.as_mut().map(|step| &mut step.leaps);
        if let Some((round, leaps)) = leap
            .filter(is_behind)
            .zip(leaps.filter(|n| **n < MAX_LEAPS))
        {
            *leaps += 1;
            self.put_back(turn);
            self.close_turn(cx, false);
            self.round = round;
            return;
        }
        let ending = turn.not_finite.clone().map(|text| Ending::NotFinite {
            round: turn.round,
            text,
        });
        if is_done {
            turn.phase = Phase::Ready;
            cx.out.push_back(Output::Cue(self.card.seat.id.clone()));
        }
        self.put_back(turn);
        if let Some(ending) = ending.filter(|_| is_done) {
            self.finish(cx, ending);
        }
    }

    /// With `counts`, the round has been had.
    pub(super) fn close_turn(&mut self, cx: &mut Cx, counts: bool) {
        self.tell_all();
        let edges = self.edges(cx.now);
        let Some(turn) = self.step.as_mut().and_then(|step| step.turn.take()) else {
            return;
        };
        self.ledger.close(counts);
        cx.out.push_back(Output::Halt { member: self.id() });
        if turn.phase == Phase::Packing {
            // Its public copy may have changed, or not.
            (self.version, self.basis) = (self.version + 2, None);
        }
        if !counts {
            return;
        }
        self.last_counted = turn.number;
        self.report_round(cx, &turn, edges);
        let furthest = turn.edges.iter().filter_map(|edge| edge.ahead).max();
        self.alone = turn.is_lonely();
        self.round = (furthest.filter(|&ahead| ahead > turn.round + MAX_LEAD))
            .unwrap_or(turn.round + u64::from(!self.alone));
        if turn.adopts {
            let has_adopted = turn.mixed().next().is_some();
            (self.adoptions, self.version) = (if has_adopted { 0 } else { self.adoptions - 1 }, 0);
        } else if self.spec.method.mixes_public_copies() && turn.payments.is_empty() {
            self.basis = Some(Basis {
                version: self.version,
                links: (turn
                    .mixed()
                    .map(|(seat, inflow)| (seat.token, inflow.link())))
                .collect(),
            });
        }
    }

    fn put_back(&mut self, turn: Turn) {
        if let Some(step) = &mut self.step {
            step.turn = Some(turn);
        }
    }

    pub(super) fn stir(&mut self, cx: &Cx) {
        if let Some(step) = &mut self.step {
            step.stirred = cx.now;
        }
    }
}
