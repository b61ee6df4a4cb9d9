//! A parallel loop on libtorch's own OpenMP threads. A second thread pool would spin on the cores
//! that those need.

use std::ffi::{c_uint, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libloading::os::unix::Library;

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
    let mut job: Job = &|| {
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
