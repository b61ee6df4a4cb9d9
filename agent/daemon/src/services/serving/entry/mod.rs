//! Requests that enter the cluster by this node. It keeps each one's route and each hop's inputs.

mod chain;
mod failures;
mod generation;
mod heads;
mod leg;
mod passing;
mod requests;
mod seeking;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use zwerm_core::cluster::ModelName;

use self::failures::Failures;
use self::heads::Head;
pub use self::passing::ScriptSession;
use self::requests::Requests;
use crate::node::settings::Settings;

pub struct Entry {
    pub requests: Requests,
    failures: Failures,
    heads: Mutex<BTreeMap<ModelName, Arc<Head>>>,
    /// For each model, the requests that wait for a route take turns at this.
    lines: Mutex<BTreeMap<ModelName, Arc<tokio::sync::Mutex<()>>>>,
    queue: usize,
    /// Large prompts go to the heads one at a time, so that their copies do not add up.
    large_prompts: tokio::sync::Mutex<()>,
    /// A permit for each KiB of hops' inputs that may be kept.
    replay: Arc<Semaphore>,
}

impl Entry {
    pub fn new(settings: &Settings) -> Self {
        Self {
            requests: Requests::default(),
            failures: Failures::default(),
            heads: Mutex::default(),
            lines: Mutex::default(),
            large_prompts: tokio::sync::Mutex::default(),
            queue: settings.serving_queue,
            replay: Semaphore::new((settings.replay_memory >> 10) as usize).into(),
        }
    }

    /// Those that it has requests for, or has had of late.
    pub fn models(&self) -> BTreeSet<ModelName> {
        let mut models = self.requests.models();
        models.extend(self.heads.lock().keys().cloned());
        models
    }
}
