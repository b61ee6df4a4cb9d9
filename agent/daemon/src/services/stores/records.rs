//! The framing of a store's files. Each record is a length and an XXH3 hash, both little-endian
//! u64, and then a CBOR body. These records are unrelated to the cluster's records.

use std::io::{self, Read};

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;
use zwerm_proto::frame::Encoding::Cbor;

pub const HEADER: usize = 16;

pub fn append(message: &impl Serialize, to: &mut Vec<u8>) {
    let start = to.len();
    to.extend([0; HEADER]);
    Cbor.append(message, to);
    let (header, body) = to[start..].split_at_mut(HEADER);
    header[..8].copy_from_slice(&(body.len() as u64).to_le_bytes());
    header[8..].copy_from_slice(&xxh3_64(body).to_le_bytes());
}

/// Reads one record's body. `left` is the number of bytes that remain in the file. Returns `None`
/// if the record is incomplete, or does not match its hash.
pub fn read(from: &mut impl Read, left: u64) -> io::Result<Option<Vec<u8>>> {
    let Some(room) = left.checked_sub(HEADER as u64) else {
        return Ok(None);
    };
    let mut word = || {
        let mut bytes = [0; 8];
        from.read_exact(&mut bytes)
            .map(|()| u64::from_le_bytes(bytes))
    };
    let length = word()?;
    let hash = word()?;
    if length > room {
        return Ok(None);
    }
    let mut body = vec![0; length as usize];
    from.read_exact(&mut body)?;
    Ok((xxh3_64(&body) == hash).then_some(body))
}

/// Whether the bytes after a file's last whole record are what a crash in a write leaves: the start
/// of one record, or zeros. Anything else is damage.
pub fn is_cut_short(rest: &[u8]) -> bool {
    let fits = |at: usize| {
        let length = u64::from_le_bytes(*rest[at..].first_chunk()?);
        let body = rest
            .get(at + HEADER..)?
            .get(..usize::try_from(length).ok()?)?;
        Some(body)
    };
    let is_whole = |at: usize| {
        fits(at).is_some_and(|body| rest[at + 8..at + HEADER] == xxh3_64(body).to_le_bytes())
    };
    let is_zeros = rest.iter().all(|&byte| byte == 0);
    let is_start_of_last_record = || fits(0).is_none() && !(1..rest.len()).any(is_whole);
    is_zeros || is_start_of_last_record()
}
