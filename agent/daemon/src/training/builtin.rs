//! The built-in trainer as the agent runs it: one worker for each device, restarted when it dies.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::{Duration, Level, RunName};
use zwerm_core::training::{Builtin, BuiltinState, Devices};
use zwerm_proto::command::{TrainingData, TrainingJob};
use zwerm_proto::{Failure, FailureKind};

use crate::clock;
use crate::cluster::Cluster;
use crate::jobs::Roots;
use crate::state::{StateDir, StateFile};
use crate::worker::{self, Restarts, Worker};

const MAX_RUNNING: usize = 4;
/// Beyond this many runs, the oldest that has ended is forgotten.
const MAX_KEPT: usize = 8;
/// How long a worker has to write its checkpoint and end.
const STOP_LIMIT: Duration = Duration::from_secs(10);
/// A worker ends with this status if starting it again would change nothing.
const USAGE: i32 = 2;

struct Entry {
    job: TrainingJob,
    trainers: Vec<Builtin>,
    stop: CancellationToken,
}

impl Entry {
    fn is_running(&self) -> bool {
        (self.trainers.iter()).any(|trainer| !trainer.state.has_ended())
    }
}

/// The jobs that the agent's next life starts again.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    jobs: Vec<TrainingJob>,
}

pub struct Builtins {
    cluster: Arc<Cluster>,
    roots: Roots,
    socket: PathBuf,
    program: Option<PathBuf>,
    entries: Mutex<Vec<Entry>>,
    /// Those that a drain or the agent's last stop has ended, until they are taken up again.
    aside: Mutex<Vec<TrainingJob>>,
    file: Arc<StateFile>,
}

impl Builtins {
    pub fn new(
        cluster: Arc<Cluster>,
        (folder, roots): (&Arc<StateDir>, Roots),
        socket: PathBuf,
        program: Option<PathBuf>,
    ) -> anyhow::Result<Arc<Self>> {
        let loss = "its built-in trainers, which must be started again";
        let file = StateFile::new(folder, "training.json", loss);
        let builtins = Arc::new(Self {
            cluster,
            roots,
            socket,
            program,
            entries: Mutex::default(),
            aside: Mutex::new(file.load::<Saved>()?.jobs),
            file,
        });
        let own = builtins.clone();
        let save = move || own.file.save(|| own.saved());
        tokio::spawn(builtins.file.clone().keep_saved(save));
        Ok(builtins)
    }

    /// Says whether it was not running already. It waits for the disk.
    pub fn start(self: &Arc<Self>, job: TrainingJob) -> Result<bool, Failure> {
        let with_it = || {
            let mut saved = self.saved();
            if saved.jobs.iter().all(|other| other.run != job.run) {
                saved.jobs.push(job.clone());
            }
            saved
        };
        let launched = self.file.save_then(with_it, || self.launch(job.clone()))?;
        launched.inspect_err(|_| self.file.save_soon())
    }

    fn saved(&self) -> Saved {
        let entries = self.entries.lock();
        let is_wanted = |entry: &&Entry| entry.is_running() && !entry.stop.is_cancelled();
        let running = entries
            .iter()
            .filter(is_wanted)
            .map(|entry| entry.job.clone());
        Saved {
            jobs: running.chain(self.aside.lock().clone()).collect(),
        }
    }

    fn launch(self: &Arc<Self>, job: TrainingJob) -> Result<bool, Failure> {
        let node = &self.cluster.node.name;
        let program = worker::find(self.program.as_deref(), node)?;
        let out = job.out.as_ref().map(|out| self.roots.resolve(out, node));
        let data = (job.data.as_ref()).map(|data| self.roots.resolve(&data.folder, node));
        let (out, data) = (out.transpose()?, data.transpose()?);
        let stop = CancellationToken::new();
        {
            let entries = &mut *self.entries.lock();
            entries.retain(|entry| entry.job.run != job.run || entry.is_running());
            if entries.iter().any(|entry| entry.job.run == job.run) {
                return Ok(false);
            }
            if entries.iter().filter(|entry| entry.is_running()).count() >= MAX_RUNNING {
                let text = format!("{node} trains in {MAX_RUNNING} runs, the most it takes");
                return Err(FailureKind::Failed.because(text));
            }
            let oldest = entries.iter().position(|entry| !entry.is_running());
            (oldest.filter(|_| entries.len() >= MAX_KEPT)).map(|oldest| entries.remove(oldest));
            entries.push(Entry {
                job: job.clone(),
                trainers: vec![starting(&job.run, "")],
                stop: stop.clone(),
            });
        }
        self.cluster.mark_stale();
        tokio::spawn(self.clone().run(program, job, (out, data), stop));
        Ok(true)
    }

