//! Formats values of the cluster state as text, alike for commands and for the UI. An unknown value
//! is shown as `-`.

mod findings;
mod jobs;
mod nodes;
mod runs;
mod serving;
mod stores;
mod tasks;
mod values;

pub use self::findings::{FindingPart, finding_parts};
pub use self::jobs::{
    dataset, file_state, job_fraction, job_state, job_text, most_informative, progress,
};
pub use self::nodes::{NODE_COLUMNS, cost, node_details, node_row};
pub use self::runs::{
    bandwidth, bytes_moved, codec, last_round, reduced_share, run_line, run_stage, stage,
};
pub use self::serving::{cache_use, model_state, request_route, request_tokens};
pub use self::stores::{
    STORE_COLUMNS, store_contents, store_endpoint, store_key, store_loss, store_row,
    store_settings, store_waiter,
};
pub use self::tasks::{TASK_COLUMNS, task_line, task_row};
pub use self::values::{date_and_time, figure, or_dash, rate, size, time, weight};
