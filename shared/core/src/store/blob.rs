//! A key or a value: any bytes, cheap to copy.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cluster::clean;

/// PyTorch's client puts this before each key. So do we for CuPy's and the operator's, so that all
/// three mean the same by a name.
const PREFIX: &[u8] = b"/";
/// The most bytes of a key that are shown.
const SHOWN: usize = 200;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blob(Arc<Vec<u8>>);

impl Blob {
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

/// Its name as a key, safe to show.
impl fmt::Display for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        let shown = String::from_utf8_lossy(&name[..name.len().min(SHOWN)]);
        let rest = if name.len() > SHOWN { "..." } else { "" };
        write!(f, "{}{rest}", clean(&shown))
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
