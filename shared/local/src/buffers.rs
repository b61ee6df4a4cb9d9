//! The shared memory of one member: its input tensors, which may lie in several arenas, and the
//! output buffer that receives the mean.
//!
//! Start at [`Buffers`]. The *flat buffer* is all the tensors end to end, as their `Layout` places
//! them. It is only an address space: [`Input::read`] finds each range in the arenas.

#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use tokio::sync::{Mutex, OwnedMutexGuard};
use zwerm_core::tensor::Layout;

use crate::{Arena, FileOffset, StatusRecord};

/// A range of the flat buffer that is contiguous in one arena.
struct Extent {
    /// The range in the flat buffer, in bytes.
    flat: Range<usize>,
    /// An index into `Input::arenas`.
    arena: usize,
    /// Where the range starts in that arena, in bytes.
    offset: usize,
}

/// A member's tensors, read as if they were one flat buffer.
pub struct Input {
    arenas: Vec<Arena>,
    /// Sorted by their position in the flat buffer.
    extents: Vec<Extent>,
}

impl Input {
    /// Returns the bytes of `range`. They are borrowed in place if they are contiguous, and
    /// otherwise copied into `scratch`.
    pub fn read<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let first = self
            .extents
            .partition_point(|extent| extent.flat.end <= range.start);
        let touched = self.extents[first..]
            .iter()
            .take_while(|extent| extent.flat.start < range.end);
        scratch.clear();
        for Extent {
            flat,
            arena,
            offset,
        } in touched
        {
            let start = range.start.max(flat.start);
            let end = range.end.min(flat.end);
            let piece =
                &self.arenas[*arena].bytes()[offset + (start - flat.start)..][..end - start];
            if piece.len() == range.len() {
                return piece;
            }
            scratch.extend_from_slice(piece);
        }
        scratch
    }

    /// Returns where bytes from [`Self::read`] lie in shared memory, or `None` if they were copied.
    pub fn file_offset_of(&self, bytes: &[u8]) -> Option<FileOffset<'_>> {
        self.arenas
            .iter()
            .find_map(|arena| arena.file_offset_of(bytes))
    }
}

/// All the shared memory that the agent reads and writes for one member.
pub struct Buffers {
    pub input: Input,
    /// Where the agent notes a step's fate for the trainer, if the trainer made room for that.
    pub status_record: Option<StatusRecord>,
    output: OutputBuffer,
}

impl Buffers {
    /// Builds the buffers from a trainer's arenas. `locations` gives an index into `arenas` and an
    /// offset for each tensor of `layout`. Fails if a tensor does not fit there.
    pub fn new(
        layout: &Layout,
        output: Arena,
        arenas: Vec<Arena>,
        locations: impl IntoIterator<Item = (usize, usize)>,
    ) -> io::Result<Self> {
        let invalid = |text: String| io::Error::new(io::ErrorKind::InvalidInput, text);
        let output = OutputBuffer::new(output, layout.bytes())?;
        let mut locations = locations.into_iter();
        let mut extents = Vec::new();
        for (index, flat) in layout.ranges().iter().cloned().enumerate() {
            let fits = |&(arena, offset): &(usize, usize)| {
                let room = arenas
                    .get(arena)
                    .and_then(|arena| arena.size().checked_sub(offset));
                room.is_some_and(|room| room >= flat.len())
            };
            let outside = || invalid(format!("tensor {index} lies outside its shared memory"));
            let (arena, offset) = locations.next().filter(fits).ok_or_else(outside)?;
            extents.push(Extent {
                flat,
                arena,
                offset,
            });
        }
        extents.retain(|extent| !extent.flat.is_empty());
        extents.sort_by_key(|extent| extent.flat.start);
        // Merge neighbours that are also adjacent in their arena, so that most reads need no copy.
        extents.dedup_by(|next, last| {
            let joins = next.arena == last.arena && next.offset == last.offset + last.flat.len();
            if joins {
                last.flat.end = next.flat.end;
            }
            joins
        });
        Ok(Self {
            input: Input { arenas, extents },
            status_record: None,
            output,
        })
    }

