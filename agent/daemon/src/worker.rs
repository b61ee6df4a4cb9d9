//! One process of `zwerm-torch`: finding the program, hearing its lines, and ending it.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use zwerm_core::cluster::{Duration, Level, NodeName, clean};
use zwerm_core::training::Devices;
use zwerm_proto::{Failure, FailureKind};

use crate::cluster::Cluster;
use crate::{clock, libtorch};

const PROGRAM: &str = "zwerm-torch";
/// A longer line counts as several.
const MAX_LINE: u64 = 4_096;
const POLL: Duration = Duration::from_millis(20);
const PROBE_LIMIT: Duration = Duration::from_secs(120);
/// A worker that ends this many times in a row, each time within `SHORT_LIFE`, is given up.
const MAX_FAILURES: u32 = 5;
const SHORT_LIFE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// How often an idle OpenMP thread looks for work before it sleeps: long enough to bridge two
/// products of a step, and short enough to leave the cores to the next worker.
const SPINS: &str = "4000";
pub const REMEDY: &str = "`zwermd fetch-libtorch` fetches libtorch; in a checkout, `make build` does and builds zwerm-torch";

#[derive(Default)]
pub struct Restarts {
    failures: u32,
}

impl Restarts {
    /// How long to wait after a worker of that life, unless there is to be no next.
    pub fn pause(&mut self, life: Duration) -> Option<Duration> {
        self.failures = 1 + self.failures * u32::from(life < SHORT_LIFE);
        (self.failures < MAX_FAILURES).then(|| FIRST_PAUSE * f64::from(1 << (self.failures - 1)))
    }
}

pub fn find(configured: Option<&Path>, node: &NodeName) -> Result<PathBuf, Failure> {
    locate(configured).map_err(|cause| {
        (FailureKind::Failed.because(format!("{node} has no worker: {cause}"))).hint(REMEDY)
    })
}

/// Asks a worker which devices it can use. A GPU that it cannot is logged and announced.
pub async fn probe(program: &Path, cluster: &Cluster) -> Result<Devices, String> {
    let cannot =
        |cause: &dyn std::fmt::Display| format!("{} does not run: {cause}", program.display());
    let worker = Worker::start(program, &["devices".into()], true).map_err(|e| cannot(&e))?;
    // A task of its own ends the worker even if the asker has left.
    let last = (tokio::spawn(worker.last_line()).await).map_err(|error| cannot(&error))?;
    let devices = serde_json::from_str::<Devices>(&last).ok();
    let devices = devices.filter(|devices| !devices.usable.is_empty());
    let devices = devices.ok_or_else(|| cannot(&last))?;
    if let Some(trouble) = &devices.trouble {
        let text = format!("{} cannot use a GPU: {trouble}", cluster.node.name);
        cluster.events.log(Level::Warning, "gpu_unusable", text);
    }
    *cluster.devices.lock() = Some(devices.clone());
    cluster.mark_stale();
    Ok(devices)
}

/// Beside this program, or on the `PATH`, unless the settings say where it is.
pub fn locate(configured: Option<&Path>) -> Result<PathBuf, String> {
    if let Some(path) = configured {
        let missing = || format!("there is no {}", path.display());
        return path.is_file().then(|| path.to_owned()).ok_or_else(missing);
    }
    let beside = std::env::current_exe().map(|own| own.with_file_name(PROGRAM));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|folder| folder.join(PROGRAM));
    let found = beside
        .into_iter()
        .chain(on_path)
        .find(|path| path.is_file());
    found.ok_or_else(|| format!("{PROGRAM} is neither beside zwermd nor on its PATH"))
}

/// Its input is a pipe from the agent, so it ends when the agent does.
pub struct Worker {
    child: Child,
    said: BufReader<Receiver>,
    line: Vec<u8>,
}

impl Worker {
    /// Only its standard error is heard, unless it `answers`. Otherwise it shares the agent's
    /// output, so that whoever waits for the end of that waits for the workers too.
    pub fn start(program: &Path, arguments: &[OsString], answers: bool) -> io::Result<Self> {
        Self::spawn(
            Command::new(program).args(arguments).stdin(Stdio::piped()),
            answers,
        )
    }

    /// One that is told all else on that socket.
    pub fn on_socket(
        program: &Path,
        role: &str,
        device: &str,
        socket: OwnedFd,
        threads: usize,
    ) -> io::Result<Self> {
        let mut command = Command::new(program);
        let spins = std::env::var_os("GOMP_SPINCOUNT").unwrap_or(SPINS.into());
        command
            .env("GOMP_SPINCOUNT", spins)
            .env("OMP_NUM_THREADS", threads.to_string());
        Self::spawn(
            command.args([role, "--device", device]).stdin(socket),
            false,
        )
    }

    fn spawn(command: &mut Command, answers: bool) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let said = BufReader::new(Receiver::from_owned_fd(reader.into())?);
        let child = command
            .env("RUST_BACKTRACE", "0")
            .envs(libtorch::library_path().map(|path| ("LD_LIBRARY_PATH", path)))
            .stdout(if answers {
                writer.try_clone()?.into()
            } else {
                Stdio::inherit()
            })
            .stderr(writer)
            .process_group(0)
            .spawn()?;
        let line = Vec::new();
        Ok(Self { child, said, line })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// `None` when it has no more to say. Nothing is lost if the wait is given up.
    pub async fn next_line(&mut self) -> Option<String> {
        let mut limited = (&mut self.said).take(MAX_LINE.saturating_sub(self.line.len() as u64));
        limited.read_until(b'\n', &mut self.line).await.ok()?;
        let line = std::mem::take(&mut self.line);
        (!line.is_empty()).then(|| clean(String::from_utf8_lossy(&line).trim_end()))
    }

    /// Hears it out, and ends it.
    async fn last_line(mut self) -> String {
        let mut last = format!("it said nothing for {PROBE_LIMIT}");
        let reading = async {
            while let Some(line) = self.next_line().await {
                last = line;
            }
        };
        tokio::time::timeout(PROBE_LIMIT.into(), reading).await.ok();
        self.end(FIRST_PAUSE).await.ok();
        last
    }

    /// Asks it to save its work and end.
    pub fn release(&mut self) {
        self.child.stdin = None;
    }

    /// Kills it unless it ends within `grace`.
    pub async fn end(mut self, grace: Duration) -> io::Result<ExitStatus> {
        let until = clock::now() + grace;
        loop {
            match self.child.try_wait()? {
                Some(status) => return Ok(status),
                None if clock::now() >= until => self.child.kill()?,
                None => {}
            }
            clock::sleep(POLL).await;
        }
    }
}
