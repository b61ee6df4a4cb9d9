//! Serves one connection of CuPy's store client, which carries one request.
//!
//! A failure is answered, since the client would send its request again if the connection just
//! closed.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use zwerm_core::store::{Protocol, Reply, Request};
use zwerm_proto::store::klv::{self, FRAME};

use super::endpoint::{CLIENT_TIMEOUT, Client};

/// Reads the request, and answers it. An error is why it was refused.
pub async fn serve(client: &mut Client, socket: &mut TcpStream) -> Result<(), String> {
    let reading = timeout(CLIENT_TIMEOUT.into(), read_frame(socket)).await;
    let Some(frame) =
        reading.map_err(|_| format!("it left a request unfinished for {CLIENT_TIMEOUT}"))??
    else {
        return Ok(());
    };
    let asked = match klv::parse(&frame) {
        Ok(request) => ask(client, socket, request).await,
        Err(cause) => Err(cause),
    };
    let Some(reply) = asked.unwrap_or_else(|cause| Some(Reply::Refused { cause })) else {
        return Ok(());
    };
    // The client reads once, so the reply must be one write.
    socket.write_all(&klv::encode(&reply)).await.ok();
    match reply {
        Reply::Refused { cause } => Err(cause),
        _ => Ok(()),
    }
}

/// Sends a refusal to a client that is not admitted. Its request is read first, only so that the
/// answer arrives.
pub async fn refuse(socket: &mut TcpStream, cause: String) {
    if let Ok(Ok(Some(_))) = timeout(Duration::from_secs(1), read_frame(socket)).await {
        let refusal = klv::encode(&Reply::Refused { cause });
        socket.write_all(&refusal).await.ok();
    }
}

/// Reads the one request. `None` if the client closes first.
async fn read_frame(socket: &mut TcpStream) -> Result<Option<[u8; FRAME]>, String> {
    let mut frame = [0; FRAME];
    let mut filled = 0;
    while filled < FRAME {
        match socket.read(&mut frame[filled..]).await {
            Ok(0) | Err(_) => return Ok(None),
            Ok(more) => filled += more,
        }
        if !klv::may_begin(&frame[..filled]) {
            return Err("it speaks neither PyTorch's protocol nor CuPy's".to_owned());
        }
    }
    Ok(Some(frame))
}

/// Sends the request to the home, and waits for the reply. `None` if the client left a barrier
/// before it was released.
async fn ask(
    client: &mut Client,
    socket: &mut TcpStream,
    request: Request,
) -> Result<Option<Reply>, String> {
    let may_wait = request.may_wait();
    client.open(Protocol::Cupy).await?;
    client.send(request).await?;
    client.state.awaits_home.set(true);
    tokio::select! {
        biased;
        reply = client.state.reply() => Ok(Some(reply)),
        _ = socket.read_u8(), if may_wait => Ok(None),
    }
}
