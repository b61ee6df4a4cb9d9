//! Runs the built-in trainer's processes for one job: one on each device, under the supervisor.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::Duration;
use zwerm_core::training::{Builtin, BuiltinState};
use zwerm_proto::command::TrainingJob;

use super::{Builtins, starting};
use crate::node::supervisor::{ChildProcess, Ending, Exit, Supervised, Workers, supervise};

/// How long a worker has to write its checkpoint and exit.
const STOP_GRACE: Duration = Duration::from_secs(10);
/// A worker exits with this status if starting it again would change nothing.
const USAGE_ERROR: i32 = 2;

/// A job with its paths resolved.
pub struct Launch {
    pub job: TrainingJob,
    pub program: PathBuf,
    /// Where the first trainer writes its checkpoint.
    pub out: Option<PathBuf>,
    /// The dataset's folder.
    pub data: Option<PathBuf>,
    pub stop: CancellationToken,
}

impl Launch {
    /// Runs a trainer on each device, and returns when all have ended.
    pub async fn run(self, builtins: Arc<Builtins>) {
        let run = &self.job.run;
        let devices = match builtins.workers.probe().await {
            Ok(devices) => devices.usable,
            Err(cause) => return builtins.set_state(run, 0, BuiltinState::Failed, cause),
        };
        builtins.update(run, |trainers| {
            *trainers = devices.iter().map(|device| starting(run, device)).collect();
        });
        let trainers = (0..devices.len()).map(|index| Trainer {
            args: self.args(&builtins.socket, &devices, index),
            builtins: &builtins,
            launch: &self,
            index,
        });
        join_all(trainers.map(Trainer::run_supervised)).await;
    }

    /// The command line of the trainer on the device with that index.
    fn args(&self, socket: &Path, devices: &[String], index: usize) -> Vec<OsString> {
        let job = &self.job;
        let mut args: Vec<OsString> = vec![
            "train".into(),
            "--tether".into(),
            format!("--run={}", job.run).into(),
            format!("--device={}", devices[index]).into(),
            format!("--sync-every={}s", job.sync_every.as_secs_f64()).into(),
        ];
        args.extend(job.rounds.map(|rounds| format!("--rounds={rounds}").into()));
        args.extend(["--agent".into(), socket.into()]);
        // Only the first trainer needs a checkpoint, since the others catch up from it.
        if let Some(out) = &self.out
            && index == 0
        {
            args.extend(["--out".into(), out.into()]);
        }
        if let (Some(folder), Some(share)) = (&self.data, &job.data) {
            // Splits the node's share among its devices, whatever the other nodes' device counts.
            let rank = format!("--rank={}", share.rank + share.nodes * index as u64);
            let world_size = format!("--world-size={}", share.nodes * devices.len() as u64);
            args.extend([
                "--data".into(),
                folder.into(),
                rank.into(),
                world_size.into(),
            ]);
        }
        args
    }
}

/// The trainer on one device.
struct Trainer<'a> {
    builtins: &'a Builtins,
    launch: &'a Launch,
    index: usize,
    args: Vec<OsString>,
}

impl Trainer<'_> {
    /// Runs the trainer until it has ended for good, and records how.
    async fn run_supervised(self) {
        let Self {
            builtins,
            launch,
            index,
            ..
        } = self;
        let (state, text) = match supervise(self, &launch.stop).await {
            Ending::Final(outcome) => outcome,
            Ending::GaveUp(cause) => (BuiltinState::Failed, cause),
            Ending::Stopped => (BuiltinState::Stopped, String::new()),
        };
        builtins.set_state(&launch.job.run, index, state, text);
    }

    fn set_state(&self, state: BuiltinState, text: String) {
        self.builtins
            .set_state(&self.launch.job.run, self.index, state, text);
    }

    fn update(&self, change: impl FnOnce(&mut Builtin)) {
        self.builtins.update(&self.launch.job.run, |trainers| {
            change(&mut trainers[self.index])
        });
    }

    /// Shows each line as the trainer's status, until its output ends or the job is stopped.
    /// Returns its error message, ready to append to a sentence, if it printed one.
    async fn follow_output(&self, process: &mut ChildProcess) -> String {
        let mut error = String::new();
        while let Some(Some(line)) = self
            .launch
            .stop
            .run_until_cancelled(process.next_line())
            .await
        {
            if let Some(cause) = line.strip_prefix("error: ") {
                error = format!(": {cause}");
            } else if error.is_empty() {
                self.set_state(BuiltinState::Running, line);
            } else if let Some(hint) = line.strip_prefix("hint: ") {
                error += &format!("; {hint}");
            }
        }
        error
    }
}

impl Supervised for Trainer<'_> {
    type Output = (BuiltinState, String);

    async fn run(&mut self) -> Exit<Self::Output> {
        let spec = Workers::spec(&self.launch.program, self.args.clone());
        let mut process = match ChildProcess::spawn(spec) {
            Ok(process) => process,
            Err(error) => {
                return Exit::Final((BuiltinState::Failed, format!("it cannot start: {error}")));
            }
        };
        self.update(|trainer| trainer.pid = Some(process.pid()));
        let error = self.follow_output(&mut process).await;
        process.close_input();

        let status = process.wait_or_kill(STOP_GRACE).await.ok();
        let cause = match status {
            Some(status) => format!("it ended with {status}{error}"),
            None => format!("it was lost{error}"),
        };
        match (
            status.and_then(|status| status.code()),
            self.launch.stop.is_cancelled(),
        ) {
            (Some(0), true) => Exit::Final((BuiltinState::Stopped, String::new())),
            (Some(0), false) => Exit::Final((BuiltinState::Done, String::new())),
            (_, true) => Exit::Final((BuiltinState::Stopped, cause)),
            (Some(USAGE_ERROR), false) => Exit::Final((BuiltinState::Failed, cause)),
            (_, false) => Exit::Crashed(cause),
        }
    }

    fn crashed(&mut self, cause: String) {
        self.set_state(BuiltinState::Restarting, cause);
    }

    fn restarting(&mut self) {
        self.update(|trainer| trainer.restarts += 1);
    }
}
