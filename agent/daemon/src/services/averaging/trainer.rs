//! Answers a trainer's requests about averaging, on one connection to the local socket.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::averaging::{CancelScope, MemberRole, MemberSpec, Outcome, Rejection, StepStatus};
use zwerm_core::tensor::Layout;
use zwerm_local::{Arena, Buffers, Process, StatusRecord};
use zwerm_proto::Failure;
use zwerm_proto::local::{Attach, PlacedTensor, Reply, Request, WAIT_LIMIT};
use zwerm_proto::units::parse_bandwidth;

use super::members::Membership;
use super::{AveragingService, to_failure};
use crate::services::framework::{LeaveReason, LocalReply, LocalSession, unknown_request};

/// Who is said to have cancelled a step.
const TRAINER: &str = "its trainer";

/// A member lasts as long as the session that attached it.
pub struct TrainerSession {
    service: Arc<AveragingService>,
    /// The trainer's process, if it is known. Without it, there is no watchdog.
    pid: Option<i32>,
    membership: Option<Membership>,
    watchdog: Option<AbortOnDropHandle<()>>,
}

impl LocalSession for TrainerSession {
    fn handles(&self, request: &Request) -> bool {
        use Request::{
            Abandon, Attach, Cancel, Change, Detach, Member, Start, Status, Trigger, Wait,
        };
        matches!(request, Attach(_) | Detach | Member { .. })
            || matches!(request, Start { .. } | Trigger { .. } | Change { .. })
            || matches!(
                request,
                Status { .. } | Wait { .. } | Abandon { .. } | Cancel { .. }
            )
    }

    fn answer(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> BoxFuture<'_, Result<LocalReply, Failure>> {
        let drains = self.service.cluster.drains.clone();
        let answering = async move {
            if let Request::Attach(_) | Request::Start { .. } = request {
                drains.check_accepting()?;
            }
            let reply = self.carry_out(request, descriptors).await;
            // A stop or a drain is reported as such, so that the trainer waits and attaches again.
            let has_failed = match &reply {
                Ok(Reply::Step { step }) => matches!(step.outcome, Some(Outcome::Cancelled { .. })),
                other => other.is_err(),
            };
            if has_failed {
                drains.check_accepting()?;
            }
            Ok(reply?.into())
        };
        answering.boxed()
    }

    fn drained(&mut self) -> BoxFuture<'_, ()> {
        match &mut self.membership {
            Some(membership) => membership.drained().boxed(),
            None => std::future::pending().boxed(),
        }
    }
}

impl TrainerSession {
    pub fn new(service: Arc<AveragingService>, pid: Option<i32>) -> Self {
        Self {
            service,
            pid,
            membership: None,
            watchdog: None,
        }
    }

