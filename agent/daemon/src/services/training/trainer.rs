//! Answers a trainer's requests about its training run, on one connection to the local socket.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::BoxFuture;
use zwerm_core::averaging::{Lineage, MemberStatus};
use zwerm_core::cluster::{IncidentKind, Level, MemberId, Position};
use zwerm_local::Snapshot;
use zwerm_proto::local::{Reply, Request, TrainAction, TrainingStatus};
use zwerm_proto::{Failure, FailureKind};

use super::TrainingService;
use super::fetch::Fetch;
use crate::services::framework::{LocalReply, LocalSession, unknown_request};

/// The most snapshots of one member that joiners may hold at once. Further joiners wait.
const MAX_SNAPSHOTS: usize = 2;

pub struct TrainerSession {
    pub service: Arc<TrainingService>,
}

impl LocalSession for TrainerSession {
    fn handles(&self, request: &Request) -> bool {
        matches!(request, Request::Train { .. })
    }

    fn answer(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> BoxFuture<'_, Result<LocalReply, Failure>> {
        let answering = async move {
            let Request::Train { member, action } = request else {
                return Err(unknown_request());
            };
            let answer = self.service.answer(&member, action, descriptors).await;
            // A stop or a drain is reported as such, so that the trainer waits and attaches again.
            answer.map_err(|failure| {
                self.service
                    .cluster
                    .drains
                    .check_accepting()
                    .err()
                    .unwrap_or(failure)
            })
        };
        answering.boxed()
    }
}

impl TrainingService {
    /// Carries out the request, and answers with the state of the member's run. A snapshot that
    /// has just finished loading comes with it.
    async fn answer(
        self: &Arc<Self>,
        id: &MemberId,
        request: TrainAction,
        descriptors: Vec<OwnedFd>,
    ) -> Result<LocalReply, Failure> {
        let member = self.runs.member(id)?;
        let run = &member.run;
        let trainers = &self.round_log.trainers;
        match request {
            TrainAction::Report { .. } => trainers.stepped((run, &member.name)),
            _ => trainers.heard((run, &member.name)),
        }
        let mut loaded = None;
        let mut supposed_position = None;
        let mut final_checkpoint = None;
        match request {
            TrainAction::Look { fresh: false } => {}
            TrainAction::Look { fresh: true } => self.cluster.heartbeats.poll_peers().await,
            TrainAction::Report {
                samples,
                seconds,
                loss,
            } => self.curves.record(run, seconds, samples, loss),
            TrainAction::Declare { lineage } => self.declare(&member, lineage)?,
            TrainAction::Offer => {
                let snapshot = Arc::new(open_snapshot(descriptors)?);
                self.with_member(id, |member| member.snapshot = Some(snapshot));
                self.snapshot_offered.notify_waiters();
            }
            TrainAction::Fetch => loaded = self.poll_fetch(&member)?,
            TrainAction::Compare { position } => {
                self.cluster.heartbeats.poll_peers().await;
                supposed_position = Some(position);
            }
            TrainAction::Checkpoint(checkpoint_info) => {
                self.checkpoints
                    .write_in_background(run, Ok((*checkpoint_info, open_snapshot(descriptors)?)));
            }
            TrainAction::CheckpointFailed { text } => {
                self.checkpoints.write_in_background(run, Err(text))
            }
            TrainAction::End => {
                let position = member.lineage.clone().unwrap_or_default().position;
                self.runs.end_run(run, &position);
                final_checkpoint = Some(self.checkpoints.final_progress(run, &position));
            }
            TrainAction::LeftOut { text } => {
                self.round_log
                    .failed((run, &member.name), IncidentKind::LeftOut, &text);
                let text = format!("run {run}: {text}");
                self.cluster
                    .events
                    .log(Level::Warning, "contribution_left_out", text);
            }
        }
        let status = TrainingStatus {
            loaded: loaded.is_some(),
            final_checkpoint,
            ..self.run_status(&member, supposed_position)?
        };
        Ok(LocalReply {
            reply: Reply::TrainingStatus(Box::new(status)),
            file: loaded,
        })
    }

    /// Records that the member now holds another state, which makes its snapshot out of date.
    fn declare(&self, member: &MemberStatus, lineage: Lineage) -> Result<(), Failure> {
        let is_catching_up = lineage.follows;
        if lineage.position.run.as_ref() == Some(&member.run) {
            self.curves
                .set_history(&member.run, lineage.position.history);
        }
        self.runs.declare(&member.id, lineage)?;
        self.with_member(&member.id, |member| {
            if let Some(outdated) = member.snapshot.take() {
                member.outdated_snapshots.push(Arc::downgrade(&outdated));
            }
            if !is_catching_up {
                member.fetch = None;
            }
        });
        Ok(())
    }

    /// What the member's trainer is told of its run. With `supposed`, it is as if the member's
    /// state were at that position.
    fn run_status(
        &self,
        member: &MemberStatus,
        supposed: Option<Position>,
    ) -> Result<TrainingStatus, Failure> {
        let run_view = self.runs.run_view(&member.id, supposed)?;
        let (waiting_joiners, loading) = self.with_member(&member.id, |member| {
            member
                .outdated_snapshots
                .retain(|snapshot| snapshot.strong_count() > 0);
            member.joiners.retain(|joiner| joiner.strong_count() > 0);
            let may_take_snapshot =
                member.snapshot.is_none() && member.outdated_snapshots.len() < MAX_SNAPSHOTS;
            let joiners: Vec<_> = if may_take_snapshot {
                member.joiners.iter().filter_map(Weak::upgrade).collect()
            } else {
                Vec::new()
            };
            (joiners, member.fetch.as_ref().map(Fetch::progress))
        });
        let is_triggered = member.step.as_ref().is_some_and(|step| step.triggered);
        Ok(TrainingStatus {
            relation: run_view.relation,
            members: run_view.members,
            followers: run_view.followers,
            working: run_view.working,
            leading_round: run_view.leading.round,
            has_ended: run_view.has_ended,
            reached: run_view.reached,
            gives_checkpoints: run_view.is_senior && !self.checkpoints.is_writing(&member.run),
            checkpoint_wanted: self.checkpoints.is_requested(&member.run),
            final_checkpoint: None,
            requested: member.requested || is_triggered,
            wanted: waiting_joiners
                .iter()
                .any(|joiner| self.can_donate(joiner) == Some(true)),
            loading,
            loaded: false,
        })
    }

    /// Starts loading the run's leading state, unless that is under way. Returns the state once it
    /// is whole.
    fn poll_fetch(
        self: &Arc<Self>,
        member: &MemberStatus,
    ) -> Result<Option<Arc<Snapshot>>, Failure> {
        if !member
            .lineage
            .as_ref()
            .is_some_and(|lineage| lineage.follows)
        {
            return Err(Failure::usage(
                "only a member that follows its run can fetch a state",
            ));
        }
        self.cluster.announcements.announce_soon();
        let result = self.with_member(&member.id, |state| {
            let fetch = state
                .fetch
                .get_or_insert_with(|| Fetch::start(self.clone(), member));
            let result = (&mut fetch.task).now_or_never()?;
            state.fetch = None;
            Some(result.unwrap_or_else(|error| Err(FailureKind::Failed.because(error))))
        });
        result.transpose()
    }
}

fn open_snapshot(descriptors: Vec<OwnedFd>) -> Result<Snapshot, Failure> {
    let file = descriptors.into_iter().next();
    let file = file.ok_or_else(|| Failure::usage("no snapshot came with the request"))?;
    Snapshot::open(file).map_err(Failure::usage)
}
