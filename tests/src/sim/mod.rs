//! TODO

pub mod averaging;
mod lanes;
mod network;
mod random;
pub mod sharing;
pub mod training;
mod violation;

pub use violation::Violation;
