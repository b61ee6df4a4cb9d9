//! Simulates one member's exchange, with a message for each whole slice in place of a lane.
//!
//! Start at [`Transfer`]. A *slice* is the part of the tensors that one member reduces, and a
//! *rank* a member's index in its group.

use std::collections::BTreeMap;

use zwerm_core::averaging::{Exchange, Fault, Traffic};
use zwerm_core::cluster::{AttemptId, MemberId};

/// A member's part of a slice, or that slice's mean.
#[derive(Clone)]
pub enum Payload {
    Part { weight: f64, bytes: Vec<u8> },
    Mean(Vec<u8>),
}

/// A payload on its way to one member.
#[derive(Clone)]
pub struct Packet {
    pub attempt: AttemptId,
    pub to: MemberId,
    /// The sender's rank.
    pub from: usize,
    pub payload: Payload,
}

/// One member's exchange under way.
pub struct Transfer {
    pub exchange: Exchange,
    /// The member's second buffer. It starts as NaN, so a piece that never came would show.
    pub mean: Vec<u8>,
    pub traffic: Traffic,
    /// The packets that the driver has yet to send.
    pub outbox: Vec<Packet>,
    /// The parts of this member's slice that have arrived, each with its weight, by rank.
    parts: BTreeMap<usize, (f64, Vec<u8>)>,
    /// How many slices of the mean have yet to arrive.
    missing: usize,
}

impl Transfer {
    /// Begins an exchange, and puts this member's part for each reducer into `outbox`.
    pub fn start(exchange: Exchange, input: &[u8]) -> Self {
        let reduces = !exchange.slice(exchange.rank).is_empty();
        let own = (reduces && exchange.has_tensors(exchange.rank)).then_some(exchange.rank);
        let reducers: Vec<_> = exchange.reducers().chain(own).collect();
        let mut transfer = Self {
            mean: vec![0xff; input.len()],
            traffic: exchange.traffic(),
            outbox: Vec::new(),
            parts: BTreeMap::new(),
            missing: reducers.len(),
            exchange,
        };
        for rank in reducers {
            let bytes = transfer.through_codec(rank, input[transfer.exchange.slice(rank)].to_vec());
            let weight = transfer.exchange.weight;
            transfer.post(rank, Payload::Part { weight, bytes });
        }
        transfer
    }

    /// Takes a packet, and returns the exchange's result once it has one.
    pub fn receive(&mut self, packet: Packet) -> Option<Result<(), Fault>> {
        match packet.payload {
            Payload::Part { weight, bytes } => {
                self.traffic.received += bytes.len() as u64;
                self.traffic.owed[packet.from].part_bytes = 0;
                self.parts.insert(packet.from, (weight, bytes));
                let ranks = 0..self.exchange.group.participants.len();
                if self.parts.len()
                    < ranks
                        .filter(|&rank| self.exchange.has_tensors(rank))
                        .count()
                {
                    return None;
                }
                if let Err(fault) = self.reduce() {
                    return Some(Err(fault));
                }
            }
            Payload::Mean(bytes) => {
                self.traffic.received += bytes.len() as u64;
                self.traffic.owed[packet.from].mean_bytes = 0;
                self.mean[self.exchange.slice(packet.from)].copy_from_slice(&bytes);
                self.missing -= 1;
            }
        }
        (self.missing == 0).then_some(Ok(()))
    }

    /// Computes the mean of this member's slice, and posts it to every contributor.
    fn reduce(&mut self) -> Result<(), Fault> {
        let weight = |rank| self.parts.get(&rank).map_or(0.0, |(weight, _)| *weight);
        let weights: Vec<_> = (0..self.exchange.group.participants.len())
            .map(weight)
            .collect();
        let reducer = self.exchange.reducer(&weights)?;
        self.traffic.weight = Some(reducer.total);
        let slice = self.exchange.slice(self.exchange.rank);
        let mut mean = vec![0; slice.len()];
        for chunk in self.exchange.chunks(self.exchange.rank) {
            let range = chunk.range.start - slice.start..chunk.range.end - slice.start;
            let part = |rank: &usize| &self.parts[rank].1[range.clone()];
            let parts: Vec<_> = reducer.weighted_ranks().iter().map(part).collect();
            reducer.reduce(&chunk, &parts, &mut mean[range])?;
        }
        let mean = self.through_codec(self.exchange.rank, mean);
        for rank in std::mem::take(&mut self.parts).into_keys() {
            self.post(rank, Payload::Mean(mean.clone()));
        }
        Ok(())
    }

    /// What the receiver decodes, given values of the slice that `rank` reduces.
    fn through_codec(&self, rank: usize, mut bytes: Vec<u8>) -> Vec<u8> {
        let codec = self.exchange.schema.codec;
        let start = self.exchange.slice(rank).start;
        for chunk in self
            .exchange
            .chunks(rank)
            .filter(|chunk| codec.applies_to(chunk.dtype))
        {
            let values = &mut bytes[chunk.range.start - start..chunk.range.end - start];
            let mut errors = vec![0; values.len() / chunk.dtype.size()];
            let mut frame = Vec::new();
            codec.encode(chunk.dtype, values, &mut errors, &mut frame);
            codec.decode_own(chunk.dtype, &frame, values);
        }
        bytes
    }

    fn post(&mut self, rank: usize, payload: Payload) {
        self.outbox.push(Packet {
            attempt: self.exchange.group.attempt.clone(),
            to: self.exchange.group.participants[rank].ticket.member.clone(),
            from: self.exchange.rank,
            payload,
        });
    }
}
