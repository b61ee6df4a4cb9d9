//! The thread that runs one store's home, endpoint or both on this node. It has a runtime of its
//! own, so that other work of the agent never delays the store's clients. Start at `serve`.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use tokio::runtime::Builder;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{LocalSet, spawn_local};
use zwerm_core::cluster::{Duration, Level, NodeName};
use zwerm_core::store::{Blob, Contents, Detail, HomeStatus, Input, Resume, StoreRecord};
use zwerm_net::Channel;

use super::clients::Clients;
use super::context::{Statuses, StoreContext};
use super::endpoint::{Endpoint, Route};
use super::home::Home;
use super::journal;
use super::uplink::Uplink;

/// How often the journal is synced and the status renewed.
const TICK: Duration = Duration::from_millis(400);
const REOPEN_INTERVAL: Duration = Duration::from_secs(2);
/// The capacity of the thread's queue. When it is full, commands wait, and other nodes' endpoints
/// are turned away and try again.
const QUEUE: usize = 256;

type Answer<T> = oneshot::Sender<Result<T, String>>;

/// What the rest of the agent asks of a store's home.
pub enum HomeRequest {
    /// Another node's endpoint has connected.
    Link(NodeName, Resume, Channel),
    Apply(Input, Answer<()>),
    Get(Blob, Answer<Blob>),
    Report(Answer<Contents>),
}

pub struct StoreThread {
    pub requests: mpsc::Sender<HomeRequest>,
    context: Arc<StoreContext>,
    /// Sending on it ends the thread and deletes the store's folder. Dropping it only ends the
    /// thread.
    close: oneshot::Sender<()>,
}

impl StoreThread {
    /// Starts the store's thread, with a runtime of its own.
    pub fn start(context: StoreContext) -> io::Result<Self> {
        let context = Arc::new(context);
        let (requests, inbox) = mpsc::channel(QUEUE);
        let (close, closed) = oneshot::channel();
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let thread_context = context.clone();
        std::thread::Builder::new()
            .name("store".to_owned())
            .spawn(move || {
                let tasks = LocalSet::new();
                tasks.spawn_local(serve(thread_context.clone(), inbox));
                let is_closed = tasks.block_on(&runtime, closed).is_ok();
                // The runtime goes last, and waits for a snapshot that is being written.
                drop((tasks, runtime));
                if is_closed {
                    std::fs::remove_dir_all(&thread_context.folder).ok();
                    thread_context.homes.remove(thread_context.record.id);
                }
            })?;
        Ok(Self {
            requests,
            context,
            close,
        })
    }

    pub fn record(&self) -> &StoreRecord {
        &self.context.record
    }

    pub fn status(&self) -> Statuses {
        self.context.status.lock().clone()
    }

    /// Ends its connections, and deletes its folder.
    pub fn close(self) {
        self.close.send(()).ok();
    }
}

/// Runs this node's parts of the store, answers requests, and keeps the status up to date.
async fn serve(context: Arc<StoreContext>, mut requests: mpsc::Receiver<HomeRequest>) {
    let spec = &context.record.spec;
    let this_node = &context.cluster.node.name;
    let clients = Rc::new(Clients::default());
    let home = match spec.home == *this_node {
        true => Some(open_home(&context, &clients, &mut requests).await),
        false => None,
    };
    if let Some(home) = &home {
        spawn_local(home.clone().keep_committing());
    }
    let route = || match &home {
        Some(home) => Route::Home(home.clone()),
        None => Route::Uplink(Uplink::start(context.clone(), clients.clone())),
    };
    let endpoint = spec
        .is_on(this_node)
        .then(|| Endpoint::start(context.clone(), clients.clone(), route()));
    if let Some(endpoint) = &endpoint {
        spawn_local(endpoint.clone().listen());
    }
    let mut ticks = tokio::time::interval(TICK.into());
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                if let Some(home) = &home {
                    home.tick();
                }
                if let Some(endpoint) = &endpoint {
                    endpoint.tick();
                }
            }
            () = clients.status_changed.notified() => {}
            Some(request) = requests.recv() => handle(request, home.as_ref().ok_or("this is not its home")),
        }
        let status = |home: &Rc<Home>| HomeStatus {
            store: context.record.id,
            fault: home.fault(),
            contents: home.report(Detail::BRIEF),
        };
        context.set_status(Statuses {
            home: home.as_ref().map(status),
            endpoint: endpoint.as_ref().map(|endpoint| endpoint.status()),
        });
    }
}

/// Tries until the journal opens. Meanwhile it refuses every request but a reset.
async fn open_home(
    context: &Arc<StoreContext>,
    clients: &Rc<Clients>,
    requests: &mut mpsc::Receiver<HomeRequest>,
) -> Rc<Home> {
    loop {
        let fault = match Home::open(context.clone(), clients.clone()) {
            Ok(home) => return Rc::new(home),
            Err(error) => format!("cannot open its journal: {error:#}"),
        };
        if context.status.lock().home.is_none() {
            context.log(Level::Error, "store_failed", &fault);
        }
        let contents = Contents::default();
        context.set_status(Statuses {
            home: Some(HomeStatus {
                store: context.record.id,
                fault: Some(fault.clone()),
                contents,
            }),
            endpoint: None,
        });
        let refusing = async {
            loop {
                match requests.recv().await {
                    Some(HomeRequest::Apply(Input::Reset, answer)) if !answer.is_closed() => {
                        return answer.send(start_anew(context)).ok();
                    }
                    Some(request) => handle(request, Err(&fault)),
                    None => std::future::pending().await,
                }
            }
        };
        tokio::time::timeout(REOPEN_INTERVAL.into(), refusing)
            .await
            .ok();
    }
}

/// Replaces a journal that cannot be opened with an empty journal, for a reset. The old files are
/// kept.
fn start_anew(context: &StoreContext) -> Result<(), String> {
    let kept = context
        .make_folder()
        .and_then(|()| journal::start_anew(&context.folder, &context.record.spec))
        .map_err(|error| format!("cannot begin a new journal: {error}"))?;
    let text = format!("begins anew; its damaged files are in {}", kept.display());
    context.log(Level::Warning, "store_recovered", &text);
    Ok(())
}

/// Carries out a request. If there is no working home, `home` holds the cause, which is sent as the
/// error.
fn handle(request: HomeRequest, home: Result<&Rc<Home>, &str>) {
    // A change that has not reached the journal must not be visible.
    if let Ok(home) = home {
        home.commit();
    }
    let home = home
        .map_err(str::to_owned)
        .and_then(|home| home.fault().map_or(Ok(home), Err));
    match request {
        HomeRequest::Link(node, resume, channel) => {
            if let Ok(home) = home {
                spawn_local(home.clone().serve_link(node, resume, channel));
            }
        }
        // A command that was reported as timed out is never carried out later.
        HomeRequest::Apply(_, answer) if answer.is_closed() => {}
        HomeRequest::Apply(input, answer) => {
            let applied = home.and_then(|home| match home.apply(&input) {
                true => home.sync().map_err(|cause| {
                    format!("{cause}; the change is stored once that works, unless the agent stops first")
                }),
                false => Err("it is full".to_owned()),
            });
            answer.send(applied).ok();
        }
        HomeRequest::Get(key, answer) => {
            _ = answer.send(home.and_then(|home| {
                home.value(&key)
                    .ok_or_else(|| format!("it has no key \"{key}\""))
            }))
        }
        HomeRequest::Report(answer) => _ = answer.send(home.map(|home| home.report(Detail::FULL))),
    }
}
