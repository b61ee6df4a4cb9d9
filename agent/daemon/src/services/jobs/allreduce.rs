//! An all-reduce in which the agent itself is the member: of a safetensors file, or of generated
//! data that tests the network.
//!
//! Start at `start_allreduce`. The job loads its tensors, joins a run for one step, and then writes
//! or checks the mean.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};
use zwerm_core::averaging::{MemberSpec, Outcome, Round};
use zwerm_core::cluster::NodeName;
use zwerm_core::jobs::{ALLREDUCE, JobResult, JobState, JobStatus};
use zwerm_core::tensor::{Dtype, Layout, probe};
use zwerm_local::memory::check_room;
use zwerm_local::{Arena, Buffers};
use zwerm_proto::command::{AllreduceJob, Source};
use zwerm_proto::units::show_size;
use zwerm_proto::{Failure, FailureKind};

use super::safetensors_file::SafetensorsFile;
use super::{JobFailure, JobService, cancelled};
use crate::node::data_roots::DataRoots;
use crate::services::framework::handles::AllReduce;

const MAX_RUNNING: usize = 4;

/// What this node averages.
enum Work {
    File {
        input: PathBuf,
        output: PathBuf,
    },
    /// Values from `seed`. With all nodes' seeds, the right mean can be computed and checked.
    Probe {
        elements: u64,
        seed: u32,
        all_seeds: Vec<u32>,
    },
}

/// What is done with the mean: it is written to a file, or checked against those seeds.
enum Delivery {
    Write(SafetensorsFile, PathBuf),
    Check(Vec<u32>),
}

/// A committed all-reduce whose result is yet to be delivered.
struct Mean {
    buffers: Arc<Buffers>,
    round: Round,
    delivery: Delivery,
}

impl JobService {
    /// Starts the job in the background. It resolves paths, so it may block.
    pub fn start_allreduce(self: &Arc<Self>, job: AllreduceJob) -> Result<(), Failure> {
        let node = self.cluster.node.name.clone();
        let work = Work::new(&job, &node, &self.roots)?;
        let title = match &job.source {
            Source::File { input, output, .. } => format!("average {input} to {output}"),
            _ => "test the network".to_owned(),
        };
        let status = JobStatus {
            text: "preparing its tensors".to_owned(),
            ..JobStatus::new(job.id.clone(), node, job.nodes.clone(), ALLREDUCE, title)
        };
        let cancel = match work {
            Work::File { .. } => self.register_durably(status, MAX_RUNNING)?,
            // A probe leaves nothing behind, and must work on a node whose disk is full.
            Work::Probe { .. } => self.register(status, MAX_RUNNING)?,
        };
        tokio::spawn(self.clone().run_allreduce(job, work, cancel));
        Ok(())
    }

    /// Averages, delivers the mean, and records how the job has ended.
    async fn run_allreduce(
        self: Arc<Self>,
        job: AllreduceJob,
        work: Work,
        cancel: CancellationToken,
    ) {
        let show_stage =
            |text: &str| self.update(&job.id, |local_job| local_job.status.text = text.to_owned());
        let local_failure =
            |error: anyhow::Error| JobFailure::here(Failure::from_chain(error.as_ref()));
        let average_and_deliver = async {
            let averaged = tokio::select! {
                biased;
                averaged = work.average(&self.averaging, &job, show_stage) => averaged.map_err(local_failure),
                fault = self.partner_failure(&job.id, &job.nodes) => Err(fault),
                () = cancel.cancelled() => Err(cancelled()),
            };
            // A committed mean is delivered whatever becomes of the others.
            averaged?.deliver(show_stage).await.map_err(local_failure)
        };
        self.history.save_soon();
        let ended = average_and_deliver.await;
        let record_result = |(text, result)| {
            move |status: &mut JobStatus| (status.text, status.result) = (text, Some(result))
        };
        let state_on_error = JobState::Failed;
        self.end(&job.id, ended.map(record_result), state_on_error)
            .await;
    }
}

