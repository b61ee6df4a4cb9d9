//! Schedules the steps and matchmakers. An input wakes only the tasks that it concerns, so its cost
//! does not grow with the number of tasks.

use std::collections::{BTreeMap, BTreeSet};

use crate::averaging::Timer;
use crate::cluster::Moment;

/// The tasks that are ready to run, and the deadlines of the others.
pub(super) struct Scheduler<Task> {
    woken: BTreeSet<Task>,
    deadlines: BTreeMap<Task, (Moment, Timer)>,
    /// The same deadlines, the earliest first.
    queue: BTreeSet<((Moment, Timer), Task)>,
}

impl<Task: Ord + Clone> Scheduler<Task> {
    pub fn new() -> Self {
        Self {
            woken: BTreeSet::new(),
            deadlines: BTreeMap::new(),
            queue: BTreeSet::new(),
        }
    }

    /// Makes the task due at once, whatever its deadline.
    pub fn wake(&mut self, task: Task) {
        self.woken.insert(task);
    }

    pub fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    /// The tasks that were woken, or whose deadline has come. Each must be scheduled again.
    pub fn take_due(&mut self, now: Moment) -> BTreeSet<Task> {
        let mut due = std::mem::take(&mut self.woken);
        let overdue = self.queue.iter().take_while(|((at, _), _)| *at <= now);
        due.extend(overdue.map(|(_, task)| task.clone()));
        due
    }

    /// Replaces the task's deadline.
    pub fn schedule(&mut self, task: Task, deadline: Option<(Moment, Timer)>) {
        let before = match deadline {
            Some(deadline) => self.deadlines.insert(task.clone(), deadline),
            None => self.deadlines.remove(&task),
        };
        if before != deadline {
            if let Some(before) = before {
                self.queue.remove(&(before, task.clone()));
            }
            self.queue.extend(deadline.map(|deadline| (deadline, task)));
        }
    }

    pub fn next_deadline(&self) -> Option<(Moment, Timer)> {
        self.queue.first().map(|(deadline, _)| *deadline)
    }
}
