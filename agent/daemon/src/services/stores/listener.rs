//! An endpoint's port: it accepts connections, checks their user, and serves each in the protocol
//! that its first byte shows.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::spawn_local;
use tokio::time::timeout;
use zwerm_core::cluster::Duration;
use zwerm_core::store::Process;
use zwerm_local::files;
use zwerm_proto::store::c10d;

use super::endpoint::{CLIENT_TIMEOUT, Client, Endpoint};
use super::{cupy, pytorch};
use crate::node::clock;
use crate::node::local_users::Ends;

/// The file that holds the port that the kernel chose, as text.
const PORT_FILE: &str = "port";
const BACKLOG: u32 = 4_096;
/// Beyond its limit, an endpoint accepts this many connections only to tell them why they are
/// refused.
const EXTRA_CONNECTIONS: usize = 64;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The pause between attempts to bind, once a failure has been reported.
const SLOW_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// This many failures to bind are not reported, since a store that has just been closed may still
/// hold the port.
const QUIET_ATTEMPTS: u32 = 3;

impl Endpoint {
    /// Opens the port. If the kernel chooses the port, it is saved, so that it stays the same after
    /// a restart.
    fn bind(&self) -> io::Result<TcpListener> {
        let spec = &self.context.record.spec;
        let path = self.context.folder.join(PORT_FILE);
        let saved_port = files::read_text(&path)
            .ok()
            .and_then(|text| text.trim().parse().ok());
        let address = SocketAddr::new(spec.address, saved_port.unwrap_or(spec.port));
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
        let explain = |action: String| {
            move |error: io::Error| {
                io::Error::new(error.kind(), format!("cannot {action}: {error}"))
            }
        };
        let listener = listen().map_err(explain(format!("listen on {address}")))?;
        if address.port() == 0 {
            let port = format!("{}\n", listener.local_addr()?.port());
            let keeping = self
                .context
                .make_folder()
                .and_then(|()| files::replace(&path, files::ORDINARY, port.as_bytes()));
            keeping.map_err(explain(format!("write {}", path.display())))?;
        }
        Ok(listener)
    }

    /// Binds the port, trying until that works, and serves each connection in a task of its own.
    pub async fn listen(self: Rc<Self>) {
        let mut tries = 0u32;
        let listener = loop {
            match self.bind() {
                Ok(listener) => break listener,
                Err(error) if tries >= QUIET_ATTEMPTS => _ = self.address.replace(Some(Err(error))),
                Err(_) => tries += 1,
            }
            let is_reported = self.address.borrow().is_some();
            let pause = if is_reported {
                SLOW_RETRY_INTERVAL
            } else {
                RETRY_INTERVAL
            };
            clock::sleep(pause).await;
        };
        self.address.replace(Some(listener.local_addr()));
        self.clients.status_changed.notify_one();
        loop {
            match listener.accept().await {
                Ok(_)
                    if self.connections.get()
                        >= self.context.record.spec.connections + EXTRA_CONNECTIONS => {}
                Ok((socket, _)) => {
                    self.connections.set(self.connections.get() + 1);
                    spawn_local(self.clone().serve(socket));
                }
                Err(error) => {
                    self.note_refusal(
                        Process::default(),
                        format!("it cannot be accepted: {error}"),
                    );
                    clock::sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    /// Checks a connection's user, and serves it until it closes.
    async fn serve(self: Rc<Self>, mut socket: TcpStream) {
        let mut first = [0];
        let admitted = match Ends::of(&socket) {
            Ok(ends) if self.context.record.spec.admits_all() => {
                Ok(ends.peer_socket().ok().flatten())
            }
            Ok(ends) => self.context.users.admit(ends).await.map(Some),
            Err(error) => Err(error.to_string()),
        };
        // A client that closes without sending anything has only checked that the port is open.
        if let Ok(Ok(1)) = timeout(CLIENT_TIMEOUT.into(), socket.peek(&mut first)).await {
            let peer = match admitted {
                Ok(peer) => peer,
                Err(cause) => {
                    self.connections.set(self.connections.get() - 1);
                    return self.refuse(&mut socket, first[0], cause).await;
                }
            };
            let state = self.clients.add(peer.map(|peer| peer.inode));
            let mut client = Client::new(self.clone(), state);
            let state = client.state.clone();
            let serving = async {
                match first[0] == c10d::GREETING[0] {
                    true => pytorch::serve(&mut client, &mut socket).await,
                    false => cupy::serve(&mut client, &mut socket).await,
                }
            };
            let ended = tokio::select! {
                biased;
                ended = serving => ended,
                () = state.evicted.notified() => Err("it stalled in a long request or reply, and so did too many others".to_owned()),
            };
            if let Err(cause) = ended {
                self.note_refusal(client.state.process.get(), cause);
            }
        }
        self.connections.set(self.connections.get() - 1);
    }

    async fn refuse(&self, socket: &mut TcpStream, first_byte: u8, cause: String) {
        self.note_refusal(Process::default(), cause.clone());
        if first_byte != c10d::GREETING[0] {
            cupy::refuse(socket, cause).await;
        }
    }
}
