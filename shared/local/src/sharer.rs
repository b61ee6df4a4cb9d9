//! A Rust client that mixes one vector of f32 with its neighbours, through the same socket as a
//! Python script.
//!
//! Call [`Sharer::join`] once, and [`Sharer::step`] for each round.

use std::os::fd::AsFd;
use std::path::Path;

use zwerm_core::cluster::{MemberId, RunName};
use zwerm_core::sharing::{Begin, Ending, Instruction, SLOTS, TrainerToken, Vertex};
use zwerm_core::tensor::{Dtype, TensorSpec};
use zwerm_proto::local::{Join, Reply, Request, ShareAction};
use zwerm_proto::{Failure, FailureKind};

use crate::reply::{await_reply, unexpected};
use crate::{Arena, Connection};

/// A member of a sharing run. Dropping it detaches it. It does not survive a restart of its agent.
pub struct Sharer {
    connection: Connection,
    member: MemberId,
    /// The buffer for the sum of the neighbours' flows, and then a buffer for each slot.
    arenas: Vec<Arena>,
    /// How many steps have begun. It is the `number` in the current step's requests.
    steps: u64,
    /// The number of the latest attempt whose sum was added to the values.
    taken: u64,
}

impl Sharer {
    /// Joins a sharing run, with `rank` as its vertex in the graph. `token` identifies this
    /// trainer, and must differ from that of every other member of the run.
    pub async fn join(
        socket: &Path,
        run: RunName,
        token: TrainerToken,
        rank: Vertex,
        elements: usize,
    ) -> Result<Self, Failure> {
        let mut connection = Connection::open(socket).await?;
        let arenas: Result<Vec<_>, _> = (0..=SLOTS)
            .map(|_| Arena::create(size_of::<f32>() * elements))
            .collect();
        let arenas = arenas.map_err(|error| FailureKind::Failed.because(error))?;
        let request = Request::Join(Box::new(Join {
            run,
            token,
            rank: Some(rank),
            codec: "none".to_owned(),
            tensors: vec![TensorSpec {
                name: "0".to_owned(),
                dtype: Dtype::F32,
                shape: vec![elements as u64],
            }],
            min_members: None,
            trains: false,
            resume: None,
        }));
        let descriptors: Vec<_> = arenas.iter().map(AsFd::as_fd).collect();
        match await_reply(connection.ask(&request, &descriptors)).await? {
            Reply::Joined { member, .. } => Ok(Self {
                connection,
                member,
                arenas,
                steps: 0,
                taken: 0,
            }),
            other => Err(unexpected(&other)),
        }
    }

    /// Mixes `values` with its neighbours'. Returns the round, or how the step ended without one.
    pub async fn step(&mut self, values: &mut [f32]) -> Result<Result<u64, Ending>, Failure> {
        self.steps += 1;
        let mut action = ShareAction::Begin(Begin::default());
        let result = loop {
            action = match self.ask(action).await? {
                Reply::Instruction(instruction) => match *instruction {
                    Instruction::Load { attempt, slot, .. } if slot < SLOTS => {
                        let slot_values = self.arenas[1 + slot].bytes_mut().as_chunks_mut().0;
                        for (to, value) in slot_values.iter_mut().zip(&*values) {
                            *to = value.to_le_bytes();
                        }
                        ShareAction::Load {
                            attempt,
                            chosen: None,
                        }
                    }
                    Instruction::Take {
                        attempt,
                        round,
                        has_sum,
                        ..
                    } => {
                        if has_sum {
                            let flows = self.arenas[0].bytes().as_chunks().0;
                            for (value, flow) in values.iter_mut().zip(flows) {
                                *value += f32::from_le_bytes(*flow);
                            }
                        }
                        self.taken = attempt;
                        break Ok(round);
                    }
                    Instruction::Ended { ending } => break Err(ending),
                    _ => ShareAction::Wait,
                },
                other => return Err(unexpected(&other)),
            };
        };
        self.ask(ShareAction::End { taken: self.taken }).await?;
        Ok(result)
    }

    async fn ask(&mut self, action: ShareAction) -> Result<Reply, Failure> {
        let request = Request::Share {
            member: self.member.clone(),
            number: self.steps,
            action,
        };
        await_reply(self.connection.ask(&request, &[])).await
    }
}
