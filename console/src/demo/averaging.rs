//! The demo's two averaging runs. Each has a trainer on every agent, attached through its socket
//! like any script. In each round a trainer makes new data, and checks every value of the mean.
//!
//! `Trainers::start` starts them, and `keep_training` is each one's loop.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration as StdDuration, Instant};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tokio::sync::{Barrier, mpsc};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;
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
const POLL_INTERVAL: StdDuration = StdDuration::from_millis(100);

/// A round whose mean has been checked, and was right.
#[derive(Serialize)]
pub struct CheckedRound {
    pub run: &'static str,
    pub round: u64,
    pub members: usize,
    pub bytes: u64,
    pub seconds: Duration,
    #[serde(skip)]
    pub at: Instant,
}

impl fmt::Display for CheckedRound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "run {}, round {}: {} averaged {} in {}, checked",
            self.run,
            self.round,
            count(self.members, "member"),
            show::size(self.bytes),
            self.seconds
        )
    }
}

/// The trainers' tasks, and their reports of the rounds that they have checked.
pub struct Trainers {
    tasks: JoinSet<Result<()>>,
    reports: mpsc::Receiver<CheckedRound>,
    /// By run and round: how many members have checked it so far.
    checks: BTreeMap<(&'static str, u64), usize>,
}

impl Trainers {
    /// Starts a trainer for each of the two runs on each agent's socket.
    pub fn start(sockets: Vec<PathBuf>) -> Self {
        let (sender, reports) = mpsc::channel(2 * sockets.len());
        let all_attached = Arc::new(Barrier::new(2 * sockets.len()));
        let mut tasks = JoinSet::new();
        for (index, socket) in sockets.iter().enumerate() {
            // The nodes differ in speed, so that the console has a straggler to show.
            let compute_time =
                StdDuration::from_millis(800 + 800 * index as u64 / sockets.len() as u64);
            for run in [AUTOMATIC, MANUAL] {
                let training = run_trainer(
                    socket.clone(),
                    run,
                    compute_time,
                    all_attached.clone(),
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
            checks: BTreeMap::new(),
        }
    }

    /// The next round that all its members have checked, or the error that ended a trainer.
    pub async fn next_round(&mut self) -> Result<CheckedRound> {
        loop {
            let checked = tokio::select! {
                Some(ended) = self.tasks.join_next() => {
                    return ended?.and_then(|()| bail!("a trainer stopped"));
                }
                Some(checked) = self.reports.recv() => checked,
                else => std::future::pending().await,
            };
            // An earlier round that still lacks a check has lost a member, and will never get it.
            self.checks
                .retain(|&(run, round), _| run != checked.run || round >= checked.round);
            let key = (checked.run, checked.round);
            let checks = self.checks.remove(&key).unwrap_or(0) + 1;
            if checks == checked.members {
                return Ok(checked);
            }
            self.checks.insert(key, checks);
        }
    }
}

/// Trains for ever, and attaches again whenever its agent has been lost.
async fn run_trainer(
    socket: PathBuf,
    run: &'static str,
    compute_time: StdDuration,
    all_attached: Arc<Barrier>,
    reports: mpsc::Sender<CheckedRound>,
) -> Result<()> {
    let mut trainer = Trainer::attach(&socket, run.parse()?, ELEMENTS).await;
    all_attached.wait().await;
    loop {
        let training = async { keep_training(trainer?, run, compute_time, &reports).await };
        pause_if_agent_lost(training.await).await?;
        trainer = Trainer::attach(&socket, run.parse()?, ELEMENTS).await;
    }
}

/// If work ended because its agent is gone or drained, this pauses and succeeds, so that the caller
/// can attach again. Any other error is passed on.
pub async fn pause_if_agent_lost(ended: Result<()>) -> Result<()> {
    sleep(POLL_INTERVAL).await;
    ended.or_else(|error| match Failure::from_chain(error.as_ref()).kind {
        FailureKind::Unreachable => Ok(()),
        _ => Err(error),
    })
}

/// Makes data, steps, checks the mean and pretends to compute, until an error ends it.
async fn keep_training(
    mut trainer: Trainer,
    run: &'static str,
    compute_time: StdDuration,
    reports: &mpsc::Sender<CheckedRound>,
) -> Result<()> {
    loop {
        let seed: u32 = rand::random();
        trainer = spawn_blocking(move || {
            probe::fill(seed, trainer.tensor.bytes_mut());
            trainer
        })
        .await?;
        // Each member gets all members' seeds, from which it can work out the right mean.
        let options = StepOptions {
            require_trigger: run == MANUAL,
            gather: seed.to_le_bytes().to_vec().into(),
            ..StepOptions::default()
        };
        if let Some(Outcome::Done(round)) = trainer.step(options).await?.outcome {
            let seeds = round
                .gathered
                .iter()
                .map(|bytes| Ok(u32::from_le_bytes(bytes[..].try_into()?)))
                .collect::<Result<Vec<_>>>()?;
            let check = move || (probe::first_error(&seeds, trainer.mean.bytes()), trainer);
            let first_error;
            (first_error, trainer) = spawn_blocking(check).await?;
            if let Some(index) = first_error {
                bail!(
                    "the mean of round {} is wrong at element {index}",
                    round.number
                );
            }
            let checked = CheckedRound {
                run,
                round: round.number,
                members: round.members.len(),
                bytes: 4 * ELEMENTS as u64,
                seconds: round.seconds,
                at: Instant::now(),
            };
            reports.send(checked).await?;
        }
        let until = Instant::now() + compute_time;
        while Instant::now() < until && !trainer.is_requested().await? {
            sleep(POLL_INTERVAL).await;
        }
    }
}
