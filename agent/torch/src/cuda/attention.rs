//! Choosing libtorch's attention kernels on purpose, through `shim.cpp`.

use std::ffi::{CStr, c_char};

use tch::Tensor;
use torch_sys::C_tensor;

// SAFETY: these are the types that `shim.cpp` gives them.
unsafe extern "C" {
    safe fn zwerm_disable_cudnn_attention();
    fn zwerm_flash_attention(
        queries: *const C_tensor,
        keys: *const C_tensor,
        values: *const C_tensor,
        scale: f64,
        window: i64,
        error: *mut *const c_char,
    ) -> *mut C_tensor;
}

/// On Hopper and later, SDPA prefers cuDNN, which builds and keeps a plan for every key length.
/// Decoding has a new length at every token.
pub fn disable_cudnn() {
    zwerm_disable_cudnn_attention();
}

/// Causal attention of the last rows of a sequence, with no mask in memory. All tensors are 1 ×
/// rows × heads × head size. It panics on an error, as tch does.
pub fn flash(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    scale: f64,
    window: Option<i64>,
) -> Tensor {
    let mut error = std::ptr::null();
    let (queries, keys, values) = (queries.as_ptr(), keys.as_ptr(), values.as_ptr());
    // SAFETY: the tensors outlast the call, which gives either a tensor of its own or a C string.
    unsafe {
        let window = window.unwrap_or(0);
        let attended = zwerm_flash_attention(queries, keys, values, scale, window, &raw mut error);
        if attended.is_null() {
            panic!("{}", CStr::from_ptr(error).to_string_lossy());
        }
        Tensor::from_ptr(attended)
    }
}
