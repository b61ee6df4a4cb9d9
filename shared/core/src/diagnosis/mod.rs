//! The picture of a whole cluster, and what is wrong in it.

mod findings;
mod graphs;
mod jobs;
mod links;
mod listing;
mod models;
mod picture;
mod runs;
mod serving;
mod sharing;
mod stores;
mod training;

pub use findings::{Finding, FindingKind, Severity, diagnose, is_healthy};
pub use graphs::{GraphMember, RunGraph};
pub use models::ServedModel;
pub use picture::{NodePicture, Picture};
pub use runs::{Run, RunMember};
pub use stores::{StoreEndpoint, StorePicture};
pub use training::describe_loading;
