//! One store's thread on one node. It waits for nothing but its own clients and its own journal.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Builder;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{LocalSet, spawn_local};
use zwerm_core::cluster::{Duration, Level, NodeName};
use zwerm_core::store::{
    Blob, Contents, Detail, EndpointStatus, HomeStatus, Input, Resume, StoreRecord,
};
use zwerm_net::Channel;

use super::clients::Clients;
use super::endpoint::{Endpoint, Route};
use super::home::Home;
use super::homes::Homes;
use super::journal;
use super::uplink::Uplink;
use crate::cluster::Cluster;
use crate::local_users::LocalUsers;

/// How often the journal is synced and the status renewed.
const TICK: Duration = Duration::from_millis(400);
const REOPEN: Duration = Duration::from_secs(2);
/// Beyond this, commands wait, and endpoints are turned away to try again.
const QUEUE: usize = 256;

type Answer<T> = oneshot::Sender<Result<T, String>>;
type Statuses = (Option<HomeStatus>, Option<EndpointStatus>);

/// These are all for the home.
pub enum Errand {
    Link(NodeName, Resume, Channel),
    Apply(Input, Answer<()>),
    Get(Blob, Answer<Blob>),
    Report(Answer<Contents>),
}

pub struct Post {
    pub record: StoreRecord,
    pub errands: mpsc::Sender<Errand>,
    place: Arc<Place>,
    close: oneshot::Sender<()>,
}

pub struct Place {
    pub cluster: Arc<Cluster>,
    pub record: StoreRecord,
    pub folder: PathBuf,
    pub homes: Arc<Homes>,
    pub users: LocalUsers,
    status: Mutex<Statuses>,
}

impl Post {
    pub fn start(
        cluster: Arc<Cluster>,
        (homes, users): (Arc<Homes>, LocalUsers),
        folder: PathBuf,
        record: StoreRecord,
    ) -> io::Result<Self> {
        let place = Arc::new(Place {
            cluster,
            record: record.clone(),
            folder,
            homes,
            users,
            status: Mutex::default(),
        });
        let ((errands, inbox), (close, closed)) = (mpsc::channel(QUEUE), oneshot::channel());
        let (runtime, own) = (
            Builder::new_current_thread().enable_all().build()?,
            place.clone(),
        );
        std::thread::Builder::new()
            .name("store".to_owned())
            .spawn(move || {
                let tasks = LocalSet::new();
                tasks.spawn_local(serve(own.clone(), inbox));
                let is_closed = tasks.block_on(&runtime, closed).is_ok();
                // The runtime goes last, and waits for a snapshot that is being written.
                drop((tasks, runtime));
                if is_closed {
                    std::fs::remove_dir_all(&own.folder).ok();
                    own.homes.remove(own.record.id);
                }
            })?;
        Ok(Self {
            record,
            errands,
            place,
            close,
        })
    }

    pub fn status(&self) -> Statuses {
        self.place.status.lock().clone()
    }

    /// Ends its connections, and deletes its folder.
    pub fn close(self) {
        self.close.send(()).ok();
    }
}

impl Place {
    pub fn make_folder(&self) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)
    }

    pub fn log(&self, level: Level, kind: &str, text: &str) {
        self.cluster.events.log(
            level,
            kind,
            format!("store {} {text}", self.record.spec.name),
        );
    }

    /// What a console waits for is announced at once, and the rest at the usual pace.
    fn publish(&self, new: Statuses) {
        let gist = |(home, endpoint): &Statuses| {
            let endpoint = endpoint
                .as_ref()
                .map(|e| (e.port, e.fault.clone(), e.apart_for.is_some()));
            (home.as_ref().map(|home| home.fault.clone()), endpoint)
        };
        let status = &mut *self.status.lock();
        if gist(status) != gist(&new) {
            self.cluster.mark_stale();
        }
        *status = new;
    }
}

