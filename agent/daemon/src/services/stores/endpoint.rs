//! A store's endpoint on one node: it forwards its clients' requests to the store's home.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use tokio::task::{spawn_blocking, spawn_local};
use zwerm_core::cluster::{Duration, Level, Moment};
use zwerm_core::store::{EndpointStatus, Input, Process, Protocol, Refusal, Reply, Request};

use super::clients::{Clients, Seat};
use super::context::StoreContext;
use super::home::Home;
use super::linger::Linger;
use super::processes;
use super::uplink::Uplink;
use crate::node::clock;

/// A client is closed if it stops this long before its first request, within one, or within a reply.
pub const STALL: Duration = Duration::from_secs(60);
/// Only a connection that lasts is worth looking for its process.
const LASTING: Duration = Duration::from_millis(300);
const REFUSAL_SHOWN: Duration = Duration::from_secs(60);
const REFUSAL_QUIET: Duration = Duration::from_secs(10);

pub enum Route {
    Home(Rc<Home>),
    Uplink(Rc<Uplink>),
}

pub struct Endpoint {
    pub(super) context: Arc<StoreContext>,
    pub(super) clients: Rc<Clients>,
    route: Route,
    linger: Linger,
    /// `None` until it has been tried.
    pub(super) address: RefCell<Option<io::Result<SocketAddr>>>,
    pub(super) connections: Cell<usize>,
    apart_since: Cell<Option<Moment>>,
    is_identifying: Cell<bool>,
    refusal: RefCell<Option<(Refusal, Moment)>>,
    last_logged: Cell<Option<Moment>>,
}

/// A connection as the store knows it. Dropping it tells the store that it has closed.
pub struct Client {
    endpoint: Rc<Endpoint>,
    pub seat: Rc<Seat>,
    is_open: bool,
    /// How many requests the home must have confirmed for this client's writes to be safe.
    last_write: u64,
}

impl Endpoint {
    pub fn start(context: Arc<StoreContext>, clients: Rc<Clients>, route: Route) -> Rc<Self> {
        let endpoint = Rc::new(Self {
            context,
            clients,
            route,
            linger: Linger::default(),
            address: RefCell::default(),
            connections: Cell::default(),
            apart_since: Cell::default(),
            is_identifying: Cell::default(),
            refusal: RefCell::default(),
            last_logged: Cell::default(),
        });
        let own = endpoint.clone();
        spawn_local(async move { own.linger.run().await });
        endpoint
    }

    pub fn status(&self) -> EndpointStatus {
        let (now, address, refusal) = (clock::now(), self.address.borrow(), self.refusal.borrow());
        let error = address.as_ref().and_then(|tried| tried.as_ref().err());
        EndpointStatus {
            store: self.context.record.id,
            port: address
                .as_ref()
                .and_then(|tried| Some(tried.as_ref().ok()?.port())),
            fault: error.map(ToString::to_string),
            is_port_taken: error.is_some_and(|error| error.kind() == ErrorKind::AddrInUse),
            clients: self.connections.get(),
            apart_for: self.apart_since().map(|since| now - since),
            refusal: refusal
                .as_ref()
                .filter(|(_, at)| now - *at < REFUSAL_SHOWN)
                .map(|(refusal, _)| refusal.clone()),
        }
    }

    fn apart_since(&self) -> Option<Moment> {
        match &self.route {
            Route::Home(home) => self.apart_since.set(
                home.fault()
                    .map(|_| self.apart_since.get().unwrap_or_else(clock::now)),
            ),
            Route::Uplink(uplink) => self.apart_since.set(uplink.apart_since()),
        }
        self.apart_since.get()
    }

    fn check_patience(&self) -> Result<(), String> {
        let spec = &self.context.record.spec;
        match self
            .apart_since()
            .is_some_and(|since| clock::now() - since > spec.patience)
        {
            true => Err(format!(
                "the store's home {} has been unavailable for over {}",
                spec.home, spec.patience
            )),
            false => Ok(()),
        }
    }

