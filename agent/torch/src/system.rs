//! Two functions of the C library that Rust's standard library does not expose.

#![allow(unsafe_code)]

use std::ffi::c_int;

// SAFETY: these are glibc's, which libtorch needs anyway, and no argument can make them unsound.
unsafe extern "C" {
    safe fn _exit(status: c_int) -> !;
    safe fn malloc_trim(pad: usize) -> c_int;
}

/// Exits without running destructors. libtorch's must not run while another thread computes.
pub fn exit_now(status: i32) -> ! {
    _exit(status)
}

/// Gives freed memory back to the system.
pub fn release_memory() {
    malloc_trim(0);
}
