//! Returns freed memory to the system.
//!
//! glibc does not reuse the holes that large aligned buffers, such as Arrow's, leave. A job that
//! holds only one at a time would otherwise still grow far beyond its budget.

#![allow(unsafe_code)]

/// The heap is trimmed whenever this many bytes have been freed.
const TRIM_EVERY: usize = 4 << 20;

#[cfg(target_env = "gnu")]
// SAFETY: no argument can make it unsound.
unsafe extern "C" {
    safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
}

#[derive(Default)]
pub struct Trimmer {
    freed: usize,
}

impl Trimmer {
    pub fn note_freed(&mut self, bytes: usize) {
        self.freed += bytes;
        if self.freed >= TRIM_EVERY {
            self.freed = 0;
            #[cfg(target_env = "gnu")]
            malloc_trim(0);
        }
    }
}
