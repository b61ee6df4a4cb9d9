//! One member: its steps from the outside, and what it keeps between them.
//!
//! A step waits for its round (`prepare`), has its trainer load a slot, pulls its neighbours'
//! tensors (`exchange`), and ends when the trainer has taken the sum. That last is the only point
//! of commitment, so a step can be called off at any moment before it.

mod contacts;
mod exchange;
mod prepare;
mod report;
mod turn;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::contacts::Contact;
pub use self::exchange::Trouble;
use self::report::Traffic;
use self::turn::{Basis, Turn};
use super::cards::{Card, Seat, Token};
use super::epochs::Epochs;
use super::ledger::Ledger;
use super::seating::{Directory, Seating};
use super::{Absence, Config, EdgeStatus, Ending, Output, Rejection, StepStatus, Vertex, Wait};
use crate::cluster::{Duration, Level, MemberId, MemberName, Moment, RunName, StepId};
use crate::codec::Codec;
use crate::tensor::Layout;

/// A member whose tensors were not finite is waited for this long, in case it steps again.
const RECOVERY: Duration = Duration::from_secs(5);
/// Far beyond any run's, and far from overflowing.
const LAST_ROUND: u64 = 1 << 62;

pub struct MemberSpec {
    pub run: RunName,
    pub token: Token,
    pub rank: Option<Vertex>,
    pub layout: Arc<Layout>,
    pub method: Codec,
    /// The first round waits for this many members.
    pub min_members: Option<usize>,
    /// It is an optimizer's: if the run is under way, it starts from a neighbour's tensors.
    pub trains: bool,
    pub resume: Option<Resume>,
}

/// What a trainer keeps for the next life of its agent. Each cue brings a new one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memo {
    name: MemberName,
    vertex: Vertex,
    ledger: Ledger,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    pub memo: Memo,
    /// The last turn whose sum the trainer has added to its tensors, and the last round it had.
    pub taken: u64,
    pub round: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Begin {
    pub timeout: Option<Duration>,
    /// As in [`Resume`]. A step that was left open ends by these.
    pub taken: u64,
    pub round: u64,
}

/// What a step needs of its trainer next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "cue", rename_all = "snake_case")]
pub enum Cue {
    Wait {
        wait: Wait,
    },
    /// Copy the tensors into that slot. Those that are not `held` may be freed.
    Load {
        turn: u64,
        round: u64,
        vertex: Vertex,
        neighbours: Vec<Vertex>,
        slot: usize,
        held: Vec<usize>,
        memo: Memo,
    },
    /// Add the sum to the tensors, if there is one.
    Take {
        turn: u64,
        round: u64,
        has_sum: bool,
        edges: Vec<EdgeStatus>,
        /// Those with whom an edge of an earlier round is made up for.
        compensated: Vec<MemberName>,
        /// Bytes for each vertex, since it attached to this agent.
        sent: Vec<(Vertex, u64)>,
        memo: Memo,
    },
    Ended {
        ending: Ending,
    },
}

/// What a member may use of its run.
pub struct Cx<'a> {
    pub now: Moment,
    pub config: &'a Config,
    pub run: &'a RunName,
    pub directory: &'a Directory,
    pub seating: &'a Seating,
    pub epochs: &'a mut Epochs,
    /// What the run's first round still waits for.
    pub assembly: Option<&'a str>,
    pub out: &'a mut VecDeque<Output>,
}

impl Cx<'_> {
    fn note(&mut self, level: Level, kind: &'static str, text: impl AsRef<str>) {
        let text = format!("run {}: {}", self.run, text.as_ref());
        self.out.push_back(Output::Note { level, kind, text });
    }
}

struct Step {
    id: StepId,
    began: Moment,
    deadline: Option<Moment>,
    /// When anything last happened.
    stirred: Moment,
    /// Why it has no turn yet.
    wait: Option<Wait>,
    turn: Option<Turn>,
    /// How often it has found that its neighbours were past its round.
    leaps: u32,
    bytes_moved: u64,
    asked_schema: Option<Moment>,
}

pub struct Member {
    pub card: Card,
    pub spec: MemberSpec,
    /// The round of its next turn, unless it has missed some.
    round: u64,
    /// Its last round had nobody else in it, and so did not move `round` on.
    alone: bool,
    /// The round that its trainer's own tensors are from.
    origin: u64,
    /// It has yet to take on a neighbour's tensors, and will try for this many rounds.
    adoptions: usize,
    ledger: Ledger,
    /// The last turn that was a round.
    last_counted: u64,
    contacts: BTreeMap<Token, Contact>,
    words_sent: u64,
    pulls: u64,
    /// See `Offer::version`.
    version: u64,
    basis: Option<Basis>,
    step: Option<Step>,
    last: Option<(Moment, StepStatus, Ending)>,
    /// The last round that it had: its number, when it ended, and how long it took.
    had: (u64, Option<(Moment, Duration)>),
    last_edges: Vec<EdgeStatus>,
    traffic: BTreeMap<Vertex, Traffic>,
    frozen: bool,
    not_finite_since: Option<Moment>,
    pub requested: bool,
}

impl MemberSpec {
    /// The name and the vertex that it had with an earlier life of the agent.
    pub(super) fn former(&self) -> Option<(&MemberName, Vertex)> {
        (self.resume.as_ref()).map(|resume| (&resume.memo.name, resume.memo.vertex))
    }
}