    pub async fn try_worker(&self) -> Result<Devices, String> {
        let program = worker::locate(self.program.as_deref())?;
        worker::probe(&program, &self.cluster).await
    }

    /// Says whether it was running. It waits for the disk.
    pub fn stop(&self, run: &RunName) -> Result<bool, Failure> {
        let without_it = || {
            let mut saved = self.saved();
            saved.jobs.retain(|job| job.run != *run);
            saved
        };
        self.file.save_then(without_it, || {
            self.aside.lock().retain(|job| job.run != *run);
            let entries = self.entries.lock();
            let mut running = entries.iter().filter(|entry| entry.is_running());
            let entry = running.find(|entry| entry.job.run == *run);
            entry.inspect(|entry| entry.stop.cancel()).is_some()
        })
    }

    pub fn set_aside(&self) {
        for entry in self.entries.lock().iter() {
            if entry.is_running() && !entry.stop.is_cancelled() {
                entry.stop.cancel();
                self.aside.lock().push(entry.job.clone());
            }
        }
    }

    /// Returns when those that were set aside have written their checkpoints.
    pub async fn until_set_aside(&self) {
        let is_stopping = |entry: &Entry| entry.is_running() && entry.stop.is_cancelled();
        while self.entries.lock().iter().any(is_stopping) {
            clock::sleep(Duration::from_millis(50)).await;
        }
    }

    pub fn take_up(self: &Arc<Self>) -> Vec<Failure> {
        let jobs = self.aside.lock().clone();
        let launch = |job: TrainingJob| {
            let failure = self.launch(job.clone()).err();
            self.aside.lock().retain(|other| other.run != job.run);
            self.file.save_soon();
            failure
        };
        jobs.into_iter().filter_map(launch).collect()
    }

    pub fn status(&self) -> (Vec<Builtin>, Option<Devices>) {
        let entries = self.entries.lock();
        let trainers = entries.iter().flat_map(|entry| entry.trainers.clone());
        (trainers.collect(), self.cluster.devices.lock().clone())
    }

    async fn run(
        self: Arc<Self>,
        program: PathBuf,
        job: TrainingJob,
        (out, data): (Option<PathBuf>, Option<PathBuf>),
        stop: CancellationToken,
    ) {
        let devices = match worker::probe(&program, &self.cluster).await {
            Ok(devices) => devices,
            Err(cause) => return self.set(&job.run, 0, BuiltinState::Failed, cause),
        };
        let trainers = devices.usable.iter().map(|d| starting(&job.run, d));
        self.update(&job.run, |all| *all = trainers.collect());
        let supervise = |(index, device): (usize, &String)| {
            // The others catch up with the first, so it alone needs a checkpoint.
            let out = out.as_deref().filter(|_| index == 0);
            let mut arguments = self.arguments(&job, device, out);
            if let Some((folder, TrainingData { rank, nodes, .. })) =
                data.as_ref().zip(job.data.as_ref())
            {
                // This divides the node's blocks, however many devices the others have.
                let rank = format!("--rank={}", rank + nodes * index as u64);
                let world = format!("--world-size={}", nodes * devices.usable.len() as u64);
                arguments.extend(["--data".into(), folder.into(), rank.into(), world.into()]);
            }
            self.supervise(&job.run, index, &program, arguments, &stop)
        };
        join_all(devices.usable.iter().enumerate().map(supervise)).await;
    }

