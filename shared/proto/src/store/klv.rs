//! The wire protocol of CuPy's store: one frame each way on a connection, each of 264 bytes.
//!
//! A frame is an action or a status, a length, and a padded body. The first two are little-endian
//! i32s. [`parse`] reads a request, and [`encode`] writes a reply.

use zwerm_core::store::{Blob, Reply, Request};

const BODY: usize = 256;
pub const FRAME: usize = 8 + BODY;
/// The tag before a value that is an integer. Other values have `BYTES`.
const INTEGER: u8 = b'i';
const BYTES: u8 = b'b';

/// Whether a connection that starts with `bytes` can be CuPy's, whose first four bytes are a small
/// number.
pub fn may_begin(bytes: &[u8]) -> bool {
    bytes.iter().take(4).skip(1).all(|byte| *byte == 0)
}

/// Parses a request. The error's text goes to the client, and matches that of CuPy's server where
/// it has one.
pub fn parse(frame: &[u8; FRAME]) -> Result<Request, String> {
    let number = |at: usize| i32::from_le_bytes(std::array::from_fn(|byte| frame[at + byte]));
    let action = number(0);
    let length = number(4);
    let body = usize::try_from(length)
        .ok()
        .and_then(|length| frame[8..].get(..length));
    let body = body.ok_or_else(|| format!("a request of {length} bytes is not within 0 to {BODY}; a key and its value may have {}", BODY - 2))?;
    match action {
        1 => parse_set(body),
        2 => Ok(Request::Fetch {
            key: Blob::key_named(body),
        }),
        3 => Ok(Request::Gather),
        _ => Err(format!("unknown action {action}")),
    }
}

fn parse_set(body: &[u8]) -> Result<Request, String> {
    let end = body
        .iter()
        .position(|byte| *byte == 0)
        .ok_or("No separation character for key found")?;
    let (value, is_integer) = match &body[end + 1..] {
        [INTEGER, digits @ ..] => {
            let digits = digits
                .try_into()
                .map_err(|_| format!("an integer has 8 bytes, not {}", digits.len()))?;
            (u64::from_be_bytes(digits).to_string().into(), true)
        }
        // A key with a zero byte in it leaves a value with no tag, which CuPy's server keeps whole.
        [BYTES, bytes @ ..] | bytes => (bytes.into(), false),
    };
    Ok(Request::Put {
        key: Blob::key_named(&body[..end]),
        value,
        is_integer,
    })
}

/// Encodes a reply.
pub fn encode(reply: &Reply) -> [u8; FRAME] {
    match reply {
        Reply::Stored | Reply::Released => frame(0, &[0]),
        Reply::Found { value, is_integer } => {
            let number = || std::str::from_utf8(value).ok()?.parse::<u64>().ok();
            match is_integer.then(number).flatten() {
                Some(number) => frame(0, &[&[INTEGER], &number.to_be_bytes()[..]].concat()),
                None if value.len() < BODY => frame(0, &[&[BYTES], &value[..]].concat()),
                None => error(&format!(
                    "that value has {} bytes, and CuPy can be sent {}",
                    value.len(),
                    BODY - 1
                )),
            }
        }
        Reply::Missing { key } => error(&format!("'{}'", key.name().escape_ascii())),
        Reply::Refused { cause } => error(cause),
        _ => error("the store's reply is not of CuPy's protocol"),
    }
}

/// Encodes an error, which the client reads as ASCII.
pub fn error(text: &str) -> [u8; FRAME] {
    let ascii = text
        .chars()
        .map(|c| if c.is_ascii() { c as u8 } else { b'?' });
    frame(1, &ascii.take(BODY).collect::<Vec<_>>())
}

fn frame(status: i32, body: &[u8]) -> [u8; FRAME] {
    let mut frame = [0; FRAME];
    frame[..4].copy_from_slice(&status.to_le_bytes());
    frame[4..8].copy_from_slice(&(body.len() as i32).to_le_bytes());
    frame[8..][..body.len()].copy_from_slice(body);
    frame
}
