//! The baseline that `make bench` compares a joiner with: bytes one way over one lane, from and
//! into memory. The sender prints what the receiver needs, and the receiver its seconds.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zwerm_core::cluster::Role;
use zwerm_net::{Authority, Invitation, Route};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;
use zwerm_tests::bare;

#[derive(Parser)]
enum Side {
    Send {
        bytes: usize,
        host: String,
    },
    Receive {
        bytes: usize,
        address: String,
        token: String,
    },
}

#[tokio::main]
async fn main() -> Result<()> {
    match Side::parse() {
        Side::Send { bytes, host } => {
            let invitation = Authority::new("bench").invite(Role::Node, None, &[]);
            let source = vec![7; bytes];
            let (_, address, _endpoint, mut inbox) = bare::node(&invitation, 0, &host).await?;
            println!("{address} {}", invitation.to_token());
            let lane = &mut inbox
                .channels
                .recv()
                .await
                .context("no lane arrived")?
                .channel
                .lane;
            lane.read_u8().await?;
            lane.write_all(&source).await?;
            lane.flush().await?;
            lane.read_u8().await.ok();
        }
        Side::Receive {
            bytes,
            address,
            token,
        } => {
            let (.., endpoint, _inbox) =
                bare::node(&Invitation::from_token(&token)?, 1, "127.0.0.1").await?;
            let sender = "n0".parse()?;
            let mut target = vec![1; bytes];
            let opening = endpoint.open(
                &sender,
                async { vec![Route::Direct(vec![address])] },
                LaneClass::Bulk,
                &Purpose::Messages,
            );
            let lane = &mut opening.await?.lane;
            let began = Instant::now();
            lane.write_u8(1).await?;
            lane.flush().await?;
            lane.read_exact(&mut target).await?;
            println!("{}", began.elapsed().as_secs_f64());
            ensure!(target.iter().all(|&byte| byte == 7), "bytes were lost");
        }
    }
    Ok(())
}
