//! Checks, before a job starts, that the disks have room for it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use zwerm_proto::data::Space;
use zwerm_proto::units::show_size;

use super::nearest_existing;
use crate::error::{Cannot, Result, failed};

/// The space that a job needs on each file system, keyed by device number.
#[derive(Default)]
pub struct SpaceCheck(Vec<(u64, Space)>);

impl SpaceCheck {
    /// Records that the job will write `bytes` at `place`, which need not exist yet.
    pub fn add(&mut self, place: &Path, bytes: u64) -> Result<()> {
        let folder = nearest_existing(place);
        let device = folder.metadata().cannot("read", folder)?.dev();
        if let Some((_, space)) = self.0.iter_mut().find(|(other, _)| *other == device) {
            space.needed = space.needed.saturating_add(bytes);
            return Ok(());
        }
        let disk = rustix::fs::statvfs(folder).cannot("read", folder)?;
        let space = Space {
            folder: folder.display().to_string(),
            needed: bytes,
            // Some mounts give no figures at all.
            free: (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize)),
        };
        self.0.push((device, space));
        Ok(())
    }

    /// Fails if any file system is too full, and otherwise returns the figures for the report.
    pub fn check(self) -> Result<Vec<Space>> {
        for (_, space) in &self.0 {
            if let Some(free) = space.free.filter(|&free| free < space.needed) {
                let needed = show_size(space.needed);
                let free = show_size(free);
                let text = format!(
                    "not enough space in {}: about {needed} are needed, and {free} are free",
                    space.folder
                );
                return Err(failed(text).hint("make room, or give a --scratch on another disk"));
            }
        }
        Ok(self.0.into_iter().map(|(_, space)| space).collect())
    }
}
