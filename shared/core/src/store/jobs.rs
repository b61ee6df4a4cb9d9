//! Tells where one job that uses a store ends, so that its keys do not reach the next.
//!
//! A PyTorch job ends when its last client disconnects, and the next one starts with none of its
//! keys. CuPy connects for each request, so its job cannot be told from one that only pauses. Its
//! keys are marked as leftovers after an idle time, and stay visible to CuPy.
//!
//! A *job* here is one run of the store's client programs, and not a job that agents run. Start at
//! [`Store::join_job`] and [`Store::end_job`].

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::messages::ClientId;
use super::table::Era;
use super::{Protocol, Store};
use crate::cluster::Duration;

/// A job that has no connection, but may still come back, counts as ended after this long.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

/// The state that separates one job from the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Jobs {
    /// See [`super::Input::SeparateJobs`].
    are_separated: bool,
    /// The processes on the home's node whose connections ended with its agent.
    cut_off: BTreeSet<u32>,
}

impl Jobs {
    pub fn separated() -> Self {
        Self {
            are_separated: true,
            cut_off: BTreeSet::new(),
        }
    }

    /// Turns the separation of jobs on, and returns whether it was off.
    pub fn separate(&mut self) -> bool {
        !std::mem::replace(&mut self.are_separated, true)
    }
}

impl Store {
    /// The pids of the job's processes that a restart cut off, if the job has no connection left.
    pub fn cut_off_processes(&self) -> impl Iterator<Item = u32> {
        let pids = self.jobs.cut_off.iter().copied();
        pids.filter(|_| self.clients.is_empty() && self.empty_since.is_some())
    }

    /// Prepares for a new client. A PyTorch client hides the keys that earlier jobs left.
    pub(super) fn join_job(&mut self, protocol: Protocol) {
        if self.empty_since.take().is_none() && self.clients.is_empty() {
            self.leftover_used = None;
        }
        self.jobs.cut_off.clear();
        if self.jobs.are_separated && protocol == Protocol::Pytorch && self.table.leftovers > 0 {
            self.table.archive_leftovers();
        }
    }

    /// Removes a client whose connection ended with its agent. Its process may live, and connect
    /// again.
    pub(super) fn cut_off(&mut self, now: Duration, client: &ClientId) {
        if !self.jobs.are_separated {
            return self.close(now, client);
        }
        let removed = self.remove_client(client);
        if client.0 == self.spec.home {
            (self.jobs.cut_off).extend(removed.and_then(|own| own.process.pid));
        }
        if self.clients.is_empty() {
            self.empty_since = Some(now);
        }
    }

    /// Ends a job that has had no connection for too long, and returns whether it did.
    pub(super) fn end_job_if_idle(&mut self, now: Duration) -> bool {
        let has_ended = self.empty_since.is_some_and(|at| now - at > IDLE_LIMIT);
        if has_ended {
            self.end_job();
        }
        has_ended
    }

    /// Ends the present job, whose keys become leftovers.
    pub(super) fn end_job(&mut self) {
        self.table.end_era();
        self.empty_since = None;
        self.jobs.cut_off.clear();
    }

    /// The era of a key that the operator sets. During a job the key is that job's, and between
    /// jobs it is permanent.
    pub(super) fn era_of_operators_key(&self) -> Option<Era> {
        (self.jobs.are_separated && !self.clients.is_empty()).then_some(self.table.era)
    }
}
