//! The worker's socket to its agent, which is its standard input. The worker exits when the socket
//! closes.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use serde::de::DeserializeOwned;
use zwerm_core::serving::ModelFingerprint;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::frame::MAX_FRAME;
use zwerm_proto::worker::{Answer, Description, FromWorker, Setup, ToWorker};
use zwerm_proto::{Failure, FailureKind};

use crate::devices::Device;
use crate::model::{Config, Engine};
use crate::source::Reporter;
use crate::system::exit_now;

/// The most messages from the agent that may wait to be handled. Beyond that, the agent blocks.
pub const QUEUE_CAPACITY: usize = 4_096;
const READ_BUFFER_BYTES: usize = 64 << 10;
/// The memory that a head needs beside its LM head: libtorch and a tokenizer, or a CUDA context.
const CPU_OVERHEAD: u64 = 256 << 20;
const GPU_OVERHEAD: u64 = 1 << 30;

#[derive(Clone)]
pub struct AgentSocket(Arc<Mutex<File>>);

impl AgentSocket {
    /// Reads the agent's [`Setup`] and passes it to `work`, while a thread forwards all later
    /// messages to `messages`. If `work` fails, the agent is told why, and the process exits.
    pub fn run<T: From<ToWorker> + Send + 'static>(
        messages: SyncSender<T>,
        work: impl FnOnce(&Self, Setup) -> Result<()>,
    ) -> Result<()> {
        let socket = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, socket.try_clone()?);
        let agent = Self(Arc::new(Mutex::new(socket)));
        let setup: Setup = read_frame(&mut reader)?;
        std::thread::spawn(move || {
            while let Ok(message) = read_frame::<ToWorker>(&mut reader) {
                if messages.send(message.into()).is_err() {
                    break;
                }
            }
            exit_now(0)
        });
        tch::set_num_threads(setup.threads as i32);
        if let Err(error) = work(&agent, setup) {
            agent.send(&[FromWorker::Failed(failure(&error))]);
        }
        exit_now(1)
    }

    /// Sends the messages in one write, so that the agent forwards them together.
    pub fn send(&self, messages: &[FromWorker]) {
        let mut frames = Vec::new();
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let framed = messages
            .iter()
            .try_for_each(|message| Cbor.frame(message, &mut frames));
        if framed.and_then(|()| socket.write_all(&frames)).is_err() {
            exit_now(1)
        }
    }

    /// Tells the agent the model's shape, fingerprint and memory needs on this device.
    pub fn describe(
        &self,
        config: &Config,
        fingerprint: &ModelFingerprint,
        device: &Device,
        engine: Engine,
        fallbacks: Vec<String>,
    ) {
        let overhead = if device.gpu().is_some() {
            GPU_OVERHEAD
        } else {
            CPU_OVERHEAD
        };
        self.send(&[FromWorker::Described(Box::new(Description {
            shape: config.shape(),
            fingerprint: fingerprint.clone(),
            block_bytes: engine.block_bytes(config),
            token_bytes: engine.kv_bytes_per_token(config),
            head_bytes: engine.lm_head_bytes(config) + overhead,
            weights: engine.weight_dtype_name().to_owned(),
            gpu: device.gpu().map(|gpu| gpu.uuid.clone()),
            fallbacks,
        }))]);
    }

    /// Returns a callback that sends progress reports to the agent.
    pub fn reporter(&self) -> Reporter {
        let agent = self.clone();
        Arc::new(move |text, progress| agent.send(&[FromWorker::Doing(text, progress)]))
    }
}

pub fn failure(error: &anyhow::Error) -> Failure {
    Failure::from_chain(error.as_ref())
}

/// Builds the answer that fails one request.
pub fn refusal(cause: impl std::fmt::Display) -> Answer {
    Answer::Refused(FailureKind::Failed.because(cause))
}

/// Reads a big-endian u32 length, and then that many bytes of CBOR.
fn read_frame<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut frame = vec![0; (u32::from_be_bytes(length) as usize).min(MAX_FRAME)];
    from.read_exact(&mut frame)?;
    Cbor.decode(&frame)
}
