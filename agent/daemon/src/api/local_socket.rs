//! Serves the agent's Unix socket, which trainers, scripts and local consoles use. Each request
//! goes to the service that handles it.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use futures::future::select_all;
use tokio::io::BufReader;
use tokio::sync::Semaphore;
use zwerm_core::cluster::Duration;
use zwerm_local::{Connection, Listener};
use zwerm_proto::frame::Encoding::Json;
use zwerm_proto::frame::{MAX_FRAME, read_bytes};
use zwerm_proto::local::{Reply, Request};
use zwerm_proto::{Failure, LOCAL_PROTOCOL};

use super::Api;
use super::console::{self, Origin};
use crate::node::clock;
use crate::services::framework::{LocalReply, unknown_request};

/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 2_048;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(500);

impl Api {
    /// Accepts connections to the local socket. With `is_shared`, the socket's permissions decide
    /// who may connect. Otherwise only the agent's own user and root may.
    pub async fn serve_local(self: &Arc<Self>, listener: &Listener, is_shared: bool) {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let own_user = rustix::process::geteuid().as_raw();
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let connection = match listener.accept().await {
                Ok(connection) => connection,
                Err(error) => {
                    tracing::warn!("cannot accept a local connection: {error}");
                    clock::sleep(ACCEPT_BACKOFF).await;
                    continue;
                }
            };
            if is_shared
                || connection
                    .user()
                    .is_ok_and(|user| user == own_user || user == 0)
            {
                let api = self.clone();
                tokio::spawn(async move {
                    api.serve_connection(connection).await.ok();
                    drop(slot);
                });
            }
        }
    }

    /// Passes each request of one program to the service that handles it, and sends the reply.
    async fn serve_connection(self: Arc<Self>, connection: Connection) -> io::Result<()> {
        let user = connection.user()?;
        let mut sessions = self.services.local_sessions(connection.pid());
        let mut stream = BufReader::new(connection);
        loop {
            // A drain closes the connection. Its trainer keeps trying to attach again, and so is
            // back when the drain is over.
            let drained = select_all(sessions.iter_mut().map(|session| session.drained()));
            let request = tokio::select! {
                bytes = read_bytes(&mut stream, MAX_FRAME) => Json.decode(&bytes?),
                _ = drained => return Ok(()),
            };
            let descriptors = stream.get_mut().take_descriptors();
            let answer = match request {
                Ok(Request::Hello { protocol }) => self.greet(protocol),
                Ok(Request::Console) => {
                    return console::serve(self, stream, Origin::LocalSocket { user }).await;
                }
                Ok(request) => match sessions
                    .iter_mut()
                    .find(|session| session.handles(&request))
                {
                    Some(session) => session.answer(request, descriptors).await,
                    None => Err(unknown_request()),
                },
                Err(error) => Err(Failure::usage(format!(
                    "the agent cannot read that request: {error}"
                ))),
            };
            let LocalReply { reply, file } =
                answer.unwrap_or_else(|failure| Reply::Error(failure).into());
            let descriptor = file.as_ref().map(|file| file.as_fd());
            stream.get_mut().send(&reply, descriptor.as_slice()).await?;
        }
    }

    fn greet(&self, protocol: u32) -> Result<LocalReply, Failure> {
        if protocol != LOCAL_PROTOCOL {
            let text = format!("this agent speaks protocol {LOCAL_PROTOCOL}, not {protocol}");
            let hint = "use the zwerm package and programs of the agent's release";
            return Err(Failure::usage(text).hint(hint));
        }
        let node = self.cluster.node.name.clone();
        Ok(Reply::Welcome { protocol, node }.into())
    }
}