    fn arguments(&self, job: &TrainingJob, device: &str, out: Option<&Path>) -> Vec<OsString> {
        let mut words = vec![
            "train".to_owned(),
            "--tether".to_owned(),
            format!("--run={}", job.run),
            format!("--device={device}"),
            format!("--sync-every={}s", job.sync_every.as_secs_f64()),
        ];
        words.extend(job.rounds.map(|rounds| format!("--rounds={rounds}")));
        let mut words: Vec<OsString> = words.into_iter().map(Into::into).collect();
        words.extend(["--agent".into(), self.socket.clone().into()]);
        words.extend(out.into_iter().flat_map(|out| ["--out".into(), out.into()]));
        words
    }

    async fn supervise(
        &self,
        run: &RunName,
        index: usize,
        program: &Path,
        arguments: Vec<OsString>,
        stop: &CancellationToken,
    ) {
        let mut restarts = Restarts::default();
        let (state, text) = loop {
            let began = clock::now();
            let mut worker = match Worker::start(program, &arguments, false) {
                Ok(worker) => worker,
                Err(error) => break (BuiltinState::Failed, format!("it cannot start: {error}")),
            };
            self.update(run, |all| all[index].pid = Some(worker.pid()));
            let mut said = String::new();
            while let Some(Some(line)) = stop.run_until_cancelled(worker.next_line()).await {
                match line.strip_prefix("error: ") {
                    Some(cause) => said = format!(": {cause}"),
                    None if said.is_empty() => self.set(run, index, BuiltinState::Running, line),
                    None => {
                        said.extend(line.strip_prefix("hint: ").map(|hint| format!("; {hint}")))
                    }
                }
            }
            worker.release();
            let status = worker.end(STOP_LIMIT).await.ok();
            let cause = status.map_or("it was lost".to_owned(), |s| format!("it ended with {s}"));
            let pause = restarts.pause(clock::now() - began);
            match status.and_then(|status| status.code()) {
                Some(0) if stop.is_cancelled() => break (BuiltinState::Stopped, String::new()),
                Some(0) => break (BuiltinState::Done, String::new()),
                _ if stop.is_cancelled() => break (BuiltinState::Stopped, cause + &said),
                code if code == Some(USAGE) || pause.is_none() => {
                    break (BuiltinState::Failed, cause + &said);
                }
                _ => self.set(run, index, BuiltinState::Restarting, cause + &said),
            }
            let pause = clock::sleep(pause.unwrap_or_default());
            if stop.run_until_cancelled(pause).await.is_none() {
                break (BuiltinState::Stopped, String::new());
            }
            self.update(run, |all| all[index].restarts += 1);
        };
        self.set(run, index, state, text);
    }

    /// An empty text leaves the last one.
    fn set(&self, run: &RunName, index: usize, state: BuiltinState, text: String) {
        let (level, kind) = match state {
            BuiltinState::Restarting | BuiltinState::Failed => (Level::Warning, "worker_failed"),
            _ => (Level::Info, "worker"),
        };
        self.update(run, |all| {
            let (trainer, node) = (&mut all[index], &self.cluster.node.name);
            if !text.is_empty() {
                trainer.text = text;
            }
            trainer.pid = trainer.pid.filter(|_| state == BuiltinState::Running);
            if std::mem::replace(&mut trainer.state, state) != state {
                let (state, text) = (state.as_str(), &trainer.text);
                let text = format!("run {run}: the trainer on {node} is {state}: {text}");
                self.cluster.events.log(level, kind, text);
            }
        });
        if state.has_ended() {
            self.file.save_soon();
        }
    }

    fn update(&self, run: &RunName, change: impl FnOnce(&mut Vec<Builtin>)) {
        let entries = &mut *self.entries.lock();
        if let Some(entry) = entries.iter_mut().find(|entry| entry.job.run == *run) {
            change(&mut entry.trainers);
        }
        self.cluster.mark_stale();
    }
}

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
