//! The rules of zwerm. Nothing here reads a clock, a file or a socket: a machine is given the time
//! and an input, and returns outputs and its next deadline.

pub mod averaging;
pub mod cluster;
pub mod codec;
pub mod diagnosis;
pub mod jobs;
pub mod serving;
pub mod sharing;
pub mod store;
pub mod tensor;
pub mod training;
