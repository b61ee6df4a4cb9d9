//! End-to-end tests: real programs, sockets and terminals.

mod allreduce;
mod datasets;
mod demo;
mod formats;
mod fuzz;
mod golden;
mod harness;
mod layers;
mod membership;
mod pty;
mod revocation;
mod simulator;
mod terminal;
mod trust;
