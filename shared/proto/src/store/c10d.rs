//! The wire protocol of PyTorch's TCPStore: an opcode and its fields, with no length prefix.
//!
//! [`parse`] reads a request, and [`encode`] writes a reply.

use zwerm_core::store::{
    Blob, MAX_KEY, MAX_KEYS_IN_REQUEST, MAX_MESSAGE, MAX_VALUE, Reply, Request,
};

/// VALIDATE and its magic number, with which every connection begins.
pub const GREETING: [u8; 5] = [0x00, 0xce, 0xf7, 0x85, 0x3c];
/// The opcode of `add`.
pub const ADD: u8 = 0x04;
/// The opcode of `barrier`.
pub const BARRIER: u8 = 0x12;

/// Why parsing stopped.
enum Stop {
    Incomplete,
    Wrong(String),
}

/// A cursor over a request. A long request is parsed twice, so that nothing is copied until it is
/// known to be complete.
struct Fields<'a> {
    bytes: &'a [u8],
    at: usize,
    /// This pass builds the request. Otherwise it only checks that all the bytes are there.
    is_whole: bool,
    /// An empty blob, which stands in for every key and value in a pass that only checks.
    nothing: Option<Blob>,
}

impl Fields<'_> {
    fn take(&mut self, length: usize) -> Result<&[u8], Stop> {
        let start = self.at;
        self.at += length;
        if self.at > MAX_MESSAGE {
            return Err(Stop::Wrong(format!(
                "a request is over the limit of {MAX_MESSAGE} bytes"
            )));
        }
        self.bytes.get(start..self.at).ok_or(Stop::Incomplete)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Stop> {
        self.take(N)?.try_into().map_err(|_| Stop::Incomplete)
    }

    fn number(&mut self) -> Result<i64, Stop> {
        self.array().map(i64::from_le_bytes)
    }

    fn length(&mut self, what: &str, limit: usize) -> Result<usize, Stop> {
        match self.number()?.cast_unsigned() {
            length if length <= limit as u64 => Ok(length as usize),
            length => Err(Stop::Wrong(format!(
                "{what} is {length}, and the limit is {limit}"
            ))),
        }
    }

    fn blob(&mut self, what: &str, limit: usize) -> Result<Blob, Stop> {
        let length = self.length(what, limit)?;
        match self.is_whole {
            true => self.take(length).map(Blob::from),
            false => self
                .take(length)
                .map(drop)
                .map(|()| self.nothing.get_or_insert_default().clone()),
        }
    }

    fn key(&mut self) -> Result<Blob, Stop> {
        self.blob("a key's length", MAX_KEY)
    }

    fn value(&mut self) -> Result<Blob, Stop> {
        self.blob("a value's length", MAX_VALUE)
    }

    fn pair(&mut self) -> Result<(Blob, Blob), Stop> {
        Ok((self.key()?, self.value()?))
    }

    fn several<T>(&mut self, one: fn(&mut Self) -> Result<T, Stop>) -> Result<Vec<T>, Stop> {
        let mut all = Vec::new();
        for _ in 0..self.length("the number of keys", MAX_KEYS_IN_REQUEST)? {
            all.extend(Some(one(self)?).filter(|_| self.is_whole));
        }
        Ok(all)
    }

    fn request(&mut self) -> Result<Request, Stop> {
        Ok(match self.array::<1>()?[0] {
            0x01 => Request::Set {
                pairs: vec![self.pair()?],
            },
            0x02 => Request::CompareSet {
                key: self.key()?,
                expected: self.value()?,
                value: self.value()?,
            },
            0x03 => Request::Get {
                keys: vec![self.key()?],
            },
            ADD => Request::Add {
                key: self.key()?,
                amount: self.number()?,
            },
            0x05 => Request::Check {
                keys: self.several(Self::key)?,
            },
            0x06 => Request::Wait {
                keys: self.several(Self::key)?,
            },
            0x07 => Request::CountKeys,
            0x08 => Request::Delete { key: self.key()? },
            0x09 => Request::Append {
                key: self.key()?,
                value: self.value()?,
            },
            0x0a => Request::Get {
                keys: self.several(Self::key)?,
            },
            0x0b => Request::Set {
                pairs: self.several(Self::pair)?,
            },
            0x0c => Request::CancelWait,
            0x0d => Request::Ping {
                nonce: u32::from_le_bytes(self.array()?),
            },
            0x0e => Request::Push {
                key: self.key()?,
                value: self.value()?,
            },
            0x0f => Request::Pop { key: self.key()? },
            0x10 => Request::QueueLength { key: self.key()? },
            0x11 => Request::ListKeys,
            BARRIER => Request::Barrier {
                key: self.key()?,
                size: self.number()?,
            },
            opcode => {
                return Err(Stop::Wrong(format!(
                    "it sent the opcode {opcode}, which is no request"
                )));
            }
        })
    }
}