    /// Passes one request to the state machine, and makes its reply.
    async fn carry_out(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Reply, Failure> {
        let service = &self.service;
        let may_bring_tensors = matches!(request, Request::Start { .. } | Request::Trigger { .. });
        let is_start = matches!(request, Request::Start { .. });
        let step = match request {
            Request::Attach(attach) => return self.attach(*attach, descriptors).await,
            Request::Detach => {
                self.detach();
                return Ok(Reply::Detached);
            }
            Request::Member { member } => {
                let member = service
                    .drive_machine(|machine, now| machine.member(now, &member))
                    .map_err(to_failure)?;
                return Ok(Reply::Member {
                    member: Box::new(member),
                });
            }
            Request::Cancel { step } => {
                let in_time = service.apply_request(|machine, now| {
                    machine.cancel(now, &step, CancelScope::Step, TRAINER)
                })?;
                return Ok(Reply::Cancelled { in_time });
            }
            Request::Start {
                member,
                options,
                number,
            } => service.start_step(&member, options, number),
            Request::Abandon { member, number } => match service.abandon(&member, number) {
                None => return Ok(Reply::Cancelled { in_time: true }),
                Some(step) => service.apply_request(|machine, now| {
                    machine.cancel(now, &step, CancelScope::Step, TRAINER)?;
                    machine.step(now, &step)
                }),
            },
            Request::Status { step } => service
                .drive_machine(|machine, now| machine.step(now, &step))
                .map_err(to_failure),
            Request::Wait { step, owner, limit } => {
                let limit = limit.map_or(WAIT_LIMIT, |limit| limit.min(WAIT_LIMIT));
                // Whoever owns the tensors also wakes when the step needs them.
                let needs_owner = |step: &StepStatus| owner && step.triggered && !step.loaded;
                let is_ready = |step: &StepStatus| step.outcome.is_some() || needs_owner(step);
                service.wait(&step, limit, is_ready).await
            }
            Request::Trigger {
                step,
                loaded,
                gather,
                trainer_timeout,
            } => service.apply_request(|machine, now| {
                if let Some(timeout) = trainer_timeout {
                    machine.set_trainer_timeout(now, &step, timeout);
                }
                let gathered = gather.map_or(Ok(()), |gather| machine.set_gather(&step, gather));
                match gathered.and_then(|()| machine.trigger(now, &step, loaded)) {
                    Ok(()) | Err(Rejection::Finished(_)) => machine.step(now, &step),
                    Err(rejection) => Err(rejection),
                }
            }),
            Request::Change { step, change } => service.apply_request(|machine, now| {
                machine.change(now, &step, change)?;
                machine.step(now, &step)
            }),
            _ => Err(unknown_request()),
        };
        let step = Box::new(step?);
        if may_bring_tensors && step.loaded && step.outcome.is_none() {
            service.round_log.tensors_ready((&step.run, &step.member));
        }
        let has_stepped = is_start || (may_bring_tensors && step.loaded);
        if has_stepped && service.round_log.end_eviction((&step.run, &step.member)) {
            service.drive_machine(|machine, now| machine.trainer_stepped(now, &step.id));
        }
        Ok(Reply::Step { step })
    }

    /// Takes the member out of its run, at its trainer's request.
    fn detach(&mut self) {
        self.watchdog = None;
        if let Some(mut membership) = self.membership.take() {
            // The member leaves as `membership` is dropped.
            membership.leave_reason = LeaveReason::TrainerClosed;
        }
    }

    /// Maps the trainer's tensors, adds its member to the run, and starts watching its process.
    async fn attach(
        &mut self,
        attach: Attach,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Reply, Failure> {
        if self.membership.is_some() {
            return Err(Failure::usage("a connection attaches one member at a time"));
        }
        let codec = attach.codec.parse().map_err(Failure::usage)?;
        let (mut spec, buffers, offsets) = match attach.role {
            MemberRole::Auxiliary if attach.tensors.is_empty() => {
                (MemberSpec::auxiliary(attach.run), None, Vec::new())
            }
            MemberRole::Auxiliary => {
                return Err(Failure::usage("an auxiliary member has no tensors"));
            }
            _ => {
                let (layout, buffers) =
                    map_tensors(attach.tensors, descriptors, attach.has_status_record)?;
                let offsets = layout.ranges().iter().map(|range| range.start).collect();
                (
                    MemberSpec::new(attach.run, Arc::new(layout)),
                    Some(Arc::new(buffers)),
                    offsets,
                )
            }
        };
        spec.schema.codec = codec;
        spec.role = attach.role;
        spec.resume = attach.resume;
        spec.target = attach.target_group_size;
        spec.min = attach.min_group_size;
        spec.lineage = attach.lineage;
        spec.may_go_below_min = attach.may_go_below_min;
        spec.bandwidth = attach
            .bandwidth
            .as_deref()
            .map(parse_bandwidth)
            .transpose()
            .map_err(Failure::usage)?;

        let process = self.pid.and_then(|pid| Process::open(pid).ok());
        let info = &self
            .membership
            .insert(self.service.attach(spec, buffers).await?)
            .info;
        if attach.role != MemberRole::Auxiliary {
            self.service
                .round_log
                .attached((&info.run, &info.name), self.pid);
        }
        let watchdog =
            process.map(|process| self.service.clone().watch_trainer(info.clone(), process));
        self.watchdog = watchdog.map(tokio::spawn).map(AbortOnDropHandle::new);
        Ok(Reply::Attached {
            member: info.id.clone(),
            name: info.name.clone(),
            offsets,
        })
    }
}

/// Maps the trainer's shared memory, and checks that each tensor lies within it.
fn map_tensors(
    tensors: Vec<PlacedTensor>,
    descriptors: Vec<OwnedFd>,
    has_status_record: bool,
) -> Result<(Layout, Buffers), Failure> {
    // The first arena is for the mean. A tensor that claims to lie in it gets an index that is
    // invalid.
    let places: Vec<_> = tensors
        .iter()
        .map(|t| (t.arena.wrapping_sub(1), t.offset))
        .collect();
    let specs: Vec<_> = tensors.into_iter().map(|tensor| tensor.spec).collect();
    let layout = Layout::try_from(specs).map_err(Failure::usage)?;
    let mut arenas = descriptors
        .into_iter()
        .map(|file| Arena::open(file).map_err(Failure::usage));
    let output = arenas
        .next()
        .ok_or_else(|| Failure::usage("no shared memory came with the request"))??;
    let status_record = has_status_record.then(|| StatusRecord::after(&output, layout.bytes()));
    let mut buffers = Buffers::new(&layout, output, arenas.collect::<Result<_, _>>()?, places)
        .map_err(Failure::usage)?;
    buffers.status_record = status_record.transpose().map_err(Failure::usage)?;
    Ok((layout, buffers))
}
