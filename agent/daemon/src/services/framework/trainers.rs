//! What the agent knows of its members' processes: which task started each, when it last did
//! something, and what it raised. The [`RoundLog`](super::RoundLog) keeps it up to date.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use parking_lot::Mutex;
use zwerm_core::cluster::{
    Duration, MemberName, Moment, RunName, TaskName, push_bounded, sanitize, shorten,
};
use zwerm_local::procfs;
use zwerm_proto::task::Environment;

use crate::node::clock;
use crate::node::supervisor::keeper::TASK_VARIABLE;

/// Identifies a member by run and name. Unlike its id, these survive a restart of its trainer.
pub type Member<'a> = (&'a RunName, &'a MemberName);

/// How many of a trainer's latest steps its usual step is taken from.
const TIMED_STEPS: usize = 31;
pub const MAX_COMMAND_CHARS: usize = 200;
pub const MAX_EXCEPTION_CHARS: usize = 500;
/// An exception that is older than this did not end its task: the script has caught it.
const EXCEPTION_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Trainers {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    trainers: BTreeMap<(RunName, MemberName), TrainerState>,
    tasks: BTreeMap<TaskName, TaskState>,
}

struct TrainerState {
    pid: i32,
    command: String,
    task: Option<TaskName>,
    /// When it last asked the agent something, or `None` while it is in a round.
    idle_since: Option<Moment>,
    step_began: Moment,
    /// It reports its optimizer's steps. Any other trainer's step lasts from one round to the next.
    reports_steps: bool,
    step_times: VecDeque<Duration>,
    exception: Option<String>,
    /// Its task is being stopped. The task may be gone before its connection is seen to close.
    is_being_stopped: bool,
}

#[derive(Default)]
struct TaskState {
    environment: Environment,
    is_being_stopped: bool,
    /// The last round that a member of its present process has committed, or 0 if one has joined.
    round: Option<u64>,
    exception: Option<(Moment, String)>,
    /// Its members whose trainers have vanished.
    lost: BTreeSet<(RunName, MemberName)>,
}

/// One trainer, as of now.
pub struct Activity {
    pub run: RunName,
    pub member: MemberName,
    pub pid: i32,
    pub command: String,
    pub task: Option<TaskName>,
    pub usual_step: Option<Duration>,
    pub idle_since: Option<Moment>,
}

/// How a member's trainer has left.
#[derive(Default)]
pub struct Leaving {
    /// Its task is being stopped, so it has not vanished.
    pub is_expected: bool,
    pub exception: Option<String>,
    pub task: Option<TaskName>,
}

fn key((run, member): Member) -> (RunName, MemberName) {
    (run.clone(), member.clone())
}

/// The task of that process. Ancestors count, since a process may overwrite its environment.
fn task_of(pid: i32) -> Option<TaskName> {
    let mut lineage = std::iter::successors(Some(pid), |pid| procfs::parent(*pid));
    lineage
        .find_map(|pid| procfs::variable(pid, TASK_VARIABLE))?
        .parse()
        .ok()
}

impl Trainers {
    pub(super) fn attached(&self, member: Member, pid: i32) {
        let task = task_of(pid);
        let words = procfs::command_line(pid);
        let state = &mut *self.state.lock();
        let task = task.filter(|name| state.tasks.contains_key(name));
        let mut is_being_stopped = false;
        if let Some(task) = task.as_ref().and_then(|name| state.tasks.get_mut(name)) {
            is_being_stopped = task.is_being_stopped;
            task.round.get_or_insert(0);
            task.lost.remove(&key(member));
        }
        let command = state.environment(task.as_ref()).mask_words(&words);
        let now = clock::now();
        let trainer = TrainerState {
            pid,
            command: shorten(&sanitize(&command), MAX_COMMAND_CHARS),
            task,
            idle_since: Some(now),
            step_began: now,
            reports_steps: false,
            step_times: VecDeque::new(),
            exception: None,
            is_being_stopped,
        };
        state.trainers.insert(key(member), trainer);
    }

    /// The trainer has asked the agent something, so it is not hung.
    pub fn heard(&self, member: Member) {
        self.change(member, |trainer| {
            trainer.idle_since = trainer.idle_since.map(|_| clock::now());
        });
    }

    /// The trainer has reported a step of its optimizer.
    pub fn stepped(&self, member: Member) {
        self.change(member, |trainer| {
            trainer.reports_steps = true;
            trainer.end_step();
        });
        self.heard(member);
    }

    pub(super) fn entered_round(&self, member: Member) {
        self.change(member, |trainer| {
            if trainer.idle_since.take().is_some() && !trainer.reports_steps {
                trainer.end_step();
            }
        });
    }

    pub(super) fn left_round(&self, member: Member, committed: Option<u64>) {
        let State { trainers, tasks } = &mut *self.state.lock();
        let Some(trainer) = trainers.get_mut(&key(member)) else {
            return;
        };
        trainer.step_began = clock::now();
        trainer.idle_since = Some(trainer.step_began);
        if let Some(task) = trainer.task.as_ref().and_then(|name| tasks.get_mut(name)) {
            task.round = task.round.max(committed);
        }
    }

