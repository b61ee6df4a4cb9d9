//! Requests that enter the cluster at this node. It routes each one, and keeps each hop's inputs so
//! that a lost hop can be replaced.

mod chain;
mod failures;
mod generation;
mod heads;
mod hop;
mod remote_blocks;
mod requests;
mod router;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use zwerm_core::cluster::ModelName;

use self::failures::Failures;
use self::heads::Head;
pub use self::remote_blocks::ScriptSession;
use self::requests::Requests;
use crate::node::settings::Settings;

/// This node's state as an entry node.
pub struct EntryNode {
    pub requests: Requests,
    failures: Failures,
    heads: Mutex<BTreeMap<ModelName, Arc<Head>>>,
    /// For each model, a lock that the requests which wait for a route take in turn.
    queues: Mutex<BTreeMap<ModelName, Arc<tokio::sync::Mutex<()>>>>,
    /// How many requests may wait for each model.
    max_queued: usize,
    /// Large prompts go to the heads one at a time, so that their copies do not add up.
    large_prompts: tokio::sync::Mutex<()>,
    /// A permit for each KiB of hops' inputs that may be kept.
    replay: Arc<Semaphore>,
}

impl EntryNode {
    pub fn new(settings: &Settings) -> Self {
        Self {
            requests: Requests::default(),
            failures: Failures::default(),
            heads: Mutex::default(),
            queues: Mutex::default(),
            large_prompts: tokio::sync::Mutex::default(),
            max_queued: settings.serving_queue,
            replay: Semaphore::new((settings.replay_memory >> 10) as usize).into(),
        }
    }

    /// The models that have had requests here lately.
    pub fn models(&self) -> BTreeSet<ModelName> {
        let mut models = self.requests.models();
        models.extend(self.heads.lock().keys().cloned());
        models
    }
}
