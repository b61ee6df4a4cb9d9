//! A parallel loop on libtorch's own OpenMP threads. A second thread pool would spin on the cores
//! that those need.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, PoisonError};

use libloading::os::unix::Library;
use rustix::thread::{Pid, gettid, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Fewer multiplications than this finish before another thread could wake.
const MIN_PARALLEL_WORK: usize = 1 << 17;

/// Calls `part` once for each index below `count`. `work` estimates the multiplications in all
/// parts together.
pub fn parallel_for(count: usize, work: usize, part: impl Fn(usize) + Sync) {
    type Job<'a> = &'a (dyn Fn() + Sync);
    type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
    static PARALLEL: LazyLock<Option<Parallel>> = LazyLock::new(|| {
        // SAFETY: that is the function's type in libgomp's ABI.
        unsafe { Library::this().get::<Parallel>("GOMP_parallel") }
            .ok()
            .map(|symbol| *symbol)
    });
    extern "C" fn run(job: *mut c_void) {
        // SAFETY: the pointer is to `job` below, which outlasts the parallel region.
        unsafe { (*job.cast::<Job>())() }
    }
    let next = AtomicUsize::new(0);
    let caller = Caller::current();
    let mut job: Job = &|| {
        caller.leave_its_core_free();
        while let index = next.fetch_add(1, Relaxed)
            && index < count
        {
            part(index);
        }
    };
    match PARALLEL.filter(|_| work >= MIN_PARALLEL_WORK && count > 1) {
        // SAFETY: the call returns once every thread has finished. A thread count of 0 means the
        // number that libtorch set.
        Some(parallel) => unsafe { parallel(run, (&raw mut job).cast(), 0, 0) },
        None => job(),
    }
}

/// Calls `part` for each chunk of `length` values, with the chunk's index.
pub fn parallel_chunks(
    values: &mut [f32],
    length: usize,
    work: usize,
    part: impl Fn(usize, &mut [f32]) + Sync,
) {
    let chunks: Vec<_> = values.chunks_mut(length).map(Mutex::new).collect();
    parallel_for(chunks.len(), work, |index| {
        let mut chunk = chunks[index].lock().unwrap_or_else(PoisonError::into_inner);
        part(index, &mut chunk)
    });
}

thread_local! {
    static THREAD_ID: Pid = gettid();
    /// The core that this OpenMP thread has taken out of its affinity.
    static AVOIDED_CORE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The thread that starts a parallel loop, and the core that it is on.
struct Caller {
    thread: Pid,
    core: usize,
}

impl Caller {
    fn current() -> Self {
        Self {
            thread: THREAD_ID.with(|id| *id),
            core: sched_getcpu(),
        }
    }

    /// Confines the current OpenMP thread to the caller's other cores.
    ///
    /// Linux often wakes a thread on its waker's core, above all in a virtual machine. The two then
    /// take turns there while another core is idle, for longer than a short span's whole step.
    fn leave_its_core_free(&self) {
        if THREAD_ID.with(|id| *id) == self.thread
            || AVOIDED_CORE.replace(Some(self.core)) == Some(self.core)
        {
            return;
        }
        if let Ok(mut cores) = sched_getaffinity(Some(self.thread))
            && cores.count() as i32 >= tch::get_num_threads()
        {
            cores.unset(self.core);
            sched_setaffinity(None, &cores).ok();
        }
    }
}
