//! How dialling each target has gone, with an exponential backoff between failed attempts.
//!
//! The dialer calls `take_due`, and reports each result with `succeeded` or `failed`.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::Notify;
use zwerm_core::cluster::{Duration, Moment, NodeName};

use crate::node::clock;

const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// An address from the invitation or the settings. It is dialled until it is known which node is there.
    Seed(String),
    /// A node, at its addresses.
    Node(NodeName),
    /// A node, through its relays.
    Relayed(NodeName),
}

#[derive(Default)]
struct Attempts {
    /// Consecutive failures, which set the backoff.
    failures: u32,
    not_before: Moment,
    is_under_way: bool,
    /// Why the last attempt failed.
    cause: Option<String>,
    /// The last attempt reached an agent, which refused this one.
    was_refused: bool,
}

#[derive(Default)]
struct State {
    /// The seeds that have not been reached yet.
    seeds: Vec<String>,
    /// One of the seeds turned out to be this agent itself.
    is_seed: bool,
    by_target: BTreeMap<Target, Attempts>,
}

pub struct DialAttempts {
    state: Mutex<State>,
    /// Makes the dialer check its targets again without waiting for a backoff.
    pub wake_dialer: Notify,
}

impl DialAttempts {
    pub fn new(seeds: &[String]) -> Self {
        let state = State {
            seeds: seeds.to_vec(),
            ..State::default()
        };
        Self {
            state: Mutex::new(state),
            wake_dialer: Notify::new(),
        }
    }

    /// Returns the targets that are due, among `wanted` and the seeds, and marks them as under way.
    /// Also returns the time until the next target is due.
    pub fn take_due(&self, wanted: Vec<Target>) -> (Vec<Target>, Duration) {
        let now = clock::now();
        let state = &mut *self.state.lock();
        let seeds = state.seeds.iter().cloned().map(Target::Seed);
        let mut due = Vec::new();
        let mut until_next = MAX_BACKOFF;
        for target in wanted.into_iter().chain(seeds) {
            let attempts = state.by_target.entry(target.clone()).or_default();
            if attempts.is_under_way {
                continue;
            }
            if attempts.not_before > now {
                until_next = until_next.min(attempts.not_before - now);
            } else {
                attempts.is_under_way = true;
                due.push(target);
            }
        }
        (due, until_next)
    }

    /// Resets the target's backoff. A seed that has been reached is not dialled again.
    pub fn succeeded(&self, target: &Target) {
        // The pause lets the new connection be registered before the node is found absent again.
        let attempts = Attempts {
            not_before: clock::now() + MIN_BACKOFF,
            ..Attempts::default()
        };
        let state = &mut *self.state.lock();
        state.by_target.insert(target.clone(), attempts);
        state
            .seeds
            .retain(|seed| Target::Seed(seed.clone()) != *target);
    }

    /// Puts off the next attempt by `pause`, or with `None` by the backoff.
    pub fn failed(&self, target: &Target, pause: Option<Duration>) {
        let mut state = self.state.lock();
        let attempts = state.by_target.entry(target.clone()).or_default();
        let backoff = (MIN_BACKOFF * f64::from(1 << attempts.failures.min(8))).min(MAX_BACKOFF);
        attempts.not_before = clock::now() + pause.unwrap_or(backoff);
        attempts.failures = attempts.failures.saturating_add(1);
        attempts.is_under_way = false;
    }

    /// Records why an attempt failed. Returns whether that differs from the last cause.
    pub fn set_cause(&self, target: &Target, cause: &str, was_refused: bool) -> bool {
        let mut state = self.state.lock();
        let attempts = state.by_target.entry(target.clone()).or_default();
        attempts.was_refused = was_refused;
        attempts.cause.replace(cause.to_owned()).as_deref() != Some(cause)
    }

    /// Why the node could not be dialled, if that was tried.
    pub fn cause(&self, node: &NodeName) -> Option<String> {
        let state = self.state.lock();
        state
            .by_target
            .get(&Target::Node(node.clone()))?
            .cause
            .clone()
    }

    /// Resets the node's backoff, and wakes the dialer.
    pub fn retry_now(&self, node: &NodeName) {
        let mut state = self.state.lock();
        for target in [Target::Node(node.clone()), Target::Relayed(node.clone())] {
            if let Some(attempts) = state.by_target.get_mut(&target) {
                attempts.failures = 0;
                attempts.not_before = Moment::START;
            }
        }
        self.wake_dialer.notify_one();
    }

    pub fn mark_self_as_seed(&self) {
        self.state.lock().is_seed = true;
    }

    /// Whether all of `nodes`, and with `with_seeds` all seeds, were dialled and not reached.
    pub fn all_unreachable(&self, nodes: Vec<NodeName>, with_seeds: bool) -> bool {
        let state = self.state.lock();
        let is_unreachable = |target| {
            let attempts = state.by_target.get(&target);
            attempts.is_some_and(|attempts| attempts.cause.is_some() && !attempts.was_refused)
        };
        let mut seeds = state.seeds.iter().cloned().map(Target::Seed);
        let may_reach_seed = with_seeds && !seeds.all(is_unreachable);
        !may_reach_seed && nodes.into_iter().map(Target::Node).all(is_unreachable)
    }

    /// Whether every address that this agent was given has refused it.
    pub fn all_seeds_refused(&self) -> bool {
        let state = self.state.lock();
        let has_refused = |seed: &String| {
            let attempts = state.by_target.get(&Target::Seed(seed.clone()));
            attempts.is_some_and(|attempts| attempts.was_refused)
        };
        !state.is_seed && state.seeds.iter().all(has_refused)
    }

    pub fn forget(&self, node: &NodeName) {
        let by_target = &mut self.state.lock().by_target;
        by_target.remove(&Target::Node(node.clone()));
        by_target.remove(&Target::Relayed(node.clone()));
    }
}
