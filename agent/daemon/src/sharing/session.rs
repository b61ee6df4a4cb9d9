//! Answers what one local connection asks about sharing members.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Duration, Level, MemberId, MemberName, MishapKind, StepId};
use zwerm_core::sharing::{
    Cue, Ending, MemberSpec, Method, Rejection, Trail, Vertex, Wait, WaitKind,
};
use zwerm_core::tensor::Layout;
use zwerm_local::{Process, memory};
use zwerm_proto::local::{Act, Join, Reply, WAIT_LIMIT};
use zwerm_proto::peer::topic;
use zwerm_proto::units::show_size;
use zwerm_proto::{Failure, FailureKind};

use super::supplies::Supplies;
use super::{Attachment, SharingService, to_failure};
use crate::agent::Agent;
use crate::{clock, vigil};

/// How long a drain waits for a step that stands still.
const LAST_ROUND: Duration = Duration::from_secs(5);

/// A member lasts as long as the session that attached it.
pub struct Session {
    agent: Arc<Agent>,
    pid: Option<i32>,
    member: Option<MemberId>,
    watch: Option<AbortOnDropHandle<()>>,
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(member) = &self.member {
            self.agent.sharing.detach(member, vigil::TRAINER_GONE);
        }
    }
}

impl Session {
    pub fn new(agent: Arc<Agent>, pid: Option<i32>) -> Self {
        Self {
            agent,
            pid,
            member: None,
            watch: None,
        }
    }

    /// Says whether it had a member.
    pub fn leave(&mut self) -> bool {
        self.watch = None;
        let member = self.member.take();
        member.is_some_and(|member| self.agent.sharing.detach(&member, vigil::TRAINER_CLOSED))
    }

    /// Returns if it has a member, once a drain has taken that out.
    pub async fn dismissed(&self) {
        let (service, Some(member)) = (&self.agent.sharing, &self.member) else {
            return std::future::pending().await;
        };
        loop {
            service.cluster.until_drained(true).await;
            if !service.is_mixing(member) {
                service.detach(member, vigil::DRAINED);
                return;
            }
            clock::sleep(LAST_ROUND * 0.02).await;
        }
    }

    /// Returns once this node knows of the others' members, and they know of this one.
    pub async fn join(&mut self, join: Join, descriptors: Vec<OwnedFd>) -> Result<Reply, Failure> {
        if self.member.is_some() {
            return Err(Failure::usage("a connection attaches one member at a time"));
        }
        let (service, cluster) = (self.agent.sharing.clone(), &self.agent.cluster);
        let method: Method = join.codec.parse().map_err(Failure::usage)?;
        let layout = Arc::new(Layout::try_from(join.tensors).map_err(Failure::usage)?);
        if method.has_public_copy() {
            memory::check_room(layout.bytes() as u64)
                .map_err(|error| FailureKind::Failed.because(format!("codec {method}: {error}")))?;
        }
        let supplies =
            Arc::new(Supplies::new(&layout, method, descriptors).map_err(Failure::usage)?);
        let spec = || MemberSpec {
            run: join.run.clone(),
            token: join.token,
            rank: join.rank,
            layout: layout.clone(),
            method,
            min_members: join.min_members,
            trains: join.trains,
            resume: join.resume.clone(),
        };
        cluster.acquainted().await;
        service.averaging.check_welcome()?;
        let mut attached = service.attach(spec(), &supplies);
        if let Err(Rejection::RankTaken(..)) = attached {
            // Its last holder may have left a moment ago.
            cluster.poll_peers().await;
            attached = service.attach(spec(), &supplies);
        }
        let (member, name, vertex) = attached.map_err(to_failure)?;
        self.member = Some(member.clone());
        service.averaging.timekeeper.arrived((&join.run, &name));
        let (run, size) = (&join.run, show_size(layout.bytes() as u64));
        let text = format!("{name} joined run {run} at vertex {vertex}, with {size} of tensors");
        cluster.events.log(Level::Info, "member_attached", text);
        if let Some(process) = self.pid.and_then(|pid| Process::open(pid).ok()) {
            let (member, run, name) = (member.clone(), run.clone(), name.clone());
            self.watch = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                let judge = |frozen| service.drive(|m, now| m.trainer_frozen(now, &member, frozen));
                let watchers = (&*service.cluster, &*service.averaging.timekeeper);
                vigil::keep(watchers, (&run, &name), process, judge).await;
                service.detach(&member, vigil::TRAINER_GONE);
            })));
        }
        cluster.tell_all(topic::SEATS).await;
        let offsets: Vec<_> = layout.ranges().iter().map(|range| range.start).collect();
        Ok(Reply::Joined {
            member,
            name,
            vertex,
            sum_offsets: offsets
                .iter()
                .map(|&at| supplies.mixer.sum_offset(at))
                .collect(),
            offsets,
        })
    }

    pub async fn act(&self, member: &MemberId, number: u64, act: Act) -> Result<Reply, Failure> {
        let service = &self.agent.sharing;
        if let Act::Begin(_) = act {
            service.cluster.check_undrained()?;
        }
        let known = service.with(member, |a| {
            (a.run.clone(), a.name.clone(), a.latest.clone())
        });
        let (run, name, (latest, mut step)) = known.map_err(|error| service.excuse(error))?;
        let timekeeper = &service.averaging.timekeeper;
        if number < latest {
            return Err(FailureKind::Failed.because("that step has been overtaken by a later one"));
        }
        let set_latest = |step| service.with(member, |a| a.latest = (number, step));
        let wants_cue = matches!(act, Act::Begin(_) | Act::Wait | Act::Load { .. });
        match act {
            Act::Begin(begin) if number > latest => {
                let (node, serial) = (member.node.clone(), service.serial());
                let id = step.insert(StepId { node, serial }).clone();
                set_latest(step.clone())?;
                timekeeper.stepped((&run, &name));
                timekeeper.ready((&run, &name));
                service.drive(|machine, now| machine.begin(now, member, id, begin))
            }
            Act::Begin(_) | Act::Wait => Ok(()),
            Act::Load { turn, chosen } => {
                service.drive(|machine, now| machine.load(now, member, turn, chosen.as_deref()))
            }
            Act::End { taken } => {
                set_latest(None)?;
                let (_, had) = service.with(member, |a| (a.pulled.take(), a.had.take()))?;
                timekeeper.ended((&run, &name), had);
                service.drive(|machine, now| machine.end(now, member, taken))
            }
            Act::Report {
                samples,
                seconds,
                loss,
            } => {
                self.agent.training.record(&run, seconds, samples, loss);
                Ok(())
            }
            Act::Unknown => return Err(Failure::usage("this agent is too old for that request")),
        }
        .map_err(to_failure)?;
        if wants_cue {
            let step = step.ok_or_else(|| FailureKind::Failed.because("that step has ended"))?;
            let cue = (service.await_cue(member, &step).await).map_err(|e| service.excuse(e))?;
            match &cue {
                Cue::Take { round, .. } => service.with(member, |a| {
                    a.had = Some((
                        *round,
                        a.pulled.map_or(Duration::ZERO, |at| clock::now() - at),
                    ));
                })?,
                Cue::Ended {
                    ending: Ending::Mismatch { text },
                } => timekeeper.failed((&run, &name), MishapKind::Mismatch, text),
                _ => {}
            }
            return Ok(Reply::Cue(Box::new(cue)));
        }
        let outlook = service.inner.lock().machine.outlook(member);
        let (members, requested) = outlook.map_err(to_failure)?;
        Ok(Reply::Outlook { members, requested })
    }
}

