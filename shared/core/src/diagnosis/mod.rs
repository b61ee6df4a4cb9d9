//! The picture of a whole cluster, and what is wrong in it.

mod findings;
mod graphs;
mod links;
mod listing;
mod picture;
mod runs;
mod sharing;
mod training;

pub use findings::{Finding, FindingKind, Severity, diagnose, is_healthy};
pub use graphs::{GraphMember, RunGraph};
pub use picture::{NodePicture, Picture};
pub use runs::{Run, RunMember};
pub use training::describe_loading;
