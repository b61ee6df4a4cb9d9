//! The kernels that work on each row by itself. Rows are spread over the threads.

use multiversion::multiversion;
use tch::Tensor;

use super::math::{dot, exp};
use super::slices::{empty, values, values_mut};
use crate::model::fast_path::FastPath;
use crate::model::parallel::parallel_chunks;

/// About how many of a matmul's multiplications take as long as one value does here.
const WORK_PER_VALUE: usize = 4;

/// Calls `compute` with each row's index and values, and returns the tensor.
fn fill_rows(mut y: Tensor, width: usize, compute: impl Fn(usize, &mut [f32]) + Sync) -> Tensor {
    let all = values_mut(&mut y);
    let work = WORK_PER_VALUE * all.len();
    parallel_chunks(all, width, work, compute);
    FastPath::CpuElementwise.output(y)
}

/// RMSNorm over the last dimension.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Tensor {
    let x = x.contiguous();
    let inputs = values(&x);
    let weight = values(weight);
    let width = weight.len();
    fill_rows(empty(&x.size()), width, |row, y| {
        normalize_row(&inputs[row * width..][..width], weight, eps, y)
    })
}

#[multiversion(targets("x86_64+avx512f+avx2+fma", "x86_64+avx2+fma"))]
fn normalize_row(x: &[f32], weight: &[f32], eps: f32, y: &mut [f32]) {
    let scale = (dot(x, x) / x.len() as f32 + eps).sqrt().recip();
    for ((y, x), weight) in y.iter_mut().zip(x).zip(weight) {
        *y = x * scale * weight;
    }
}

/// Applies RoPE in place to the first `heads` heads of `x`, which is `[rows, all heads, head_dim]`.
pub fn rotate(x: Tensor, heads: usize, (cos, sin): &(Tensor, Tensor)) -> Tensor {
    let (_, all_heads, head_dim) = x.size3().unwrap_or_default();
    let head_dim = head_dim as usize;
    let cos = values(cos);
    let sin = values(sin);
    fill_rows(x, all_heads as usize * head_dim, |row, x| {
        let second_half = row * head_dim + head_dim / 2..(row + 1) * head_dim;
        for head in x.chunks_mut(head_dim).take(heads) {
            rotate_head(head, &cos[second_half.clone()], &sin[second_half.clone()]);
        }
    })
}

/// Rotates each pair of a value in the head's first half and the same in its second.
fn rotate_head(head: &mut [f32], cos: &[f32], sin: &[f32]) {
    let (firsts, seconds) = head.split_at_mut(cos.len());
    for ((first, second), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cos.iter().zip(sin)) {
        (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
    }
}

/// `silu(gate) * up`, where each row of `gate_and_up` holds one after the other.
pub fn gated_silu(gate_and_up: &Tensor) -> Tensor {
    let (rows, both) = gate_and_up.size2().unwrap_or_default();
    let width = both as usize / 2;
    let inputs = values(gate_and_up);
    fill_rows(empty(&[rows, both / 2]), width, |row, y| {
        let (gate, up) = inputs[2 * row * width..][..2 * width].split_at(width);
        gate_row(gate, up, y)
    })
}

#[multiversion(targets("x86_64+avx512f+avx2+fma", "x86_64+avx2+fma"))]
fn gate_row(gate: &[f32], up: &[f32], y: &mut [f32]) {
    for ((y, gate), up) in y.iter_mut().zip(gate).zip(up) {
        *y = gate / (1.0 + exp(-gate)) * up;
    }
}

/// Adds `residual` to `y` in place. Both are `[rows, width]`.
pub fn add(y: Tensor, residual: &Tensor) -> Tensor {
    let width = y.size()[1] as usize;
    let residual = residual.contiguous();
    let residual = values(&residual);
    fill_rows(y, width, |row, y| {
        for (y, residual) in y.iter_mut().zip(&residual[row * width..][..width]) {
            *y += residual;
        }
    })
}
