//! This node's loss curves: those that are announced, and those of the past, which are kept on disk.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, Moment, RunName, push_within};
use zwerm_core::training::{Curve, Recorder};
use zwerm_proto::Failure;

use crate::node::clock;
use crate::node::state::{StateDir, StateFile};

/// The most curves that are announced. The one that has been still for longest makes room.
const MAX_LIVE: usize = 16;
/// One is announced for this long after its node's part in the run.
const LIFE: Duration = Duration::from_secs(3_600);
/// Beyond this many of the past, the oldest is forgotten. A run has one for each life of the agent.
const MAX_PAST: usize = 64;
const SAVE_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
struct Saved {
    /// Of its run, or 0.
    history: u64,
    /// When `curve` was taken, by this node's clock.
    unix_ms: i64,
    curve: Curve,
}

#[derive(Default, Serialize, Deserialize)]
struct File {
    curves: VecDeque<Saved>,
}

struct Live {
    recorder: Recorder,
    history: u64,
}

impl Live {
    fn saved(&self, run: &RunName) -> Saved {
        Saved {
            history: self.history,
            unix_ms: jiff::Timestamp::now().as_millisecond(),
            curve: self.recorder.whole_curve(clock::now(), run.clone()),
        }
    }
}

#[derive(Default)]
struct Inner {
    live: BTreeMap<RunName, Live>,
    past: VecDeque<Saved>,
    is_unsaved: bool,
    saved_at: Moment,
    next_announcement: Moment,
}

impl Inner {
    fn retire(&mut self, is_over: impl Fn(&RunName, &Live) -> bool) {
        for (run, live) in self.live.extract_if(.., |run, live| is_over(run, live)) {
            push_within(&mut self.past, live.saved(&run), MAX_PAST);
        }
    }

    fn all(&self) -> VecDeque<Saved> {
        let live = self.live.iter().map(|(run, live)| live.saved(run));
        self.past.iter().cloned().chain(live).collect()
    }
}

pub struct Curves {
    file: Arc<StateFile>,
    inner: Mutex<Inner>,
}

impl Curves {
    pub fn load(state: &Arc<StateDir>) -> Result<Arc<Self>> {
        let file = StateFile::new(state, "curves.json", "the loss curves of earlier runs");
        let mut past = file.load::<File>()?.curves;
        past.drain(..past.len().saturating_sub(MAX_PAST));
        let curves = Arc::new(Self {
            file: file.clone(),
            inner: Mutex::new(Inner {
                past,
                ..Inner::default()
            }),
        });
        let own = curves.clone();
        tokio::spawn(file.keep_saved(move || own.save()));
        Ok(curves)
    }

    pub fn record(&self, run: &RunName, seconds: Duration, samples: f64, loss: Option<f64>) {
        let (now, inner) = (clock::now(), &mut *self.inner.lock());
        inner.is_unsaved = true;
        if let Some(live) = inner.live.get_mut(run) {
            return live.recorder.record(now, seconds, samples, loss);
        }
        if inner.live.len() >= MAX_LIVE {
            let stillest = inner.live.values().map(|live| live.recorder.last).min();
            inner.retire(|_, live| Some(live.recorder.last) == stillest);
        }
        let recorder = Recorder::new(now);
        inner.live.insert(
            run.clone(),
            Live {
                recorder,
                history: 0,
            },
        );
    }

    /// Another history under the same name has a curve of its own.
    pub fn set_history(&self, run: &RunName, history: u64) {
        let inner = &mut *self.inner.lock();
        inner.retire(|own, live| own == run && ![0, history].contains(&live.history));
        if let Some(live) = inner.live.get_mut(run) {
            live.history = history;
        }
    }

    /// The curves to announce, unless that was done less than `interval` ago. `is_attached` says
    /// whether a run has a member here.
    pub fn live_if_due(
        &self,
        interval: Duration,
        is_attached: impl Fn(&RunName) -> bool,
    ) -> Option<Vec<Curve>> {
        let (now, inner) = (clock::now(), &mut *self.inner.lock());
        if now < inner.next_announcement {
            return None;
        }
        inner.next_announcement = now + interval;
        inner.retire(|run, live| now - live.recorder.last >= LIFE && !is_attached(run));
        if inner.is_unsaved && now - inner.saved_at >= SAVE_EVERY {
            self.file.save_soon();
        }
        let live = inner.live.iter();
        Some(
            live.map(|(run, live)| live.recorder.curve(now, run.clone()))
                .collect(),
        )
    }

    /// Past and present, each with its history.
    pub fn all(&self) -> Vec<(u64, Curve)> {
        let (all, now) = (
            self.inner.lock().all(),
            jiff::Timestamp::now().as_millisecond(),
        );
        let aged = |mut saved: Saved| {
            let since = now.saturating_sub(saved.unix_ms).max(0);
            saved.curve.ended_ago =
                saved.curve.ended_ago + Duration::from_millis(since.unsigned_abs());
            (saved.history, saved.curve)
        };
        all.into_iter().map(aged).collect()
    }

    pub fn forget(&self, run: &RunName) -> Result<(), Failure> {
        {
            let inner = &mut *self.inner.lock();
            inner.live.remove(run);
            inner.past.retain(|saved| saved.curve.run != *run);
        }
        self.save()
    }

    /// Blocks.
    pub fn save(&self) -> Result<(), Failure> {
        self.file.save(|| {
            let inner = &mut *self.inner.lock();
            (inner.is_unsaved, inner.saved_at) = (false, clock::now());
            File {
                curves: inner.all(),
            }
        })
    }

    pub fn save_soon(&self) {
        self.file.save_soon();
    }
}
