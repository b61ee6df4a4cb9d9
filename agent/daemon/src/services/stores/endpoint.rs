//! A store's endpoint on one node: it forwards its clients' requests to the store's home.
//!
//! `listener` accepts the connections. `pytorch` or `cupy` parses each connection's requests, and
//! passes them to `Client::send`.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use tokio::task::{spawn_blocking, spawn_local};
use zwerm_core::cluster::{Duration, Level, Moment};
use zwerm_core::store::{EndpointStatus, Input, Process, Protocol, Refusal, Reply, Request};

use super::busy_poll::BusyPoll;
use super::clients::{ClientState, Clients};
use super::context::StoreContext;
use super::home::Home;
use super::processes;
use super::uplink::Uplink;
use crate::node::clock;

/// A client is closed if it stalls this long: before its first request, within one, or within a
/// reply.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// Finding a client's process is slow, so it is done only for connections that last this long.
const IDENTIFY_AFTER: Duration = Duration::from_millis(300);
/// How long the last refusal of a client stays in the status.
const REFUSAL_SHOWN: Duration = Duration::from_secs(60);
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// How requests reach the home: directly if that is this node, or over the network.
pub enum Route {
    Home(Rc<Home>),
    Uplink(Rc<Uplink>),
}

pub struct Endpoint {
    pub(super) context: Arc<StoreContext>,
    pub(super) clients: Rc<Clients>,
    route: Route,
    busy_poll: BusyPoll,
    /// Where it listens, or why it cannot. `None` until the first attempt.
    pub(super) address: RefCell<Option<io::Result<SocketAddr>>>,
    pub(super) connections: Cell<usize>,
    disconnected_since: Cell<Option<Moment>>,
    /// A search for clients' processes is under way.
    is_identifying: Cell<bool>,
    /// The last refusal of a client, for the status.
    refusal: RefCell<Option<(Refusal, Moment)>>,
    /// When a refusal was last logged.
    last_logged: Cell<Option<Moment>>,
}

