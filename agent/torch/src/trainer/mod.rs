//! The built-in trainer: local SGD on sums, through the same socket as a user's script.
//!
//! A round averages the parameters themselves, so its mean is the run's whole state, and a member
//! catches up by taking part in one at weight 0.

mod checkpoint;
mod llama;
mod shard;
mod sums;

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration as StdDuration, Instant};

use anyhow::{Context, Result, bail};
use tch::nn::{AdamW, Optimizer, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};
use zwerm_core::averaging::{FaultKind, Footing, Lineage, Outcome, StepOptions};
use zwerm_core::cluster::{Duration, count};
use zwerm_local::Trainer as Member;
use zwerm_proto::FailureKind;
use zwerm_proto::local::Deed;

use self::llama::Llama;
use self::shard::Shard;
use self::sums::Batch;
use crate::{Train, devices};

const RATE: f64 = 3e-3;
const WARM_UP_STEPS: f64 = 20.0;
const SAVE_EVERY: StdDuration = StdDuration::from_secs(10);
/// Beyond a period. A round that takes longer is tried again after the next period.
const ROUND_LIMIT: Duration = Duration::from_secs(30);
/// Below the agent, whose heartbeats must not wait for a core.
const NICENESS: i32 = 10;

pub fn run(options: Train) -> Result<()> {
    rustix::process::nice(NICENESS).ok();
    // The model is too small to gain from more, and threads that spin on shared cores lose much.
    tch::set_num_threads(1);
    let device = devices::Device::open(&options.device)?.torch();
    let released = Arc::new(AtomicBool::new(false));
    if options.tether {
        let released = released.clone();
        std::thread::spawn(move || {
            io::copy(&mut io::stdin(), &mut io::sink()).ok();
            released.store(true, Ordering::Relaxed);
        });
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut trainer = Trainer::start(options, device).await?;
        let ended = tokio::select! {
            biased;
            () = async {
                while !released.load(Ordering::Relaxed) {
                    tokio::time::sleep(StdDuration::from_millis(50)).await;
                }
            } => Ok(()),
            ended = trainer.train() => ended,
        };
        trainer.save().and(ended)?;
        trainer.member.close().await;
        Ok(())
    })
}

struct Trainer {
    options: Train,
    device: Device,
    model: Llama,
    optimizer: Optimizer,
    /// By name, which is their order in the flat buffer.
    weights: Vec<(String, Tensor)>,
    shard: Option<Shard>,
    member: Member,
    lineage: Lineage,
    /// The flat weights of `lineage`, unless they have been saved.
    unsaved: Option<Vec<u8>>,
    steps: u64,
    /// Since the last round.
    samples: i64,
}

impl Trainer {
    async fn start(options: Train, device: Device) -> Result<Self> {
        // Made on the CPU from one seed, so that all members start alike.
        tch::manual_seed(0);
        let mut store = VarStore::new(Device::Cpu);
        let model = Llama::new(&store.root(), sums::config());
        store.set_device(device);
        let mut weights: Vec<_> = store.variables().into_iter().collect();
        weights.sort_by(|a, b| a.0.cmp(&b.0));
        let mut lineage = Lineage::default();
        if let Some(folder) = &options.out {
            let saved = checkpoint::load(folder, &shapes(&weights)).map_err(|error| {
                let text = format!("cannot resume from {}: {error:#}", folder.display());
                FailureKind::Usage
                    .because(text)
                    .hint("choose another --out")
            })?;
            if let Some((values, saved)) = saved {
                write_weights(&mut weights, &values);
                lineage = saved;
            }
        }
        let open = |folder| {
            Shard::open(
                folder,
                options.rank,
                options.world_size,
                lineage.position.round,
            )
        };
        let shard = options.data.as_deref().map(open).transpose()?;
        let elements = weights.iter().map(|(_, weight)| weight.numel()).sum();
        let (run, declared) = (options.run.clone(), Some(lineage.clone()));
        let member = Member::attach_with(&options.agent, run, elements, declared).await?;
        say(format!("starts from round {}", lineage.position.round));
        Ok(Self {
            optimizer: AdamW::default().build(&store, RATE)?,
            options,
            device,
            model,
            weights,
            shard,
            member,
            lineage,
            unsaved: None,
            steps: 0,
            samples: 0,
        })
    }

