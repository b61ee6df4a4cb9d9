//! The terminal UI.
//!
//! `app` holds the screen's state, and turns each message, such as a key, into an effect, such as
//! requests to send. It does no I/O, so tests can drive it. `event_loop` connects it to the
//! terminal and the cluster. Each tab is a `View`, in a folder under `views`.

mod actions;
mod app;
mod event_loop;
mod overlay;
mod playback;
mod prompt;
mod rows;
mod screenshot;
mod shared;
mod tabs;
mod terminal;
#[cfg(test)]
mod testing;
mod timeline;
mod view;
mod views;
mod widgets;

pub use self::event_loop::{DemoControls, replay, run};
pub use self::screenshot::Screenshot;
pub use self::terminal::has_terminal;
pub use self::views::view_names;
