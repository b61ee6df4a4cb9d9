//! Answers a trainer's requests about sharing, on one connection to the local socket.
//!
//! `join` attaches a member. `step_request` answers each request of a step with the trainer's next
//! instruction.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{
    Duration, IncidentKind, Level, MemberId, MemberName, RunName, StepId, show_size,
};
use zwerm_core::codec::Codec;
use zwerm_core::sharing::{Begin, Ending, Instruction, MemberSpec, Rejection};
use zwerm_core::tensor::Layout;
use zwerm_local::{Process, memory};
use zwerm_proto::local::{Join, Reply, Request, ShareAction};
use zwerm_proto::peer::topic;
use zwerm_proto::{Failure, FailureKind};

use super::buffers::MemberBuffers;
use super::{LocalMember, SharingService, to_failure};
use crate::node::clock;
use crate::services::framework::{LeaveReason, LocalReply, LocalSession, unknown_request};

/// One connection's state. A member stays attached for as long as the session that attached it.
pub struct TrainerSession {
    service: Arc<SharingService>,
    /// The trainer's process, if it is known. Without it, there is no watchdog.
    pid: Option<i32>,
    member: Option<MemberId>,
    watchdog: Option<AbortOnDropHandle<()>>,
}

impl LocalSession for TrainerSession {
    fn handles(&self, request: &Request) -> bool {
        match request {
            Request::Join(_) | Request::Share { .. } => true,
            Request::Detach => self.member.is_some(),
            _ => false,
        }
    }

    fn answer(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> BoxFuture<'_, Result<LocalReply, Failure>> {
        let answering = async move {
            let reply = match request {
                Request::Join(join) => self.join(*join, descriptors).await?,
                Request::Share {
                    member,
                    number,
                    action,
                } => step_request(&self.service, &member, number, action).await?,
                Request::Detach => {
                    self.leave(LeaveReason::TrainerClosed);
                    Reply::Detached
                }
                _ => return Err(unknown_request()),
            };
            Ok(reply.into())
        };
        answering.boxed()
    }

    fn drained(&mut self) -> BoxFuture<'_, ()> {
        match &self.member {
            Some(member) => self.service.detach_when_drained(member).boxed(),
            None => std::future::pending().boxed(),
        }
    }
}

impl Drop for TrainerSession {
    fn drop(&mut self) {
        self.leave(LeaveReason::TrainerGone);
    }
}

impl TrainerSession {
    pub fn new(service: Arc<SharingService>, pid: Option<i32>) -> Self {
        Self {
            service,
            pid,
            member: None,
            watchdog: None,
        }
    }

    /// Maps the trainer's memory, and adds its member to the run. It returns once this node knows
    /// of the other nodes' members, and those nodes know of the new member.
    async fn join(&mut self, join: Join, descriptors: Vec<OwnedFd>) -> Result<Reply, Failure> {
        if self.member.is_some() {
            return Err(Failure::usage("a connection attaches one member at a time"));
        }
        let service = &self.service;
        let cluster = &service.cluster;
        let method: Codec = join.codec.parse().map_err(Failure::usage)?;
        let layout = Arc::new(Layout::try_from(join.tensors).map_err(Failure::usage)?);
        if method.has_public_copy() {
            memory::check_room(layout.bytes() as u64)
                .map_err(|error| FailureKind::Failed.because(format!("codec {method}: {error}")))?;
        }
        let buffers =
            Arc::new(MemberBuffers::new(&layout, method, descriptors).map_err(Failure::usage)?);
        let run = &join.run;
        let spec = || MemberSpec {
            run: run.clone(),
            token: join.token,
            rank: join.rank,
            layout: layout.clone(),
            method,
            min_members: join.min_members,
            trains: join.trains,
            resume: join.resume.clone(),
        };

        cluster.sync.initial_sync().await;
        cluster.drains.check_accepting()?;
        let mut attached = service.attach(spec(), &buffers);
        if let Err(Rejection::RankTaken(..)) = attached {
            // The rank's last holder may have left a moment ago.
            cluster.heartbeats.poll_peers().await;
            attached = service.attach(spec(), &buffers);
        }
        let (member, name, vertex) = attached.map_err(to_failure)?;
        self.member = Some(member.clone());

        service.round_log.attached((run, &name), self.pid);
        let size = show_size(layout.bytes() as u64);
        let text = format!("{name} joined run {run} at vertex {vertex}, with {size} of tensors");
        cluster.events.log(Level::Info, "member_attached", text);
        if let Some(process) = self.pid.and_then(|pid| Process::open(pid).ok()) {
            let watching =
                service
                    .clone()
                    .watch_trainer(member.clone(), run.clone(), name.clone(), process);
            self.watchdog = Some(AbortOnDropHandle::new(tokio::spawn(watching)));
        }
        cluster
            .announcements
            .push_topic(topic::SHARING_MEMBERS)
            .await;

        let offsets: Vec<_> = layout.ranges().iter().map(|range| range.start).collect();
        let sum_offsets = offsets
            .iter()
            .map(|&offset| buffers.mixer.sum_offset(offset))
            .collect();
        Ok(Reply::Joined {
            member,
            name,
            vertex,
            offsets,
            sum_offsets,
        })
    }

