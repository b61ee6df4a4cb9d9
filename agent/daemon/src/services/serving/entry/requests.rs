//! Tracks the requests that enter here, for the console: their routes, rates and what each waits
//! for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::cluster::{Duration, Level, ModelName, Moment, RequestId};
use zwerm_core::serving::{Rate, Request};
use zwerm_proto::Failure;

use crate::node::clock;
use crate::services::serving::Serving;

/// The most requests that are announced: the oldest of those under way, and the latest that have
/// ended.
const MAX_RUNNING_SHOWN: usize = 32;
const MAX_ENDED: usize = 8;
const ENDED_LIFETIME: Duration = Duration::from_secs(300);

struct TrackedRequest {
    request: Request,
    /// When it last made progress.
    progressed: Moment,
    /// When its first token came.
    first_token_at: Option<Moment>,
}

#[derive(Default)]
pub struct Requests {
    tracked: Mutex<BTreeMap<RequestId, TrackedRequest>>,
    rates: Mutex<BTreeMap<ModelName, Rate>>,
}

/// Updates one request's status. If it is dropped before [`RequestHandle::end`], the client has
/// left.
pub struct RequestHandle {
    pub serving: Arc<Serving>,
    pub id: RequestId,
    pub model: ModelName,
}

impl Requests {
    pub fn models(&self) -> BTreeSet<ModelName> {
        (self
            .tracked
            .lock()
            .values()
            .map(|tracked| tracked.request.model.clone()))
        .collect()
    }

    /// The requests to announce, and each model's tokens a second.
    pub fn status(&self) -> (Vec<Request>, BTreeMap<ModelName, f64>) {
        let now = clock::now();
        let tracked = &mut *self.tracked.lock();
        let rates = &mut *self.rates.lock();
        tracked.retain(|_, k| k.request.ending.is_none() || now - k.progressed < ENDED_LIFETIME);
        rates.retain(|_, rate| rate.at(now) > 0.0);
        let show = |tracked: &TrackedRequest| Request {
            waited: if tracked.request.wait.is_some() {
                now - tracked.progressed
            } else {
                Duration::ZERO
            },
            ..tracked.request.clone()
        };
        let (ended, running): (Vec<_>, Vec<_>) =
            tracked.values().partition(|k| k.request.ending.is_some());
        let shown = running
            .into_iter()
            .take(MAX_RUNNING_SHOWN)
            .chain(ended)
            .map(show);
        (
            shown.collect(),
            rates
                .iter()
                .map(|(model, rate)| (model.clone(), rate.at(now)))
                .collect(),
        )
    }

    /// What that request is waiting for.
    pub fn wait_of(&self, id: &RequestId) -> String {
        let wait = self
            .tracked
            .lock()
            .get(id)
            .and_then(|k| k.request.wait.clone());
        wait.unwrap_or("its next token".to_owned())
    }
}

impl RequestHandle {
    pub fn new(serving: &Arc<Serving>, model: &ModelName) -> Self {
        let id = serving.request_id();
        let tracked = TrackedRequest {
            request: Request::new(id.clone(), model.clone()),
            progressed: clock::now(),
            first_token_at: None,
        };
        serving
            .entry
            .requests
            .tracked
            .lock()
            .insert(id.clone(), tracked);
        serving.cluster.announcements.announce_soon();
        let serving = serving.clone();
        let model = model.clone();
        Self { serving, id, model }
    }

    fn change_and_announce(&self, change: impl FnOnce(&mut TrackedRequest)) {
        if let Some(tracked) = self.serving.entry.requests.tracked.lock().get_mut(&self.id) {
            change(tracked);
        }
        self.serving.cluster.announcements.announce_soon();
    }

    pub fn update(&self, change: impl FnOnce(&mut Request)) {
        self.change_and_announce(|tracked| change(&mut tracked.request));
    }

    /// Shows what the request is waiting for. It does not wait itself.
    pub fn show_waiting_for(&self, what: String) {
        self.update(|request| request.wait = Some(what));
    }

    /// Shows that the request no longer waits.
    pub fn progressed(&self) {
        self.change_and_announce(|tracked| {
            tracked.request.wait = None;
            tracked.progressed = clock::now();
        });
    }

    pub fn count_token(&self) {
        let now = clock::now();
        self.change_and_announce(|tracked| {
            let request = &mut tracked.request;
            let taken = (now - *tracked.first_token_at.get_or_insert(now)).as_secs_f64();
            request.rate = (taken > 0.0).then(|| request.tokens as f64 / taken);
            request.tokens += 1;
        });
        let rates = &mut *self.serving.entry.requests.rates.lock();
        rates.entry(self.model.clone()).or_default().add(now, 1.0);
    }

    /// Logs a warning about this request.
    pub fn note(&self, kind: &'static str, text: &str) {
        let text = format!("request {} for {}: {text}", self.id, self.model);
        self.serving.cluster.events.log(Level::Warning, kind, text);
    }

    /// Records the request's result, and passes it on.
    pub fn end<T>(self, result: Result<T, Failure>) -> Result<T, Failure> {
        let ending = result
            .as_ref()
            .map_or_else(|failure| failure.message.clone(), |_| "done".to_owned());
        self.update(|request| request.ending = Some(ending));
        match &result {
            Ok(_) => self.serving.request_succeeded(&self.model),
            Err(failure) => self.serving.request_failed(&self.model, failure),
        }
        result
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        self.progressed();
        let mut was_answered = false;
        self.update(|request| {
            was_answered = request.ending.is_none() && request.tokens > 0;
            request.ending.get_or_insert("its client left".to_owned());
        });
        if was_answered {
            self.serving.request_succeeded(&self.model);
        }
        let tracked = &mut *self.serving.entry.requests.tracked.lock();
        let ended = tracked.values().filter(|k| k.request.ending.is_some());
        if ended.clone().count() > MAX_ENDED {
            let oldest = ended
                .min_by_key(|k| k.progressed)
                .map(|k| k.request.id.clone());
            if let Some(id) = oldest {
                tracked.remove(&id);
            }
        }
    }
}
