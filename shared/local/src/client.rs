//! A trainer written in Rust: one vector of f32, attached through the same socket as a script.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use zwerm_core::averaging::{Lineage, MemberRole, Resume, StepOptions, StepStatus};
use zwerm_core::cluster::{MemberId, RunName};
use zwerm_core::tensor::{Dtype, TensorSpec};
use zwerm_proto::local::{Attach, Deed, News, PlacedTensor, Reply, Request};
use zwerm_proto::{Failure, FailureKind};

use crate::{Arena, Connection};

/// An agent answers every request within seconds, unless it is frozen.
const ANSWER_LIMIT: Duration = Duration::from_secs(15);

/// Detaches when it is dropped.
pub struct Trainer {
    connection: Connection,
    member: MemberId,
    pub tensor: Arena,
    /// Holds the mean after a step that ended `done`.
    pub mean: Arena,
}

impl Trainer {
    pub async fn attach(socket: &Path, run: RunName, elements: usize) -> Result<Self, Failure> {
        Self::attach_with(socket, run, elements, None).await
    }

    /// With a lineage it is a training member, and goes on alone if it has to.
    pub async fn attach_with(
        socket: &Path,
        run: RunName,
        elements: usize,
        lineage: Option<Lineage>,
    ) -> Result<Self, Failure> {
        let mut connection = Connection::open(socket).await?;
        let arena =
            || Arena::create(4 * elements).map_err(|error| FailureKind::Failed.because(error));
        let (tensor, mean) = (arena()?, arena()?);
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
            slate: false,
            lineage,
            may_remain: false,
        }));
        match checked(connection.ask(&request, &[mean.as_fd(), tensor.as_fd()])).await? {
            Reply::Attached { member, .. } => Ok(Self {
                connection,
                member,
                tensor,
                mean,
            }),
            other => Err(unexpected(&other)),
        }
    }

    /// Takes a step to its end, with the tensor as it is now.
    pub async fn step(&mut self, options: StepOptions) -> Result<StepStatus, Failure> {
        let mut request = Request::Start {
            member: self.member.clone(),
            options,
            number: None,
        };
        loop {
            let status = match checked(self.connection.ask(&request, &[])).await? {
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

    /// Without this, its agent reports that the trainer vanished.
    pub async fn close(mut self) {
        checked(self.connection.ask(&Request::Detach, &[]))
            .await
            .ok();
    }

    /// For a training member.
    pub async fn tell(&mut self, deed: Deed) -> Result<News, Failure> {
        let member = self.member.clone();
        match checked(self.connection.ask(&Request::Train { member, deed }, &[])).await? {
            Reply::News(news) => Ok(*news),
            other => Err(unexpected(&other)),
        }
    }

    /// Whether an operator has asked for a step since the last one.
    pub async fn is_requested(&mut self) -> Result<bool, Failure> {
        let request = Request::Member {
            member: self.member.clone(),
        };
        match checked(self.connection.ask(&request, &[])).await? {
            Reply::Member { member } => Ok(member.requested),
            other => Err(unexpected(&other)),
        }
    }
}

pub(crate) async fn checked(
    asking: impl Future<Output = std::io::Result<Reply>>,
) -> Result<Reply, Failure> {
    match tokio::time::timeout(ANSWER_LIMIT, asking).await {
        Ok(Ok(Reply::Error(failure))) => Err(failure),
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(error)) => {
            Err(FailureKind::Unreachable.because(format!("the agent is gone: {error}")))
        }
        Err(_) => Err(FailureKind::Unreachable.because("the agent does not answer")),
    }
}

pub(crate) fn unexpected(reply: &Reply) -> Failure {
    FailureKind::Failed.because(format!("the agent answered out of turn: {reply:?}"))
}
