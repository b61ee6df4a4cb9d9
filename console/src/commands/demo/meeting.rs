//! The demo's rendezvous: a client on each node meets the others at a barrier, as PyTorch's would.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zwerm_core::store::Spec;
use zwerm_proto::store::c10d::{ADD, BARRIER, GREETING};

use crate::commands::session::Session;
use crate::commands::store;
use crate::orders::find_store;

const STORE: &str = "meeting";
/// Between two arrivals, so that a barrier which let anyone through early would be caught.
const GAP: Duration = Duration::from_millis(20);

#[derive(Serialize)]
pub struct Met {
    pub store: &'static str,
    pub clients: usize,
}

pub async fn meet(session: &mut Session) -> Result<Met> {
    let name = STORE.parse()?;
    store::establish(session, Spec::new(STORE.parse()?, "n0".parse()?)).await?;
    let endpoints = find_store(&session.cluster_state, &name)?.endpoints;
    let addresses: Vec<_> = endpoints.iter().filter_map(|own| own.address).collect();
    let (store, clients) = (STORE, addresses.len());
    let arrivals = (addresses.into_iter().zip(0..)).map(|(at, rank)| arrive(at, rank, clients));
    let met = try_join_all(arrivals).await;
    met.context(format!("the meeting at store {store}"))?;
    Ok(Met { store, clients })
}

async fn arrive(address: SocketAddr, rank: u32, clients: usize) -> Result<()> {
    let request = |opcode: u8, key: &str, number: usize| {
        let (length, number) = (key.len() as u64, number as u64);
        [
            &[opcode][..],
            &length.to_le_bytes(),
            key.as_bytes(),
            &number.to_le_bytes(),
        ]
        .concat()
    };
    tokio::time::sleep(GAP * rank).await;
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(&GREETING).await?;
    socket.write_all(&request(ADD, "/arrived", 1)).await?;
    socket.read_u64_le().await?;
    socket
        .write_all(&request(BARRIER, "/start", clients))
        .await?;
    socket.read_u8().await?;
    socket.write_all(&request(ADD, "/arrived", 0)).await?;
    let arrived = socket.read_u64_le().await?;
    ensure!(
        arrived == clients as u64,
        "rank {rank} passed the barrier when {arrived} of {clients} had come"
    );
    Ok(())
}
