//! A sharing member's memory: the trainer's slots and sum, and what the agent keeps beside them.
//!
//! The trainer copies its tensors into a *slot*, from which neighbours pull them. The agent adds
//! the flow from each neighbour to the *sum*, which the trainer then adds to its tensors.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::{OnceCell, RwLock};
use zwerm_core::codec::{Codec, Packet};
use zwerm_core::sharing::mixing::{Mixer, Sketch};
use zwerm_core::sharing::{MAX_VERTICES, SLOTS, Vertex};
use zwerm_core::tensor::Layout;
use zwerm_local::{Arena, OutputBuffer, Window};

/// Up to this size, a member's work is done on the control thread.
const MAX_SMALL_BYTES: usize = 64 << 10;

/// The bytes on one edge that the state machine has not been told of yet.
#[derive(Default)]
pub struct Meter {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

pub struct MemberBuffers {
    /// Divides the tensors into chunks, encodes them, and computes the flows.
    pub mixer: Mixer,
    pub slots: Vec<RwLock<Arena>>,
    /// The size of the tensors.
    bytes: usize,
    codec: Codec,
    sum: OutputBuffer,
    /// The tensors as the neighbours last saw them, for a codec that has a public copy.
    public: Mutex<Vec<u8>>,
    /// The sparse codec's frames for the latest step.
    packet: Mutex<LatestPacket>,
    meters: Mutex<BTreeMap<Vertex, Arc<Meter>>>,
}

#[derive(Default)]
struct LatestPacket {
    /// The sequence number of its step.
    sequence: u64,
    packet: Arc<Packet>,
}

/// One chunk's part of the sum.
pub struct SumWindow {
    pub window: Window,
    /// Nothing has been added yet, so the first flow must overwrite the window's bytes.
    pub is_blank: bool,
}

/// The trainer's sum buffer, while one set of pulls adds to it.
pub struct Sum {
    /// Whether the sum carries over from the last round. Otherwise it starts blank.
    is_kept: bool,
    chunks: OnceCell<Vec<Mutex<SumWindow>>>,
}

impl Sum {
    pub fn new(is_kept: bool) -> Self {
        Self {
            is_kept,
            chunks: OnceCell::new(),
        }
    }

    /// Divides the sum into a window for each chunk. It waits until the pulls of an earlier sum
    /// have let go of the memory.
    pub async fn chunks(&self, buffers: &MemberBuffers) -> &[Mutex<SumWindow>] {
        let split = async || {
            let mut whole = buffers.sum.lend().await;
            let sizes = buffers.mixer.sum_ranges.iter().map(|range| range.len());
            sizes
                .map(|size| {
                    Mutex::new(SumWindow {
                        window: whole.take(size),
                        is_blank: !self.is_kept,
                    })
                })
                .collect()
        };
        self.chunks.get_or_init(split).await
    }
}

impl MemberBuffers {
    pub fn new(layout: &Layout, codec: Codec, descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let mut arenas =
            (descriptors.into_iter().map(Arena::open)).collect::<io::Result<Vec<_>>>()?;
        if arenas.len() != 1 + SLOTS || arenas.iter().any(|arena| arena.size() < layout.bytes()) {
            let text =
                format!("it takes memory for a sum and {SLOTS} slots, each of the tensors' size");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, text));
        }
        let mixer = Mixer::new(layout, codec);
        Ok(Self {
            sum: OutputBuffer::new(arenas.remove(0), mixer.sum_bytes())?,
            slots: arenas.into_iter().map(RwLock::new).collect(),
            mixer,
            bytes: layout.bytes(),
            codec,
            public: Mutex::default(),
            packet: Mutex::default(),
            meters: Mutex::default(),
        })
    }

    pub fn is_small(&self) -> bool {
        self.bytes <= MAX_SMALL_BYTES
    }

    /// Sketches the tensors in a slot and, for a sparse codec, selects what to send. A *sketch* is
    /// a small projection, from which the members' spread is estimated. With `publish`, the public
    /// copy is first reset to the tensors. The error is the offset of a value that is not finite.
    pub fn pack(&self, sequence: u64, slot: &mut Arena, publish: bool) -> Result<Sketch, usize> {
        let values = &mut slot.bytes_mut()[..self.bytes];
        let sketch = self.mixer.sketch(values)?;
        if self.codec.has_public_copy() {
            let public = &mut *self.public.lock();
            public.resize(self.bytes, 0);
            if publish {
                public.copy_from_slice(values);
            }
            *self.packet.lock() = Default::default();
            let packet = Arc::new(self.mixer.pack(sequence, values, public));
            *self.packet.lock() = LatestPacket { sequence, packet };
        }
        Ok(sketch)
    }

    /// The sparse codec's frames for the step `sequence`. They are empty unless that is the latest
    /// step.
    pub fn packet(&self, sequence: u64) -> Arc<Packet> {
        let latest = self.packet.lock();
        if latest.sequence == sequence {
            latest.packet.clone()
        } else {
            Arc::default()
        }
    }

    pub fn meter(&self, vertex: Vertex) -> Arc<Meter> {
        let mut meters = self.meters.lock();
        meters.entry(vertex.min(MAX_VERTICES)).or_default().clone()
    }

    /// The bytes sent and received since this was last called.
    pub fn take_traffic(&self) -> Vec<(Vertex, (u64, u64))> {
        let take = |counter: &AtomicU64| counter.swap(0, Ordering::Relaxed);
        let meters = self.meters.lock();
        let read = meters
            .iter()
            .map(|(&at, m)| (at, (take(&m.sent), take(&m.received))));
        read.filter(|(_, bytes)| *bytes != (0, 0)).collect()
    }
}
