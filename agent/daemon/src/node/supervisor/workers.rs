//! The worker program, `zwerm-torch`: where it is, how to start it, and which devices it can use.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::cluster::{Duration, Level, NodeName};
use zwerm_core::training::Devices;
use zwerm_proto::{Failure, FailureKind};

use super::libtorch;
use super::process::{ChildProcess, Spec};
use crate::node::events::EventLog;

const PROGRAM: &str = "zwerm-torch";
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);
const PROBE_EXIT_GRACE: Duration = Duration::from_millis(250);

const INSTALL_HINT: &str = "`zwermd fetch-libtorch` fetches libtorch; in a checkout, `make build` does and builds zwerm-torch";

pub struct Workers {
    /// The setting `worker`.
    configured_path: Option<PathBuf>,
    node: NodeName,
    events: Arc<EventLog>,
    /// The result of the last probe.
    devices: Mutex<Option<Devices>>,
}

impl Workers {
    pub fn new(configured_path: Option<PathBuf>, node: NodeName, events: Arc<EventLog>) -> Self {
        Self {
            configured_path,
            node,
            events,
            devices: Mutex::default(),
        }
    }

    /// The program's path, or an error for the operator.
    pub fn program(&self) -> Result<PathBuf, Failure> {
        self.locate().map_err(|cause| self.unusable(&cause))
    }

    /// The error for a worker that is missing, or does not run.
    pub fn unusable(&self, cause: &str) -> Failure {
        let text = format!("{} has no worker: {cause}", self.node);
        FailureKind::Failed.because(text).hint(INSTALL_HINT)
    }

    /// How to start `program` with those arguments, and with the libtorch that was fetched for it.
    pub fn spec(program: &Path, args: Vec<OsString>) -> Spec {
        let mut env = vec![("RUST_BACKTRACE", "0".into())];
        env.extend(libtorch::library_path().map(|path| ("LD_LIBRARY_PATH", path)));
        Spec {
            program: program.to_owned(),
            args,
            env,
            ..Spec::default()
        }
    }

    /// Runs a worker to ask which devices it can use. A GPU that it cannot use is logged.
    pub async fn probe(&self) -> Result<Devices, String> {
        let program = self.locate()?;
        let fails = |cause: &dyn Display| format!("{} does not run: {cause}", program.display());
        let spec = Spec {
            captures_stdout: true,
            ..Self::spec(&program, vec!["devices".into()])
        };
        let process = ChildProcess::spawn(spec).map_err(|error| fails(&error))?;
        // A task of its own reaps the process even if this future is dropped.
        let answer = tokio::spawn(last_line(process))
            .await
            .map_err(|error| fails(&error))?;

        let devices = serde_json::from_str::<Devices>(&answer).ok();
        let devices = devices.filter(|devices| !devices.usable.is_empty());
        let devices = devices.ok_or_else(|| fails(&answer))?;
        if let Some(trouble) = &devices.trouble {
            let text = format!("{} cannot use a GPU: {trouble}", self.node);
            self.events.log(Level::Warning, "gpu_unusable", text);
        }
        *self.devices.lock() = Some(devices.clone());
        Ok(devices)
    }

    /// What the last probe found.
    pub fn devices(&self) -> Option<Devices> {
        self.devices.lock().clone()
    }

    /// Looks where the settings say, or else beside this program and then on the `PATH`.
    fn locate(&self) -> Result<PathBuf, String> {
        if let Some(path) = &self.configured_path {
            let missing = || format!("there is no {}", path.display());
            return path.is_file().then(|| path.clone()).ok_or_else(missing);
        }
        let beside = std::env::current_exe().map(|zwermd| zwermd.with_file_name(PROGRAM));
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let on_path = std::env::split_paths(&search_path).map(|folder| folder.join(PROGRAM));
        let found = beside
            .into_iter()
            .chain(on_path)
            .find(|path| path.is_file());
        found.ok_or_else(|| format!("{PROGRAM} is neither beside zwermd nor on its PATH"))
    }
}

/// Reads the process's output to its end, and reaps it.
async fn last_line(mut process: ChildProcess) -> String {
    let mut last = format!("it said nothing for {PROBE_TIMEOUT}");
    let reading = async {
        while let Some(line) = process.next_line().await {
            last = line;
        }
    };
    tokio::time::timeout(PROBE_TIMEOUT.into(), reading)
        .await
        .ok();
    process.wait_or_kill(PROBE_EXIT_GRACE).await.ok();
    last
}
