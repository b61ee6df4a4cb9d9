//! One connection of PyTorch's client.
//!
//! The next request is read only when the last reply has been written, so a client that does not
//! read holds up itself alone. A wait is the exception, since its cancel must get through.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use zwerm_core::cluster::Duration;
use zwerm_core::store::{Process, Protocol, Reply, Request};
use zwerm_proto::store::c10d::{self, GREETING};

use super::endpoint::{Client, STALL};

const BUFFER: usize = 4 << 10;
/// The endpoint answers a cancel itself if the home has not by then, so that the client's timeout holds.
const CANCEL_LIMIT: Duration = Duration::from_secs(1);

struct Connection<'a> {
    client: &'a mut Client,
    socket: &'a mut TcpStream,
    input: Vec<u8>,
    /// How much of the input has been dealt with.
    used: usize,
    output: Vec<u8>,
    is_waiting: bool,
}

/// An error is why the connection is closed from this side.
pub async fn serve(client: &mut Client, socket: &mut TcpStream) -> Result<(), String> {
    let mut connection = Connection {
        client,
        socket,
        input: Vec::new(),
        used: 0,
        output: Vec::new(),
        is_waiting: false,
    };
    if connection.greet().await? {
        connection.client.open(Protocol::Pytorch).await?;
        while let Some(request) = connection.next_request().await? {
            connection.carry_out(request).await?;
        }
    }
    Ok(())
}

impl Connection<'_> {
    /// Says whether more has come. Dropping it loses nothing.
    async fn read(&mut self) -> Result<bool, String> {
        self.input.drain(..std::mem::take(&mut self.used));
        let is_midway = !self.input.is_empty();
        if !is_midway {
            self.input.shrink_to(2 * BUFFER);
        }
        self.input.reserve(BUFFER);
        let _holding = is_midway.then(|| self.client.seat.hold(self.input.len()));
        let reading = self.socket.read_buf(&mut self.input);
        let read = match is_midway {
            true => timeout(STALL.into(), reading)
                .await
                .map_err(|_| format!("it left a request unfinished for {STALL}"))?,
            false => reading.await,
        };
        Ok(read.is_ok_and(|length| length > 0))
    }

    async fn greet(&mut self) -> Result<bool, String> {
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

    async fn next_request(&mut self) -> Result<Option<Request>, String> {
        let seat = self.client.seat.clone();
        loop {
            if let Some((request, length)) = c10d::parse(&self.input[self.used..])? {
                self.used += length;
                return Ok(Some(request));
            }
            seat.is_expecting.set(self.is_waiting);
            tokio::select! {
                biased;
                reply = seat.reply() => self.pass_on(&reply).await?,
                has_more = self.read() => if !has_more? {
                    return Ok(None);
                },
            }
        }
    }

    async fn carry_out(&mut self, request: Request) -> Result<(), String> {
        let seat = self.client.seat.clone();
        if let (Request::Ping { nonce }, None) = (&request, seat.process.get().pid) {
            // The client's first nonce is its process id.
            let process = Process {
                pid: Some(*nonce),
                rank: None,
            };
            seat.process.set(process);
            self.client.send(Request::Identify { process }).await?;
        }
        if request.may_wait() {
            if self.is_waiting {
                self.ask(Request::Ping { nonce: 0 }).await?;
            }
            self.is_waiting = true;
        }
        if !request.is_answered_at_once() {
            return self.client.send(request).await;
        }
        let reply = self.ask(request).await?;
        self.pass_on(&reply).await
    }

    /// The end of a wait that comes before the reply is passed on meanwhile.
    async fn ask(&mut self, request: Request) -> Result<Reply, String> {
        let (seat, is_cancel) = (self.client.seat.clone(), request == Request::CancelWait);
        self.client.send(request).await?;
        seat.is_expecting.set(true);
        loop {
            let reply = match is_cancel {
                true => timeout(CANCEL_LIMIT.into(), seat.reply()).await.ok(),
                false => Some(seat.reply().await),
            };
            match reply {
                Some(Reply::Released) => self.pass_on(&Reply::Released).await?,
                Some(Reply::Refused { cause }) => return Err(cause),
                Some(reply) => return Ok(reply),
                None if self.client.are_writes_safe() => {
                    seat.cancels_owed.set(seat.cancels_owed.get() + 1);
                    return Ok(Reply::Cancelled);
                }
                None => {}
            }
        }
    }

    /// If the client has gone, what it sent before is still carried out.
    async fn pass_on(&mut self, reply: &Reply) -> Result<(), String> {
        self.is_waiting &= !matches!(reply, Reply::Released | Reply::Cancelled);
        let long = c10d::encode(reply, &mut self.output)?;
        let mut at = if long.is_empty() {
            self.socket.try_write(&self.output).unwrap_or(0)
        } else {
            0
        };
        if at < self.output.len() {
            let _holding = self.client.seat.hold(reply.weight());
            let writing = async {
                for (place, value) in &long {
                    self.socket.write_all(&self.output[at..*place]).await?;
                    self.socket.write_all(value).await?;
                    at = *place;
                }
                self.socket.write_all(&self.output[at..]).await
            };
            timeout(STALL.into(), writing)
                .await
                .map_err(|_| format!("it left a reply unread for {STALL}"))?
                .ok();
        }
        self.client.note_reply();
        self.output.clear();
        self.output.shrink_to(BUFFER);
        Ok(())
    }
}
