//! A Rust client that averages one vector of f32, through the same socket as a Python script.
//!
//! Call [`Trainer::attach`] once. For each round, fill [`Trainer::tensor`], call [`Trainer::step`],
//! and read [`Trainer::mean`].

use std::os::fd::AsFd;
use std::path::Path;

use zwerm_core::averaging::{Lineage, MemberRole, Resume, StepOptions, StepStatus};
use zwerm_core::cluster::{MemberId, RunName};
use zwerm_core::tensor::{Dtype, TensorSpec};
use zwerm_proto::local::{Attach, PlacedTensor, Reply, Request, TrainAction, TrainingStatus};
use zwerm_proto::{Failure, FailureKind};

use crate::reply::{await_reply, unexpected};
use crate::{Arena, Connection};

/// A member of an averaging or training run. Dropping it detaches it.
pub struct Trainer {
    connection: Connection,
    member: MemberId,
    /// The values that the next step contributes, as little-endian f32.
    pub tensor: Arena,
    /// Holds the mean after a step that ended `done`.
    pub mean: Arena,
}

impl Trainer {
    pub async fn attach(socket: &Path, run: RunName, elements: usize) -> Result<Self, Failure> {
        Self::attach_with(socket, run, elements, None).await
    }

    /// Attaches to a run. With a `lineage`, this is a training member, which may also complete
    /// rounds alone.
    pub async fn attach_with(
        socket: &Path,
        run: RunName,
        elements: usize,
        lineage: Option<Lineage>,
    ) -> Result<Self, Failure> {
        let mut connection = Connection::open(socket).await?;
        let arena = || {
            Arena::create(size_of::<f32>() * elements)
                .map_err(|error| FailureKind::Failed.because(error))
        };
        let tensor = arena()?;
        let mean = arena()?;
        let spec = TensorSpec {
            name: "0".to_owned(),
            dtype: Dtype::F32,
            shape: vec![elements as u64],
        };
        let request = Request::Attach(Box::new(Attach {
            run,
            target_group_size: None,
            min_group_size: if lineage.is_some() { 1 } else { 2 },
            codec: "none".to_owned(),
            tensors: vec![PlacedTensor {
                spec,
                arena: 1,
                offset: 0,
            }],
            role: MemberRole::Full,
            bandwidth: None,
            resume: Resume::default(),
            has_status_record: false,
            lineage,
            may_go_below_min: false,
        }));
        match await_reply(connection.ask(&request, &[mean.as_fd(), tensor.as_fd()])).await? {
            Reply::Attached { member, .. } => Ok(Self {
                connection,
                member,
                tensor,
                mean,
            }),
            other => Err(unexpected(&other)),
        }
    }

    /// Runs one step to its end, with the current contents of `tensor`.
    pub async fn step(&mut self, options: StepOptions) -> Result<StepStatus, Failure> {
        let mut request = Request::Start {
            member: self.member.clone(),
            options,
            number: None,
        };
        loop {
            let status = match await_reply(self.connection.ask(&request, &[])).await? {
                Reply::Step { step } => *step,
                other => return Err(unexpected(&other)),
            };
            request = match status.id.clone() {
                _ if status.outcome.is_some() => return Ok(status),
                step if status.triggered && !status.loaded => Request::Trigger {
                    step,
                    loaded: true,
                    gather: None,
                    trainer_timeout: None,
                },
                step => Request::Wait {
                    step,
                    owner: true,
                    limit: None,
                },
            };
        }
    }

    /// Detaches cleanly. Without this, the agent reports that the trainer vanished.
    pub async fn close(mut self) {
        await_reply(self.connection.ask(&Request::Detach, &[]))
            .await
            .ok();
    }

    /// Sends a training member's request to the agent, and returns its reply.
    pub async fn tell(&mut self, action: TrainAction) -> Result<TrainingStatus, Failure> {
        let member = self.member.clone();
        match await_reply(self.connection.ask(&Request::Train { member, action }, &[])).await? {
            Reply::TrainingStatus(news) => Ok(*news),
            other => Err(unexpected(&other)),
        }
    }

    /// Whether an operator has asked for a step since the last one.
    pub async fn is_requested(&mut self) -> Result<bool, Failure> {
        let request = Request::Member {
            member: self.member.clone(),
        };
        match await_reply(self.connection.ask(&request, &[])).await? {
            Reply::Member { member } => Ok(member.requested),
            other => Err(unexpected(&other)),
        }
    }
}