    pub fn tick(self: &Rc<Self>) {
        self.clients.evict_hoarders();
        let seats = self.clients.all();
        if let Err(cause) = self.check_patience() {
            let stuck = seats.iter().filter(|seat| seat.is_expecting.get());
            stuck.for_each(|seat| {
                seat.deliver(Reply::Refused {
                    cause: cause.clone(),
                })
            });
            self.clients.room.notify_waiters();
        }
        let lasting = seats
            .into_iter()
            .filter(|seat| !self.is_identifying.get() && clock::now() - seat.since > LASTING);
        let strangers: Vec<_> = lasting
            .filter_map(|seat| Some((seat.peer_socket.take()?, seat)))
            .collect();
        if !strangers.is_empty() {
            self.is_identifying.set(true);
            spawn_local(self.clone().identify(strangers));
        }
    }

    async fn identify(self: Rc<Self>, strangers: Vec<(u64, Rc<Seat>)>) {
        let wanted = strangers.iter().map(|(socket, _)| *socket).collect();
        let found = spawn_blocking(move || processes::find(wanted))
            .await
            .unwrap_or_default();
        for (socket, seat) in strangers {
            if let Some(&process) = found.get(&socket) {
                seat.process.set(process);
                self.forward(&seat, Request::Identify { process });
            }
        }
        self.is_identifying.set(false);
    }

    fn forward(&self, seat: &Seat, request: Request) -> u64 {
        match &self.route {
            Route::Home(home) => {
                home.apply_soon(&Input::Local {
                    client: seat.number,
                    request,
                });
                0
            }
            Route::Uplink(uplink) => uplink.send(seat.number, request),
        }
    }

    fn has_room(&self) -> bool {
        match &self.route {
            Route::Home(home) => home.fault().is_none(),
            Route::Uplink(uplink) => uplink.has_room(),
        }
    }

    pub fn note_refusal(&self, process: Process, cause: String) {
        let now = clock::now();
        if self
            .last_logged
            .get()
            .is_none_or(|at| now - at > REFUSAL_QUIET)
        {
            self.last_logged.set(Some(now));
            self.context.log(
                Level::Warning,
                "store_refused",
                &format!("closed the connection of {process}: {cause}"),
            );
        }
        self.refusal
            .replace(Some((Refusal { process, cause }, now)));
    }
}

impl Client {
    pub fn new(endpoint: Rc<Endpoint>, seat: Rc<Seat>) -> Self {
        Self {
            endpoint,
            seat,
            is_open: false,
            last_write: 0,
        }
    }

    pub async fn open(&mut self, protocol: Protocol) -> Result<(), String> {
        let most = self.endpoint.context.record.spec.connections;
        if self.endpoint.clients.len() > most {
            return Err(format!(
                "the endpoint has {most} connections, which is its limit"
            ));
        }
        self.send(Request::Open { protocol }).await?;
        self.is_open = true;
        Ok(())
    }

    pub async fn send(&mut self, request: Request) -> Result<(), String> {
        let endpoint = &self.endpoint;
        while !endpoint.has_room() {
            endpoint.check_patience()?;
            endpoint.clients.room.notified().await;
        }
        let is_write =
            request.is_unacknowledged_write() || matches!(request, Request::Barrier { .. });
        let count = endpoint.forward(&self.seat, request);
        if is_write {
            self.last_write = count;
        }
        Ok(())
    }

    pub fn note_reply(&self) {
        self.endpoint.linger.note_reply(self.seat.number);
    }

    /// Whether it may be given a reply that has not come from the home.
    pub fn are_writes_safe(&self) -> bool {
        matches!(&self.endpoint.route, Route::Uplink(uplink) if uplink.confirmed() >= self.last_write)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.endpoint.clients.unseat(self.seat.number);
        if self.is_open {
            self.endpoint.forward(&self.seat, Request::Close);
        }
    }
}
