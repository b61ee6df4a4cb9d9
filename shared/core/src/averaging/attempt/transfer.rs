//! An attempt's watch over its exchange: whether bytes still move, and whose lane it is if not.
//!
//! Slow is not dead. An exchange has stalled only when no member of the group has moved a byte
//! for several times the longest pause that this member has lately seen.

use crate::averaging::{Fault, Traffic};
use crate::cluster::{Duration, Moment};

/// A broken lane is nearly always a symptom. The cause is given this long to arrive.
const LANE_GRACE: Duration = Duration::from_millis(300);
/// Longer than the failure detector takes, so that a dead node is called dead.
const SHORTEST_STALL: Duration = Duration::from_secs(5);
const PAUSES_IN_A_STALL: f64 = 3.0;
/// A member that cannot tell whose lane has stalled lets one that can speak first.
const BLAME_DELAY: Duration = Duration::from_secs(2);

pub(super) struct Transfer {
    pub began: Moment,
    /// When any member last moved a byte.
    pub moved_at: Moment,
    pub traffic: Traffic,
    pub broken: Option<(Fault, Moment)>,
    longest_pause: Duration,
}

impl Transfer {
    /// `pause` is the longest that is remembered from earlier attempts.
    pub fn new(now: Moment, traffic: Traffic, pause: Duration) -> Self {
        Self {
            began: now,
            moved_at: now,
            traffic,
            broken: None,
            longest_pause: pause,
        }
    }

    pub fn update(&mut self, now: Moment, traffic: Traffic) {
        if traffic.moved() > self.traffic.moved() {
            self.moved(now);
        }
        self.traffic = traffic;
    }

    pub fn moved(&mut self, now: Moment) {
        self.longest_pause = self.longest_pause(now);
        self.moved_at = now;
    }

    pub fn longest_pause(&self, now: Moment) -> Duration {
        self.longest_pause.max(now - self.moved_at)
    }

    pub fn lane_broke(&mut self, now: Moment, fault: Fault) {
        self.broken.get_or_insert((fault, now + LANE_GRACE));
    }

    /// `ceiling` is the longest stall that the settings allow.
    pub fn has_stalled(&self, now: Moment, ceiling: Duration, can_blame: bool) -> bool {
        let delay = if can_blame {
            Duration::ZERO
        } else {
            BLAME_DELAY
        };
        now - self.moved_at >= self.limit(ceiling) + delay
    }

    /// Whether a peer that calls it a stall has only been a little quicker to.
    pub fn has_nearly_stalled(&self, now: Moment, ceiling: Duration) -> bool {
        now - self.moved_at >= SHORTEST_STALL.min(ceiling) * 0.7
    }

    /// Whether a member that leaves now may be leaving a stall that it has caused.
    pub fn has_begun_to_stall(&self, now: Moment, ceiling: Duration) -> bool {
        now - self.moved_at >= SHORTEST_STALL.min(ceiling) * 0.4
    }

    fn limit(&self, ceiling: Duration) -> Duration {
        (self.longest_pause * PAUSES_IN_A_STALL)
            .max(SHORTEST_STALL)
            .min(ceiling)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_follows_the_pauses_that_were_seen() {
        let (at, ceiling) = (
            |second| Moment::START + Duration::from_secs(second),
            Duration::from_secs(30),
        );
        let mut transfer = Transfer::new(at(0), Traffic::default(), Duration::ZERO);
        assert!(!transfer.has_stalled(at(4), ceiling, true));
        assert!(transfer.has_stalled(at(5), ceiling, true));
        transfer.moved(at(4));
        assert!(!transfer.has_stalled(at(15), ceiling, true));
        transfer.moved(at(15));
        assert!(!transfer.has_stalled(at(44), ceiling, true));
        assert!(transfer.has_stalled(at(45), ceiling, true));
    }
}
