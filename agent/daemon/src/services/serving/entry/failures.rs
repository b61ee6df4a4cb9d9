//! Tracks which models' requests keep failing on this node, so that such a model is not shown as
//! healthy.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use zwerm_core::cluster::{ModelName, ServerId};
use zwerm_core::serving::Failing;
use zwerm_proto::{Failure, FailureKind};

use crate::services::serving::Serving;

/// One request may be unlucky. This many in a row are not.
const MIN_STREAK: u32 = 3;

/// Failures in a row of one model's requests.
struct Streak {
    length: u32,
    last: Failing,
    /// The model's servers at the last failure. The streak is over once those change.
    servers: Vec<ServerId>,
}

#[derive(Default)]
pub struct Failures {
    streaks: Mutex<BTreeMap<ModelName, Streak>>,
}

impl Serving {
    /// Counts a failure towards the model's streak. A request that is wrong, or that finds the
    /// model busy, does not count.
    pub(super) fn request_failed(&self, model: &ModelName, failure: &Failure) {
        if !matches!(
            failure.kind,
            FailureKind::Usage | FailureKind::Denied | FailureKind::Busy
        ) {
            self.note_failure(model, failure, 1);
        }
    }

    /// Marks the model as failing at once, since no request can succeed without the head.
    pub(super) fn head_failed(&self, model: &ModelName, failure: &Failure) {
        self.note_failure(model, failure, MIN_STREAK);
    }

    pub(super) fn request_succeeded(&self, model: &ModelName) {
        self.entry.failures.streaks.lock().remove(model);
    }

    /// Each model whose last requests have all failed, with the last cause.
    pub(in crate::services::serving) fn failing_models(&self) -> BTreeMap<ModelName, Failing> {
        let models: Vec<_> = self.entry.failures.streaks.lock().keys().cloned().collect();
        let is_failing = |model: ModelName| {
            let servers = self.working_servers(&model);
            let streaks = &mut *self.entry.failures.streaks.lock();
            let streak = streaks.get(&model)?;
            if streak.servers != servers || servers.is_empty() {
                streaks.remove(&model);
                return None;
            }
            (streak.length >= MIN_STREAK).then(|| (model, streak.last.clone()))
        };
        models.into_iter().filter_map(is_failing).collect()
    }

    /// Lengthens the model's streak by `count`, or starts a new one if its servers have changed.
    fn note_failure(&self, model: &ModelName, failure: &Failure, count: u32) {
        let servers = self.working_servers(model);
        let streaks = &mut *self.entry.failures.streaks.lock();
        let earlier = streaks
            .get(model)
            .filter(|streak| streak.servers == servers);
        let streak = Streak {
            length: earlier
                .map_or(0, |streak| streak.length)
                .saturating_add(count),
            last: Failing {
                cause: failure.message.clone(),
                hint: failure.hint.clone(),
            },
            servers,
        };
        streaks.insert(model.clone(), streak);
        self.cluster.announcements.announce_soon();
    }

    fn working_servers(&self, model: &ModelName) -> Vec<ServerId> {
        let servers = self.servers(model).into_iter();
        let working = servers.filter(|server| server.state.serves());
        let mut ids: Vec<_> = working.map(|server| server.id).collect();
        ids.sort();
        ids
    }
}
