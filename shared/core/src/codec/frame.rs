//! A frame: the length of a payload as a little-endian u32, and then that payload.
//!
//! Every codec's output travels in frames, so a reader needs to know nothing of the codec. A chunk
//! that no codec applies to travels bare, so that it can be sent from where it lies.
//!
//! [`write`] makes a frame, and [`payload`] opens one.

use crate::tensor::Chunk;

/// The size of the length that starts a frame, in bytes.
pub const PREFIX: usize = 4;
/// The most bytes that a codec may add to each value, which counts as at least an f32.
const MAX_OVERHEAD_PER_VALUE: usize = 3;
/// The most bytes that a codec may add to a chunk, beyond those for each value.
const MAX_OVERHEAD_PER_CHUNK: usize = 8;

/// A frame that is too long, is cut short, or holds what its codec cannot have written.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it sent a frame that does not fit the codec")]
pub struct Malformed;

/// Replaces `frame` with one whose payload `write_payload` appends.
pub fn write(frame: &mut Vec<u8>, write_payload: impl FnOnce(&mut Vec<u8>)) {
    frame.clear();
    frame.extend([0; PREFIX]);
    write_payload(frame);
    let length = (frame.len() - PREFIX) as u32;
    frame[..PREFIX].copy_from_slice(&length.to_le_bytes());
}

/// Makes `frame` one with a payload of that length, and returns the payload for the caller to
/// overwrite. A buffer that is reused at the same size is not cleared, which saves a pass over it.
pub fn with_length(frame: &mut Vec<u8>, length: usize) -> &mut [u8] {
    frame.resize(PREFIX + length, 0);
    let (prefix, payload) = frame.split_at_mut(PREFIX);
    prefix.copy_from_slice(&(length as u32).to_le_bytes());
    payload
}

/// The size of the whole frame that starts with `prefix`, if that is possible for `chunk`.
pub fn size(prefix: [u8; PREFIX], chunk: &Chunk) -> Result<usize, Malformed> {
    let length = u32::from_le_bytes(prefix) as usize;
    let per_value = chunk.dtype.widened().size() + MAX_OVERHEAD_PER_VALUE;
    match length <= chunk.elements() * per_value + MAX_OVERHEAD_PER_CHUNK {
        true => Ok(PREFIX + length),
        false => Err(Malformed),
    }
}

/// The payload of a whole frame. Fails if the prefix does not match its length.
pub fn payload(frame: &[u8]) -> Result<&[u8], Malformed> {
    match frame.split_first_chunk() {
        Some((prefix, payload)) if u32::from_le_bytes(*prefix) as usize == payload.len() => {
            Ok(payload)
        }
        _ => Err(Malformed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Dtype;

    #[test]
    fn a_prefix_cannot_ask_for_more_than_its_chunk_could_need() {
        let chunk = Chunk {
            dtype: Dtype::F16,
            range: 0..20,
        };
        assert_eq!(size(78u32.to_le_bytes(), &chunk), Ok(82));
        assert_eq!(size(79u32.to_le_bytes(), &chunk), Err(Malformed));
    }
}
