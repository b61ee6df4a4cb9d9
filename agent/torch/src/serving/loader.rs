//! The thread that fetches and converts blocks, one at a time.

use std::sync::mpsc::{SyncSender, sync_channel};

use super::Event;
use crate::link::failure;
use crate::model::{Block, Config, Engine};
use crate::source::Weights;

pub struct Loader {
    wishes: SyncSender<usize>,
    /// Until its event has been taken.
    pub is_busy: bool,
}

impl Loader {
    pub fn start(
        mut weights: Weights,
        config: Config,
        engine: Engine,
        events: SyncSender<Event>,
    ) -> Self {
        let (wishes, queue) = sync_channel(1);
        std::thread::spawn(move || {
            for index in queue {
                let event = match Block::load(&mut weights, &config, engine, index) {
                    Ok(block) => Event::Loaded(index, block.into(), weights.proof.clone()),
                    Err(error) => Event::NotLoaded(failure(&error)),
                };
                events.send(event).ok();
            }
        });
        let is_busy = false;
        Self { wishes, is_busy }
    }

    pub fn load(&mut self, block: usize) {
        self.is_busy = self.wishes.send(block).is_ok();
    }
}
