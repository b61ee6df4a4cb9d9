//! The built-in trainer: local SGD on a toy task, addition. It uses the same socket as a user's
//! script.
//!
//! Each round averages the parameters themselves, so the mean is the run's whole state. A member
//! that is behind catches up by joining one round with weight 0.

mod checkpoint;
mod data_loader;
mod llama;
mod options;
mod sums;

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration as StdDuration, Instant};

use anyhow::{Context, Result, bail};
use tch::nn::{AdamW, Optimizer, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};
use zwerm_core::averaging::{FaultKind, Lineage, Outcome, Relation, StepOptions};
use zwerm_core::cluster::{Duration, count};
use zwerm_local::Trainer as Member;
use zwerm_proto::FailureKind;
use zwerm_proto::local::TrainAction;

use self::data_loader::DataLoader;
use self::llama::Llama;
pub use self::options::TrainOptions;
use self::sums::Batch;
use crate::devices;

const LEARNING_RATE: f64 = 3e-3;
const WARM_UP_STEPS: f64 = 20.0;
const MAX_GRAD_NORM: f64 = 1.0;
const STOP_POLL_INTERVAL: StdDuration = StdDuration::from_millis(50);
const SAVE_INTERVAL: StdDuration = StdDuration::from_secs(10);
/// How long a round may take beyond `--sync-every`. One that times out is retried after more local
/// steps.
const ROUND_TIMEOUT: Duration = Duration::from_secs(30);
/// The trainer runs at a lower priority than the agent, whose heartbeats must not wait for a core.
const NICENESS: i32 = 10;

/// Trains until the last round, or with `--tether` until standard input closes, and then saves.
pub fn run(options: TrainOptions) -> Result<()> {
    rustix::process::nice(NICENESS).ok();
    // One thread: the model is too small to gain from more, and they would spin on shared cores.
    tch::set_num_threads(1);
    let device = devices::Device::open(&options.device)?.torch();
    let should_stop = Arc::new(AtomicBool::new(false));
    if options.tether {
        let should_stop = should_stop.clone();
        std::thread::spawn(move || {
            io::copy(&mut io::stdin(), &mut io::sink()).ok();
            should_stop.store(true, Ordering::Relaxed);
        });
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut trainer = Trainer::start(options, device).await?;
        let result = tokio::select! {
            biased;
            () = async {
                while !should_stop.load(Ordering::Relaxed) {
                    tokio::time::sleep(STOP_POLL_INTERVAL).await;
                }
            } => Ok(()),
            result = trainer.train() => result,
        };
        trainer.save().and(result)?;
        trainer.member.close().await;
        Ok(())
    })
}

struct Trainer {
    options: TrainOptions,
    device: Device,
    model: Llama,
    optimizer: Optimizer,
    /// The parameters, sorted by name. That is also their order in the flat buffer.
    weights: Vec<(String, Tensor)>,
    data_loader: Option<DataLoader>,
    member: Member,
    lineage: Lineage,
    /// The flat weights of the latest round, until they are saved.
    unsaved: Option<Vec<u8>>,
    steps: u64,
    /// The samples trained on since the last round, which are this member's weight in the next.
    samples: i64,
}

impl Trainer {
    /// Builds the model, resumes from the checkpoint if there is one, and joins the run.
    async fn start(options: TrainOptions, device: Device) -> Result<Self> {
        // Initialize on the CPU from a fixed seed, so that all members start with the same weights.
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
            DataLoader::open(
                folder,
                options.rank,
                options.world_size,
                lineage.position.round,
            )
        };
        let data_loader = options.data.as_deref().map(open).transpose()?;
        let elements = weights.iter().map(|(_, weight)| weight.numel()).sum();

