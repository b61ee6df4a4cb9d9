//! One member's exchange, with a message for each whole slice in place of a lane.

use std::collections::BTreeMap;

use zwerm_core::averaging::{Exchange, Fault, Traffic};
use zwerm_core::cluster::{AttemptId, MemberId};

#[derive(Clone)]
pub enum Payload {
    Part { weight: f64, bytes: Vec<u8> },
    Mean(Vec<u8>),
}

#[derive(Clone)]
pub struct Parcel {
    pub attempt: AttemptId,
    pub to: MemberId,
    pub from: usize,
    pub payload: Payload,
}

pub struct Transfer {
    pub exchange: Exchange,
    /// The member's second buffer. It starts as NaN, so a piece that never came would show.
    pub mean: Vec<u8>,
    pub traffic: Traffic,
    pub outbox: Vec<Parcel>,
    parts: BTreeMap<usize, (f64, Vec<u8>)>,
    missing: usize,
}

impl Transfer {
    pub fn start(exchange: Exchange, input: &[u8]) -> Self {
        let reducers: Vec<_> = (0..exchange.group.seats.len())
            .filter(|&r| !exchange.slice(r).is_empty())
            .collect();
        let mut transfer = Self {
            mean: vec![0xff; input.len()],
            traffic: Traffic {
                owed: exchange.owed(),
                ..Traffic::default()
            },
            outbox: Vec::new(),
            parts: BTreeMap::new(),
            missing: reducers.len(),
            exchange,
        };
        for rank in reducers {
            let bytes = input[transfer.exchange.slice(rank)].to_vec();
            transfer.post(
                rank,
                Payload::Part {
                    weight: transfer.exchange.weight,
                    bytes,
                },
            );
        }
        transfer
    }

    /// Returns the exchange's result once it has one.
    pub fn receive(&mut self, parcel: Parcel) -> Option<Result<(), Fault>> {
        match parcel.payload {
            Payload::Part { weight, bytes } => {
                self.traffic.received += bytes.len() as u64;
                self.traffic.owed[parcel.from].parts = 0;
                self.parts.insert(parcel.from, (weight, bytes));
                if self.parts.len() == self.exchange.group.seats.len() {
                    return self.reduce().err().map(Err);
                }
            }
            Payload::Mean(bytes) => {
                self.traffic.received += bytes.len() as u64;
                self.traffic.owed[parcel.from].means = 0;
                self.mean[self.exchange.slice(parcel.from)].copy_from_slice(&bytes);
                self.missing -= 1;
            }
        }
        (self.missing == 0).then_some(Ok(()))
    }

    fn reduce(&mut self) -> Result<(), Fault> {
        let weights: Vec<_> = self.parts.values().map(|(weight, _)| *weight).collect();
        let reducer = self.exchange.reducer(&weights)?;
        let slice = self.exchange.slice(self.exchange.rank);
        let mut mean = vec![0; slice.len()];
        for chunk in self.exchange.chunks(self.exchange.rank) {
            let range = chunk.range.start - slice.start..chunk.range.end - slice.start;
            let part = |rank: &usize| &self.parts[rank].1[range.clone()];
            let parts: Vec<_> = reducer.contributors().iter().map(part).collect();
            reducer.reduce(&chunk, &parts, &mut mean[range])?;
        }
        (0..weights.len()).for_each(|rank| self.post(rank, Payload::Mean(mean.clone())));
        Ok(())
    }

    fn post(&mut self, rank: usize, payload: Payload) {
        self.outbox.push(Parcel {
            attempt: self.exchange.group.attempt.clone(),
            to: self.exchange.group.seats[rank].ticket.member.clone(),
            from: self.exchange.rank,
            payload,
        });
    }
}
