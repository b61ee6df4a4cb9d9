//! Works out how many blocks a device has room for, and how its memory is divided between weights
//! and KV cache.

use zwerm_core::cluster::count;
use zwerm_core::serving::Shape;
use zwerm_proto::serving::{Fit, ServeJob};
use zwerm_proto::units::show_size;
use zwerm_proto::worker::Description;
use zwerm_proto::{Failure, FailureKind};

use super::MAX_SESSIONS;
use super::devices::is_cpu;

/// The share of free memory that a server uses without `--memory`. The rest is for activations and
/// for loading.
const DEFAULT_MEMORY_SHARE: f64 = 0.8;
/// `--memory` may ask for more than the default, but only while this much of a GPU stays free for
/// activations and kernels.
const GPU_SPARE_BYTES: u64 = 1_000_000_000;
/// A span leaves room for the cache of this many tokens, or of one whole context if that is less.
const MIN_CACHED_TOKENS: usize = 4_096;
/// By default a cache holds this many tokens, but at least one whole context, and at most one for
/// each session. The rest of the device stays free for other models.
const DEFAULT_CACHED_TOKENS: usize = 131_072;

/// The least memory that a span needs for its weights and its KV cache.
struct SpanCost {
    fixed_bytes: u64,
    bytes_per_block: u64,
}

impl SpanCost {
    /// `token_bytes` is the size of one token's KV cache in one block.
    fn new(job: &ServeJob, shape: &Shape, block_bytes: u64, token_bytes: u64) -> Self {
        let min_cache_per_block = token_bytes * MIN_CACHED_TOKENS.min(shape.context) as u64;
        Self {
            fixed_bytes: job.cache.unwrap_or(0),
            bytes_per_block: match job.cache {
                Some(_) => block_bytes,
                None => block_bytes.saturating_add(min_cache_per_block),
            },
        }
    }

    fn bytes_for(&self, blocks: usize) -> u64 {
        (self.fixed_bytes).saturating_add(self.bytes_per_block.saturating_mul(blocks as u64))
    }

    fn max_blocks_in(&self, bytes: u64) -> usize {
        (bytes.saturating_sub(self.fixed_bytes) / self.bytes_per_block.max(1)) as usize
    }
}

/// Decides how many blocks a server holds, and how large its KV cache is. `free_bytes` is the
/// device memory that is available to this server.
pub fn fit(
    job: &ServeJob,
    device: &str,
    description: &Description,
    free_bytes: u64,
) -> Result<Fit, Failure> {
    let Description {
        shape,
        block_bytes,
        token_bytes,
        ..
    } = description.clone();
    let asked_blocks = job.span.map(|span| span.len()).or(job.blocks);
    if job.span.is_some_and(|span| span.end > shape.blocks) || asked_blocks > Some(shape.blocks) {
        let text = format!("the model has only {}", count(shape.blocks, "block"));
        return Err(FailureKind::Usage.because(text));
    }

    let budget = memory_budget(job, device, free_bytes);
    let cost = SpanCost::new(job, &shape, block_bytes, token_bytes);
    let max_blocks = cost.max_blocks_in(budget).min(shape.blocks);
    let held_blocks = asked_blocks.unwrap_or(max_blocks.max(1));
    if held_blocks > max_blocks {
        let text = format!(
            "it does not fit: {} and the cache need {}, and {device} has {} to give",
            count(held_blocks, "block"),
            show_size(cost.bytes_for(held_blocks)),
            show_size(budget),
        );
        return Err(FailureKind::Failed
            .because(text)
            .hint("try fewer --blocks, --dtype int8, a smaller --cache or more --memory"));
    }

    let left_for_cache = budget - block_bytes * held_blocks as u64;
    let wanted_cache = match (job.cache, job.memory) {
        (Some(cache), _) => cache,
        (None, Some(_)) => left_for_cache,
        (None, None) => {
            let tokens = DEFAULT_CACHED_TOKENS.clamp(shape.context, MAX_SESSIONS * shape.context);
            token_bytes.saturating_mul((tokens * held_blocks) as u64)
        }
    };
    Ok(Fit {
        device: device.to_owned(),
        shape,
        memory: budget,
        cache: wanted_cache.min(left_for_cache),
        block_bytes,
        token_bytes,
        room: max_blocks,
        length: held_blocks,
    })
}

/// Returns the bytes that a server may use for weights and KV cache together.
fn memory_budget(job: &ServeJob, device: &str, free_bytes: u64) -> u64 {
    let default_budget = (free_bytes as f64 * DEFAULT_MEMORY_SHARE) as u64;
    let max_budget = match is_cpu(device) {
        true => free_bytes,
        false => default_budget.max(free_bytes.saturating_sub(GPU_SPARE_BYTES)),
    };
    job.memory
        .map_or(default_budget, |asked| asked.min(max_budget))
}

/// Lowers a running server's budget to `bytes`, and with it the most blocks that it may grow to.
/// The server keeps the blocks that it holds, and its cache gets only what they leave.
pub fn lower_budget(fit: &mut Fit, job: &ServeJob, bytes: u64) {
    let cost = SpanCost::new(job, &fit.shape, fit.block_bytes, fit.token_bytes);
    fit.memory = bytes.min(fit.memory);
    fit.room = cost.max_blocks_in(fit.memory).clamp(fit.length, fit.room);
}
