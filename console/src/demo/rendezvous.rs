//! The demo's store: a client on each node meets the others at a barrier, in PyTorch's protocol.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zwerm_core::cluster::StoreName;
use zwerm_core::store::Spec;
use zwerm_proto::store::c10d::{ADD, BARRIER, GREETING};

use crate::client::Session;
use crate::commands::store::{self, find_store};

const STORE: &str = "meeting";
/// The time between two clients' arrivals, so that a barrier that opened early would be caught.
const ARRIVAL_GAP: Duration = Duration::from_millis(20);

/// The result for the report: how many clients met, and at which store.
#[derive(Serialize)]
pub struct Rendezvous {
    pub store: &'static str,
    pub clients: usize,
}

/// Opens the store, and returns when all clients have passed the barrier.
pub async fn run(session: &mut Session) -> Result<Rendezvous> {
    let name: StoreName = STORE.parse()?;
    store::open::open_and_await(session, Spec::new(name.clone(), "n0".parse()?)).await?;
    let endpoints = find_store(&session.cluster_state, &name)?.endpoints;
    let addresses: Vec<_> = endpoints
        .iter()
        .filter_map(|endpoint| endpoint.address)
        .collect();
    let clients = addresses.len();
    let running = addresses
        .into_iter()
        .zip(0..)
        .map(|(address, rank)| run_client(address, rank, clients));
    try_join_all(running)
        .await
        .context(format!("the meeting at store {STORE}"))?;
    Ok(Rendezvous {
        store: STORE,
        clients,
    })
}

/// Adds 1 to a counter, waits at the barrier, and then checks that the counter has reached
/// `clients`.
async fn run_client(address: SocketAddr, rank: u32, clients: usize) -> Result<()> {
    tokio::time::sleep(ARRIVAL_GAP * rank).await;
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(&GREETING).await?;
    socket.write_all(&encode(ADD, "/arrived", 1)).await?;
    socket.read_u64_le().await?;
    socket
        .write_all(&encode(BARRIER, "/start", clients))
        .await?;
    socket.read_u8().await?;
    socket.write_all(&encode(ADD, "/arrived", 0)).await?;
    let arrived = socket.read_u64_le().await?;
    ensure!(
        arrived == clients as u64,
        "rank {rank} passed the barrier when {arrived} of {clients} had come"
    );
    Ok(())
}

/// A request of TCPStore's protocol that takes a key and a number.
fn encode(opcode: u8, key: &str, number: usize) -> Vec<u8> {
    let mut bytes = vec![opcode];
    bytes.extend((key.len() as u64).to_le_bytes());
    bytes.extend(key.as_bytes());
    bytes.extend((number as u64).to_le_bytes());
    bytes
}