/// Parses the first request in `bytes`, and returns it with its length once it is complete. A
/// length is checked against its limit before the bytes that it announces have come.
pub fn parse(bytes: &[u8]) -> Result<Option<(Request, usize)>, String> {
    /// Up to this length, copying an incomplete request costs less than a second pass.
    const SHORT: usize = 1_024;
    let pass = |is_whole| {
        let mut fields = Fields {
            bytes,
            at: 0,
            is_whole,
            nothing: None,
        };
        fields.request().map(|request| (request, fields.at))
    };
    let parsed = if bytes.len() <= SHORT {
        pass(true)
    } else {
        pass(false).and_then(|_| pass(true))
    };
    match parsed {
        Ok(parsed) => Ok(Some(parsed)),
        Err(Stop::Incomplete) => Ok(None),
        Err(Stop::Wrong(cause)) => Err(cause),
    }
}

/// Appends a reply to `to`. Long values are not copied: each is returned with its offset in `to`.
/// The protocol has no error reply, so on an error the connection must be closed.
pub fn encode(reply: &Reply, to: &mut Vec<u8>) -> Result<Vec<(usize, Blob)>, String> {
    // Values of this many bytes or more are not copied.
    const LONG: usize = 32 << 10;
    let mut long = Vec::new();
    let mut put = |to: &mut Vec<u8>, blob: &Blob| {
        to.extend((blob.len() as u64).to_le_bytes());
        match blob.len() < LONG {
            true => to.extend_from_slice(blob),
            false => long.push((to.len(), blob.clone())),
        }
    };
    match reply {
        Reply::Values { values } => values.iter().for_each(|value| put(to, value)),
        Reply::Number { number } => to.extend(number.to_le_bytes()),
        Reply::Released | Reply::Checked { is_ready: true } => to.push(0),
        Reply::Cancelled | Reply::Checked { is_ready: false } => to.push(1),
        Reply::Pong { nonce } => to.extend(nonce.to_le_bytes()),
        Reply::Popped { length, value } => {
            to.extend(length.to_le_bytes());
            if let Some(value) = value {
                put(to, value);
            }
        }
        Reply::Keys { keys } => {
            to.extend((keys.len() as u64).to_le_bytes());
            for key in keys {
                put(to, key);
            }
        }
        Reply::Refused { cause } => return Err(cause.clone()),
        _ => return Err("the store's reply is not of PyTorch's protocol".to_owned()),
    }
    Ok(long)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_request_is_incomplete_until_its_last_byte_whatever_follows(
            opcode in 0..0x14u8,
            words in prop::collection::vec(prop_oneof![4 => 0..3u64, 2 => Just(8), 1 => any::<u64>()], 0..200),
        ) {
            let bytes: Vec<_> = [opcode].into_iter().chain(words.into_iter().flat_map(u64::to_le_bytes)).collect();
            if let Ok(Some((request, length))) = parse(&bytes) {
                prop_assert_eq!(parse(&bytes[..length]), Ok(Some((request, length))));
                prop_assert!((0..length).all(|cut| parse(&bytes[..cut]) == Ok(None)));
            }
        }
    }
}