impl Member {
    pub fn new(seat: Seat, claim: u64, mut spec: MemberSpec) -> Result<Self, Rejection> {
        let (mut ledger, mut round) = (Ledger::default(), 0);
        if let Some(resume) = spec.resume.take() {
            (ledger, round) = (resume.memo.ledger, resume.round.min(LAST_ROUND));
            ledger.is_sound().then_some(()).ok_or(Rejection::Memo)?;
            ledger.close(resume.taken == ledger.turn);
        }
        Ok(Self {
            card: Card {
                seat,
                ranked: spec.rank.is_some(),
                claim,
                schema: spec.layout.fingerprint().with(&spec.method.to_string()),
                proven: round > 0,
                absence: None,
            },
            spec,
            round: round + 1,
            alone: false,
            origin: round,
            adoptions: 0,
            ledger,
            last_counted: 0,
            contacts: BTreeMap::new(),
            words_sent: 0,
            pulls: 0,
            version: 0,
            basis: None,
            step: None,
            last: None,
            had: (round, None),
            last_edges: Vec::new(),
            traffic: BTreeMap::new(),
            frozen: false,
            not_finite_since: None,
            requested: false,
        })
    }

    fn id(&self) -> MemberId {
        self.card.seat.id.clone()
    }

    fn turn(&self) -> Option<&Turn> {
        self.step.as_ref()?.turn.as_ref()
    }

    fn turn_mut(&mut self) -> Option<&mut Turn> {
        self.step.as_mut()?.turn.as_mut()
    }

    pub fn first_unbegun(&self) -> u64 {
        (self.turn()).map_or(self.round, |turn| self.round.max(turn.round + 1))
    }

    pub fn step_id(&self) -> Option<&StepId> {
        self.step.as_ref().map(|step| &step.id)
    }

    pub fn deadline(&self, config: &Config) -> Option<Moment> {
        let step = self.step.as_ref()?;
        let is_ready = step.turn.as_ref().is_some_and(Turn::is_ready);
        (!is_ready).then(|| step.deadline.unwrap_or(step.stirred + config.patience))
    }

    /// The slot and the round of a turn whose tensors it still has.
    pub fn source(&self, turn: u64) -> Option<(usize, u64)> {
        let is_unpacked = self
            .turn()
            .is_some_and(|t| t.number == turn && !t.is_open());
        let hold = self.ledger.hold(turn).filter(|_| !is_unpacked)?;
        Some((hold.slot, hold.round))
    }

    pub fn begin(&mut self, cx: &mut Cx, id: StepId, begin: Begin) {
        self.end(cx, begin.taken);
        (self.frozen, self.requested) = (false, false);
        if !self.card.proven {
            self.origin = begin.round.min(LAST_ROUND);
            self.round = self.round.max(self.origin + 1);
        }
        self.step = Some(Step {
            id,
            began: cx.now,
            deadline: begin.timeout.map(|timeout| cx.now + timeout),
            stirred: cx.now,
            wait: None,
            turn: None,
            leaps: 0,
            bytes_moved: 0,
            asked_schema: None,
        });
    }

    /// The trainer is done with its step. `taken` is as in [`Resume`].
    pub fn end(&mut self, cx: &mut Cx, taken: u64) {
        let ending = match self.turn().filter(|t| t.is_ready() && t.number == taken) {
            Some(turn) => Ending::Done {
                round: turn.round,
                with: turn.partners(),
            },
            None => Ending::Cancelled {
                text: "its trainer cancelled the step".to_owned(),
            },
        };
        self.finish(cx, ending);
    }

    /// Says whether it came in time.
    pub fn cancel(&mut self, cx: &mut Cx, by: &str) -> bool {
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

    /// Brings its card up to date, and says whether that has changed.
    pub fn review_card(&mut self, now: Moment) -> bool {
        let has_given_up = self.step.is_none()
            && (self.not_finite_since).is_some_and(|since| now - since >= RECOVERY);
        let absence = match (self.frozen, has_given_up) {
            (true, _) => Some(Absence::Frozen),
            (_, true) => Some(Absence::NotFinite),
            _ => None,
        };
        let now = (absence, self.had.0 > 0);
        let before = (self.card.absence, self.card.proven);
        (self.card.absence, self.card.proven) = now;
        before != now
    }

    /// Does all that can be done now.
    pub fn advance(&mut self, cx: &mut Cx) {
        self.review_contacts(cx);
        self.exchange(cx);
        self.prepare(cx);
        if let Some(step) = &self.step
            && self.deadline(cx.config).is_some_and(|due| cx.now >= due)
        {
            let waited = cx.now - step.began;
            let awaited = self.wait().map_or("its turn".to_owned(), |wait| wait.text);
            let name = &self.card.seat.name;
            let text = format!("{name} timed out after {waited}, waiting for {awaited}");
            self.finish(cx, Ending::TimedOut { text });
        }
        self.speak(cx);
    }

    fn finish(&mut self, cx: &mut Cx, ending: Ending) {
        let Some(status) = self.step_status(cx.now, cx.config) else {
            return;
        };
        let name = &self.card.seat.name;
        match &ending {
            Ending::Done { round, .. } | Ending::NotFinite { round, .. } => {
                self.had = (*round, Some((cx.now, status.elapsed)));
            }
            Ending::TimedOut { text } | Ending::Mismatch { text } => {
                cx.note(Level::Warning, "step_failed", text);
            }
            Ending::Cancelled { text } => {
                cx.note(Level::Info, "step_cancelled", format!("{name}: {text}"));
            }
        }
        let counts = matches!(ending, Ending::Done { .. } | Ending::NotFinite { .. });
        self.close_turn(cx, counts);
        let status = StepStatus {
            wait: None,
            ..status
        };
        (self.step, self.last) = (None, Some((cx.now, status, ending)));
        cx.out.push_back(Output::Cue(self.card.seat.id.clone()));
    }
}
