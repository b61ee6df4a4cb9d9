//! Loads and saves the prompt's history. If its file cannot be used, the history lasts only as long
//! as the console.

use std::path::PathBuf;

use zwerm_local::{files, paths};

fn path() -> Option<PathBuf> {
    let state_dir = paths::default_state_dir()?;
    Some(state_dir.parent()?.join("console.history"))
}

/// Returns the saved lines, oldest first, or none if the file cannot be read.
pub fn load() -> Vec<String> {
    let text = path()
        .and_then(|path| std::fs::read_to_string(path).ok())
        .unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

/// Replaces the saved lines. It writes in the background, so that a slow disk cannot hold up the
/// screen.
pub fn save(lines: &[String]) {
    let Some(path) = path() else { return };
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    tokio::task::spawn_blocking(move || {
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder)?;
        }
        files::replace(&path, files::SECRET, text.as_bytes())
    });
}
