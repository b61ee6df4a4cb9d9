//! The bytes of a store's keys and values.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cluster::sanitize;

/// The prefix that PyTorch's client puts before each key. CuPy's keys and the operator's get it
/// too, so that all three mean the same key by one name.
const PREFIX: &[u8] = b"/";
/// The most bytes of a key that are shown.
const SHOWN: usize = 200;

/// A key or a value: any bytes, cheap to clone.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blob(Arc<Vec<u8>>);

impl Blob {
    /// The key that a program calls `name`.
    pub fn key_named(name: &[u8]) -> Self {
        [PREFIX, name].concat().into()
    }

    /// What a program calls this key.
    pub fn name(&self) -> &[u8] {
        self.strip_prefix(PREFIX).unwrap_or(self)
    }

    pub(super) fn extend(&mut self, more: &[u8]) {
        Arc::make_mut(&mut self.0).extend_from_slice(more);
    }
}

impl std::ops::Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<T: Into<Vec<u8>>> From<T> for Blob {
    fn from(bytes: T) -> Self {
        Self(Arc::new(bytes.into()))
    }
}

/// Shows the name of a key, made safe for a terminal.
impl fmt::Display for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        let shown = String::from_utf8_lossy(&name[..name.len().min(SHOWN)]);
        let rest = if name.len() > SHOWN { "..." } else { "" };
        write!(f, "{}{rest}", sanitize(&shown))
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.escape_ascii())
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        serde_bytes::ByteBuf::deserialize(from).map(|bytes| bytes.into_vec().into())
    }
}
