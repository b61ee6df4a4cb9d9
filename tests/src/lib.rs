//! The deterministic simulators, and the benchmark's bare node. The end-to-end tests and their
//! harness are in `e2e`.

pub mod bare;
pub mod sim;
