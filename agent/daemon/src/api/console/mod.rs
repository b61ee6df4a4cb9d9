//! Serves one console's connection: `feed` sends it the cluster's state and events, and `requests`
//! answers its commands.
//!
//! Each console has its own tasks and a bounded queue, so a slow console only gets fewer updates.

mod feed;
mod requests;

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use zwerm_proto::console::{Request, Update};
use zwerm_proto::frame::Encoding;

pub use self::requests::Origin;
use super::Api;

/// Limits the connected consoles. Any further console is disconnected, and tries another agent.
static CONSOLES: Semaphore = Semaphore::const_new(256);
/// The most commands of one console that are under way. The next is not read until one ends.
const MAX_COMMANDS: usize = 256;

/// Reads a console's requests and writes its updates, until it disconnects.
pub async fn serve(
    api: Arc<Api>,
    stream: impl AsyncRead + AsyncWrite,
    origin: Origin,
) -> io::Result<()> {
    let _slot = CONSOLES.try_acquire().map_err(io::Error::other)?;
    let encoding = match origin {
        Origin::Network => Encoding::Cbor,
        Origin::LocalSocket { .. } => Encoding::Json,
    };
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (updates, mut queue) = mpsc::channel::<Update>(2);

    let writing = async {
        while let Some(update) = queue.recv().await {
            encoding.write(&mut writer, &update).await?;
        }
        Ok(())
    };
    let reading = async {
        let mut commands = JoinSet::new();
        let mut feed = JoinSet::new();
        loop {
            let api = api.clone();
            let updates = updates.clone();
            match encoding.read(&mut reader).await? {
                Request::Watch(watch) => {
                    feed.shutdown().await;
                    feed.spawn(feed::run(api, watch, updates));
                }
                Request::Stream { request } => {
                    commands.spawn(requests::answer_in_parts(api, origin, *request, updates));
                }
                request => {
                    commands.spawn(requests::answer(api, origin, request, updates));
                }
            }
            while commands.try_join_next().is_some() {}
            if commands.len() >= MAX_COMMANDS {
                commands.join_next().await;
            }
        }
    };
    tokio::select! {
        result = writing => result,
        result = reading => result,
    }
}
