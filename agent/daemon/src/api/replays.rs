//! Replay protection: tells a signed command from a copy of an earlier one, in bounded memory.

use std::collections::{HashMap, HashSet, VecDeque};

use zwerm_proto::command::CommandId;

/// How many of a signer's commands are remembered by id. For older commands only the latest issue
/// time is kept, and any command that is not newer than that is refused.
const MAX_REMEMBERED: usize = 4_096;

/// What has been seen of each signer, by public key.
#[derive(Default)]
pub struct Replays {
    by_signer: HashMap<String, Seen>,
}

#[derive(Default)]
struct Seen {
    ids: HashSet<CommandId>,
    /// The same commands in the order of their arrival, each with its time.
    in_order: VecDeque<(CommandId, i64)>,
    /// The latest time among the commands that have been forgotten.
    horizon: Option<i64>,
}

impl Replays {
    /// Returns whether the command is certainly new, and remembers it.
    pub fn admit(&mut self, signer: &str, id: CommandId, issued: i64) -> bool {
        let seen = self.by_signer.entry(signer.to_owned()).or_default();
        if Some(issued) <= seen.horizon || !seen.ids.insert(id) {
            return false;
        }
        seen.in_order.push_back((id, issued));
        if seen.in_order.len() > MAX_REMEMBERED
            && let Some((id, time)) = seen.in_order.pop_front()
        {
            seen.ids.remove(&id);
            seen.horizon = seen.horizon.max(Some(time));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_command_is_admitted_twice_however_many_follow_it() {
        let mut replays = Replays::default();
        let commands = || (0..3 * MAX_REMEMBERED as u64).map(|n| (CommandId(n), n as i64 / 9));
        assert!(commands().all(|(id, time)| replays.admit("ada", id, time)));
        assert!(commands().all(|(id, time)| !replays.admit("ada", id, time)));
        assert_eq!(replays.by_signer["ada"].ids.len(), MAX_REMEMBERED);
        assert!(replays.admit("bob", CommandId(1), 0));
    }
}
