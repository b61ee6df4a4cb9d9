//! The thread that fetches and converts blocks, one at a time.

use std::sync::mpsc::{SyncSender, sync_channel};

use anyhow::{Context, Result};
use zwerm_local::memory;

use super::Event;
use crate::link::failure;
use crate::model::{Block, Config, Engine};
use crate::source::Weights;
use crate::{recovery, system};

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
                let event = match load(&mut weights, &config, engine, index) {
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

fn load(weights: &mut Weights, config: &Config, engine: Engine, index: usize) -> Result<Block> {
    let cannot = || format!("block {index} does not fit");
    let kept = if engine.device.is_cuda() {
        0
    } else {
        config.block_bytes(engine)
    };
    system::release_memory();
    memory::check_room(kept + config.loading_bytes()).with_context(cannot)?;
    recovery::within_memory(|| Block::load(weights, config, engine, index)).with_context(cannot)?
}
