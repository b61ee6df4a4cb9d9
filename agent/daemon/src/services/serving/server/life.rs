//! A server's life: one worker after another, until it is stopped or there is no point in a next.

use std::convert::Infallible;
use std::sync::Arc;

use zwerm_core::cluster::{Duration, Level, Moment, ServerId};
use zwerm_core::serving::{Blocks, Claim, Progress, Proof, Server, ServerState};
use zwerm_proto::serving::Fit;
use zwerm_proto::worker::{Description, FromWorker, ToWorker};
use zwerm_proto::{Failure, FailureKind};

use super::Host;
use super::moving::Mover;
use super::reservation::Described;
use super::starting::described;
use crate::node::clock;
use crate::node::supervisor::{Ending, Exit, Supervised, supervise};
use crate::services::serving::pipe::News;
use crate::services::serving::{Serving, TICK};

/// A worker that stays frozen this long is replaced.
const THAW_LIMIT: Duration = Duration::from_secs(60);

enum End {
    /// Another worker may do better.
    Lost(String),
    Failed(Failure),
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// A server's workers, as the supervisor sees them.
struct ServerWorkers<'a> {
    host: &'a Host,
    serving: &'a Serving,
    /// What the first worker found to fit on the device.
    known: Option<Fit>,
}

impl Supervised for ServerWorkers<'_> {
    type Output = Failure;

    async fn run(&mut self) -> Exit<Failure> {
        tokio::select! {
            Err(end) = self.host.live(self.serving, &mut self.known) => match end {
                End::Lost(cause) => Exit::Crashed(cause),
                End::Failed(failure) => Exit::Final(failure),
            },
            () = self.host.hung.notified() => Exit::Crashed("its worker has stopped answering".to_owned()),
        }
    }

    fn crashed(&mut self, cause: String) {
        let Self { host, serving, .. } = self;
        if host.card().state == ServerState::Draining {
            serving.remove(host);
        }
        let text = format!(
            "{}, a server of {}, is restarted: {cause}",
            host.card().label(),
            host.job.model
        );
        serving
            .cluster
            .events
            .log(Level::Warning, "worker_failed", text);
        host.retire(ServerState::Restarting, cause);
        serving.stir();
    }

    fn restarting(&mut self) {
        self.host.state.lock().card.restarts += 1;
    }
}

impl Host {
    /// Returns when the server is stopped, has been drained, or has failed for good.
    pub async fn run(self: Arc<Self>, serving: Arc<Serving>) {
        let workers = ServerWorkers {
            host: &self,
            serving: &serving,
            known: None,
        };
        let is_drained = || {
            let state = self.state.lock();
            state.card.state == ServerState::Draining && state.guests.is_empty()
        };
        let drained = async {
            while !is_drained() {
                clock::sleep(TICK).await;
            }
        };
        tokio::select! {
            ending = supervise(workers, &self.stop) => match ending {
                Ending::Final(failure) => self.fail(&serving, &failure),
                Ending::GaveUp(cause) => self.fail(&serving, &FailureKind::Failed.because(cause)),
                Ending::Stopped => {}
            },
            () = drained => serving.remove(&self),
            () = self.stop.cancelled() => {}
        }
    }