async fn serve(place: Arc<Place>, mut errands: mpsc::Receiver<Errand>) {
    let (spec, own) = (&place.record.spec, &place.cluster.node.name);
    let clients = Rc::new(Clients::default());
    let home = match spec.home == *own {
        true => Some(open_home(&place, &clients, &mut errands).await),
        false => None,
    };
    home.iter()
        .for_each(|home| _ = spawn_local(home.clone().keep_committing()));
    let route = || {
        home.clone().map_or_else(
            || Route::Uplink(Uplink::start(place.clone(), clients.clone())),
            Route::Home,
        )
    };
    let endpoint = spec
        .is_on(own)
        .then(|| Endpoint::start(place.clone(), clients.clone(), route()));
    let mut ticks = tokio::time::interval(TICK.into());
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                home.iter().for_each(|home| home.tick());
                endpoint.iter().for_each(Endpoint::tick);
            }
            () = clients.news.notified() => {}
            Some(errand) = errands.recv() => run(errand, home.as_ref().ok_or("this is not its home")),
        }
        let status = |home: &Rc<Home>| HomeStatus {
            store: place.record.id,
            fault: home.fault(),
            contents: home.report(Detail::BRIEF),
        };
        place.publish((
            home.as_ref().map(status),
            endpoint.as_ref().map(|endpoint| endpoint.status()),
        ));
    }
}

async fn open_home(
    place: &Arc<Place>,
    clients: &Rc<Clients>,
    errands: &mut mpsc::Receiver<Errand>,
) -> Rc<Home> {
    loop {
        let fault = match Home::open(place.clone(), clients.clone()) {
            Ok(home) => return Rc::new(home),
            Err(error) => format!("cannot open its journal: {error:#}"),
        };
        if place.status.lock().0.is_none() {
            place.log(Level::Error, "store_failed", &fault);
        }
        let contents = Contents::default();
        place.publish((
            Some(HomeStatus {
                store: place.record.id,
                fault: Some(fault.clone()),
                contents,
            }),
            None,
        ));
        let refusing = async {
            loop {
                match errands.recv().await {
                    Some(Errand::Apply(Input::Reset, answer)) if !answer.is_closed() => {
                        return answer.send(start_anew(place)).ok();
                    }
                    Some(errand) => run(errand, Err(&fault)),
                    None => std::future::pending().await,
                }
            }
        };
        tokio::time::timeout(REOPEN.into(), refusing).await.ok();
    }
}

/// A reset gives up a journal that cannot be opened. Its files are kept.
fn start_anew(place: &Place) -> Result<(), String> {
    let kept = place
        .make_folder()
        .and_then(|()| journal::start_anew(&place.folder, &place.record.spec))
        .map_err(|error| format!("cannot begin a new journal: {error}"))?;
    let text = format!("begins anew; its damaged files are in {}", kept.display());
    place.log(Level::Warning, "store_recovered", &text);
    Ok(())
}

fn run(errand: Errand, home: Result<&Rc<Home>, &str>) {
    // What has not reached the journal must not be seen.
    home.iter().for_each(|home| home.commit());
    let home = home
        .map_err(str::to_owned)
        .and_then(|home| home.fault().map_or(Ok(home), Err));
    match errand {
        Errand::Link(node, resume, channel) => {
            _ = home.map(|home| spawn_local(home.clone().serve_link(node, resume, channel)))
        }
        // One that was reported as timed out is never carried out later.
        Errand::Apply(_, answer) if answer.is_closed() => {}
        Errand::Apply(input, answer) => {
            let applied = home.and_then(|home| match home.apply(&input) {
                true => home.sync().map_err(|cause| {
                    format!("{cause}; the change is stored once that works, unless the agent stops first")
                }),
                false => Err("it is full".to_owned()),
            });
            answer.send(applied).ok();
        }
        Errand::Get(key, answer) => {
            _ = answer.send(home.and_then(|home| {
                home.value(&key)
                    .ok_or_else(|| format!("it has no key \"{key}\""))
            }))
        }
        Errand::Report(answer) => _ = answer.send(home.map(|home| home.report(Detail::FULL))),
    }
}
