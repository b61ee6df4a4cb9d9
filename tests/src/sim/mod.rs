//! Deterministic simulators for the state machines of `zwerm-core`.
//!
//! A seed decides everything that happens, so a failure can be replayed. `averaging`, `training`
//! and `sharing` each drive one protocol through faults, and check its invariants.

pub mod averaging;
mod lanes;
mod network;
mod random;
pub mod sharing;
pub mod training;
mod violation;

pub use violation::Violation;