    /// `known` is what its first worker found out.
    async fn live(&self, serving: &Serving, known: &mut Option<Fit>) -> Result<Infallible, End> {
        // A GPU that drops out renumbers those after it, so later workers go by the UUID.
        let card = self.card();
        let (pipe, mut news) = serving.start_server(&self.job, &card.gpu.unwrap_or(card.device))?;
        self.state.lock().card.pid = Some(pipe.pid);
        let description = described(&mut news, |text, progress| {
            self.show(serving, text, progress)
        })
        .await;
        let description = match description {
            Err(failure) if known.is_some() => return Err(End::Lost(failure.message)),
            description => description?,
        };
        let earlier = self.state.lock().proof.replace(description.proof.clone());
        if let Some(difference) = earlier.and_then(|earlier| earlier.difference(&description.proof))
        {
            let text = format!("the model has changed since this server started, in {difference}");
            return Err(FailureKind::Failed.because(text).into());
        }
        self.take_note(serving, &description);
        let worker = Described {
            pipe: &pipe,
            news: &mut news,
            description: &description,
        };
        let fit = match serving.reserve(self, worker).await {
            Err(failure) if known.is_some() => return Err(End::Lost(failure.message)),
            fit => fit?,
        };
        let mut bandwidth = None;
        if known.is_none() {
            self.show(serving, "measuring its link".to_owned(), None);
            bandwidth = serving.bandwidth().await;
            self.show(serving, "measuring its speed".to_owned(), None);
            pipe.tell(ToWorker::Measure(fit.room)).await;
        }
        self.state.lock().pipe = Some(pipe.clone());
        let (mut mover, mut changes) = (Mover::new(fit.clone()), serving.changed.subscribe());
        let mut frozen_since = None::<Moment>;
        loop {
            let servers = serving.servers(&self.job.model);
            self.check_proof(serving, &servers)?;
            if let Some(spans) = known
                .is_some()
                .then(|| mover.tend(self, serving, &servers, frozen_since.is_some()))
                .flatten()
            {
                pipe.tell(ToWorker::Hold(spans)).await;
            }
            if frozen_since.is_some_and(|since| clock::now() - since >= THAW_LIMIT) {
                return Err(End::Lost(format!("its worker was frozen for {THAW_LIMIT}")));
            }
            let news = tokio::select! {
                Some(news) = news.recv() => news,
                _ = changes.changed() => continue,
                () = clock::sleep(TICK) => continue,
            };
            match news {
                News::Ended(cause) => return Err(End::Lost(cause)),
                News::Frozen(true) if known.is_none() => {
                    return Err(End::Lost("its worker froze".to_owned()));
                }
                News::Frozen(is_frozen) => frozen_since = is_frozen.then(clock::now),
                News::Word(FromWorker::Failed(failure)) => return Err(failure.into()),
                News::Word(FromWorker::Doing(text, progress)) => self.show(serving, text, progress),
                News::Word(FromWorker::Measured(rate)) => {
                    self.join(known.insert(fit.clone()), rate);
                    self.set_bandwidth(bandwidth);
                    serving.stir();
                }
                News::Word(FromWorker::Held(spans, proof)) => {
                    self.state.lock().proof = Some(proof);
                    mover.held(spans);
                }
                News::Word(FromWorker::NotHeld(failure)) => {
                    mover.not_held(self, serving, failure)?
                }
                News::Word(_) => {}
            }
        }
    }

    fn take_note(&self, serving: &Serving, description: &Description) {
        let state = &mut *self.state.lock();
        state.card.gpu = description.gpu.clone();
        state.card.weights = Some(description.weights.clone());
        state.fallbacks = description.fallbacks.clone();
        serving.log_fallbacks(&state.card.label(), &self.job.model, description);
    }

    fn show(&self, serving: &Serving, text: String, progress: Option<Progress>) {
        let card = &mut self.state.lock().card;
        (card.text, card.progress) = (text, progress);
        serving.cluster.announcements.mark_stale();
    }

    fn join(&self, fit: &Fit, rate: f64) {
        let state = &mut *self.state.lock();
        let fits = |span: &Blocks| fit.shape.all().covers(*span) && span.len() == fit.length;
        let (card, resumed) = (&mut state.card, state.last_span.filter(fits));
        card.target = self.job.span.or(resumed);
        card.reason = if card.pinned {
            "it is pinned"
        } else {
            "it resumed"
        }
        .to_owned();
        (card.shape, card.length, card.room) = (Some(fit.shape.clone()), fit.length, fit.room);
        (card.token_bytes, card.speed.compute, card.pace) = (fit.token_bytes, rate, rate.recip());
        (card.text, card.progress) = ("waiting for its span".to_owned(), None);
    }

    /// Of two that differ, one that has served stays, or else the one with the lower id. One that
    /// must give way itself displaces nobody.
    fn check_proof(&self, serving: &Serving, servers: &[Server]) -> Result<(), Failure> {
        let Some((id, own)) = self.proof() else {
            return Ok(());
        };
        let others = servers.iter().filter(|s| s.state.counts() && s.id != id);
        let mut above: Vec<_> = others
            .map(|other| (other, serving.claim_of(&other.id)))
            .collect();
        let rank = |id: &ServerId, claim: Option<&Claim>| {
            (!claim.is_some_and(|claim| claim.has_served), id.clone())
        };
        above.retain(|(other, claim)| rank(&other.id, claim.as_ref()) < rank(&id, Some(&own)));
        above.sort_by_key(|(other, claim)| rank(&other.id, claim.as_ref()));
        let mut staying = Vec::<Proof>::new();
        for (other, claim) in above {
            let theirs = match claim {
                Some(claim) => claim.proof,
                // What it will show may displace those after it, and until it has a span this one can wait.
                None if self.state.lock().card.target.is_none() => break,
                None => continue,
            };
            if staying
                .iter()
                .any(|proof| proof.difference(&theirs).is_some())
            {
                continue;
            } else if let Some(difference) = own.proof.difference(&theirs) {
                let text = format!(
                    "its weights are not those of {}: they differ in {difference}",
                    other.label()
                );
                return Err(FailureKind::Failed.because(text).hint(
                    "give every node the same files, or stop the model's other servers first",
                ));
            }
            staying.push(theirs);
        }
        Ok(())
    }
}
