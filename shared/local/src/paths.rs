//! Where things are when nobody says otherwise. The Python package repeats the socket's place.

use std::path::PathBuf;

use etcetera::BaseStrategy;
use zwerm_core::cluster::NodeName;

/// The names of an agent's socket, process id and lock in its state folder.
pub const SOCKET: &str = "agent.sock";
pub const PID: &str = "agent.pid";
pub const LOCK: &str = "agent.lock";

pub fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// The nearest thing to `text` that is a valid name.
pub fn name_from(text: &str) -> Option<NodeName> {
    let allowed = |c: char| {
        if c.is_ascii_alphanumeric() || "._".contains(c) {
            c
        } else {
            '-'
        }
    };
    let word = text.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
    word.chars()
        .map(allowed)
        .take(64)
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
