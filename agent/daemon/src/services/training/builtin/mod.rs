//! Starts and stops the built-in trainer on this node, and restarts its jobs after a drain or an
//! agent's restart.
//!
//! Start at `Builtins::start`. This file keeps the list of jobs, and `worker` runs their processes.

mod worker;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::{Level, RunName};
use zwerm_core::training::{Builtin, BuiltinState};
use zwerm_local::paths;
use zwerm_proto::command::TrainingJob;
use zwerm_proto::{Failure, FailureKind};

use self::worker::Launch;
use crate::cluster::Cluster;
use crate::node::data_roots::DataRoots;
use crate::node::state::StateFile;
use crate::node::supervisor::Workers;
use crate::services::framework::Context;

/// The most runs that this node trains in at once.
const MAX_RUNNING: usize = 4;
/// Beyond this many runs, the oldest that has ended is no longer shown.
const MAX_LISTED: usize = 8;

pub struct Builtins {
    cluster: Arc<Cluster>,
    workers: Arc<Workers>,
    data_roots: DataRoots,
    /// The agent's local socket, which the trainers attach to.
    socket: PathBuf,
    runs: Mutex<Vec<BuiltinRun>>,
    /// The jobs that a drain or the agent's last stop has interrupted.
    suspended: Mutex<Vec<TrainingJob>>,
    file: Arc<StateFile>,
}

struct BuiltinRun {
    job: TrainingJob,
    /// One for each device.
    trainers: Vec<Builtin>,
    stop: CancellationToken,
}

/// The jobs that the agent starts again after a restart.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    jobs: Vec<TrainingJob>,
}

impl BuiltinRun {
    fn is_running(&self) -> bool {
        self.trainers
            .iter()
            .any(|trainer| !trainer.state.has_ended())
    }

    fn is_stopping(&self) -> bool {
        self.is_running() && self.stop.is_cancelled()
    }

    fn is_active(&self) -> bool {
        self.is_running() && !self.stop.is_cancelled()
    }
}

impl Builtins {
    /// The saved jobs stay suspended until [`Builtins::resume_all`].
    pub fn load(context: &Context) -> anyhow::Result<Arc<Self>> {
        let loss = "its built-in trainers, which must be started again";
        let file = StateFile::new(&context.state_dir, "training.json", loss);
        let builtins = Arc::new(Self {
            cluster: context.cluster.clone(),
            workers: context.workers.clone(),
            data_roots: context.data_roots.clone(),
            socket: context.state_dir.path().join(paths::SOCKET),
            runs: Mutex::default(),
            suspended: Mutex::new(file.load::<Saved>()?.jobs),
            file: file.clone(),
        });
        let saver = builtins.clone();
        tokio::spawn(file.keep_saved(move || saver.file.save(|| saver.to_save())));
        Ok(builtins)
    }

    /// Starts training in a run, and blocks until the job is on disk. Returns `false` if it was
    /// running already.
    pub fn start(self: &Arc<Self>, job: TrainingJob) -> Result<bool, Failure> {
        let with_job = || {
            let mut saved = self.to_save();
            if saved.jobs.iter().all(|other| other.run != job.run) {
                saved.jobs.push(job.clone());
            }
            saved
        };
        let launched = self.file.save_then(with_job, || self.launch(job.clone()))?;
        if launched.is_err() {
            self.file.save_soon();
        }
        launched
    }

    /// Stops training in a run, and blocks until the job is off the disk. Returns whether it was
    /// running.
    pub fn stop(&self, name: &RunName) -> Result<bool, Failure> {
        let without_job = || {
            let mut saved = self.to_save();
            saved.jobs.retain(|job| job.run != *name);
            saved
        };
        self.file.save_then(without_job, || {
            self.suspended.lock().retain(|job| job.run != *name);
            let runs = self.runs.lock();
            let run = runs
                .iter()
                .find(|run| run.is_running() && run.job.run == *name);
            if let Some(run) = run {
                run.stop.cancel();
            }
            run.is_some()
        })
    }

    /// Stops all trainers for a drain, and remembers their jobs for `resume_all`.
    pub fn suspend_all(&self) {
        for run in self.runs.lock().iter().filter(|run| run.is_active()) {
            run.stop.cancel();
            self.suspended.lock().push(run.job.clone());
        }
    }

