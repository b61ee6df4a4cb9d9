//! Answers the requests of one local connection from a trainer.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use zwerm_core::averaging::{CancelScope, MemberSpec, Rejection, StepStatus};
use zwerm_core::cluster::clean;
use zwerm_core::tensor::Layout;
use zwerm_local::{Arena, Buffers};
use zwerm_proto::local::{Attach, Reply, Request, WAIT_LIMIT};
use zwerm_proto::{Failure, FailureKind};

use super::{AveragingService, Membership, to_failure};

const TRAINER: &str = "its trainer";

pub struct TrainerSession {
    service: Arc<AveragingService>,
    membership: Option<Membership>,
}

impl TrainerSession {
    pub fn new(service: Arc<AveragingService>) -> Self {
        Self {
            service,
            membership: None,
        }
    }

    pub async fn answer(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Reply, Failure> {
        let service = &self.service;
        let step = match request {
            Request::Attach(attach) => return self.attach(attach, descriptors).await,
            Request::Detach => {
                if let Some(mut membership) = self.membership.take() {
                    membership.parting = "was closed by its trainer";
                }
                return Ok(Reply::Detached);
            }
            Request::Member { member } => {
                let member = service
                    .drive(|machine, now| machine.member(now, &member))
                    .map_err(to_failure)?;
                return Ok(Reply::Member {
                    member: Box::new(member),
                });
            }
            Request::Cancel { step } => {
                let in_time = service.command(|machine, now| {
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
                Some(step) => service.command(|machine, now| {
                    machine.cancel(now, &step, CancelScope::Step, TRAINER)?;
                    machine.step(now, &step)
                }),
            },
            Request::Status { step } => service
                .drive(|machine, now| machine.step(now, &step))
                .map_err(to_failure),
            Request::Wait { step, owner } => {
                let needs_owner = |step: &StepStatus| owner && step.triggered && !step.loaded;
                service
                    .wait(&step, WAIT_LIMIT, |step| {
                        step.outcome.is_some() || needs_owner(step)
                    })
                    .await
            }
            Request::Trigger { step, loaded } => {
                service.command(|machine, now| match machine.trigger(now, &step, loaded) {
                    Ok(()) | Err(Rejection::Finished(_)) => machine.step(now, &step),
                    Err(rejection) => Err(rejection),
                })
            }
            Request::Change { step, change } => service.command(|machine, now| {
                machine.change(now, &step, change)?;
                machine.step(now, &step)
            }),
            Request::Hello { .. } | Request::Console | Request::Unknown => Err(FailureKind::Usage
                .because("this agent does not know that request: it may be too old")),
        };
        Ok(Reply::Step {
            step: Box::new(step?),
        })
    }

    async fn attach(
        &mut self,
        attach: Attach,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Reply, Failure> {
        let wrong = |cause: &dyn std::fmt::Display| FailureKind::Usage.because(cause);
        if self.membership.is_some() {
            return Err(wrong(&"a connection attaches one member at a time"));
        }
        if attach.codec != "none" {
            return Err(wrong(&format!(
                "this agent has no codec \"{}\": it has only \"none\"",
                clean(&attach.codec)
            )));
        }
        // The first arena is for the mean, so a tensor that claims to lie in it lies nowhere.
        let places: Vec<_> = attach
            .tensors
            .iter()
            .map(|t| (t.arena.wrapping_sub(1), t.offset))
            .collect();
        let specs: Vec<_> = attach
            .tensors
            .into_iter()
            .map(|tensor| tensor.spec)
            .collect();
        let layout = Arc::new(Layout::try_from(specs).map_err(|error| wrong(&error))?);
        let mut arenas = descriptors
            .into_iter()
            .map(|file| Arena::open(file).map_err(|error| wrong(&error)));
        let output = arenas
            .next()
            .ok_or_else(|| wrong(&"no shared memory came with the request"))??;
        let buffers = Buffers::new(&layout, output, arenas.collect::<Result<_, _>>()?, places);
        let buffers = Arc::new(buffers.map_err(|error| wrong(&error))?);

        let offsets = layout.ranges().iter().map(|range| range.start).collect();
        let spec = MemberSpec {
            run: attach.run,
            layout,
            target: attach.target_group_size,
            min: attach.min_group_size,
        };
        let card = &self
            .membership
            .insert(self.service.attach(spec, buffers).await?)
            .card;
        Ok(Reply::Attached {
            member: card.id.clone(),
            name: card.name.clone(),
            offsets,
        })
    }
}
