//! The attempt logs of members that have left this agent, for peers that ask late.

use std::collections::VecDeque;

use crate::averaging::commit::AttemptLog;
use crate::averaging::config::SILENCE_LIMIT;
use crate::averaging::rejection::MAX_MEMBERS;
use crate::cluster::{MemberId, Moment, push_bounded};

/// The attempts that stay in a member's log once it has been gone for [`SILENCE_LIMIT`]. A peer that
/// asks about an earlier one is told that its outcome is unknown.
const LASTING_ATTEMPTS: usize = 2;

struct Departure {
    member: MemberId,
    at: Moment,
    log: AttemptLog,
}

/// The logs of the last [`MAX_MEMBERS`] members to leave, oldest first.
#[derive(Default)]
pub(super) struct DepartedLogs(VecDeque<Departure>);

impl DepartedLogs {
    /// Keeps the log of a member that leaves now, and shortens those of members that left long ago.
    pub fn add(&mut self, now: Moment, member: MemberId, log: AttemptLog) {
        for earlier in &mut self.0 {
            if now - earlier.at > SILENCE_LIMIT {
                earlier.log.shrink_to(LASTING_ATTEMPTS);
            }
        }
        let departure = Departure {
            member,
            at: now,
            log,
        };
        push_bounded(&mut self.0, departure, MAX_MEMBERS);
    }

    pub fn get(&self, member: &MemberId) -> Option<&AttemptLog> {
        let departure = self.0.iter().rfind(|each| each.member == *member)?;
        Some(&departure.log)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::averaging::commit::{AttemptRecord, CommitState};
    use crate::cluster::{AttemptId, Duration};

    fn member(serial: u64) -> MemberId {
        format!("n0:1:{serial}").parse().unwrap()
    }

    fn attempt(ticket: u64) -> AttemptId {
        format!("n0:1:{ticket}").parse().unwrap()
    }

    #[test]
    fn a_member_that_left_long_ago_is_remembered_by_its_last_attempts() {
        use CommitState::{Committed, Gone};

        let mut log = AttemptLog::default();
        for ticket in 1..=4 {
            log.record(AttemptRecord {
                attempt: attempt(ticket),
                ticket,
                commit_state: Committed,
                fault: None,
                weight: None,
            });
        }
        let mut departed = DepartedLogs::default();
        departed.add(Moment::START, member(1), log);
        let mut outcomes_after = |delay: Duration| {
            departed.add(Moment::START + delay, member(2), AttemptLog::default());
            let log = departed.get(&member(1)).unwrap();
            [1, 2, 3, 4].map(|ticket| log.recall(&attempt(ticket), ticket).commit_state)
        };
        assert_eq!(outcomes_after(SILENCE_LIMIT), [Committed; 4]);
        assert_eq!(
            outcomes_after(SILENCE_LIMIT + Duration::from_millis(1)),
            [Gone, Gone, Committed, Committed]
        );
    }
}
