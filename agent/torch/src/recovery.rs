//! Handles the panics by which tch reports libtorch's errors.
//!
//! A panic ends the worker, unless it happens inside [`catch`], or is an out-of-memory error inside
//! [`catch_out_of_memory`].

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use crate::system::exit_now;

/// The out-of-memory messages of libtorch's allocators, CUDA and cuBLAS.
const OUT_OF_MEMORY: [&str; 3] = ["out of memory", "can't allocate memory", "ALLOC_FAILED"];

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// The first line of libtorch's error message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TorchError(String);

#[derive(Debug, thiserror::Error)]
#[error("its device is out of memory")]
pub struct OutOfMemory;

/// Makes an uncaught panic on any thread print one line and end the process.
pub fn exit_on_panic() {
    panic::set_hook(Box::new(|panic| {
        if !IS_CATCHING.get() {
            fail(&first_line(panic.payload_as_str().unwrap_or("it panicked")))
        }
    }));
}

/// Runs `work`, and turns any panic into an error.
pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, TorchError> {
    let was_catching = IS_CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    outcome.map_err(|payload| {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let text = owned.or_else(|| payload.downcast_ref::<&str>().copied());
        TorchError(first_line(text.unwrap_or("it panicked")))
    })
}

/// Runs `work`, and recovers only from running out of memory. Any other panic ends the worker,
/// since it may leave a GPU unusable.
pub fn catch_out_of_memory<T>(work: impl FnOnce() -> T) -> Result<T, OutOfMemory> {
    catch(work).map_err(|TorchError(text)| {
        match OUT_OF_MEMORY.iter().any(|message| text.contains(message)) {
            true => OutOfMemory,
            false => fail(&text),
        }
    })
}

/// Extracts the first line of libtorch's message, which tch's panics quote in Rust's debug
/// notation.
fn first_line(text: &str) -> String {
    let quoted = text.split_once("Torch(\"").map_or(text, |(_, rest)| rest);
    let line = quoted.lines().next().unwrap_or_default();
    line.split("\\n").next().unwrap_or_default().to_owned()
}

fn fail(cause: &str) -> ! {
    eprintln!("error: {cause}");
    exit_now(1)
}
