//! Telling a signed command from a copy of one that came before, in bounded memory.

use std::collections::{HashMap, HashSet, VecDeque};

use zwerm_proto::command::CommandId;

/// The commands of one signer that are known by their id. Older ones are known by their time.
const MEMORY: usize = 4_096;

#[derive(Default)]
pub struct Replays(HashMap<String, Seen>);

#[derive(Default)]
struct Seen {
    ids: HashSet<CommandId>,
    /// Those that have a time. The id of one that has none is kept for good.
    dated: VecDeque<(CommandId, i64)>,
    /// The latest time of those that are forgotten.
    horizon: Option<i64>,
}

impl Replays {
    /// Says whether the command is certainly new, and notes it.
    pub fn admit(&mut self, signer: &str, id: CommandId, issued: Option<i64>) -> bool {
        let seen = self.0.entry(signer.to_owned()).or_default();
        if (issued.is_some() && issued <= seen.horizon) || !seen.ids.insert(id) {
            return false;
        }
        seen.dated.extend(issued.map(|time| (id, time)));
        if seen.dated.len() > MEMORY
            && let Some((id, time)) = seen.dated.pop_front()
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
        let commands = || (0..3 * MEMORY as u64).map(|n| (n, (n > 0).then_some(n as i64 / 9)));
        assert!(commands().all(|(id, time)| replays.admit("ada", CommandId(id), time)));
        assert!(commands().all(|(id, time)| !replays.admit("ada", CommandId(id), time)));
        assert_eq!(replays.0["ada"].ids.len(), MEMORY + 1);
        assert!(replays.admit("bob", CommandId(1), Some(0)));
    }
}
