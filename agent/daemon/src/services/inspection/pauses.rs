//! Watches one member for pauses, and samples its stack during them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use zwerm_core::cluster::{Duration, Moment, sanitize, shorten};
use zwerm_core::inspection::{Frame, Origin, PastPause, Pause, StackWindow, Trainer, shared_depth};
use zwerm_local::procfs;

use super::python::PythonProcess;
use crate::node::clock;
use crate::services::framework::Activity;

/// A trainer pauses once it has been idle this long, and for twice its usual step.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// A pause that has lasted this long is sampled only every [`SLOW_INTERVAL`].
const LONG_PAUSE: Duration = Duration::from_secs(60);
const SLOW_INTERVAL: Duration = Duration::from_secs(5);
const MAX_PAST_PAUSES: usize = 6;
/// The memory and the usual step are announced anew only when they change by these shares.
const MEMORY_TOLERANCE: f64 = 0.05;
const STEP_TOLERANCE: f64 = 0.3;

pub struct PauseWatcher {
    status: Trainer,
    pause: Option<Samples>,
    /// Whether the member was in a round when `status.stack` was taken.
    was_sampled_in_round: bool,
}

/// The samples of one pause.
struct Samples {
    since: Moment,
    last_taken: Moment,
    by_pid: BTreeMap<i32, StackWindow>,
}

pub fn is_of(trainer: &Trainer, activity: &Activity) -> bool {
    (&trainer.run, &trainer.member, trainer.pid.cast_signed())
        == (&activity.run, &activity.member, activity.pid)
}

pub fn first_status(activity: &Activity) -> Trainer {
    Trainer {
        run: activity.run.clone(),
        member: activity.member.clone(),
        pid: activity.pid.cast_unsigned(),
        command: activity.command.clone(),
        memory: None,
        task: activity.task.clone(),
        usual_step: None,
        pause: None,
        past_pauses: Vec::new(),
        stack: Vec::new(),
    }
}

impl PauseWatcher {
    pub fn new(activity: &Activity) -> Self {
        Self {
            status: first_status(activity),
            pause: None,
            was_sampled_in_round: false,
        }
    }

    pub fn status(&self) -> &Trainer {
        &self.status
    }

    /// Brings the status up to date. `processes` are the member's, with its leader first.
    pub async fn check(
        &mut self,
        activity: &Activity,
        processes: &[Arc<PythonProcess>],
        is_run_paused: bool,
    ) {
        self.update_figures(activity);
        let now = clock::now();
        if let Some(ended) = self
            .pause
            .take_if(|pause| Some(pause.since) != activity.idle_since)
        {
            self.remember(&ended, now - ended.since, activity.pid);
        }
        let shortest = (activity.usual_step.unwrap_or_default() * 2.0).max(SHORTEST_PAUSE);
        self.status.pause = match activity.idle_since.filter(|since| now - *since >= shortest) {
            Some(since) => self.sample_pause(since, processes, activity.pid).await,
            None => None,
        };

        let is_in_round = activity.idle_since.is_none();
        if !is_run_paused || self.status.pause.is_some() {
            self.status.stack.clear();
        } else if (self.status.stack.is_empty() || (is_in_round && !self.was_sampled_in_round))
            && let Some(leader) = processes.first()
        {
            self.status.stack = cleaned(&leader.training_stack().await.unwrap_or_default());
            self.was_sampled_in_round = is_in_round;
        }
    }

    fn update_figures(&mut self, activity: &Activity) {
        let differs = |old: Option<f64>, new: f64, tolerance| {
            old.is_none_or(|old| (new - old).abs() > old * tolerance)
        };
        let status = &mut self.status;
        if let Some(bytes) = procfs::resident_bytes(activity.pid)
            && differs(
                status.memory.map(|old| old as f64),
                bytes as f64,
                MEMORY_TOLERANCE,
            )
        {
            status.memory = Some(bytes);
        }
        if let Some(step) = activity.usual_step
            && differs(
                status.usual_step.map(f64::from),
                step.into(),
                STEP_TOLERANCE,
            )
        {
            status.usual_step = Some(step);
        }
    }

