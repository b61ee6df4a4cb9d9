//! What belongs to this machine alone: settings, files, clock, hardware, logs and child processes.
//! Nothing here knows of the cluster or of a service.

pub mod clock;
pub mod data_roots;
pub mod disk_threads;
pub mod events;
pub mod hardware;
pub mod http;
pub mod local_users;
pub mod logs;
pub mod ports;
pub mod settings;
pub mod state;
pub mod supervisor;
pub mod timer;
