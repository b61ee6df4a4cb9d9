//! The baseline that `make bench` compares a round with: the same bytes over the same lanes, from
//! and into memory, with no copy in, no arithmetic and no commit. It prints each round's seconds.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use zwerm_core::cluster::Role;
use zwerm_net::{Authority, Channel, Route};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;
use zwerm_tests::bare;

/// The bytes of one write to a lane.
const CHUNK: usize = 256 << 10;

#[derive(Parser)]
struct Options {
    members: usize,
    /// The size of each member's tensors.
    bytes: usize,
    rounds: usize,
}

/// One end of a lane, which sends `source` and receives into `target`.
struct End {
    channel: Channel,
    source: Vec<u8>,
    target: Vec<u8>,
}

impl End {
    /// Sends and receives at the same time, as a member does in one round.
    async fn swap(mut self) -> Result<Self> {
        let (mut reader, mut writer) = tokio::io::split(&mut self.channel.lane);
        let sending = async {
            for chunk in self.source.chunks(CHUNK) {
                writer.write_all(chunk).await?;
            }
            writer.flush().await
        };
        tokio::try_join!(sending, reader.read_exact(&mut self.target))?;
        Ok(self)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let Options {
        members,
        bytes,
        rounds,
    } = Options::parse();
    let invitation = Authority::new("bench").invite(Role::Node, None, &[]);
    let mut nodes = Vec::new();
    for index in 0..members {
        nodes.push(bare::node(&invitation, index, "127.0.0.1").await?);
    }
    let mut ends = Vec::new();
    for from in 0..members {
        for to in (0..members).filter(|&to| to != from) {
            let (name, address, ..) = &nodes[to];
            let opened = nodes[from]
                .2
                .open(
                    name,
                    async { vec![Route::Direct(vec![address.clone()])] },
                    LaneClass::Bulk,
                    &Purpose::Messages,
                )
                .await?;
            let accepted = nodes[to]
                .3
                .channels
                .recv()
                .await
                .context("no lane arrived")?
                .channel;
            let slice = bytes / members;
            ends.extend([opened, accepted].map(|channel| End {
                channel,
                source: vec![7; slice],
                target: vec![0; slice],
            }));
        }
    }
    for _ in 0..rounds {
        for end in &mut ends {
            end.target.fill(0);
        }
        let began = Instant::now();
        let swaps: JoinSet<_> = ends.into_iter().map(End::swap).collect();
        ends = swaps.join_all().await.into_iter().collect::<Result<_>>()?;
        println!("{}", began.elapsed().as_secs_f64());
        ensure!(
            ends.iter().all(|end| end.source == end.target),
            "bytes were lost"
        );
    }
    Ok(())
}