    /// Starts the suspended jobs, and returns their failures. It first blocks until the workers
    /// that are still stopping have exited.
    pub fn resume_all(self: &Arc<Self>) -> Vec<Failure> {
        while self.runs.lock().iter().any(BuiltinRun::is_stopping) {
            std::thread::sleep(Duration::from_millis(50));
        }
        let jobs = self.suspended.lock().clone();
        let mut failures = Vec::new();
        for job in jobs {
            failures.extend(self.launch(job.clone()).err());
            self.suspended.lock().retain(|other| other.run != job.run);
            self.file.save_soon();
        }
        failures
    }

    pub fn status(&self) -> Vec<Builtin> {
        self.runs
            .lock()
            .iter()
            .flat_map(|run| run.trainers.clone())
            .collect()
    }

    fn to_save(&self) -> Saved {
        let runs = self.runs.lock();
        let active = runs
            .iter()
            .filter(|run| run.is_active())
            .map(|run| run.job.clone());
        Saved {
            jobs: active.chain(self.suspended.lock().clone()).collect(),
        }
    }

    /// Starts the job's trainers in the background. Returns `false` if it was running already.
    fn launch(self: &Arc<Self>, job: TrainingJob) -> Result<bool, Failure> {
        let node = &self.cluster.node.name;
        let resolve = |path: &String| self.data_roots.resolve(path, node);
        let launch = Launch {
            program: self.workers.program()?,
            out: job.out.as_ref().map(resolve).transpose()?,
            data: job
                .data
                .as_ref()
                .map(|data| resolve(&data.folder))
                .transpose()?,
            job: job.clone(),
            stop: CancellationToken::new(),
        };
        {
            let runs = &mut *self.runs.lock();
            runs.retain(|run| run.job.run != job.run || run.is_running());
            if runs.iter().any(|run| run.job.run == job.run) {
                return Ok(false);
            }
            if runs.iter().filter(|run| run.is_running()).count() >= MAX_RUNNING {
                let text = format!("{node} trains in {MAX_RUNNING} runs, the most it takes");
                return Err(FailureKind::Failed.because(text));
            }
            if runs.len() >= MAX_LISTED
                && let Some(oldest) = runs.iter().position(|run| !run.is_running())
            {
                runs.remove(oldest);
            }
            runs.push(BuiltinRun {
                trainers: vec![starting(&job.run, "")],
                job,
                stop: launch.stop.clone(),
            });
        }
        self.cluster.announcements.announce_soon();
        tokio::spawn(launch.run(self.clone()));
        Ok(true)
    }

    /// Sets the state of a run's trainer, and logs a change. If `text` is empty, the previous text
    /// stays.
    fn set_state(&self, run: &RunName, index: usize, state: BuiltinState, text: String) {
        let (level, kind) = match state {
            BuiltinState::Restarting | BuiltinState::Failed => (Level::Warning, "worker_failed"),
            _ => (Level::Info, "worker"),
        };
        self.update(run, |trainers| {
            let trainer = &mut trainers[index];
            if !text.is_empty() {
                trainer.text = text;
            }
            if state != BuiltinState::Running {
                trainer.pid = None;
            }
            if trainer.state != state {
                trainer.state = state;
                let node = &self.cluster.node.name;
                let text = format!(
                    "run {run}: the trainer on {node} is {}: {}",
                    state.as_str(),
                    trainer.text
                );
                self.cluster.events.log(level, kind, text);
            }
        });
        if state.has_ended() {
            self.file.save_soon();
        }
    }

    fn update(&self, name: &RunName, change: impl FnOnce(&mut Vec<Builtin>)) {
        if let Some(run) = self.runs.lock().iter_mut().find(|run| run.job.run == *name) {
            change(&mut run.trainers);
        }
        self.cluster.announcements.announce_soon();
    }
}

/// The status of a trainer that has no process yet.
fn starting(run: &RunName, device: &str) -> Builtin {
    Builtin {
        run: run.clone(),
        device: device.to_owned(),
        state: BuiltinState::Starting,
        pid: None,
        restarts: 0,
        text: String::new(),
    }
}