impl SharingService {
    /// What fails for a member that a drain has taken out is put down to that.
    fn excuse(&self, failure: Failure) -> Failure {
        self.cluster.check_undrained().err().unwrap_or(failure)
    }

    /// Whether it has a step that is getting somewhere.
    fn is_mixing(&self, member: &MemberId) -> bool {
        let runs = self.inner.lock().machine.status(clock::now());
        let mut members = runs.iter().flat_map(|run| &run.members);
        let step = members
            .find(|m| m.id == *member)
            .and_then(|m| m.step.as_ref());
        step.is_some_and(|step| step.still_for < LAST_ROUND)
    }

    fn serial(&self) -> u64 {
        self.averaging.drive(|machine, _| machine.serial())
    }

    fn attach(
        &self,
        spec: MemberSpec,
        supplies: &Arc<Supplies>,
    ) -> Result<(MemberId, MemberName, Vertex), Rejection> {
        let (run, node, serial) = (spec.run.clone(), self.cluster.node.clone(), self.serial());
        let member = MemberId { node, serial };
        let (name, vertex) =
            self.drive(|machine, now| machine.attach(now, member.clone(), spec))?;
        let attachment = Attachment {
            run,
            name: name.clone(),
            supplies: supplies.clone(),
            latest: (0, None),
            packs: 0,
            sum: None,
            pulls: JoinSet::new(),
            trail: Trail::default(),
            pulled: None,
            had: None,
            cue_changed: Arc::default(),
        };
        self.inner
            .lock()
            .attachments
            .insert(member.clone(), attachment);
        Ok((member, name, vertex))
    }

    /// Says whether it was attached.
    fn detach(&self, member: &MemberId, deed: &str) -> bool {
        self.drive(|machine, now| machine.detach(now, member));
        let Some(Attachment {
            run,
            name,
            cue_changed,
            ..
        }) = self.inner.lock().attachments.remove(member)
        else {
            return false;
        };
        (self.averaging.timekeeper).left((&run, &name), deed == vigil::TRAINER_GONE);
        let text = format!("run {run}: {name} {deed}");
        self.cluster
            .events
            .log(Level::Info, "member_detached", text);
        cue_changed.notify_waiters();
        true
    }

    fn with<T>(
        &self,
        member: &MemberId,
        act: impl FnOnce(&mut Attachment) -> T,
    ) -> Result<T, Failure> {
        let attachments = &mut self.inner.lock().attachments;
        (attachments.get_mut(member).map(act))
            .ok_or_else(|| to_failure(Rejection::NoMember(member.clone())))
    }

    async fn await_cue(&self, member: &MemberId, step: &StepId) -> Result<Cue, Failure> {
        let until = clock::now() + WAIT_LIMIT;
        let cue_changed = self.with(member, |attachment| attachment.cue_changed.clone())?;
        loop {
            let changed = cue_changed.notified();
            let (now, cue) = (clock::now(), self.cue(member, step)?);
            if !matches!(cue, Cue::Wait { .. }) || now >= until {
                return Ok(cue);
            }
            tokio::time::timeout((until - now).into(), changed)
                .await
                .ok();
        }
    }

    fn cue(&self, member: &MemberId, step: &StepId) -> Result<Cue, Failure> {
        let inner = &mut *self.inner.lock();
        let attachment = inner.attachments.get(member);
        attachment.inspect(|attachment| attachment.count(&mut inner.machine, member));
        Ok(
            match inner
                .machine
                .cue(clock::now(), member, step)
                .map_err(to_failure)?
            {
                Cue::Load { .. } if attachment.is_some_and(|a| a.packs > 0) => Cue::Wait {
                    wait: Wait {
                        kind: WaitKind::Tensors,
                        who: Vec::new(),
                        text: "its agent to let go of its last tensors".to_owned(),
                    },
                },
                cue => cue,
            },
        )
    }
}
