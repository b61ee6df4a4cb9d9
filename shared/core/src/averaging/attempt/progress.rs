//! Detects when an attempt's exchange has stalled.
//!
//! An exchange has stalled only when no member of the group has moved a byte for several times the
//! longest pause that this member has lately seen. A slow exchange is therefore left to run.
//!
//! Start at [`Progress::has_stalled`].

use crate::averaging::{Fault, Traffic};
use crate::cluster::{Duration, Moment};

/// How long to wait for the cause of a broken lane, such as a dead node, before blaming the lane.
const LANE_GRACE: Duration = Duration::from_millis(300);
/// The lowest stall limit. It is longer than the failure detector takes, so that a dead node is
/// reported as dead and not as a stall.
const SHORTEST_STALL: Duration = Duration::from_secs(5);
/// The stall limit, as a multiple of the longest recent pause.
const PAUSES_IN_A_STALL: f64 = 3.0;
/// The shares of the lowest stall limit after which an idle exchange has nearly stalled, and has
/// begun to stall.
const NEARLY_STALLED: f64 = 0.7;
const BEGUN_TO_STALL: f64 = 0.4;
/// How much longer a member waits if it cannot tell whose lane has stalled, so that a member that
/// can tell aborts first.
const BLAME_DELAY: Duration = Duration::from_secs(2);

/// The progress of one exchange, as one member sees it.
pub(super) struct Progress {
    pub began: Moment,
    /// When any member last moved a byte.
    pub moved_at: Moment,
    pub traffic: Traffic,
    /// The fault of a lane that broke, and when its grace period ends.
    pub broken: Option<(Fault, Moment)>,
    longest_pause: Duration,
}

impl Progress {
    /// `pause` is the longest pause that the member saw in earlier attempts.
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
            self.note_movement(now);
        }
        self.traffic = traffic;
    }

    /// Notes that some member has just moved bytes.
    pub fn note_movement(&mut self, now: Moment) {
        self.longest_pause = self.longest_pause(now);
        self.moved_at = now;
    }

    /// The longest time without a byte moved, including the pause now under way.
    pub fn longest_pause(&self, now: Moment) -> Duration {
        self.longest_pause.max(now - self.moved_at)
    }

    pub fn lane_broke(&mut self, now: Moment, fault: Fault) {
        self.broken.get_or_insert((fault, now + LANE_GRACE));
    }

    /// Whether nothing has moved for the stall limit, which is at most `ceiling`. A member that
    /// cannot tell whose lane is at fault waits [`BLAME_DELAY`] longer.
    pub fn has_stalled(&self, now: Moment, ceiling: Duration, can_blame: bool) -> bool {
        let delay = if can_blame {
            Duration::ZERO
        } else {
            BLAME_DELAY
        };
        now - self.moved_at >= self.limit(ceiling) + delay
    }

    /// Whether the exchange has been idle for most of the lowest stall limit. If so, this member
    /// agrees with a peer that reports a stall.
    pub fn has_nearly_stalled(&self, now: Moment, ceiling: Duration) -> bool {
        now - self.moved_at >= SHORTEST_STALL.min(ceiling) * NEARLY_STALLED
    }

    /// Whether the exchange has been idle for long enough to blame a peer that leaves now.
    pub fn has_begun_to_stall(&self, now: Moment, ceiling: Duration) -> bool {
        now - self.moved_at >= SHORTEST_STALL.min(ceiling) * BEGUN_TO_STALL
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
        let at = |second| Moment::START + Duration::from_secs(second);
        let ceiling = Duration::from_secs(30);
        let mut progress = Progress::new(at(0), Traffic::default(), Duration::ZERO);
        assert!(!progress.has_stalled(at(4), ceiling, true));
        assert!(progress.has_stalled(at(5), ceiling, true));
        progress.note_movement(at(4));
        assert!(!progress.has_stalled(at(15), ceiling, true));
        progress.note_movement(at(15));
        assert!(!progress.has_stalled(at(44), ceiling, true));
        assert!(progress.has_stalled(at(45), ceiling, true));
    }
}
