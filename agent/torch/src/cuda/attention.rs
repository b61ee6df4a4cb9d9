//! Selects libtorch's attention kernels explicitly, through the C++ in `shim.cpp`.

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

/// Stops SDPA from choosing cuDNN, which it prefers on Hopper and later. cuDNN builds and keeps a
/// plan for every key length, and decoding has a new length at every token.
pub fn disable_cudnn() {
    zwerm_disable_cudnn_attention();
}

/// Causal flash attention for the last tokens of a sequence. All tensors have the shape `[1,
/// tokens, heads, head_dim]`. Panics on an error, as tch does.
pub fn flash(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    scale: f64,
    window: Option<i64>,
) -> Tensor {
    let mut error = std::ptr::null();
    let queries = queries.as_ptr();
    let keys = keys.as_ptr();
    let values = values.as_ptr();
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
