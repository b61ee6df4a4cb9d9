//! The socket to the agent. The worker ends when the agent does.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use serde::de::DeserializeOwned;
use zwerm_core::serving::Proof;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::frame::MAX_FRAME;
use zwerm_proto::worker::{Answer, Description, FromWorker, Setup, ToWorker};
use zwerm_proto::{Failure, FailureKind};

use crate::devices::Device;
use crate::model::{Config, Engine};
use crate::source::Report;
use crate::system::exit_now;

/// The agent's frames that wait for the worker. With more, the agent waits.
pub const QUEUE: usize = 4_096;
/// What a head takes beside its output layer: libtorch and a tokenizer, or a CUDA context.
const CPU_OVERHEAD: u64 = 256 << 20;
const GPU_OVERHEAD: u64 = 1 << 30;

#[derive(Clone)]
pub struct Link(Arc<Mutex<File>>);

impl Link {
    /// Runs `work`, with the agent's frames after the first going to `orders`. Whatever makes it
    /// fail, on any thread, is told to the agent.
    pub fn run<T: From<ToWorker> + Send + 'static>(
        orders: SyncSender<T>,
        work: impl FnOnce(&Self, Setup) -> Result<()>,
    ) -> Result<()> {
        let socket = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut reader = BufReader::with_capacity(64 << 10, socket.try_clone()?);
        let link = Self(Arc::new(Mutex::new(socket)));
        let setup: Setup = read(&mut reader)?;
        std::thread::spawn(move || {
            while read::<ToWorker>(&mut reader).is_ok_and(|order| orders.send(order.into()).is_ok())
            {
            }
            exit_now(0)
        });
        tch::set_num_threads(setup.threads as i32);
        if let Err(error) = work(&link, setup) {
            link.say(&[FromWorker::Failed(failure(&error))]);
        }
        exit_now(1)
    }

    /// All in one write, so that the agent passes them on together.
    pub fn say(&self, words: &[FromWorker]) {
        let mut frames = Vec::new();
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let framed = words
            .iter()
            .try_for_each(|word| Cbor.frame(word, &mut frames));
        if framed.and_then(|()| socket.write_all(&frames)).is_err() {
            exit_now(1)
        }
    }

    pub fn describe(
        &self,
        config: &Config,
        proof: &Proof,
        device: &Device,
        engine: Engine,
        fallbacks: Vec<String>,
    ) {
        let overhead = if device.gpu().is_some() {
            GPU_OVERHEAD
        } else {
            CPU_OVERHEAD
        };
        self.say(&[FromWorker::Described(Box::new(Description {
            shape: config.shape(),
            proof: proof.clone(),
            block_bytes: config.block_bytes(engine),
            token_bytes: config.token_bytes(engine),
            head_bytes: config.output_bytes(engine) + overhead,
            weights: engine.weights().to_owned(),
            gpu: device.gpu().map(|gpu| gpu.uuid.clone()),
            fallbacks,
        }))]);
    }

    pub fn report(&self) -> Report {
        let link = self.clone();
        Arc::new(move |text, progress| link.say(&[FromWorker::Doing(text, progress)]))
    }
}

pub fn failure(error: &anyhow::Error) -> Failure {
    Failure::from_chain(error.as_ref())
}

pub fn refusal(cause: impl std::fmt::Display) -> Answer {
    Answer::Refused(FailureKind::Failed.because(cause))
}

fn read<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut frame = vec![0; (u32::from_be_bytes(length) as usize).min(MAX_FRAME)];
    from.read_exact(&mut frame)?;
    Cbor.decode(&frame)
}