    async fn train(&mut self) -> Result<()> {
        let (held_out, mut saved) = (Batch::held_out(self.device), Instant::now());
        while self
            .options
            .rounds
            .is_none_or(|last| self.lineage.position.round < last)
        {
            let is_level =
                self.member.tell(Deed::Look { fresh: false }).await?.footing == Footing::Level;
            if is_level {
                self.compute().await?;
            }
            let Some(members) = self.average(!is_level).await? else {
                continue;
            };
            let (round, right) = (
                self.lineage.position.round,
                100.0 * held_out.accuracy(&self.model),
            );
            let members = count(members, "member");
            say(format!(
                "round {round} of {members}: {right:.0}% of unseen sums are right"
            ));
            if saved.elapsed() >= SAVE_EVERY || round == 1 {
                self.save()?;
                saved = Instant::now();
            }
        }
        Ok(())
    }

    /// For one period, or until an operator asks for a round.
    async fn compute(&mut self) -> Result<()> {
        let until = Instant::now() + StdDuration::from(self.options.sync_every);
        loop {
            let next = || {
                self.shard
                    .as_mut()
                    .map_or_else(|| Ok(sums::random()), Shard::next)
            };
            let (began, batch) = (Instant::now(), Batch::draw(next, self.device)?);
            let loss = batch.loss(&self.model);
            self.steps += 1;
            self.optimizer
                .set_lr(RATE * (self.steps as f64 / WARM_UP_STEPS).min(1.0));
            self.optimizer.backward_step_clip_norm(&loss, 1.0);
            self.samples += batch.samples();
            let report = Deed::Report {
                samples: batch.samples() as f64,
                loss: Some(loss.double_value(&[])).filter(|loss| loss.is_finite()),
                seconds: began.elapsed().into(),
            };
            let news = self.member.tell(report).await?;
            if news.requested || news.footing == Footing::Behind || Instant::now() >= until {
                return Ok(());
            }
        }
    }

    /// Returns the round's number of members, if there was one.
    async fn average(&mut self, follows: bool) -> Result<Option<usize>> {
        let flat = self
            .weights
            .iter()
            .map(|(_, weight)| weight.detach().flatten(0, -1));
        let flat = Tensor::cat(&flat.collect::<Vec<_>>(), 0);
        flat.copy_data_u8(self.member.tensor.bytes_mut(), flat.numel());
        if follows {
            self.declare(true).await?;
        }
        let options = StepOptions {
            weight: if follows { 0.0 } else { self.samples as f64 },
            timeout: Some(self.options.sync_every + ROUND_LIMIT),
            ..StepOptions::default()
        };
        let members = match self.member.step(options).await?.outcome {
            Some(Outcome::Done(round)) => {
                write_weights(&mut self.weights, self.member.mean.bytes());
                self.unsaved = Some(self.member.mean.bytes().to_vec());
                (self.lineage.position.round, self.lineage.position.attempt) =
                    (round.number, Some(round.attempt));
                self.samples = 0;
                Some(round.members.len())
            }
            Some(Outcome::Failed { fault, .. }) if fault.kind == FaultKind::Mismatch => {
                bail!(FailureKind::Usage.because(fault.text))
            }
            Some(Outcome::Failed { fault, .. }) if fault.kind == FaultKind::NotFinite => {
                bail!(fault.text)
            }
            _ => None,
        };
        self.declare(false).await.map(|()| members)
    }

    async fn declare(&mut self, follows: bool) -> Result<()> {
        let lineage = Lineage {
            follows,
            ..self.lineage.clone()
        };
        self.member.tell(Deed::Declare { lineage }).await?;
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        let Some((folder, values)) = self.options.out.as_ref().zip(self.unsaved.take()) else {
            return Ok(());
        };
        checkpoint::save(folder, &shapes(&self.weights), &values, &self.lineage)
            .with_context(|| format!("cannot save to {}", folder.display()))
    }
}

fn shapes(weights: &[(String, Tensor)]) -> Vec<(String, Vec<usize>)> {
    let shape = |weight: &Tensor| weight.size().iter().map(|&side| side as usize).collect();
    weights
        .iter()
        .map(|(name, weight)| (name.clone(), shape(weight)))
        .collect()
}

fn write_weights(weights: &mut [(String, Tensor)], mut values: &[u8]) {
    let _guard = tch::no_grad_guard();
    for (_, weight) in weights {
        let (own, rest) = values.split_at(4 * weight.numel());
        weight.copy_(&Tensor::from_data_size(own, &weight.size(), Kind::Float));
        values = rest;
    }
}

/// An agent that has died reads no more, and the checkpoint must still be written.
fn say(line: String) {
    writeln!(io::stderr(), "{line}").ok();
}
