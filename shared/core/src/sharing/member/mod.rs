//! One member of a sharing run, and its steps.
//!
//! A step waits for its round and has its trainer load a slot (`prepare`), pulls its neighbours'
//! tensors (`exchange`), and ends when the trainer has added the sum to its tensors. That addition
//! is the only commit point, so a step can be cancelled at any moment before it.
//!
//! # An exchange between two members
//!
//! A and B are neighbours in round 7. Each is the *occupant* of a vertex of the graph, and the
//! other knows it by its *token*, a random number that outlasts a restart of its agent.
//!
//! 1. A begins an *attempt* at round 7. Its trainer copies the tensors into a *slot*, a buffer in
//!    shared memory, and A opens an *account* with B: a record of what each did with that slot.
//! 2. A sends B an *update*, the message that holds all that B needs to know of A. It carries an
//!    *offer*: "I will mix with you in round 7". B does the same.
//! 3. A sees B's offer and records a *claim*: "I am adding the *flow* `weight · (B − A)`". It
//!    *pulls* the tensors from B's slot, and says in its next update that it is done pulling.
//! 4. When B is done pulling too, A's trainer adds the flow, and A's claim becomes *applied*.
//! 5. A *holds* its slot until an update shows that B's claim is applied as well. Then the account
//!    closes, and the slot is free.
//!
//! If B's step is cancelled before its trainer adds the flow, only A has moved, and the run's mean
//! has shifted. B has a *debt*, and both hold their slots. B's next attempt makes the *payment*: it
//! pulls A's old slot, and adds the flow that it missed. If B never returns, A *writes off* the
//! account (`accounts`).
//!
//! Start at [`Member::advance`].

mod accounts;
mod attempt;
mod contacts;
mod exchange;
mod prepare;
mod report;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::attempt::{Attempt, ChocoSum};
use self::contacts::Contact;
pub use self::exchange::PullError;
use self::report::Traffic;
use super::announcement::{MemberInfo, Occupant, TrainerToken};
use super::epochs::Epochs;
use super::ledger::Ledger;
use super::membership::{Directory, Membership};
use super::{Absence, Config, EdgeStatus, Ending, Output, Rejection, StepStatus, Vertex, Wait};
use crate::cluster::{Duration, Level, MemberId, MemberName, Moment, RunName, StepId};
use crate::codec::Codec;
use crate::tensor::Layout;

/// A member whose tensors were not finite is waited for this long, in case it steps again.
const NOT_FINITE_GRACE: Duration = Duration::from_secs(5);
/// The highest round that is accepted: far beyond any run's, and far from overflowing.
const MAX_ROUND: u64 = 1 << 62;

/// What a trainer asks for when it attaches.
pub struct MemberSpec {
    pub run: RunName,
    pub token: TrainerToken,
    /// The vertex that the trainer asks for. Without one, the member is given a free vertex.
    pub rank: Option<Vertex>,
    pub layout: Arc<Layout>,
    /// The codec.
    pub method: Codec,
    /// The first round waits for this many members.
    pub min_members: Option<usize>,
    /// The member belongs to an optimizer. If the run is under way, it starts from a neighbour's
    /// tensors.
    pub trains: bool,
    pub resume: Option<Resume>,
}

/// The state that a trainer keeps, in case its agent restarts. Each instruction brings a new copy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedState {
    name: MemberName,
    vertex: Vertex,
    ledger: Ledger,
}

/// What a trainer hands to an agent that has restarted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    pub saved_state: SavedState,
    /// The last attempt whose sum the trainer has added to its tensors.
    pub taken: u64,
    /// The last round that the trainer has completed.
    pub round: u64,
}

/// The options with which a step begins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Begin {
    pub timeout: Option<Duration>,
    /// The last attempt whose sum the trainer has added to its tensors. It decides whether a step
    /// that was left open counts.
    pub taken: u64,
    /// The round that the trainer's tensors are from. It is used only before the member's first
    /// round.
    pub round: u64,
}

/// What a step needs of its trainer next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "instruction", rename_all = "snake_case")]
pub enum Instruction {
    Wait {
        wait: Wait,
    },
    /// Copy the tensors into `slot`. The slots that are not `held` may be freed.
    Load {
        attempt: u64,
        round: u64,
        vertex: Vertex,
        neighbours: Vec<Vertex>,
        slot: usize,
        held: Vec<usize>,
        saved_state: SavedState,
    },
    /// Add the sum to the tensors, if there is one.
    Take {
        attempt: u64,
        round: u64,
        has_sum: bool,
        edges: Vec<EdgeStatus>,
        /// The neighbours with whom this sum compensates an edge of an earlier round.
        compensated: Vec<MemberName>,
        /// The bytes sent to each vertex since the member attached to this agent.
        sent: Vec<(Vertex, u64)>,
        saved_state: SavedState,
    },
    /// The step is over, and there is nothing to add.
    Ended {
        ending: Ending,
    },
}

