//! The terminal UI. `update` and the views are pure: `session`, `terminal`, `errand` and `snapshot`
//! touch the world for them.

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
mod shelf;
mod snapshot;
mod tail;
mod talk;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod timeline;
mod update;
mod views;

pub use self::model::Tab;
pub use self::session::{Demo, replay, run};
pub use self::snapshot::snapshot;
pub use self::terminal::has_terminal;
pub use self::theme::{Palette, Theme, Tone};
pub use self::views::fit;
