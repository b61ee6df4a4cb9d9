//! Tensors as bytes: their types, where each lies in a flat buffer, and the arithmetic on them.

mod codec;
mod convert;
mod dtype;
mod feedback;
mod layout;
mod mean;
pub mod probe;

pub use codec::{Codec, FRAME_HEADER, NoSuchCodec};
pub use dtype::Dtype;
pub use feedback::Residuals;
pub use layout::{Chunk, Difference, Fingerprint, Layout, LayoutError, TensorSpec};
pub use mean::{NotFinite, Weights, weighted_mean};
