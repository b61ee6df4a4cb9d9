//! A store's port on one node. The first byte of a connection tells which protocol it speaks.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::timeout;
use zwerm_core::cluster::{Duration, Level, Moment};
use zwerm_core::store::{EndpointStatus, Input, Process, Protocol, Refusal, Reply, Request};
use zwerm_local::files;
use zwerm_proto::store::c10d;

use super::clients::{Clients, Seat};
use super::home::Home;
use super::linger::Linger;
use super::post::Place;
use super::uplink::Uplink;
use super::{cupy, processes, pytorch};
use crate::clock;
use crate::local_users::Ends;

/// A client is closed if it stops this long before its first request, within one, or within a reply.
pub const STALL: Duration = Duration::from_secs(60);
/// Holds the port that it found, as text.
const PORT_FILE: &str = "port";
const BACKLOG: u32 = 4_096;
/// Beyond its limit, an endpoint takes this many connections only to refuse them in words.
const TOLD_WHY: usize = 64;
const REBIND: Duration = Duration::from_millis(100);
/// A store that has just been closed may hold the port for a moment yet.
const QUIET_TRIES: u32 = 3;
/// Only a connection that lasts is worth looking for its process.
const LASTING: Duration = Duration::from_millis(300);
const REFUSAL_SHOWN: Duration = Duration::from_secs(60);
const REFUSAL_QUIET: Duration = Duration::from_secs(10);

pub enum Route {
    Home(Rc<Home>),
    Uplink(Rc<Uplink>),
}

pub struct Endpoint {
    place: Arc<Place>,
    clients: Rc<Clients>,
    route: Route,
    linger: Linger,
    /// `None` until it has been tried.
    address: RefCell<Option<io::Result<SocketAddr>>>,
    connections: Cell<usize>,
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
    pub fn start(place: Arc<Place>, clients: Rc<Clients>, route: Route) -> Rc<Self> {
        let endpoint = Rc::new(Self {
            place,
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
        spawn_local(endpoint.clone().listen());
        let own = endpoint.clone();
        spawn_local(async move { own.linger.run().await });
        endpoint
    }

    pub fn status(&self) -> EndpointStatus {
        let (now, address, refusal) = (clock::now(), self.address.borrow(), self.refusal.borrow());
        let error = address.as_ref().and_then(|tried| tried.as_ref().err());
        EndpointStatus {
            store: self.place.record.id,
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
        let spec = &self.place.record.spec;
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

    /// A port that was found is kept, so that it is the same after a restart.
    fn bind(&self) -> io::Result<TcpListener> {
        let (spec, path) = (&self.place.record.spec, self.place.folder.join(PORT_FILE));
        let kept = files::read_text(&path)
            .ok()
            .and_then(|text| text.trim().parse().ok());
        let address = SocketAddr::new(spec.address, kept.unwrap_or(spec.port));
        let listen = || {
            let socket = if address.is_ipv4() {
                TcpSocket::new_v4()
            } else {
                TcpSocket::new_v6()
            }?;
            socket.set_reuseaddr(true)?;
            socket.set_nodelay(true)?;
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let explain = |deed: String| {
            move |error: io::Error| io::Error::new(error.kind(), format!("cannot {deed}: {error}"))
        };
        let listener = listen().map_err(explain(format!("listen on {address}")))?;
        if address.port() == 0 {
            let port = format!("{}\n", listener.local_addr()?.port());
            let keeping = self
                .place
                .make_folder()
                .and_then(|()| files::replace(&path, files::ORDINARY, port.as_bytes()));
            keeping.map_err(explain(format!("write {}", path.display())))?;
        }
        Ok(listener)
    }

    async fn listen(self: Rc<Self>) {
        let mut tries = 0u32;
        let listener = loop {
            match self.bind() {
                Ok(listener) => break listener,
                Err(error) if tries >= QUIET_TRIES => _ = self.address.replace(Some(Err(error))),
                Err(_) => tries += 1,
            }
            clock::sleep(if self.address.borrow().is_some() {
                REBIND * 10.0
            } else {
                REBIND
            })
            .await;
        };
        self.address.replace(Some(listener.local_addr()));
        self.clients.news.notify_one();
        loop {
            match listener.accept().await {
                Ok(_)
                    if self.connections.get() >= self.place.record.spec.connections + TOLD_WHY => {}
                Ok((socket, _)) => {
                    self.connections.set(self.connections.get() + 1);
                    spawn_local(self.clone().serve(socket));
                }
                Err(error) => {
                    self.note_refusal(
                        Process::default(),
                        format!("it cannot be accepted: {error}"),
                    );
                    clock::sleep(REBIND).await;
                }
            }
        }
    }

    async fn serve(self: Rc<Self>, mut socket: TcpStream) {
        let mut first = [0];
        let admitted = match Ends::of(&socket) {
            Ok(ends) if self.place.record.spec.admits_all() => {
                Ok(ends.peer_socket().ok().flatten())
            }
            Ok(ends) => self.place.users.admit(ends).await.map(Some),
            Err(error) => Err(error.to_string()),
        };
        // One that closes without a word has only looked whether the port is open.
        if let Ok(Ok(1)) = timeout(STALL.into(), socket.peek(&mut first)).await {
            let peer = match admitted {
                Ok(peer) => peer,
                Err(cause) => {
                    self.connections.set(self.connections.get() - 1);
                    return self.turn_away(&mut socket, first[0], cause).await;
                }
            };
            let seat = self.clients.seat(peer.map(|peer| peer.inode));
            let mut client = Client {
                endpoint: self.clone(),
                seat,
                is_open: false,
                last_write: 0,
            };
            let seat = client.seat.clone();
            let serving = async {
                match first[0] == c10d::GREETING[0] {
                    true => pytorch::serve(&mut client, &mut socket).await,
                    false => cupy::serve(&mut client, &mut socket).await,
                }
            };
            let ended = tokio::select! {
                biased;
                ended = serving => ended,
                () = seat.evicted.notified() => Err("it stalled in a long request or reply, and so did too many others".to_owned()),
            };
            if let Err(cause) = ended {
                self.note_refusal(client.seat.process.get(), cause);
            }
        }
        self.connections.set(self.connections.get() - 1);
    }

    async fn turn_away(&self, socket: &mut TcpStream, first_byte: u8, cause: String) {
        self.note_refusal(Process::default(), cause.clone());
        if first_byte != c10d::GREETING[0] {
            cupy::refuse(socket, cause).await;
        }
    }

    fn note_refusal(&self, process: Process, cause: String) {
        let now = clock::now();
        if self
            .last_logged
            .get()
            .is_none_or(|at| now - at > REFUSAL_QUIET)
        {
            self.last_logged.set(Some(now));
            self.place.log(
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
    pub async fn open(&mut self, protocol: Protocol) -> Result<(), String> {
        let most = self.endpoint.place.record.spec.connections;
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
