//! tch panics when libtorch fails. That ends the worker, unless the caller can do without the work.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use crate::system::exit_now;

/// How libtorch's allocators, CUDA and cuBLAS say it.
const OUT_OF_MEMORY: [&str; 3] = ["out of memory", "can't allocate memory", "ALLOC_FAILED"];

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// The first line of what libtorch said.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Caught(String);

#[derive(Debug, thiserror::Error)]
#[error("its device is out of memory")]
pub struct OutOfMemory;

pub fn end_on_panics() {
    panic::set_hook(Box::new(|panic| {
        if !IS_CATCHING.get() {
            fail(&first_line(panic.payload_as_str().unwrap_or("it panicked")))
        }
    }));
}

pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Caught> {
    let was_catching = IS_CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    outcome.map_err(|payload| {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let text = owned.or_else(|| payload.downcast_ref::<&str>().copied());
        Caught(first_line(text.unwrap_or("it panicked")))
    })
}

/// Any other failure ends the worker, since a GPU may be unusable after it.
pub fn within_memory<T>(work: impl FnOnce() -> T) -> Result<T, OutOfMemory> {
    catch(work).map_err(|Caught(text)| {
        match OUT_OF_MEMORY.iter().any(|words| text.contains(words)) {
            true => OutOfMemory,
            false => fail(&text),
        }
    })
}

/// tch's panics quote libtorch's message in Rust's debug notation.
fn first_line(text: &str) -> String {
    let quoted = text.split_once("Torch(\"").map_or(text, |(_, rest)| rest);
    let line = quoted.lines().next().unwrap_or_default();
    line.split("\\n").next().unwrap_or_default().to_owned()
}

fn fail(cause: &str) -> ! {
    eprintln!("error: {cause}");
    exit_now(1)
}
