//! Serves one connection of PyTorch's `TCPStore` client.
//!
//! The next request is read only when the last reply has been written, so a client that does not
//! read holds up only itself. A wait is the exception, since its cancel must get through.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use zwerm_core::cluster::Duration;
use zwerm_core::store::{Process, Protocol, Reply, Request};
use zwerm_proto::store::c10d::{self, GREETING};

use super::endpoint::{CLIENT_TIMEOUT, Client};

const BUFFER: usize = 4 << 10;
/// If the home has not answered a cancel within this time, the endpoint answers it, so that the
/// client's timeout holds.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

struct Connection<'a> {
    client: &'a mut Client,
    socket: &'a mut TcpStream,
    input: Vec<u8>,
    /// How many bytes of `input` have been parsed.
    used: usize,
    output: Vec<u8>,
    /// The client has a `wait` that has not been answered.
    is_waiting: bool,
}

/// Serves requests until the client closes. An error says why this side closes the connection.
pub async fn serve(client: &mut Client, socket: &mut TcpStream) -> Result<(), String> {
    let mut connection = Connection {
        client,
        socket,
        input: Vec::new(),
        used: 0,
        output: Vec::new(),
        is_waiting: false,
    };
    if connection.read_greeting().await? {
        connection.client.open(Protocol::Pytorch).await?;
        while let Some(request) = connection.next_request().await? {
            connection.carry_out(request).await?;
        }
    }
    Ok(())
}

impl Connection<'_> {
    /// Reads more input. Returns `false` if the client has closed. This is cancel safe.
    async fn read(&mut self) -> Result<bool, String> {
        self.input.drain(..std::mem::take(&mut self.used));
        let is_midway = !self.input.is_empty();
        if !is_midway {
            self.input.shrink_to(2 * BUFFER);
        }
        self.input.reserve(BUFFER);
        let _guard = is_midway.then(|| self.client.state.track_buffer(self.input.len()));
        let reading = self.socket.read_buf(&mut self.input);
        let read = match is_midway {
            true => timeout(CLIENT_TIMEOUT.into(), reading)
                .await
                .map_err(|_| format!("it left a request unfinished for {CLIENT_TIMEOUT}"))?,
            false => reading.await,
        };
        Ok(read.is_ok_and(|length| length > 0))
    }

    /// Returns `false` if the client closes before its greeting is complete.
    async fn read_greeting(&mut self) -> Result<bool, String> {
        while !self.input.starts_with(&GREETING) {
            if !GREETING.starts_with(&self.input) {
                return Err("it speaks neither PyTorch's protocol nor CuPy's".to_owned());
            } else if !self.read().await? {
                return Ok(false);
            }
        }
        self.used = GREETING.len();
        Ok(true)
    }

    /// Reads the next request. `None` if the client has closed. The answer to an earlier wait is
    /// written meanwhile.
    async fn next_request(&mut self) -> Result<Option<Request>, String> {
        let state = self.client.state.clone();
        loop {
            if let Some((request, length)) = c10d::parse(&self.input[self.used..])? {
                self.used += length;
                return Ok(Some(request));
            }
            state.awaits_home.set(self.is_waiting);
            tokio::select! {
                biased;
                reply = state.reply() => self.write_reply(&reply).await?,
                has_more = self.read() => if !has_more? {
                    return Ok(None);
                },
            }
        }
    }

    /// Forwards a request to the home, and writes its reply if one is due at once.
    async fn carry_out(&mut self, request: Request) -> Result<(), String> {
        let state = self.client.state.clone();
        if let (Request::Ping { nonce }, None) = (&request, state.process.get().pid) {
            // The client's first nonce is its process id.
            let process = Process {
                pid: Some(*nonce),
                rank: None,
            };
            state.process.set(process);
            self.client.send(Request::Identify { process }).await?;
        }
        if request.may_wait() {
            if self.is_waiting {
                self.request_reply(Request::Ping { nonce: 0 }).await?;
            }
            self.is_waiting = true;
        }
        if !request.is_answered_at_once() {
            return self.client.send(request).await;
        }
        let reply = self.request_reply(request).await?;
        self.write_reply(&reply).await
    }

    /// Sends a request to the home, and returns its reply. If an earlier wait ends meanwhile, its
    /// reply is written to the client.
    async fn request_reply(&mut self, request: Request) -> Result<Reply, String> {
        let state = self.client.state.clone();
        let is_cancel = request == Request::CancelWait;
        self.client.send(request).await?;
        state.awaits_home.set(true);
        loop {
            let reply = match is_cancel {
                true => timeout(CANCEL_TIMEOUT.into(), state.reply()).await.ok(),
                false => Some(state.reply().await),
            };
            match reply {
                Some(Reply::Released) => self.write_reply(&Reply::Released).await?,
                Some(Reply::Refused { cause }) => return Err(cause),
                Some(reply) => return Ok(reply),
                None if self.client.are_writes_safe() => {
                    state.cancels_owed.set(state.cancels_owed.get() + 1);
                    return Ok(Reply::Cancelled);
                }
                None => {}
            }
        }
    }

    /// Writes a reply to the client. A failed write is ignored, so that requests which the client
    /// sent before it left are still applied.
    async fn write_reply(&mut self, reply: &Reply) -> Result<(), String> {
        self.is_waiting &= !matches!(reply, Reply::Released | Reply::Cancelled);
        let large_values = c10d::encode(reply, &mut self.output)?;
        let mut at = if large_values.is_empty() {
            self.socket.try_write(&self.output).unwrap_or(0)
        } else {
            0
        };
        if at < self.output.len() {
            let _guard = self.client.state.track_buffer(reply.weight());
            let writing = async {
                for (place, value) in &large_values {
                    self.socket.write_all(&self.output[at..*place]).await?;
                    self.socket.write_all(value).await?;
                    at = *place;
                }
                self.socket.write_all(&self.output[at..]).await
            };
            timeout(CLIENT_TIMEOUT.into(), writing)
                .await
                .map_err(|_| format!("it left a reply unread for {CLIENT_TIMEOUT}"))?
                .ok();
        }
        self.client.note_reply();
        self.output.clear();
        self.output.shrink_to(BUFFER);
        Ok(())
    }
}
