//! The demo's trainers: two on each agent, attached through its socket like any script. Each
//! round they make new data, and check every value of the mean.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration as StdDuration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tokio::sync::{Barrier, mpsc};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep};
use zwerm_core::averaging::{Outcome, StepOptions};
use zwerm_core::cluster::{Duration, count};
use zwerm_core::tensor::probe;
use zwerm_local::Trainer;
use zwerm_proto::{Failure, FailureKind};

use crate::show;

/// This run steps by itself.
pub const AUTOMATIC: &str = "auto";
/// This run waits for the operator's trigger.
pub const MANUAL: &str = "manual";
const ELEMENTS: usize = 4_000_000;
/// How often a trainer that is "computing" looks for an operator's request.
const SAFE_POINT: StdDuration = StdDuration::from_millis(100);

/// A round whose mean was right on every member.
#[derive(Serialize)]
pub struct Checked {
    pub run: &'static str,
    pub round: u64,
    pub members: usize,
    pub bytes: u64,
    pub seconds: Duration,
    #[serde(skip)]
    pub at: std::time::Instant,
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (run, round, seconds) = (self.run, self.round, self.seconds);
        let (members, size) = (count(self.members, "member"), show::size(self.bytes));
        write!(
            f,
            "run {run}, round {round}: {members} averaged {size} in {seconds}, checked"
        )
    }
}

pub struct Trainers {
    tasks: JoinSet<Result<()>>,
    reports: mpsc::Receiver<Checked>,
    /// Rounds that some of their members have checked, and how many.
    partial: Vec<(Checked, usize)>,
}

impl Trainers {
    pub fn start(sockets: Vec<PathBuf>) -> Self {
        let (sender, reports) = mpsc::channel(2 * sockets.len());
        let attached = Arc::new(Barrier::new(2 * sockets.len()));
        let mut tasks = JoinSet::new();
        for (index, socket) in sockets.iter().enumerate() {
            // The machines are uneven, so that the console has someone to be waiting for.
            let compute = StdDuration::from_millis(800 + 800 * index as u64 / sockets.len() as u64);
            for run in [AUTOMATIC, MANUAL] {
                let training = train(
                    socket.clone(),
                    run,
                    compute,
                    attached.clone(),
                    sender.clone(),
                );
                tasks.spawn(async move {
                    training
                        .await
                        .with_context(|| format!("the trainer of run {run} on n{index}"))
                });
            }
        }
        Self {
            tasks,
            reports,
            partial: Vec::new(),
        }
    }

    /// The next round that all its members have checked, or the error that ended a trainer.
    pub async fn next(&mut self) -> Result<Checked> {
        loop {
            let checked = tokio::select! {
                Some(ended) = self.tasks.join_next() => return ended?.and_then(|()| bail!("a trainer stopped")),
                Some(checked) = self.reports.recv() => checked,
                else => std::future::pending().await,
            };
            self.partial.retain(|(earlier, _)| {
                earlier.run != checked.run || earlier.round >= checked.round
            });
            let same = self
                .partial
                .iter()
                .position(|(other, _)| (other.run, other.round) == (checked.run, checked.round));
            let checks = 1 + same.map_or(0, |index| self.partial.remove(index).1);
            if checks == checked.members {
                return Ok(checked);
            }
            self.partial.push((checked, checks));
        }
    }
}

async fn train(
    socket: PathBuf,
    run: &'static str,
    compute: StdDuration,
    attached: Arc<Barrier>,
    reports: mpsc::Sender<Checked>,
) -> Result<()> {
    let mut trainer = Trainer::attach(&socket, run.parse()?, ELEMENTS).await;
    attached.wait().await;
    loop {
        let training = async { keep_training(trainer?, run, compute, &reports).await };
        outlast_agent(training.await).await?;
        trainer = Trainer::attach(&socket, run.parse()?, ELEMENTS).await;
    }
}

/// Pauses and succeeds if the work ended only because its agent is gone or drained.
pub async fn outlast_agent(ended: Result<()>) -> Result<()> {
    sleep(SAFE_POINT).await;
    ended.or_else(|error| match Failure::from_chain(error.as_ref()).kind {
        FailureKind::Unreachable => Ok(()),
        _ => Err(error),
    })
}

async fn keep_training(
    mut trainer: Trainer,
    run: &'static str,
    compute: StdDuration,
    reports: &mpsc::Sender<Checked>,
) -> Result<()> {
    loop {
        let seed: u32 = rand::random();
        trainer = spawn_blocking(move || {
            probe::fill(seed, trainer.tensor.bytes_mut());
            trainer
        })
        .await?;
        let gather = seed.to_le_bytes().to_vec().into();
        let status = trainer
            .step(StepOptions {
                require_trigger: run == MANUAL,
                gather,
                ..StepOptions::default()
            })
            .await?;
        if let Some(Outcome::Done(round)) = status.outcome {
            let seeds = round
                .gathered
                .iter()
                .map(|bytes| Ok(u32::from_le_bytes(bytes[..].try_into()?)));
            let seeds = seeds.collect::<Result<Vec<_>>>()?;
            let wrong;
            (wrong, trainer) =
                spawn_blocking(move || (probe::first_error(&seeds, trainer.mean.bytes()), trainer))
                    .await?;
            if let Some(index) = wrong {
                bail!(
                    "the mean of round {} is wrong at element {index}",
                    round.number
                );
            }
            let (members, bytes) = (round.members.len(), 4 * ELEMENTS as u64);
            reports
                .send(Checked {
                    run,
                    round: round.number,
                    members,
                    bytes,
                    seconds: round.seconds,
                    at: std::time::Instant::now(),
                })
                .await?;
        }
        let until = Instant::now() + compute;
        while Instant::now() < until && !trainer.is_requested().await? {
            sleep(SAFE_POINT).await;
        }
    }
}
