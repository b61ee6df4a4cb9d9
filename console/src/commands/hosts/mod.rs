//! `zwerm up` and `zwerm down`: agents on hosts that the user can reach by ssh.

pub mod down;
mod meeting;
mod names;
mod programs;
mod progress;
mod remote;
pub mod up;