        let member = Member::attach_with(
            &options.agent,
            options.run.clone(),
            elements,
            Some(lineage.clone()),
        )
        .await?;
        log(format!("starts from round {}", lineage.position.round));
        Ok(Self {
            optimizer: AdamW::default().build(&store, LEARNING_RATE)?,
            options,
            device,
            model,
            weights,
            data_loader,
            member,
            lineage,
            unsaved: None,
            steps: 0,
            samples: 0,
        })
    }

    async fn train(&mut self) -> Result<()> {
        let held_out = Batch::held_out(self.device);
        let mut last_save = Instant::now();
        while self
            .options
            .rounds
            .is_none_or(|last| self.lineage.position.round < last)
        {
            let is_up_to_date = self
                .member
                .tell(TrainAction::Look { fresh: false })
                .await?
                .relation
                == Relation::UpToDate;
            if is_up_to_date {
                self.run_local_steps().await?;
            }
            let Some(members) = self.average(!is_up_to_date).await? else {
                continue;
            };
            let round = self.lineage.position.round;
            let accuracy = 100.0 * held_out.accuracy(&self.model);
            let members = count(members, "member");
            log(format!(
                "round {round} of {members}: {accuracy:.0}% of unseen sums are right"
            ));
            if last_save.elapsed() >= SAVE_INTERVAL || round == 1 {
                self.save()?;
                last_save = Instant::now();
            }
        }
        Ok(())
    }

    /// Takes optimizer steps until `--sync-every` has passed, an operator asks for a round, or this
    /// member falls behind.
    async fn run_local_steps(&mut self) -> Result<()> {
        let deadline = Instant::now() + StdDuration::from(self.options.sync_every);
        loop {
            let next = || {
                self.data_loader
                    .as_mut()
                    .map_or_else(|| Ok(sums::random()), DataLoader::next)
            };
            let started = Instant::now();
            let batch = Batch::draw(next, self.device)?;
            let loss = batch.loss(&self.model);
            self.steps += 1;
            self.optimizer
                .set_lr(LEARNING_RATE * (self.steps as f64 / WARM_UP_STEPS).min(1.0));
            self.optimizer.backward_step_clip_norm(&loss, MAX_GRAD_NORM);
            self.samples += batch.samples();
            let report = TrainAction::Report {
                samples: batch.samples() as f64,
                loss: Some(loss.double_value(&[])).filter(|loss| loss.is_finite()),
                seconds: started.elapsed().into(),
            };
            let reply = self.member.tell(report).await?;
            if reply.requested || reply.relation == Relation::Behind || Instant::now() >= deadline {
                return Ok(());
            }
        }
    }

    /// Takes part in one round, with weight 0 if it `follows` (is catching up). Returns the number
    /// of members, or `None` if the round failed and can be retried.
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
            timeout: Some(self.options.sync_every + ROUND_TIMEOUT),
            ..StepOptions::default()
        };
        let members = match self.member.step(options).await?.outcome {
            Some(Outcome::Done(round)) => {
                write_weights(&mut self.weights, self.member.mean.bytes());
                self.unsaved = Some(self.member.mean.bytes().to_vec());
                self.lineage.position.round = round.number;
                self.lineage.position.attempt = Some(round.attempt);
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
        self.declare(false).await?;
        Ok(members)
    }

    /// Tells the agent which round this member's weights come from.
    async fn declare(&mut self, follows: bool) -> Result<()> {
        let lineage = Lineage {
            follows,
            ..self.lineage.clone()
        };
        self.member.tell(TrainAction::Declare { lineage }).await?;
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

/// Copies a flat buffer of f32 into the parameters.
fn write_weights(weights: &mut [(String, Tensor)], mut values: &[u8]) {
    let _guard = tch::no_grad_guard();
    for (_, weight) in weights {
        let (data, rest) = values.split_at(size_of::<f32>() * weight.numel());
        weight.copy_(&Tensor::from_data_size(data, &weight.size(), Kind::Float));
        values = rest;
    }
}

/// Prints a line, and ignores errors: if the agent has died, the checkpoint must still be saved.
fn log(line: String) {
    writeln!(io::stderr(), "{line}").ok();
}
