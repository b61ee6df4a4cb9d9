//! Attention for one new token, straight on its KV cache. KV heads are spread over the threads.

use multiversion::multiversion;
use tch::Tensor;

use super::math::{dot, exp};
use super::slices::{empty, row, values_mut};
use crate::model::fast_path::FastPath;
use crate::model::parallel::parallel_chunks;

/// A decode step of one sequence.
pub struct Decode<'a> {
    /// The batch's queries, as `[rows, heads, head_dim]`.
    pub queries: &'a Tensor,
    /// Its keys and then its values, in the same form.
    pub kv: &'a Tensor,
    /// The sequence's row in those.
    pub row: i64,
    /// The new token's position, which is the last that it attends to.
    pub position: usize,
    /// The first position that it attends to.
    pub window_start: usize,
    pub scale: f32,
}

impl Decode<'_> {
    /// Appends the token to `cache`, which is `[2 * KV heads, tokens, head_dim]`, and returns its
    /// attention as `[1, heads * head_dim]`.
    pub fn attend(&self, cache: &mut Tensor) -> Tensor {
        let (cache_heads, tokens, head_dim) = cache.size3().unwrap_or_default();
        let kv_heads = cache_heads as usize / 2;
        let head_dim = head_dim as usize;
        let head_len = tokens as usize * head_dim;
        let cache = values_mut(cache);
        let new_kv = row(self.kv, self.row).chunks(head_dim);
        for (head, new) in cache.chunks_mut(head_len).zip(new_kv) {
            head[self.position * head_dim..][..head_dim].copy_from_slice(new);
        }

        let window = self.window_start * head_dim..(self.position + 1) * head_dim;
        let cached = |head: usize| &cache[head * head_len..][window.clone()];
        let queries = row(self.queries, self.row);
        let group_len = queries.len() / kv_heads;
        let work = 2 * queries.len() * window.len() / head_dim;
        let scale = self.scale;
        let mut attended = empty(&[1, queries.len() as i64]);
        parallel_chunks(values_mut(&mut attended), group_len, work, |head, out| {
            let group = &queries[head * group_len..][..group_len];
            let kv = [cached(head), cached(kv_heads + head)];
            attend_group(group, kv, head_dim, scale, out);
        });
        FastPath::CpuAttention.output(attended)
    }
}

/// Attends with the queries that share one KV head. Each key and value is read once for them all.
#[multiversion(targets("x86_64+avx512f+avx2+fma", "x86_64+avx2+fma"))]
fn attend_group(queries: &[f32], kv: [&[f32]; 2], head_dim: usize, scale: f32, out: &mut [f32]) {
    let [keys, values] = kv;
    let tokens = keys.len() / head_dim;
    let heads = queries.len() / head_dim;
    let query = |head: usize| &queries[head * head_dim..][..head_dim];
    // A row for each query, first of scores and then of probabilities.
    let mut weights = vec![0.0; heads * tokens];
    for (token, key) in keys.chunks_exact(head_dim).enumerate() {
        for head in 0..heads {
            weights[head * tokens + token] = dot(query(head), key) * scale;
        }
    }
    for scores in weights.chunks_exact_mut(tokens) {
        softmax(scores);
    }
    out.fill(0.0);
    for (token, value) in values.chunks_exact(head_dim).enumerate() {
        for head in 0..heads {
            let weight = weights[head * tokens + token];
            for (sum, value) in out[head * head_dim..][..head_dim].iter_mut().zip(value) {
                *sum = value.mul_add(weight, *sum);
            }
        }
    }
}

#[inline(always)]
fn softmax(scores: &mut [f32]) {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    for score in scores.iter_mut() {
        *score = exp(*score - largest);
    }
    let total: f64 = scores.iter().copied().map(f64::from).sum();
    let share = total.recip() as f32;
    for score in scores {
        *score *= share;
    }
}
