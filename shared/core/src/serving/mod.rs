//! The policies of serving a model across nodes.
//!
//! [`Placement`] decides which server holds which of a model's blocks. [`route`] chooses the chain
//! of servers that a request takes.

mod fingerprint;
mod layout;
mod model;
pub mod petals;
mod placement;
pub mod planner;
mod rate;
mod routing;
mod status;
#[cfg(test)]
mod tests;

pub use fingerprint::{ModelFingerprint, WeightsInfo};
pub use model::{Blocks, MAX_BLOCKS, Policy, Precision, Shape};
pub use placement::{Placement, may_release};
pub use rate::Rate;
pub use routing::{Need, Obstacle, route};
pub use status::{
    Assignment, Endpoint, Failing, Fallback, Hop, Progress, Request, Server, ServerState, Speed,
    Status,
};
