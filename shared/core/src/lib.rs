//! zwerm's protocols and policies, as state machines with no I/O.
//!
//! Nothing here reads a clock, a file or a socket. A machine is given the time and an input, and
//! returns outputs and its next deadline. Its *driver*, the daemon or a simulator, carries the
//! outputs out.

pub mod averaging;
pub mod cluster;
pub mod codec;
pub mod diagnosis;
pub mod inspection;
pub mod jobs;
pub mod serving;
pub mod sharing;
pub mod store;
pub mod tasks;
pub mod tensor;
pub mod training;
