//! The log of the invitations that a context has issued. It lies beside the context file, so that
//! an invitation can be listed and revoked even if nobody has used it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::Role;
use zwerm_local::files;

use super::context::Context;

/// One line of the log. It holds no secret.
#[derive(Serialize, Deserialize)]
pub struct IssuedInvitation {
    /// The cluster's authority, which tells apart clusters that used the same context path.
    pub authority: String,
    /// The invitation's public key.
    pub key: String,
    pub role: Role,
    pub expires_unix_ms: i64,
}

fn path(context: &Context) -> PathBuf {
    context.path.with_extension("invitations.jsonl")
}

/// Appends an invitation to the log, and returns when it is on disk.
pub fn add(context: &Context, invitation: &IssuedInvitation) -> io::Result<()> {
    let mut options = File::options();
    let options = options.create(true).append(true).mode(files::SECRET);
    // The line end comes first, in case the last line was cut short.
    let line = format!("\n{}", serde_json::to_string(invitation)?);
    let mut file = options.open(path(context))?;
    file.write_all(line.as_bytes())?;
    file.sync_all()
}

/// Returns the invitations in the log. It skips damaged lines, and those of another cluster that
/// had the same context path.
pub fn read(context: &Context) -> Vec<IssuedInvitation> {
    let text = files::read_long_text(&path(context), 64).unwrap_or_default();
    let authority = &context.credential.identity().authority;
    text.lines()
        .filter_map(|line| serde_json::from_str::<IssuedInvitation>(line).ok())
        .filter(|invitation| invitation.authority == *authority)
        .collect()
}
