//! A step's status record: a few bytes of shared memory after the mean. The agent writes there what
//! the trainer must know about the step if the agent dies. The trainer clears it before each step.
//!
//! | Byte | Holds |
//! |---|---|
//! | 0 | 1 once the mean is complete, so that the others may commit |
//! | 1 | 1 if the step was changed, 2 if it is triggered as well, 3 if it was cancelled |
//! | 2 to 9 | If byte 1 is 1 or 2, the step's weight, as a little-endian f64 |

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use zwerm_core::averaging::Steering;

use crate::Arena;

const SIZE: usize = 10;
/// The values of byte 1.
const CHANGED: u8 = 1;
const TRIGGERED: u8 = 2;
const CANCELLED: u8 = 3;

/// The agent's handle for writing one member's status record.
pub struct StatusRecord {
    file: File,
    /// Where the record starts in the mean's memfd, in bytes.
    offset: u64,
}

impl StatusRecord {
    /// Locates the record in `mean`, after the first `bytes`, which hold the mean itself.
    pub fn after(mean: &Arena, bytes: usize) -> io::Result<Self> {
        if mean.size() < bytes + SIZE {
            return Err(io::Error::other(
                "the memory for the mean has no room for a status record",
            ));
        }
        Ok(Self {
            file: mean.as_fd().try_clone_to_owned()?.into(),
            offset: bytes as u64,
        })
    }

    /// Records that the mean is complete. Call this before telling the other members.
    pub fn set_mean_complete(&self) -> io::Result<()> {
        self.file.write_all_at(&[1], self.offset)
    }

    /// Records that the step was changed, triggered or cancelled.
    pub fn set_steering(&self, steering: Steering) -> io::Result<()> {
        let (state, weight) = match steering {
            Steering::Running { weight, triggered } => {
                (if triggered { TRIGGERED } else { CHANGED }, weight)
            }
            Steering::Cancelled => (CANCELLED, 0.0),
        };
        self.file.write_all_at(
            &[&[state], &weight.to_le_bytes()[..]].concat(),
            self.offset + 1,
        )
    }
}