    /// Returns the pause, or `None` if the trainer turns out to be waiting for its agent.
    async fn sample_pause(
        &mut self,
        since: Moment,
        processes: &[Arc<PythonProcess>],
        leader: i32,
    ) -> Option<Pause> {
        let now = clock::now();
        let samples = self.pause.get_or_insert_with(|| Samples {
            since,
            last_taken: since,
            by_pid: BTreeMap::new(),
        });
        if now - since < LONG_PAUSE || now - samples.last_taken >= SLOW_INTERVAL {
            samples.last_taken = now;
            let stacks = join_all(processes.iter().map(|it| it.training_stack())).await;
            for (process, stack) in processes.iter().zip(stacks) {
                if let Some(frames) = stack {
                    samples.by_pid.entry(process.pid).or_default().push(frames);
                }
            }
        }
        if samples
            .by_pid
            .get(&leader)
            .is_some_and(|window| awaits_agent(window.latest()))
        {
            self.pause = None;
            return None;
        }
        let odd = samples
            .odd_one_out(leader)
            .filter(|(_, window)| window.is_full());
        Some(Pause {
            since: since - Moment::START,
            pid: odd.map_or(leader, |(pid, _)| pid).cast_unsigned(),
            frames: odd.map_or(Vec::new(), |(_, window)| cleaned(window.common_frames())),
            is_still: odd.is_some_and(|(_, window)| window.is_still()),
        })
    }

    /// Keeps the latest pause and the longest ones. One that another covers adds nothing.
    fn remember(&mut self, ended: &Samples, length: Duration, leader: i32) {
        let Some((_, window)) = ended.odd_one_out(leader) else {
            return;
        };
        let mut visited = cleaned(window.visited());
        for frame in &mut visited {
            frame.file = frame.file_name().to_owned();
        }
        let covers = |a: &PastPause, b: &PastPause| {
            let is_visited =
                |frame: &Frame| a.visited.iter().any(|own| own.is_same_function(frame));
            a.length >= b.length && b.visited.iter().all(is_visited)
        };
        let new = PastPause { length, visited };
        let past_pauses = &mut self.status.past_pauses;
        if !past_pauses.iter().any(|past| covers(past, &new)) {
            past_pauses.retain(|past| !covers(&new, past));
            past_pauses.sort_by_key(|past| std::cmp::Reverse(past.length));
            past_pauses.truncate(MAX_PAST_PAUSES - 1);
            past_pauses.push(new);
        }
    }
}

impl Samples {
    /// The rank that the others most likely wait for: one that is not in a collective, and then the
    /// one whose stack the fewest share.
    fn odd_one_out(&self, leader: i32) -> Option<(i32, &StackWindow)> {
        let rank = |(pid, window): &(i32, &StackWindow)| {
            let frames = window.common_frames();
            let is_alike = |other: &&StackWindow| {
                let theirs = other.common_frames();
                theirs.len() == frames.len() && shared_depth(theirs, frames) == frames.len()
            };
            let alike = self.by_pid.values().filter(is_alike).count();
            (is_in_collective(frames), alike, *pid != leader)
        };
        self.by_pid
            .iter()
            .map(|(pid, window)| (*pid, window))
            .min_by_key(rank)
    }
}

/// DDP and FSDP wait for the other ranks within the backward pass.
fn is_in_collective(frames: &[Frame]) -> bool {
    let waits = [
        "/torch/distributed/",
        "/torch/autograd/",
        "/torch/nn/parallel/",
    ];
    frames
        .last()
        .is_some_and(|frame| waits.iter().any(|folder| frame.file.contains(folder)))
}

fn awaits_agent(frames: &[Frame]) -> bool {
    let caller = frames
        .iter()
        .rfind(|frame| frame.origin() != Origin::Library);
    caller.is_some_and(|frame| frame.file.ends_with("/zwerm/_connection.py"))
}

/// The frames as they are announced.
fn cleaned(frames: &[Frame]) -> Vec<Frame> {
    let clean = |frame: &Frame| Frame {
        function: shorten(&sanitize(&frame.function), 100),
        file: sanitize(&frame.file),
        line: frame.line,
    };
    frames.iter().map(clean).collect()
}
