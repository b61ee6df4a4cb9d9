//! The local socket: it greets each program, and hands it to the service that it asks for.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use tokio::io::BufReader;
use tokio::sync::Semaphore;
use zwerm_core::cluster::Duration;
use zwerm_local::{Connection, Listener};
use zwerm_proto::frame::{Encoding::Json, MAX_FRAME, read_bytes};
use zwerm_proto::local::{Reply, Request};
use zwerm_proto::{FailureKind, LOCAL_PROTOCOL};

use crate::agent::Agent;
use crate::averaging::TrainerSession;
use crate::clock;
use crate::console::{self, Seat};
use crate::serving::Passing;
use crate::sharing;

/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 2_048;

/// With `shared`, the socket's own permissions decide who may connect.
pub async fn serve(agent: &Arc<Agent>, listener: &Listener, shared: bool) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let own = rustix::process::geteuid().as_raw();
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok(connection)
                if shared || connection.user().is_ok_and(|user| user == own || user == 0) =>
            {
                let talk = converse(agent.clone(), connection);
                tokio::spawn(async move { (talk.await, place) });
            }
            Ok(_) => {}
            Err(error) => {
                tracing::warn!("cannot accept a local connection: {error}");
                clock::sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

async fn converse(agent: Arc<Agent>, connection: Connection) -> io::Result<()> {
    let user = connection.user()?;
    let mut trainer = TrainerSession::new(agent.averaging.clone(), connection.pid());
    let mut sharer = sharing::Session::new(agent.clone(), connection.pid());
    let mut passing = None;
    let mut stream = BufReader::new(connection);
    let wrong = |text: String| Reply::Error(FailureKind::Usage.because(text));
    loop {
        // A trainer whose connection ends keeps trying to attach again, and so is back after a drain.
        let request = tokio::select! {
            bytes = read_bytes(&mut stream, MAX_FRAME) => Json.decode(&bytes?),
            () = trainer.dismissed() => return Ok(()),
            () = sharer.dismissed() => return Ok(()),
        };
        let descriptors = stream.get_mut().take_descriptors();
        let mut loaded = None;
        let reply = match request {
            Ok(Request::Hello {
                protocol: LOCAL_PROTOCOL,
            }) => Reply::Welcome {
                protocol: LOCAL_PROTOCOL,
                node: agent.cluster.node.name.clone(),
            },
            Ok(Request::Hello { protocol }) => wrong(format!(
                "this agent speaks protocol {LOCAL_PROTOCOL}, not {protocol}"
            )),
            Ok(Request::Console) => {
                return console::serve(agent, stream, Seat::Local { user }).await;
            }
            Ok(Request::Train { member, deed }) => {
                match agent.training.answer(&member, deed, descriptors).await {
                    Ok((news, snapshot)) => {
                        loaded = snapshot;
                        Reply::News(Box::new(news))
                    }
                    Err(failure) => {
                        Reply::Error(agent.averaging.check_welcome().err().unwrap_or(failure))
                    }
                }
            }
            Ok(Request::Join(join)) => {
                (sharer.join(*join, descriptors).await).unwrap_or_else(Reply::Error)
            }
            Ok(Request::Share {
                member,
                number,
                act,
            }) => (sharer.act(&member, number, act).await).unwrap_or_else(Reply::Error),
            Ok(Request::Model { model }) => (agent.serving.shape(&model))
                .map_or_else(Reply::Error, |shape| Reply::Model { shape }),
            Ok(request @ (Request::Pass(_) | Request::Await)) => {
                let waiting = async {
                    if let Request::Pass(pass) = request {
                        passing = Some(agent.serving.pass(pass, descriptors.into_iter().next())?);
                    }
                    Passing::wait(&mut passing).await
                };
                let (reply, file) = waiting.await.unwrap_or_else(|e| (Reply::Error(e), None));
                loaded = file.map(Arc::new);
                reply
            }
            Ok(Request::Detach) if sharer.leave() => Reply::Detached,
            Ok(request) => trainer
                .answer(request, descriptors)
                .await
                .unwrap_or_else(Reply::Error),
            Err(error) => wrong(format!("the agent cannot read that request: {error}")),
        };
        let passed = loaded.as_ref().map(|snapshot| snapshot.as_fd());
        stream.get_mut().send(&reply, passed.as_slice()).await?;
    }
}