    /// Builds the buffers for tensors that already lie in flat order in `input`.
    pub fn flat(layout: &Layout, input: Arena) -> io::Result<Self> {
        let locations = layout.ranges().iter().map(|range| (0, range.start));
        Self::new(
            layout,
            Arena::create(layout.bytes())?,
            vec![input],
            locations,
        )
    }

    /// Borrows the output buffer for one attempt: see [`OutputBuffer::lend`].
    pub async fn output(&self) -> Window {
        self.output.lend().await
    }
}

/// The buffer that a step's result is written to. It is lent to one attempt at a time.
pub struct OutputBuffer {
    arena: Arc<Mutex<Arena>>,
    bytes: usize,
}

impl OutputBuffer {
    pub fn new(arena: Arena, bytes: usize) -> io::Result<Self> {
        if arena.size() < bytes {
            let text = "the memory for the result is smaller than the tensors";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, text));
        }
        let arena = Arc::new(Mutex::new(arena));
        Ok(Self { arena, bytes })
    }

    /// Returns a window on the whole buffer, once all windows of the previous attempt are dropped.
    /// So a straggler of a failed attempt can never write into the next attempt's result.
    pub async fn lend(&self) -> Window {
        Window {
            lease: Arc::new(self.arena.clone().lock_owned().await),
            range: 0..self.bytes,
        }
    }
}

/// The lock on the output's arena, which all windows of one attempt share.
type Lease = Arc<OwnedMutexGuard<Arena>>;

/// Exclusive access to a range of an [`OutputBuffer`]. Splitting it lets tasks write in parallel.
pub struct Window {
    lease: Lease,
    range: Range<usize>,
}

impl Window {
    /// Where this window lies in the memfd, for `sendfile`.
    pub fn file_offset(&self) -> Option<FileOffset<'_>> {
        self.lease.file_offset_of(self)
    }

    /// Splits off the first `bytes`.
    pub fn take(&mut self, bytes: usize) -> Self {
        assert!(bytes <= self.range.len());
        let front = self.range.start..self.range.start + bytes;
        self.range.start = front.end;
        Self {
            lease: self.lease.clone(),
            range: front,
        }
    }
}

impl Deref for Window {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the lease is the only way to this arena, and `take` keeps its windows disjoint.
        unsafe { self.lease.slice(self.range.clone()) }
    }
}

impl DerefMut for Window {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and this window is borrowed exclusively.
        unsafe { self.lease.slice_mut(self.range.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use zwerm_core::tensor::{Dtype, TensorSpec};

    use super::*;

    fn buffers(locations: [(usize, usize); 2]) -> io::Result<Buffers> {
        let spec = |dtype| TensorSpec {
            name: String::new(),
            dtype,
            shape: vec![2],
        };
        let layout = Layout::try_from(vec![spec(Dtype::F16), spec(Dtype::F32)]).unwrap();
        let mut arena = Arena::create(100)?;
        for (byte, index) in arena.bytes_mut().iter_mut().zip(0..) {
            *byte = index;
        }
        Buffers::new(&layout, Arena::create(12)?, vec![arena], locations)
    }

    #[test]
    fn scattered_tensors_read_as_one_buffer() {
        let buffers = buffers([(0, 10), (0, 92)]).unwrap();
        assert_eq!(
            buffers.input.read(6..11, &mut Vec::new()),
            [98, 99, 10, 11, 12]
        );
        assert_eq!(buffers.input.read(0..2, &mut Vec::new()), [92, 93]);
    }

    #[test]
    fn a_tensor_outside_its_arena_is_refused() {
        for bad in [(0, 93), (1, 0), (0, usize::MAX)] {
            assert!(buffers([(0, 0), bad]).is_err(), "{bad:?}");
        }
    }

    #[tokio::test]
    async fn the_output_is_not_lent_while_a_window_is_alive() {
        let buffers = buffers([(0, 0), (0, 8)]).unwrap();
        let straggler = buffers.output().await.take(4);
        assert!(buffers.output.arena.try_lock().is_err());
        drop(straggler);
        assert_eq!(buffers.output().await.len(), 12);
    }
}
