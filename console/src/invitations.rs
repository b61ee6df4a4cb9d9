//! The invitations that a context has made, noted beside it so that an unused one can be revoked.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::Role;
use zwerm_local::files;

use crate::context::Context;

/// One line of JSON. It holds no secret.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub authority: String,
    pub key: String,
    pub role: Role,
    pub expires_unix_ms: i64,
}

fn path(context: &Context) -> PathBuf {
    context.path.with_extension("invitations.jsonl")
}

pub fn add(context: &Context, note: &Note) -> io::Result<()> {
    let mut options = File::options();
    let options = options.create(true).append(true).mode(files::SECRET);
    // The line end comes first, in case the last line was cut short.
    let line = format!("\n{}", serde_json::to_string(note)?);
    let mut file = options.open(path(context))?;
    file.write_all(line.as_bytes())?;
    file.sync_all()
}

pub fn read(context: &Context) -> Vec<Note> {
    let text = files::read_long_text(&path(context), 64).unwrap_or_default();
    let notes = text
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok());
    let authority = &context.credential.identity().authority;
    notes
        .filter(|note: &Note| note.authority == *authority)
        .collect()
}
