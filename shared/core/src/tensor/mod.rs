//! Tensors as bytes: their types, where each lies in a flat buffer, and the arithmetic on them.

pub(crate) mod convert;
mod dtype;
pub(crate) mod element;
pub(crate) mod flow;
mod layout;
mod mean;
pub mod probe;

pub use dtype::Dtype;
pub use layout::{Chunk, Difference, Fingerprint, Layout, LayoutError, TensorSpec};
pub use mean::{NotFinite, Weights, weighted_mean};
