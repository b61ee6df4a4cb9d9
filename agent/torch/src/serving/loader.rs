//! The background thread that fetches and converts a server's blocks, one at a time.

use std::sync::mpsc::{SyncSender, sync_channel};

use anyhow::{Context, Result};
use zwerm_local::memory;

use super::Event;
use crate::agent_socket::failure;
use crate::model::{Block, Config, Engine};
use crate::source::Weights;
use crate::{recovery, system};

pub struct Loader {
    requests: SyncSender<usize>,
    /// Set by [`Self::load`]. The server clears it when it handles the resulting event.
    pub is_busy: bool,
}

impl Loader {
    pub fn start(
        mut weights: Weights,
        config: Config,
        engine: Engine,
        events: SyncSender<Event>,
    ) -> Self {
        let (requests, queue) = sync_channel(1);
        std::thread::spawn(move || {
            for index in queue {
                let loaded = on_own_thread(|| load(&mut weights, &config, engine, index));
                let event = match loaded {
                    Ok(block) => Event::Loaded(index, block.into(), weights.fingerprint.clone()),
                    Err(error) => Event::NotLoaded(failure(&error)),
                };
                events.send(event).ok();
            }
        });
        let is_busy = false;
        Self { requests, is_busy }
    }

    /// Starts loading a block. The result arrives as [`Event::Loaded`] or [`Event::NotLoaded`].
    pub fn load(&mut self, block: usize) {
        self.is_busy = self.requests.send(block).is_ok();
    }
}

/// Loads a block, after checking that main memory has room for it.
fn load(weights: &mut Weights, config: &Config, engine: Engine, index: usize) -> Result<Block> {
    let does_not_fit = || format!("block {index} does not fit");
    let resident_bytes = if engine.device.is_cuda() {
        0
    } else {
        engine.block_bytes(config)
    };
    system::release_memory();
    memory::check_room(resident_bytes + Block::loading_bytes(config)).with_context(does_not_fit)?;
    recovery::catch_out_of_memory(|| Block::load(weights, config, engine, index))
        .with_context(does_not_fit)?
}

/// Runs `work` on a thread that then ends, and with it the OpenMP threads that it has started.
/// While a process has more of those than cores, libgomp lets none of them spin, and each product
/// of a step would have to wake its threads.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let ended = std::thread::scope(|scope| scope.spawn(work).join());
    ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