    /// The trainer with that pid, or one of its ranks, is ending with an exception. Only the first
    /// is kept, since the other ranks fail because of it.
    pub fn raised(&self, pid: i32, exception: &str) {
        let state = &mut *self.state.lock();
        let own = state.trainers.values().find(|trainer| trainer.pid == pid);
        let task = own.and_then(|trainer| trainer.task.clone());
        let masked = state.environment(task.as_ref()).mask(exception);
        let text = shorten(&sanitize(&masked), MAX_EXCEPTION_CHARS);
        for trainer in state
            .trainers
            .values_mut()
            .filter(|trainer| trainer.pid == pid)
        {
            trainer.exception.get_or_insert_with(|| text.clone());
        }
        if let Some(task) = task.and_then(|name| state.tasks.get_mut(&name))
            && task.recent_exception().is_none()
        {
            task.exception = Some((clock::now(), text));
        }
    }

    pub(super) fn detached(&self, member: Member, has_vanished: bool) -> Leaving {
        let State { trainers, tasks } = &mut *self.state.lock();
        let Some(trainer) = trainers.remove(&key(member)) else {
            return Leaving::default();
        };
        let task = trainer.task.as_ref().and_then(|name| tasks.get_mut(name));
        let is_expected = trainer.is_being_stopped;
        if let Some(task) = task.filter(|_| has_vanished && !is_expected) {
            task.lost.insert(key(member));
        }
        Leaving {
            is_expected,
            exception: trainer.exception,
            task: trainer.task,
        }
    }

    pub fn activities(&self) -> Vec<Activity> {
        let activity = |((run, member), trainer): (&(RunName, MemberName), &TrainerState)| {
            let mut times = Vec::from_iter(trainer.step_times.iter().copied());
            times.sort_unstable();
            Activity {
                run: run.clone(),
                member: member.clone(),
                pid: trainer.pid,
                command: trainer.command.clone(),
                task: trainer.task.clone(),
                usual_step: times.get(times.len() / 2).copied(),
                idle_since: trainer.idle_since,
            }
        };
        self.state.lock().trainers.iter().map(activity).collect()
    }

    /// Those words of a process of `task` as a shell line, without the task's secrets.
    pub fn shown_command(&self, task: Option<&TaskName>, words: &[String]) -> String {
        self.state.lock().environment(task).mask_words(words)
    }

    /// A process of that task is about to start, or has outlived an earlier agent.
    pub fn task_begins(&self, name: &TaskName, environment: &Environment) {
        let tasks = &mut self.state.lock().tasks;
        let task = TaskState {
            environment: environment.clone(),
            lost: tasks.remove(name).unwrap_or_default().lost,
            ..TaskState::default()
        };
        tasks.insert(name.clone(), task);
    }

    pub fn task_is_being_stopped(&self, name: &TaskName) {
        let State { trainers, tasks } = &mut *self.state.lock();
        if let Some(task) = tasks.get_mut(name) {
            task.is_being_stopped = true;
        }
        for trainer in trainers.values_mut() {
            trainer.is_being_stopped |= trainer.task.as_ref() == Some(name);
        }
    }

    pub fn task_has_members(&self, name: &TaskName) -> bool {
        let trainers = &self.state.lock().trainers;
        trainers
            .values()
            .any(|trainer| trainer.task.as_ref() == Some(name))
    }

    /// The last round of the task's present process if it joined a run, and what it raised.
    pub fn task_outcome(&self, name: &TaskName) -> (Option<u64>, Option<String>) {
        let tasks = &self.state.lock().tasks;
        let task = tasks.get(name);
        (
            task.and_then(|task| task.round),
            task.and_then(TaskState::recent_exception),
        )
    }

    /// Forgets a task that has no process, and returns the members that it has lost.
    pub(super) fn forget_task(&self, name: &TaskName) -> BTreeSet<(RunName, MemberName)> {
        self.state
            .lock()
            .tasks
            .remove(name)
            .unwrap_or_default()
            .lost
    }

    fn change(&self, member: Member, change: impl FnOnce(&mut TrainerState)) {
        if let Some(trainer) = self.state.lock().trainers.get_mut(&key(member)) {
            change(trainer);
        }
    }
}

impl State {
    fn environment(&self, task: Option<&TaskName>) -> Environment {
        let task = task.and_then(|name| self.tasks.get(name));
        task.map(|task| task.environment.clone())
            .unwrap_or_default()
    }
}

impl TrainerState {
    fn end_step(&mut self) {
        let now = clock::now();
        push_bounded(&mut self.step_times, now - self.step_began, TIMED_STEPS);
        self.step_began = now;
    }
}

impl TaskState {
    fn recent_exception(&self) -> Option<String> {
        let (at, text) = self.exception.as_ref()?;
        (clock::now() - *at < EXCEPTION_LIFETIME).then(|| text.clone())
    }
}
