//! The terminal UI. Only `session` touches the world: `update` and the views are pure.

mod arrangement;
mod completion;
mod deeds;
mod desk;
mod errand;
mod keys;
mod lens;
mod model;
mod playback;
mod prompt;
mod selection;
mod session;
mod snapshot;
mod tail;
mod talk;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod update;
mod views;

pub use self::model::Tab;
pub use self::session::{Demo, replay, run};
pub use self::snapshot::snapshot;
pub use self::terminal::has_terminal;
pub use self::theme::{Palette, Theme, Tone};
pub use self::views::fit;
