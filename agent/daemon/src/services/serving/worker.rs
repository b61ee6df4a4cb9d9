//! The agent's side of one worker process, which serves blocks or is a model's head: starting it,
//! watching it, and sharing its socket among sessions.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::BufReader;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Level, ModelName, Moment};
use zwerm_core::serving::Precision;
use zwerm_local::Process;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::worker::{Answer, Description, FromWorker, Origin, Setup, ToWorker};
use zwerm_proto::{Failure, FailureKind};

use super::{Serving, TICK, batches};
use crate::node::clock;
use crate::node::supervisor::{ChildProcess, FreezeDetector, Liveness, Spec, Workers};

const QUEUE: usize = 1_024;
/// A worker that has been stopped this long is frozen.
const FROZEN_AFTER: Duration = Duration::from_secs(1);
const MAX_THREADS: usize = 32;
/// How often an idle OpenMP thread looks for work before it sleeps: long enough to bridge two
/// matrix products of a step, and short enough to leave the cores to the next worker.
const SPIN_COUNT: &str = "4000";

/// What a worker's owner hears of it, apart from the answers to sessions.
pub enum WorkerEvent {
    Message(FromWorker),
    /// The process has been stopped, as by SIGSTOP, for [`FROZEN_AFTER`].
    Frozen,
    /// It runs again.
    Thawed,
    /// The process has exited, for that cause.
    Ended(String),
}

pub struct Worker {
    pub pid: u32,
    requests: mpsc::Sender<ToWorker>,
    sessions: Mutex<Sessions>,
}

#[derive(Default)]
struct Sessions {
    answer_queues: HashMap<u64, mpsc::Sender<Answer>>,
    serial: u64,
    /// When the worker last answered any session.
    answered: Moment,
    has_ended: bool,
}

/// One request's use of a worker. Dropping it frees its KV cache. `answers` ends if the worker is
/// lost.
pub struct Session {
    pub id: u64,
    pub worker: Arc<Worker>,
    pub answers: mpsc::Receiver<Answer>,
}

/// What a worker is for.
pub struct WorkerSpec<'a> {
    pub role: &'static str,
    pub model: &'a ModelName,
    /// `cpu`, `cuda:N` or a GPU's UUID.
    pub device: String,
    pub precision: Precision,
    pub threads: Option<usize>,
    /// How many workers the cores are divided among, if `threads` is not given.
    pub workers_sharing_cpu: usize,
}

impl Serving {
    /// Starts a worker. Dropping the receiver of its events kills it.
    pub(super) fn start_worker(
        &self,
        task: WorkerSpec,
    ) -> Result<(Arc<Worker>, mpsc::Receiver<WorkerEvent>), Failure> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let setup = Setup {
            origin: tokio::task::block_in_place(|| self.origin(task.model))?,
            precision: task.precision,
            threads: task
                .threads
                .unwrap_or((cores / task.workers_sharing_cpu).clamp(1, MAX_THREADS)),
            digests: self.folder.path().join("digests"),
        };
        let program = self.workers.program()?;
        let start = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            let socket = tokio::net::UnixStream::from_std(ours)?;
            let spec = worker_spec(&program, &task, theirs.into(), setup.threads);
            io::Result::Ok((socket, ChildProcess::spawn(spec)?))
        };
        let cannot = |error| {
            FailureKind::Failed.because(format!("{} cannot start: {error}", program.display()))
        };
        let (socket, process) = start().map_err(cannot)?;
        let (requests, queue) = mpsc::channel(QUEUE);
        let (sender, events) = mpsc::channel(QUEUE);
        let worker = Arc::new(Worker {
            pid: process.pid(),
            requests,
            sessions: Mutex::default(),
        });
        tokio::spawn(worker.clone().run(process, (socket, setup), queue, sender));
        Ok((worker, events))
    }

    /// Logs each fast path that the worker cannot use.
    pub(super) fn log_fallbacks(&self, worker: &str, model: &ModelName, described: &Description) {
        for cause in &described.fallbacks {
            let text = format!("{worker} serves {model} more slowly: {cause}");
            (self.cluster.events).log(Level::Warning, "fast_path_off", text);
        }
        self.cluster.announcements.announce_soon();
    }

    /// Where the model's files are: a folder under the data roots, or else the Hugging Face hub, at
    /// the commit that its other servers use.
    pub(super) fn origin(&self, model: &ModelName) -> Result<Origin, Failure> {
        let folder = self
            .roots
            .resolve(model.as_str(), &self.cluster.node.name)?;
        let is_valid_part = |message: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            message.chars().all(is_plain) && message.starts_with(|c| c != '.')
        };
        let parts: Vec<_> = model.as_str().split('/').collect();
        if folder.is_dir() {
            return Ok(Origin::Folder(folder));
        } else if parts.len() > 2 || !parts.into_iter().all(is_valid_part) {
            let text = format!(
                "{} has no folder {}",
                self.cluster.node.name,
                folder.display()
            );
            return Err(FailureKind::Failed.because(text));
        }
        let servers = self
            .servers(model)
            .into_iter()
            .filter(|s| s.state.serves_now_or_soon());
        let mut weights = servers.filter_map(|server| self.weights_of(&server.id));
        Ok(Origin::Hub {
            name: model.to_string(),
            revision: weights.find_map(|each| each.fingerprint.revision),
        })
    }
}

