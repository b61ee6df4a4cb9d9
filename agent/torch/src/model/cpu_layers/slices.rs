//! Views the memory of f32 tensors on the CPU as slices.

#![allow(unsafe_code)]

use tch::{Device, Kind, Tensor};

/// Panics unless the tensor is f32 on the CPU, and has elements.
fn start_of(tensor: &Tensor) -> *mut f32 {
    assert!(tensor.kind() == Kind::Float && tensor.device() == Device::Cpu && tensor.numel() > 0);
    tensor.data_ptr().cast()
}

/// All values of a contiguous tensor.
pub fn values(tensor: &Tensor) -> &[f32] {
    assert!(tensor.is_contiguous());
    // SAFETY: the tensor owns that many values, one after another.
    unsafe { std::slice::from_raw_parts(start_of(tensor), tensor.numel()) }
}

/// All values of a contiguous tensor. No other view of its memory may be in use.
pub fn values_mut(tensor: &mut Tensor) -> &mut [f32] {
    assert!(tensor.is_contiguous());
    // SAFETY: as in `values`. The kernels write only to new tensors and to a borrowed KV cache.
    unsafe { std::slice::from_raw_parts_mut(start_of(tensor), tensor.numel()) }
}

/// One row of `[rows, heads, head_dim]`. Each row must be contiguous, but they may lie apart.
pub fn row(tensor: &Tensor, index: i64) -> &[f32] {
    let (rows, heads, head_dim) = tensor.size3().unwrap_or_default();
    let strides = tensor.stride();
    assert!((0..rows).contains(&index) && strides[1..] == [head_dim, 1]);
    // SAFETY: by those strides, the row is that many values from that offset.
    unsafe {
        let start = start_of(tensor).offset((index * strides[0]) as isize);
        std::slice::from_raw_parts(start, (heads * head_dim) as usize)
    }
}

/// A new tensor, whose values are yet to be written.
pub fn empty(shape: &[i64]) -> Tensor {
    Tensor::empty(shape, (Kind::Float, Device::Cpu))
}
