//! A worker that serves or is a head: starting it, watching it, and its sessions' share of its socket.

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

pub enum News {
    Word(FromWorker),
    Frozen(bool),
    /// With the cause.
    Ended(String),
}

pub struct Pipe {
    pub pid: u32,
    orders: mpsc::Sender<ToWorker>,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    sessions: HashMap<u64, mpsc::Sender<Answer>>,
    serial: u64,
    answered: Moment,
    has_ended: bool,
}

/// The worker forgets it when it is dropped. Its answers end if the worker is lost.
pub struct Session {
    pub id: u64,
    pub pipe: Arc<Pipe>,
    pub answers: mpsc::Receiver<Answer>,
}

/// What a worker is for.
pub struct Task<'a> {
    pub role: &'static str,
    pub model: &'a ModelName,
    /// `cpu`, `cuda:N` or a GPU's UUID.
    pub device: String,
    pub precision: Precision,
    pub threads: Option<usize>,
    /// Among how many workers the cores are divided, if no threads are given.
    pub sharers: usize,
}

impl Serving {
    /// The worker is killed when its news are dropped.
    pub(super) fn start_worker(
        &self,
        task: Task,
    ) -> Result<(Arc<Pipe>, mpsc::Receiver<News>), Failure> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let setup = Setup {
            origin: tokio::task::block_in_place(|| self.origin(task.model))?,
            precision: task.precision,
            threads: task
                .threads
                .unwrap_or((cores / task.sharers).clamp(1, MAX_THREADS)),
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
        let (socket, worker) = start().map_err(cannot)?;
        let ((orders, queue), (sender, news)) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        let pipe = Arc::new(Pipe {
            pid: worker.pid(),
            orders,
            inner: Mutex::default(),
        });
        tokio::spawn(pipe.clone().attend(worker, (socket, setup), queue, sender));
        Ok((pipe, news))
    }

    pub(super) fn log_fallbacks(&self, worker: &str, model: &ModelName, described: &Description) {
        for cause in &described.fallbacks {
            let text = format!("{worker} serves {model} more slowly: {cause}");
            (self.cluster.events).log(Level::Warning, "fast_path_off", text);
        }
        self.cluster.announcements.mark_stale();
    }

    /// A folder under the data roots, or else a model of the hub, at the commit that others serve.
    pub(super) fn origin(&self, model: &ModelName) -> Result<Origin, Failure> {
        let folder = self
            .roots
            .resolve(model.as_str(), &self.cluster.node.name)?;
        let is_word = |word: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            word.chars().all(is_plain) && word.starts_with(|c| c != '.')
        };
        let words: Vec<_> = model.as_str().split('/').collect();
        if folder.is_dir() {
            return Ok(Origin::Folder(folder));
        } else if words.len() > 2 || !words.into_iter().all(is_word) {
            let text = format!(
                "{} has no folder {}",
                self.cluster.node.name,
                folder.display()
            );
            return Err(FailureKind::Failed.because(text));
        }
        let servers = self.servers(model).into_iter().filter(|s| s.state.counts());
        let mut claims = servers.filter_map(|server| self.claim_of(&server.id));
        Ok(Origin::Hub {
            name: model.to_string(),
            revision: claims.find_map(|claim| claim.proof.revision),
        })
    }
}

/// A worker that is told all else on `socket`.
fn worker_spec(program: &Path, task: &Task, socket: OwnedFd, threads: usize) -> Spec {
    let args = [task.role, "--device", &task.device].map(OsString::from);
    let mut spec = Workers::spec(program, args.into());
    let spin_count = std::env::var_os("GOMP_SPINCOUNT").unwrap_or(SPIN_COUNT.into());
    spec.env.push(("GOMP_SPINCOUNT", spin_count));
    spec.env
        .push(("OMP_NUM_THREADS", threads.to_string().into()));
    spec.socket = Some(socket);
    spec
}

impl Pipe {
    /// It is lost if the worker is.
    pub async fn tell(&self, order: ToWorker) {
        self.orders.send(order).await.ok();
    }

    /// `answers` is the most that can be unread.
    pub fn session(self: &Arc<Self>, answers: usize) -> Session {
        let (inner, (sender, answers)) = (&mut *self.inner.lock(), mpsc::channel(answers));
        inner.serial += 1;
        if !inner.has_ended {
            inner.sessions.insert(inner.serial, sender);
        }
        let (id, pipe) = (inner.serial, self.clone());
        Session { id, pipe, answers }
    }

    pub fn is_used(&self) -> bool {
        !self.inner.lock().sessions.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        self.inner.lock().has_ended
    }

    /// When it last answered any session.
    pub fn answered(&self) -> Moment {
        self.inner.lock().answered
    }

    async fn attend(
        self: Arc<Self>,
        mut worker: ChildProcess,
        (mut socket, setup): (tokio::net::UnixStream, Setup),
        mut orders: mpsc::Receiver<ToWorker>,
        news: mpsc::Sender<News>,
    ) {
        let (reader, mut writer) = socket.split();
        let writing = async {
            // What it said before it stopped reading must still be heard.
            if Cbor.write(&mut writer, &setup).await.is_ok() {
                batches::write_all(&mut writer, &mut orders).await.ok();
            }
            std::future::pending::<()>().await;
        };
        let reading = async {
            let mut reader = BufReader::with_capacity(64 << 10, reader);
            while let Ok(word) = Cbor.read(&mut reader).await {
                match word {
                    FromWorker::Session(id, answer) => self.deliver(id, answer),
                    word => drop(news.send(News::Word(word)).await),
                }
            }
            self.end();
        };
        let mut said = String::new();
        let hearing = async {
            while let Some(line) = worker.next_line().await {
                said = format!(": {}", line.trim_start_matches("error: "));
            }
        };
        tokio::select! {
            _ = futures::future::join(reading, hearing) => {}
            () = writing => {}
            () = self.watch(&news) => {}
            () = news.closed() => {}
        }
        self.end();
        drop((socket, orders));
        let status = worker.wait_or_kill(TICK).await;
        let how = status.map_or("was lost".to_owned(), |s| format!("ended with {s}"));
        news.send(News::Ended(format!("its worker {how}{said}")))
            .await
            .ok();
    }

    fn deliver(&self, id: u64, answer: Answer) {
        let inner = &mut *self.inner.lock();
        inner.answered = clock::now();
        if (inner.sessions.get(&id)).is_some_and(|session| session.try_send(answer).is_err()) {
            inner.sessions.remove(&id);
        }
    }

    fn end(&self) {
        let inner = &mut *self.inner.lock();
        (inner.sessions, inner.has_ended) = (HashMap::new(), true);
    }

    async fn watch(&self, news: &mpsc::Sender<News>) {
        let process = Process::open(self.pid.cast_signed()).ok();
        let mut detector = process.map(|process| FreezeDetector::new(process, FROZEN_AFTER));
        let mut was_frozen = false;
        loop {
            clock::sleep(TICK).await;
            let is_frozen = detector.as_mut().map(FreezeDetector::check) == Some(Liveness::Frozen);
            if std::mem::replace(&mut was_frozen, is_frozen) != is_frozen {
                news.send(News::Frozen(is_frozen)).await.ok();
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.pipe.inner.lock().sessions.remove(&self.id);
        let (pipe, session) = (self.pipe.clone(), self.id);
        let closing = async move { pipe.tell(ToWorker::Close { session }).await };
        Handle::try_current()
            .map(|runtime| runtime.spawn(closing))
            .ok();
    }
}
