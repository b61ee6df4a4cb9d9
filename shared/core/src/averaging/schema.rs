//! What the members of a group must agree on: their tensors, and the codec.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::codec::DenseCodec;
use crate::tensor::{Difference, Dtype, Fingerprint, Layout};

/// The layout of a member's tensors, and its codec.
#[derive(Clone, Debug, PartialEq)]
pub struct Schema {
    pub layout: Arc<Layout>,
    pub codec: DenseCodec,
}

/// As much of a schema as it takes to reduce it, for a member that has no tensors of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchemaOutline {
    pub codec: DenseCodec,
    /// Each tensor's type and number of values.
    pub values: Vec<(Dtype, u64)>,
}

impl Schema {
    /// A hash of the layout and the codec, by which agents compare schemas without sending them.
    pub fn fingerprint(&self) -> Fingerprint {
        match self.codec {
            DenseCodec::None => self.layout.fingerprint(),
            codec => self.layout.fingerprint().with(&codec.to_string()),
        }
    }

    pub(super) fn first_difference(&self, other: &Self) -> Option<Difference> {
        self.layout.first_difference(&other.layout).or_else(|| {
            (self.codec != other.codec).then(|| Difference {
                ours: format!("its codec is {}", self.codec),
                theirs: other.codec.to_string(),
            })
        })
    }

    pub(super) fn outline(&self) -> SchemaOutline {
        SchemaOutline {
            codec: self.codec,
            values: self.layout.sizes(),
        }
    }
}

impl SchemaOutline {
    /// The schema to reduce by, or `None` if the outline is invalid.
    pub(super) fn schema(&self) -> Option<Schema> {
        let layout = Arc::new(Layout::unnamed(&self.values).ok()?);
        Some(Schema {
            layout,
            codec: self.codec,
        })
    }
}
