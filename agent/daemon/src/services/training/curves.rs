//! This node's loss curves: the live ones, which are announced, and past ones, which are kept on
//! disk.
//!
//! Start at [`Curves::record`]. The service calls [`Curves::tick`] whenever it announces.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, Moment, RunName, push_bounded};
use zwerm_core::training::{Curve, Recorder};
use zwerm_proto::Failure;

use crate::node::clock;
use crate::node::state::{StateDir, StateFile};

/// The most curves that are announced. Beyond it, the least recently updated becomes a past curve.
const MAX_LIVE: usize = 16;
/// A curve is announced for this long after its node's last step in the run.
const LIVE_PERIOD: Duration = Duration::from_secs(3_600);
/// Beyond this many past curves, the oldest is dropped. A run has one for each start of the agent.
const MAX_PAST: usize = 64;
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// Stands in for a run's history id until a member has declared it.
const UNKNOWN_HISTORY: u64 = 0;

/// A curve as it is kept on disk.
#[derive(Clone, Serialize, Deserialize)]
struct Saved {
    /// The id of the run's history, which tells apart runs that had the same name.
    history: u64,
    /// When `curve` was taken, by this node's clock.
    unix_ms: i64,
    curve: Curve,
}

/// The contents of `curves.json`.
#[derive(Default, Serialize, Deserialize)]
struct File {
    curves: VecDeque<Saved>,
}

/// A curve that is still being recorded.
struct Live {
    recorder: Recorder,
    history: u64,
}

impl Live {
    fn to_saved(&self, run: &RunName) -> Saved {
        Saved {
            history: self.history,
            unix_ms: jiff::Timestamp::now().as_millisecond(),
            curve: self.recorder.whole_curve(clock::now(), run.clone()),
        }
    }
}

#[derive(Default)]
struct State {
    live: BTreeMap<RunName, Live>,
    past: VecDeque<Saved>,
    is_unsaved: bool,
    saved_at: Moment,
    next_announcement: Moment,
}

impl State {
    /// Moves the live curves for which `is_over` holds to the past.
    fn retire(&mut self, is_over: impl Fn(&RunName, &Live) -> bool) {
        for (run, live) in self.live.extract_if(.., |run, live| is_over(run, live)) {
            push_bounded(&mut self.past, live.to_saved(&run), MAX_PAST);
        }
    }

    fn past_and_live(&self) -> VecDeque<Saved> {
        let live = self.live.iter().map(|(run, live)| live.to_saved(run));
        self.past.iter().cloned().chain(live).collect()
    }
}

pub struct Curves {
    file: Arc<StateFile>,
    state: Mutex<State>,
}

impl Curves {
    pub fn load(state_dir: &Arc<StateDir>) -> Result<Arc<Self>> {
        let lost_if_damaged = "the loss curves of earlier runs";
        let file = StateFile::new(state_dir, "curves.json", lost_if_damaged);
        let mut past = file.load::<File>()?.curves;
        past.drain(..past.len().saturating_sub(MAX_PAST));
        let curves = Arc::new(Self {
            file: file.clone(),
            state: Mutex::new(State {
                past,
                ..State::default()
            }),
        });
        let saver = curves.clone();
        tokio::spawn(file.keep_saved(move || saver.save()));
        Ok(curves)
    }

    /// Records that a member of the run has computed `samples` in `compute_time`. If the run has no
    /// live curve, this only starts one, and `samples` and `loss` are not counted.
    pub fn record(&self, run: &RunName, compute_time: Duration, samples: f64, loss: Option<f64>) {
        let now = clock::now();
        let state = &mut *self.state.lock();
        state.is_unsaved = true;
        if let Some(live) = state.live.get_mut(run) {
            return live.recorder.record(now, compute_time, samples, loss);
        }
        if state.live.len() >= MAX_LIVE {
            let oldest_update = state.live.values().map(|live| live.recorder.last).min();
            state.retire(|_, live| Some(live.recorder.last) == oldest_update);
        }
        let recorder = Recorder::new(now);
        state.live.insert(
            run.clone(),
            Live {
                recorder,
                history: UNKNOWN_HISTORY,
            },
        );
    }

    /// Notes the run's history id. If that has changed, it is a new run under an old name, and gets
    /// a curve of its own.
    pub fn set_history(&self, run: &RunName, history: u64) {
        let state = &mut *self.state.lock();
        state.retire(|name, live| {
            name == run && live.history != UNKNOWN_HISTORY && live.history != history
        });
        if let Some(live) = state.live.get_mut(run) {
            live.history = history;
        }
    }

    /// Returns the curves to announce, or `None` if that was done less than `interval` ago.
    ///
    /// When they are due, it also moves idle curves to the past, and starts a save if one is due.
    /// `is_attached` says whether a run has a member here, which keeps its curve live.
    pub fn tick(
        &self,
        interval: Duration,
        is_attached: impl Fn(&RunName) -> bool,
    ) -> Option<Vec<Curve>> {
        let now = clock::now();
        let state = &mut *self.state.lock();
        if now < state.next_announcement {
            return None;
        }
        state.next_announcement = now + interval;
        state.retire(|run, live| now - live.recorder.last >= LIVE_PERIOD && !is_attached(run));
        if state.is_unsaved && now - state.saved_at >= SAVE_INTERVAL {
            self.file.save_soon();
        }
        let live = state.live.iter();
        Some(
            live.map(|(run, live)| live.recorder.curve(now, run.clone()))
                .collect(),
        )
    }

    /// Every curve, past and live, with its run's history id.
    pub fn all(&self) -> Vec<(u64, Curve)> {
        let all = self.state.lock().past_and_live();
        let now_unix_ms = jiff::Timestamp::now().as_millisecond();
        // A saved `ended_ago` is as of when the curve was taken, so the time since then is added.
        let aged = |mut saved: Saved| {
            let age_ms = now_unix_ms.saturating_sub(saved.unix_ms).max(0);
            saved.curve.ended_ago =
                saved.curve.ended_ago + Duration::from_millis(age_ms.unsigned_abs());
            (saved.history, saved.curve)
        };
        all.into_iter().map(aged).collect()
    }

    pub fn forget(&self, run: &RunName) -> Result<(), Failure> {
        {
            let state = &mut *self.state.lock();
            state.live.remove(run);
            state.past.retain(|saved| saved.curve.run != *run);
        }
        self.save()
    }

    /// Blocks until the curves are on disk.
    pub fn save(&self) -> Result<(), Failure> {
        self.file.save(|| {
            let state = &mut *self.state.lock();
            state.is_unsaved = false;
            state.saved_at = clock::now();
            File {
                curves: state.past_and_live(),
            }
        })
    }

    pub fn save_soon(&self) {
        self.file.save_soon();
    }
}
