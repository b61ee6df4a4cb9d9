//! The simulated network: it delays, reorders, repeats, loses and cuts.

use rand::RngExt;
use zwerm_core::cluster::Duration;

use super::random::{Rng, up_to};

/// The network's present delay and faults. Nodes are given by index.
#[derive(Default)]
pub struct Network {
    /// The longest that a message usually takes. A few take up to six times as long.
    pub delay: Duration,
    /// The probability that a message is lost.
    pub loss: f64,
    /// Pairs of node sets, as bit masks. Nothing passes from the first set to the second.
    pub cuts: Vec<(u32, u32)>,
    /// As `cuts`, but only for lanes.
    pub stalls: Vec<(u32, u32)>,
    /// Which nodes are clients. Nothing can dial a client, so two clients have no connection.
    pub clients: Vec<bool>,
}

impl Network {
    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        from != to && (blocks(&self.cuts, from, to) || (self.clients[from] && self.clients[to]))
    }

    /// Draws the delays after which a message arrives: never, once or twice.
    pub fn datagram(&self, rng: &mut Rng, from: usize, to: usize) -> Vec<Duration> {
        if self.is_cut(from, to) || rng.random_bool(self.loss) {
            return Vec::new();
        }
        let copies = 1 + usize::from(rng.random_bool(0.02));
        (0..copies).map(|_| self.latency(rng)).collect()
    }

    /// Draws the delay on a lane, which makes up for loss, but not for a cut or a stall.
    pub fn lane(&self, rng: &mut Rng, from: usize, to: usize) -> Option<Duration> {
        let stalls = from != to && blocks(&self.stalls, from, to);
        (!stalls && !self.is_cut(from, to)).then(|| self.latency(rng))
    }

    fn latency(&self, rng: &mut Rng) -> Duration {
        let straggler = if rng.random_bool(0.03) { 6.0 } else { 1.0 };
        up_to(rng, self.delay * straggler)
    }
}

/// Whether one of `masks` blocks the path between two nodes.
fn blocks(masks: &[(u32, u32)], from: usize, to: usize) -> bool {
    masks
        .iter()
        .any(|(a, b)| a & (1 << from) != 0 && b & (1 << to) != 0)
}