    fn leave(&mut self, reason: LeaveReason) {
        self.watchdog = None;
        if let Some(member) = self.member.take() {
            self.service.detach(&member, reason);
        }
    }
}

/// Carries out one phase of a member's step. `number` is the trainer's number for that step.
async fn step_request(
    service: &SharingService,
    member: &MemberId,
    number: u64,
    action: ShareAction,
) -> Result<Reply, Failure> {
    let drains = &service.cluster.drains;
    // A member that a drain has detached is told of the drain, so that its trainer waits.
    let blame_drain = |failure| drains.check_not_drained().err().unwrap_or(failure);
    if let ShareAction::Begin(_) = action {
        drains.check_not_drained()?;
    }
    let known = service.with_local_member(member, |local_member| {
        let LocalMember {
            run,
            name,
            step_number,
            step,
            ..
        } = local_member;
        (run.clone(), name.clone(), *step_number, step.clone())
    });
    let (run, name, latest_number, mut step) = known.map_err(blame_drain)?;
    if number < latest_number {
        return Err(FailureKind::Failed.because("that step has been overtaken by a later one"));
    }
    let run_and_name = (&run, &name);

    match action {
        ShareAction::Begin(begin) if number > latest_number => {
            step = Some(begin_step(service, member, run_and_name, number, begin)?)
        }
        ShareAction::Begin(_) | ShareAction::Wait => {}
        ShareAction::Load { attempt, chosen } => {
            service
                .drive_machine(|machine, now| machine.load(now, member, attempt, chosen.as_deref()))
                .map_err(to_failure)?;
        }
        ShareAction::End { taken } => {
            end_step(service, member, run_and_name, number, taken)?;
            return run_status(service, member);
        }
        ShareAction::Report {
            samples,
            seconds,
            loss,
        } => {
            service.round_log.trainers.stepped(run_and_name);
            service.losses.record(&run, seconds, samples, loss);
            return run_status(service, member);
        }
    }

    let step = step.ok_or_else(|| FailureKind::Failed.because("that step has ended"))?;
    let instruction = service
        .next_instruction(member, &step)
        .await
        .map_err(blame_drain)?;
    record_outcome(service, member, run_and_name, &instruction)?;
    Ok(Reply::Instruction(Box::new(instruction)))
}

/// Keeps for the round log what an instruction shows: a completed round, or a mismatch.
fn record_outcome(
    service: &SharingService,
    member: &MemberId,
    run_and_name: (&RunName, &MemberName),
    instruction: &Instruction,
) -> Result<(), Failure> {
    match instruction {
        Instruction::Take { round, .. } => service.with_local_member(member, |local_member| {
            let transfer = local_member
                .last_pull_started
                .map_or(Duration::ZERO, |at| clock::now() - at);
            local_member.completed_round = Some((*round, transfer));
        })?,
        Instruction::Ended {
            ending: Ending::Mismatch { text },
        } => service
            .round_log
            .failed(run_and_name, IncidentKind::Mismatch, text),
        _ => {}
    }
    Ok(())
}

/// Gives a new step its id, and starts it in the machine.
fn begin_step(
    service: &SharingService,
    member: &MemberId,
    run_and_name: (&RunName, &MemberName),
    number: u64,
    begin: Begin,
) -> Result<StepId, Failure> {
    let step = StepId {
        node: member.node.clone(),
        serial: service.ids.next_serial(),
    };
    service.with_local_member(member, |local_member| {
        local_member.step_number = number;
        local_member.step = Some(step.clone());
    })?;
    service.round_log.end_eviction(run_and_name);
    service.round_log.tensors_ready(run_and_name);
    service
        .drive_machine(|machine, now| machine.begin(now, member, step.clone(), begin))
        .map_err(to_failure)?;
    Ok(step)
}

/// Ends the member's step, and records its timing.
fn end_step(
    service: &SharingService,
    member: &MemberId,
    run_and_name: (&RunName, &MemberName),
    number: u64,
    taken: u64,
) -> Result<(), Failure> {
    let round = service.with_local_member(member, |local_member| {
        local_member.step_number = number;
        local_member.step = None;
        local_member.last_pull_started = None;
        local_member.completed_round.take()
    })?;
    service.round_log.step_ended(run_and_name, round);
    service
        .drive_machine(|machine, now| machine.end(now, member, taken))
        .map_err(to_failure)
}

fn run_status(service: &SharingService, member: &MemberId) -> Result<Reply, Failure> {
    let (members, requested) = service
        .state
        .lock()
        .machine
        .run_view(member)
        .map_err(to_failure)?;
    Ok(Reply::RunView { members, requested })
}
