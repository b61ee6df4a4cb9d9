//! The default locations of zwerm's files. The Python package computes the socket's location in the
//! same way.

use std::path::PathBuf;

use etcetera::BaseStrategy;
use zwerm_core::cluster::NodeName;

/// The name of an agent's socket in its state folder.
pub const SOCKET: &str = "agent.sock";
/// The name of the file with the agent's process id, in the same folder.
pub const PID: &str = "agent.pid";
/// The name of the folder's lock file.
pub const LOCK: &str = "agent.lock";
/// The name of the folder that holds the tasks' folders.
pub const TASKS: &str = "tasks";
/// The name of the link to the programs that `zwerm up` has installed.
pub const PROGRAMS: &str = "bin";
const MAX_NAME_CHARS: usize = 64;

pub fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// Turns `text`, such as a host name, into a valid node name.
pub fn name_from(text: &str) -> Option<NodeName> {
    let sanitize = |c: char| {
        if c.is_ascii_alphanumeric() || "._".contains(c) {
            c
        } else {
            '-'
        }
    };
    let trimmed = text.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
    trimmed
        .chars()
        .map(sanitize)
        .take(MAX_NAME_CHARS)
        .collect::<String>()
        .parse()
        .ok()
}

/// `~/.local/state/zwerm/HOST`. It is per host, since homes are often shared.
pub fn default_state_dir() -> Option<PathBuf> {
    Some(
        etcetera::choose_base_strategy()
            .ok()?
            .state_dir()?
            .join("zwerm")
            .join(host_name()),
    )
}

/// `~/.local/share/zwerm`.
pub fn data_dir() -> Option<PathBuf> {
    Some(
        etcetera::choose_base_strategy()
            .ok()?
            .data_dir()
            .join("zwerm"),
    )
}

/// `~/.config/zwerm`.
pub fn config_dir() -> Option<PathBuf> {
    Some(
        etcetera::choose_base_strategy()
            .ok()?
            .config_dir()
            .join("zwerm"),
    )
}