/// One connection's handle for sending requests. Dropping it tells the home that the client has
/// closed.
pub struct Client {
    endpoint: Rc<Endpoint>,
    pub state: Rc<ClientState>,
    /// The home has been told of this client.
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
            busy_poll: BusyPoll::default(),
            address: RefCell::default(),
            connections: Cell::default(),
            disconnected_since: Cell::default(),
            is_identifying: Cell::default(),
            refusal: RefCell::default(),
            last_logged: Cell::default(),
        });
        let polling = endpoint.clone();
        spawn_local(async move { polling.busy_poll.run().await });
        endpoint
    }

    pub fn status(&self) -> EndpointStatus {
        let now = clock::now();
        let address = self.address.borrow();
        let refusal = self.refusal.borrow();
        let error = address.as_ref().and_then(|tried| tried.as_ref().err());
        EndpointStatus {
            store: self.context.record.id,
            port: address
                .as_ref()
                .and_then(|tried| Some(tried.as_ref().ok()?.port())),
            fault: error.map(ToString::to_string),
            is_port_taken: error.is_some_and(|error| error.kind() == ErrorKind::AddrInUse),
            clients: self.connections.get(),
            apart_for: self.disconnected_since().map(|since| now - since),
            refusal: refusal
                .as_ref()
                .filter(|(_, at)| now - *at < REFUSAL_SHOWN)
                .map(|(refusal, _)| refusal.clone()),
        }
    }

    /// Since when the home has been unreachable or unable to write, if it is.
    fn disconnected_since(&self) -> Option<Moment> {
        let since = match &self.route {
            Route::Home(home) if home.fault().is_none() => None,
            Route::Home(_) => Some(self.disconnected_since.get().unwrap_or_else(clock::now)),
            Route::Uplink(uplink) => uplink.disconnected_since(),
        };
        self.disconnected_since.set(since);
        since
    }

    /// Fails once the home has been unavailable for longer than the store's patience.
    fn check_home_available(&self) -> Result<(), String> {
        let spec = &self.context.record.spec;
        match self
            .disconnected_since()
            .is_some_and(|since| clock::now() - since > spec.patience)
        {
            true => Err(format!(
                "the store's home {} has been unavailable for over {}",
                spec.home, spec.patience
            )),
            false => Ok(()),
        }
    }

    /// Periodic work: closes stalled clients, fails the clients that wait for a lost home, and
    /// finds the processes of new clients.
    pub fn tick(self: &Rc<Self>) {
        self.clients.evict_stalled();
        let states = self.clients.all();
        if let Err(cause) = self.check_home_available() {
            let blocked = states.iter().filter(|state| state.awaits_home.get());
            for state in blocked {
                state.deliver(Reply::Refused {
                    cause: cause.clone(),
                });
            }
            self.clients.room.notify_waiters();
        }
        let old_enough = states.into_iter().filter(|state| {
            !self.is_identifying.get() && clock::now() - state.since > IDENTIFY_AFTER
        });
        let unidentified: Vec<_> = old_enough
            .filter_map(|state| Some((state.peer_socket.take()?, state)))
            .collect();
        if !unidentified.is_empty() {
            self.is_identifying.set(true);
            spawn_local(self.clone().identify(unidentified));
        }
    }

    /// Finds the process behind each socket, and tells the home.
    async fn identify(self: Rc<Self>, unidentified: Vec<(u64, Rc<ClientState>)>) {
        let wanted = unidentified.iter().map(|(socket, _)| *socket).collect();
        let found = spawn_blocking(move || processes::find(wanted))
            .await
            .unwrap_or_default();
        for (socket, state) in unidentified {
            if let Some(&process) = found.get(&socket) {
                state.process.set(process);
                self.forward(&state, Request::Identify { process });
            }
        }
        self.is_identifying.set(false);
    }

    /// Sends a request to the home. Returns how many requests the home must confirm to cover it.
    fn forward(&self, state: &ClientState, request: Request) -> u64 {
        match &self.route {
            Route::Home(home) => {
                home.apply_soon(&Input::Local {
                    client: state.number,
                    request,
                });
                // A home on this node has the request at once, so there is nothing to confirm.
                0
            }
            Route::Uplink(uplink) => uplink.send(state.number, request),
        }
    }

    /// Whether the home can take a further request now.
    fn has_room(&self) -> bool {
        match &self.route {
            Route::Home(home) => home.fault().is_none(),
            Route::Uplink(uplink) => uplink.has_room(),
        }
    }

    /// Keeps why a client was closed, for the status, and logs that now and then.
    pub fn note_refusal(&self, process: Process, cause: String) {
        let now = clock::now();
        if self
            .last_logged
            .get()
            .is_none_or(|at| now - at > REFUSAL_LOG_INTERVAL)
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
    pub fn new(endpoint: Rc<Endpoint>, state: Rc<ClientState>) -> Self {
        Self {
            endpoint,
            state,
            is_open: false,
            last_write: 0,
        }
    }

    /// Tells the home of this client, unless the endpoint has too many.
    pub async fn open(&mut self, protocol: Protocol) -> Result<(), String> {
        let max_connections = self.endpoint.context.record.spec.connections;
        if self.endpoint.clients.len() > max_connections {
            return Err(format!(
                "the endpoint has {max_connections} connections, which is its limit"
            ));
        }
        self.send(Request::Open { protocol }).await?;
        self.is_open = true;
        Ok(())
    }

    /// Forwards a request, once the home has room for it.
    pub async fn send(&mut self, request: Request) -> Result<(), String> {
        let endpoint = &self.endpoint;
        while !endpoint.has_room() {
            endpoint.check_home_available()?;
            endpoint.clients.room.notified().await;
        }
        let is_write =
            request.is_unacknowledged_write() || matches!(request, Request::Barrier { .. });
        let count = endpoint.forward(&self.state, request);
        if is_write {
            self.last_write = count;
        }
        Ok(())
    }

    pub fn note_reply(&self) {
        self.endpoint.busy_poll.note_reply(self.state.number);
    }

    /// Whether the home has confirmed all of this client's writes. Only then may the endpoint
    /// answer in its place.
    pub fn are_writes_safe(&self) -> bool {
        matches!(&self.endpoint.route, Route::Uplink(uplink) if uplink.confirmed() >= self.last_write)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.endpoint.clients.remove(self.state.number);
        if self.is_open {
            self.endpoint.forward(&self.state, Request::Close);
        }
    }
}
