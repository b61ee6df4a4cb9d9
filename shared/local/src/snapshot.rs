//! A snapshot of a trainer's state, in a memfd. An agent passes on its bytes without mapping or
//! interpreting them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use crate::arena::{check_sealed, memory_file, seal};

/// A memfd that holds a serialized training state, on its way to a joiner or into a checkpoint.
pub struct Snapshot {
    file: File,
    bytes: u64,
}

impl Snapshot {
    /// Creates a snapshot to be resized, written and then sealed.
    pub fn empty() -> io::Result<Self> {
        Ok(Self {
            file: memory_file()?.into(),
            bytes: 0,
        })
    }

    /// Opens a snapshot that a trainer has written and sealed.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        check_sealed(&file)?;
        let file = File::from(file);
        let bytes = file.metadata()?.len();
        Ok(Self { file, bytes })
    }

    /// The snapshot's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn resize(&mut self, bytes: u64) -> io::Result<()> {
        self.file.set_len(bytes)?;
        self.bytes = bytes;
        Ok(())
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(into, offset)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Fixes the snapshot's size for good, which [`Self::open`] requires.
    pub fn seal(&self) -> io::Result<()> {
        seal(&self.file)
    }
}

impl AsFd for Snapshot {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