/// The command line and environment of a worker. It is told all else on `socket`.
fn worker_spec(program: &Path, task: &WorkerSpec, socket: OwnedFd, threads: usize) -> Spec {
    let args = [task.role, "--device", &task.device].map(OsString::from);
    let mut spec = Workers::spec(program, args.into());
    let spin_count = std::env::var_os("GOMP_SPINCOUNT").unwrap_or(SPIN_COUNT.into());
    spec.env.push(("GOMP_SPINCOUNT", spin_count));
    spec.env
        .push(("OMP_NUM_THREADS", threads.to_string().into()));
    spec.stdin_socket = Some(socket);
    spec
}

impl Worker {
    /// The request is lost if the worker is.
    pub async fn send(&self, request: ToWorker) {
        self.requests.send(request).await.ok();
    }

    /// Opens a session. It is ended if more than `answers` answers are unread.
    pub fn session(self: &Arc<Self>, answers: usize) -> Session {
        let sessions = &mut *self.sessions.lock();
        let (sender, answers) = mpsc::channel(answers);
        sessions.serial += 1;
        if !sessions.has_ended {
            sessions.answer_queues.insert(sessions.serial, sender);
        }
        let id = sessions.serial;
        let worker = self.clone();
        Session {
            id,
            worker,
            answers,
        }
    }

    pub fn is_used(&self) -> bool {
        !self.sessions.lock().answer_queues.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        self.sessions.lock().has_ended
    }

    /// When it last answered any session.
    pub fn answered(&self) -> Moment {
        self.sessions.lock().answered
    }

    /// Relays requests and answers until the process ends, or its owner has gone. Then it reaps it.
    async fn run(
        self: Arc<Self>,
        mut process: ChildProcess,
        (mut socket, setup): (tokio::net::UnixStream, Setup),
        mut requests: mpsc::Receiver<ToWorker>,
        events: mpsc::Sender<WorkerEvent>,
    ) {
        let (reader, mut writer) = socket.split();
        let writing = async {
            // The worker's last messages must still be read, so a failed write ends nothing.
            if Cbor.write(&mut writer, &setup).await.is_ok() {
                batches::write_all(&mut writer, &mut requests).await.ok();
            }
            std::future::pending::<()>().await;
        };
        let reading = async {
            let mut reader = BufReader::with_capacity(64 << 10, reader);
            while let Ok(message) = Cbor.read(&mut reader).await {
                match message {
                    FromWorker::Session(id, answer) => self.deliver(id, answer),
                    message => drop(events.send(WorkerEvent::Message(message)).await),
                }
            }
            self.end();
        };
        let mut last_error = String::new();
        let reading_output = async {
            while let Some(line) = process.next_line().await {
                last_error = format!(": {}", line.trim_start_matches("error: "));
            }
        };
        tokio::select! {
            _ = futures::future::join(reading, reading_output) => {}
            () = writing => {}
            () = self.watch_for_freeze(&events) => {}
            () = events.closed() => {}
        }
        self.end();
        drop((socket, requests));
        let status = process.wait_or_kill(TICK).await;
        let how = status.map_or("was lost".to_owned(), |s| format!("ended with {s}"));
        events
            .send(WorkerEvent::Ended(format!("its worker {how}{last_error}")))
            .await
            .ok();
    }

    /// Passes an answer to its session, and ends a session that has no room for it.
    fn deliver(&self, id: u64, answer: Answer) {
        let sessions = &mut *self.sessions.lock();
        sessions.answered = clock::now();
        if let Some(session) = sessions.answer_queues.get(&id)
            && session.try_send(answer).is_err()
        {
            sessions.answer_queues.remove(&id);
        }
    }

    fn end(&self) {
        let sessions = &mut *self.sessions.lock();
        sessions.answer_queues = HashMap::new();
        sessions.has_ended = true;
    }

    /// Sends an event whenever the process freezes or thaws.
    async fn watch_for_freeze(&self, events: &mpsc::Sender<WorkerEvent>) {
        let process = Process::open(self.pid.cast_signed()).ok();
        let mut detector = process.map(|process| FreezeDetector::new(process, FROZEN_AFTER));
        let mut was_frozen = false;
        loop {
            clock::sleep(TICK).await;
            let is_frozen = detector.as_mut().map(FreezeDetector::check) == Some(Liveness::Frozen);
            if std::mem::replace(&mut was_frozen, is_frozen) != is_frozen {
                let event = if is_frozen {
                    WorkerEvent::Frozen
                } else {
                    WorkerEvent::Thawed
                };
                events.send(event).await.ok();
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.worker.sessions.lock().answer_queues.remove(&self.id);
        let worker = self.worker.clone();
        let session = self.id;
        let closing = async move { worker.send(ToWorker::Close { session }).await };
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(closing);
        }
    }
}