/// The parts of its run that a member uses while it handles one input.
pub struct Context<'a> {
    pub now: Moment,
    pub config: &'a Config,
    pub run: &'a RunName,
    pub directory: &'a Directory,
    pub membership: &'a Membership,
    pub epochs: &'a mut Epochs,
    /// What the run's first round still waits for.
    pub assembly: Option<&'a str>,
    pub out: &'a mut VecDeque<Output>,
}

impl Context<'_> {
    /// Logs an event of this run.
    fn log_event(&mut self, level: Level, kind: &'static str, text: impl AsRef<str>) {
        let text = format!("run {}: {}", self.run, text.as_ref());
        self.out.push_back(Output::Event { level, kind, text });
    }
}

/// A step under way.
struct Step {
    id: StepId,
    began: Moment,
    deadline: Option<Moment>,
    /// When anything last happened.
    last_progress: Moment,
    /// Why the step has no attempt yet.
    wait: Option<Wait>,
    attempt: Option<Attempt>,
    /// How often the step has skipped forward to its neighbours' round.
    skips: u32,
    bytes_moved: u64,
    /// When the step asked for the run's schema, to describe a mismatch.
    asked_schema: Option<Moment>,
}

/// One attached trainer.
pub struct Member {
    pub info: MemberInfo,
    pub spec: MemberSpec,
    /// The round of the next attempt, unless the member has missed some.
    round: u64,
    /// The last round had no neighbour in it, and so did not advance `round`.
    alone: bool,
    /// The round that the trainer's own tensors are from.
    origin: u64,
    /// For how many more rounds a new member tries to adopt a neighbour's tensors.
    adoptions: usize,
    ledger: Ledger,
    /// The last attempt that completed a round.
    last_completed_attempt: u64,
    contacts: BTreeMap<TrainerToken, Contact>,
    updates_sent: u64,
    /// How many pulls the member has started, which numbers them.
    pulls: u64,
    /// Counts the changes to the member's public copy. Each offer carries it.
    version: u64,
    /// Under CHOCO, what the last round's sum was made of, if the next round can build on it.
    choco_sum: Option<ChocoSum>,
    step: Option<Step>,
    /// The last finished step: when it ended, its status, and how it ended.
    last: Option<(Moment, StepStatus, Ending)>,
    /// The last completed round, or 0.
    last_round: u64,
    /// When that round ended, and how long it took.
    last_round_time: Option<(Moment, Duration)>,
    last_edges: Vec<EdgeStatus>,
    traffic: BTreeMap<Vertex, Traffic>,
    frozen: bool,
    /// When the member last offered tensors that were not finite, unless finite tensors have
    /// followed.
    not_finite_since: Option<Moment>,
    /// An operator has asked for a round, and the member has not stepped since.
    pub requested: bool,
}

impl MemberSpec {
    /// The name and the vertex that the member had before its agent restarted.
    pub(super) fn former(&self) -> Option<(&MemberName, Vertex)> {
        (self.resume.as_ref()).map(|resume| (&resume.saved_state.name, resume.saved_state.vertex))
    }
}

impl Member {
    pub fn new(occupant: Occupant, claim: u64, mut spec: MemberSpec) -> Result<Self, Rejection> {
        let mut ledger = Ledger::default();
        let mut round = 0;
        if let Some(resume) = spec.resume.take() {
            ledger = resume.saved_state.ledger;
            round = resume.round.min(MAX_ROUND);
            if !ledger.is_sound() {
                return Err(Rejection::SavedState);
            }
            ledger.close(resume.taken == ledger.attempt);
        }
        Ok(Self {
            info: MemberInfo {
                occupant,
                ranked: spec.rank.is_some(),
                claim,
                schema: spec.layout.fingerprint().with(&spec.method.to_string()),
                has_had_round: round > 0,
                absence: None,
            },
            spec,
            round: round + 1,
            alone: false,
            origin: round,
            adoptions: 0,
            ledger,
            last_completed_attempt: 0,
            contacts: BTreeMap::new(),
            updates_sent: 0,
            pulls: 0,
            version: 0,
            choco_sum: None,
            step: None,
            last: None,
            last_round: round,
            last_round_time: None,
            last_edges: Vec::new(),
            traffic: BTreeMap::new(),
            frozen: false,
            not_finite_since: None,
            requested: false,
        })
    }

    fn id(&self) -> MemberId {
        self.info.occupant.id.clone()
    }

    fn attempt(&self) -> Option<&Attempt> {
        self.step.as_ref()?.attempt.as_ref()
    }

    fn attempt_mut(&mut self) -> Option<&mut Attempt> {
        self.step.as_mut()?.attempt.as_mut()
    }

    /// The first round that the member has not begun.
    pub fn first_unbegun(&self) -> u64 {
        (self.attempt()).map_or(self.round, |attempt| self.round.max(attempt.round + 1))
    }

    pub fn step_id(&self) -> Option<&StepId> {
        self.step.as_ref().map(|step| &step.id)
    }

