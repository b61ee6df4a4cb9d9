//! The CUDA functions that tch does not provide.
//!
//! Every library is loaded at run time, and is the one that libtorch itself uses. So one binary
//! runs with any driver or none, and with CUDA 12 or 13.

#![allow(unsafe_code)]

pub mod attention;
pub mod driver;
pub mod int8_linear;
mod nvrtc;

/// Calls a C function of a library that returns a status, and gives `Result<c_int>`. The caller
/// vouches for the arguments' types.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {
        $library
            .get::<unsafe extern "C" fn($($type),*) -> std::ffi::c_int>(stringify!($name))
            .map(|function| function($($value),*))
            .map_err(anyhow::Error::from)
    };
}
use call;