impl Work {
    /// Works out this node's share of the job. It fails if a file would be overwritten without the
    /// operator's consent.
    fn new(job: &AllreduceJob, node: &NodeName, roots: &DataRoots) -> Result<Self, Failure> {
        let seed = |node: &NodeName| xxh3_64(format!("{} {node}", job.id).as_bytes()) as u32;
        match &job.source {
            _ if !job.nodes.contains(node) => {
                Err(FailureKind::Usage.because(format!("{node} is not in that job")))
            }
            Source::File {
                input,
                output,
                replace_inputs,
                replace_output,
            } => {
                let output = roots.resolve(output, node)?;
                // Nodes may share a file system, so the others' inputs count too.
                let is_output =
                    |other| roots.resolve(input, other).is_ok_and(|path| path == output);
                if !replace_inputs && job.nodes.iter().any(is_output) {
                    let text = format!(
                        "this would overwrite {}, which is one of the inputs",
                        output.display()
                    );
                    return Err(FailureKind::Usage
                        .because(text)
                        .hint("give another --out, or add --yes"));
                }
                if !replace_output && output.is_file() {
                    let text = format!("{} exists", output.display());
                    return Err(FailureKind::Unconfirmed.because(text));
                }
                Ok(Self::File {
                    input: roots.resolve(input, node)?,
                    output,
                })
            }
            Source::Probe { bytes } => {
                let all_seeds = job.nodes.iter().map(seed).collect();
                Ok(Self::Probe {
                    elements: bytes.div_ceil(Dtype::F32.size() as u64),
                    seed: seed(node),
                    all_seeds,
                })
            }
        }
    }

    /// Loads the tensors, and averages them with the job's other nodes. Dropping the future leaves
    /// the run.
    async fn average(
        self,
        averaging: &Arc<dyn AllReduce>,
        job: &AllreduceJob,
        show_stage: impl Fn(&str),
    ) -> Result<Mean> {
        let (layout, input, delivery) = spawn_blocking(|| self.load()).await??;
        let buffers = Arc::new(Buffers::flat(&layout, input)?);
        show_stage("averaging");
        // The operator named these nodes, so a mean of fewer would be the wrong answer.
        let run = job.id.as_str().parse()?;
        let size = job.nodes.len();
        let spec = MemberSpec {
            target: Some(size),
            min: size,
            ..MemberSpec::new(run, Arc::new(layout))
        };
        match averaging
            .clone()
            .all_reduce(spec, buffers.clone(), job.timeout)
            .await?
        {
            Outcome::Done(round) => Ok(Mean {
                buffers,
                round,
                delivery,
            }),
            Outcome::TimedOut { text } => bail!(FailureKind::TimedOut.because(text)),
            other => bail!("{other}"),
        }
    }

    /// Reads or generates this node's tensors. It blocks.
    fn load(self) -> Result<(Layout, Arena, Delivery)> {
        match self {
            Self::File { input, output } => {
                ensure!(
                    !output.is_dir(),
                    "cannot write {}: it is a folder",
                    output.display()
                );
                let (file, layout, arena) = SafetensorsFile::read(&input, check_memory)
                    .with_context(|| format!("cannot read {}", input.display()))?;
                Ok((layout, arena, Delivery::Write(file, output)))
            }
            Self::Probe {
                elements,
                seed,
                all_seeds,
            } => {
                let layout = Layout::vector(Dtype::F32, elements)?;
                check_memory(layout.bytes() as u64)?;
                let mut arena = Arena::create(layout.bytes())?;
                probe::fill(seed, arena.bytes_mut());
                Ok((layout, arena, Delivery::Check(all_seeds)))
            }
        }
    }
}

impl Mean {
    /// Writes or checks the mean, and returns a sentence on what was done.
    async fn deliver(self, show_stage: impl Fn(&str)) -> Result<(String, JobResult)> {
        show_stage(if matches!(self.delivery, Delivery::Write(..)) {
            "writing the mean"
        } else {
            "checking the mean"
        });
        let mean = self.buffers.output().await;
        spawn_blocking(move || {
            let bytes = mean.len() as u64;
            let seconds = self.round.seconds;
            let averaged = format!("averaged {} in {seconds}", show_size(bytes));
            let (text, output) = match self.delivery {
                Delivery::Write(file, path) => {
                    let shown = path.display().to_string();
                    file.write(&path, &mean)
                        .with_context(|| format!("cannot write {shown}"))?;
                    (format!("{averaged} and wrote {shown}"), Some(shown))
                }
                Delivery::Check(seeds) => match probe::first_error(&seeds, &mean) {
                    Some(index) => return Err(anyhow!("the mean is wrong at element {index}")),
                    None => (format!("{averaged}, and every value is right"), None),
                },
            };
            Ok((
                text,
                JobResult {
                    bytes,
                    seconds,
                    digest: format!("{:032x}", xxh3_128(&mean)),
                    output,
                },
            ))
        })
        .await?
    }
}

/// Fails unless two copies of the tensors fit in memory: the input and the mean.
fn check_memory(bytes: u64) -> Result<()> {
    Ok(check_room(bytes.saturating_mul(2))?)
}
