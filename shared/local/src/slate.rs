//! The slate: a few bytes after the mean, on which an agent notes what a trainer must know about
//! its step if that agent dies. The trainer wipes it before each step.
//!
//! | Byte | Holds |
//! |---|---|
//! | 0 | 1 once the mean is whole, so that the others may commit |
//! | 1 | 1 if the step was changed, 2 if it is triggered as well, 3 if it was cancelled |
//! | 2 to 9 | With 1 or 2, its weight, as a little-endian f64 |

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use zwerm_core::averaging::Steering;

use crate::Arena;

const SIZE: usize = 10;

pub struct Slate {
    file: File,
    at: u64,
}

impl Slate {
    /// `mean` is the arena for the mean, of which that many bytes are taken.
    pub fn after(mean: &Arena, bytes: usize) -> io::Result<Self> {
        if mean.size() < bytes + SIZE {
            return Err(io::Error::other(
                "the memory for the mean has no room for a slate",
            ));
        }
        Ok(Self {
            file: mean.as_fd().try_clone_to_owned()?.into(),
            at: bytes as u64,
        })
    }

    pub fn note_whole_mean(&self) -> io::Result<()> {
        self.file.write_all_at(&[1], self.at)
    }

    pub fn note(&self, steering: Steering) -> io::Result<()> {
        let (state, weight) = match steering {
            Steering::Running { weight, triggered } => (1 + u8::from(triggered), weight),
            Steering::Cancelled => (3, 0.0),
        };
        self.file
            .write_all_at(&[&[state], &weight.to_le_bytes()[..]].concat(), self.at + 1)
    }
}
