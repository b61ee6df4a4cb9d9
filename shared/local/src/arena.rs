//! An arena: the shared memory through which a trainer and its agent pass tensors without a copy.
//! It holds the raw bytes of the trainer's tensors, or of the result that the agent writes back.
//! [`Arena`] is a memfd that both map. It is sealed, so that neither can shrink it under the other.
//!
//! The other process can write to an arena at any time. So code that reads one must treat its
//! contents as tensor values only, and never as a length, an index or a pointer. A racing write can
//! then spoil values, but cannot send an access out of bounds.
//!
//! Within this process, slices must not alias. The borrow checker sees to that for [`Arena::bytes`]
//! and [`Arena::bytes_mut`]. The only other user of the unsafe methods is [`crate::Window`], which
//! holds the arena's lock and keeps its ranges disjoint.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

/// A memfd and an offset in it, as `sendfile` needs them.
pub type FileOffset<'a> = (BorrowedFd<'a>, u64);

/// Creates an empty memfd that can be sealed.
pub(crate) fn memory_file() -> io::Result<OwnedFd> {
    Ok(fs::memfd_create(
        "zwerm",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?)
}

/// Fixes a memfd's size permanently.
pub(crate) fn seal(file: impl AsFd) -> io::Result<()> {
    Ok(fs::fcntl_add_seals(
        file,
        SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
    )?)
}

/// Fails unless the file is a memfd that cannot shrink.
pub(crate) fn check_sealed(file: impl AsFd) -> io::Result<()> {
    if fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Ok(());
    }
    let text = "shared memory must be a memory file that is sealed against shrinking";
    Err(io::Error::new(io::ErrorKind::InvalidInput, text))
}

/// A sealed memfd, mapped whole into this process for reading and writing.
pub struct Arena {
    file: OwnedFd,
    map: MmapRaw,
}

impl Arena {
    /// Creates, seals and maps an arena of that size, filled with zeros.
    pub fn create(bytes: usize) -> io::Result<Self> {
        let file = memory_file()?;
        fs::ftruncate(&file, bytes as u64)?;
        seal(&file)?;
        Self::open(file)
    }

    /// Maps an arena that another process made. Without the seal, a truncation there would crash
    /// this process.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        check_sealed(&file)?;
        let map = MmapOptions::new().map_raw(&file)?;
        Ok(Self { file, map })
    }

    pub fn size(&self) -> usize {
        self.map.len()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: a shared reference rules out `bytes_mut`. `Window`, the other caller of
        // `slice_mut`, holds the arena's lock and never calls `bytes`.
        unsafe { self.slice(0..self.size()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the exclusive reference rules out every other slice in this process.
        unsafe { self.slice_mut(0..self.size()) }
    }

    /// Returns where `bytes` lie in the memfd, if they are part of this mapping.
    pub(crate) fn file_offset_of(&self, bytes: &[u8]) -> Option<FileOffset<'_>> {
        let offset = bytes
            .as_ptr()
            .addr()
            .checked_sub(self.map.as_ptr().addr())?;
        (offset + bytes.len() <= self.size()).then(|| (self.file.as_fd(), offset as u64))
    }

    /// The bytes of `range`.
    ///
    /// # Safety
    /// The caller must ensure that no mutable slice of this process overlaps `range` while the
    /// result lives.
    pub(crate) unsafe fn slice(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.size());
        // SAFETY: the range lies in the mapping, which the seal keeps valid while `self` lives.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(range.start), range.len()) }
    }

    /// The bytes of `range` for writing, through a shared reference, so that several tasks can
    /// write to disjoint ranges.
    ///
    /// # Safety
    /// The caller must ensure that no other slice of this process overlaps `range` while the result
    /// lives.
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn slice_mut(&self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.size());
        // SAFETY: as in `slice`.
        unsafe {
            std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(range.start), range.len())
        }
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_mappings_share_their_bytes_and_cannot_be_shrunk() {
        let mut ours = Arena::create(5_000).unwrap();
        let theirs = Arena::open(ours.as_fd().try_clone_to_owned().unwrap()).unwrap();
        ours.bytes_mut()[4_999] = 7;
        assert_eq!(theirs.bytes()[4_999], 7);
        assert!(fs::ftruncate(&ours, 0).is_err());
    }

    #[test]
    fn an_ordinary_file_is_refused() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(4_096).unwrap();
        assert!(Arena::open(file.into()).is_err());
    }
}