    /// When the step times out. A step whose sum is ready no longer does.
    pub fn deadline(&self, config: &Config) -> Option<Moment> {
        let step = self.step.as_ref()?;
        let is_ready = step.attempt.as_ref().is_some_and(Attempt::is_ready);
        (!is_ready).then(|| {
            step.deadline
                .unwrap_or(step.last_progress + config.patience)
        })
    }

    /// The slot and the round of an attempt whose tensors the member still holds.
    pub fn source(&self, attempt: u64) -> Option<(usize, u64)> {
        let is_unpacked = self
            .attempt()
            .is_some_and(|t| t.number == attempt && !t.has_sent_offers());
        let held = self.ledger.held_slot(attempt).filter(|_| !is_unpacked)?;
        Some((held.slot, held.round))
    }

    /// Begins a step, and ends any that was left open.
    pub fn begin(&mut self, cx: &mut Context, id: StepId, begin: Begin) {
        self.end(cx, begin.taken);
        self.frozen = false;
        self.requested = false;
        if !self.info.has_had_round {
            self.origin = begin.round.min(MAX_ROUND);
            self.round = self.round.max(self.origin + 1);
        }
        self.step = Some(Step {
            id,
            began: cx.now,
            deadline: begin.timeout.map(|timeout| cx.now + timeout),
            last_progress: cx.now,
            wait: None,
            attempt: None,
            skips: 0,
            bytes_moved: 0,
            asked_schema: None,
        });
    }

    /// Ends the step, because its trainer is done with it. `taken` is as in [`Resume`].
    pub fn end(&mut self, cx: &mut Context, taken: u64) {
        let ending = match self.attempt().filter(|t| t.is_ready() && t.number == taken) {
            Some(attempt) => Ending::Done {
                round: attempt.round,
                with: attempt.partners(),
            },
            None => Ending::Cancelled {
                text: "its trainer cancelled the step".to_owned(),
            },
        };
        self.finish(cx, ending);
    }

    /// Cancels the step unless its sum is ready, and returns whether it did.
    pub fn cancel(&mut self, cx: &mut Context, by: &str) -> bool {
        let in_time = self.deadline(cx.config).is_some();
        if in_time {
            let text = format!("the step was cancelled by {by}");
            self.finish(cx, Ending::Cancelled { text });
        }
        in_time
    }

    pub fn set_frozen(&mut self, frozen: bool) {
        self.frozen = frozen;
    }

    /// Brings the member's announcement up to date, and returns whether it changed.
    pub fn review_info(&mut self, now: Moment) -> bool {
        let has_given_up = self.step.is_none()
            && (self.not_finite_since).is_some_and(|since| now - since >= NOT_FINITE_GRACE);
        let absence = match (self.frozen, has_given_up) {
            (true, _) => Some(Absence::Frozen),
            (_, true) => Some(Absence::NotFinite),
            _ => None,
        };
        let after = (absence, self.last_round > 0);
        let before = (self.info.absence, self.info.has_had_round);
        (self.info.absence, self.info.has_had_round) = after;
        before != after
    }

    /// Does whatever is due: settles accounts, advances the exchange or opens an attempt, times the
    /// step out, and sends updates.
    pub fn advance(&mut self, cx: &mut Context) {
        self.review_accounts(cx);
        self.review_contacts(cx);
        self.exchange(cx);
        self.prepare(cx);
        if let Some(step) = &self.step
            && self.deadline(cx.config).is_some_and(|due| cx.now >= due)
        {
            let waited = cx.now - step.began;
            let awaited = self.wait().map_or("its turn".to_owned(), |wait| wait.text);
            let name = &self.info.occupant.name;
            let text = format!("{name} timed out after {waited}, waiting for {awaited}");
            self.finish(cx, Ending::TimedOut { text });
        }
        self.send_updates(cx);
    }

    /// Ends the step with `ending`.
    fn finish(&mut self, cx: &mut Context, ending: Ending) {
        let Some(status) = self.step_status(cx.now, cx.config) else {
            return;
        };
        let name = &self.info.occupant.name;
        match &ending {
            Ending::Done { round, .. } | Ending::NotFinite { round, .. } => {
                self.last_round = *round;
                self.last_round_time = Some((cx.now, status.elapsed));
            }
            Ending::TimedOut { text } | Ending::Mismatch { text } => {
                cx.log_event(Level::Warning, "step_failed", text);
            }
            Ending::Cancelled { text } => {
                cx.log_event(Level::Info, "step_cancelled", format!("{name}: {text}"));
            }
        }
        let is_completed = matches!(ending, Ending::Done { .. } | Ending::NotFinite { .. });
        self.close_attempt(cx, is_completed);
        let status = StepStatus {
            wait: None,
            ..status
        };
        self.step = None;
        self.last = Some((cx.now, status, ending));
        cx.out
            .push_back(Output::Instruction(self.info.occupant.id.clone()));
    }
}
