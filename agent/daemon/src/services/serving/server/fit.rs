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

/// The share of free memory that a server may use. The rest is for activations and for loading.
const MAX_MEMORY_SHARE: f64 = 0.8;
/// However much `--memory` asks for, this much of a GPU stays free for activations and kernels.
const GPU_SPARE: u64 = 1_000_000_000;
/// A span leaves room for the cache of this many tokens, or of one whole context if that is less.
const MIN_CACHED_TOKENS: usize = 4_096;
/// By default a cache holds no more tokens than this, or one whole context if that is more. The
/// rest of the device stays free for other models.
const MAX_CACHED_TOKENS: usize = 131_072;

/// The least memory that a span needs, with its cache.
struct Costs {
    fixed: u64,
    each_block: u64,
}

impl Costs {
    fn new(job: &ServeJob, shape: &Shape, block_bytes: u64, token_bytes: u64) -> Self {
        let least_cache = token_bytes * MIN_CACHED_TOKENS.min(shape.context) as u64;
        let (fixed, each_block) = match job.cache {
            Some(cache) => (cache, block_bytes),
            None => (0, block_bytes.saturating_add(least_cache)),
        };
        Self { fixed, each_block }
    }

    fn of(&self, blocks: usize) -> u64 {
        (self.fixed).saturating_add(self.each_block.saturating_mul(blocks as u64))
    }

    fn blocks_in(&self, memory: u64) -> usize {
        (memory.saturating_sub(self.fixed) / self.each_block.max(1)) as usize
    }
}

/// Decides how many blocks a server holds, and how large its KV cache is. `free` is the memory that
/// it could have of its device.
pub fn fit(
    job: &ServeJob,
    device: &str,
    description: &Description,
    free: u64,
) -> Result<Fit, Failure> {
    let Description {
        shape,
        block_bytes,
        token_bytes,
        ..
    } = description.clone();
    let default = (free as f64 * MAX_MEMORY_SHARE) as u64;
    let most = match is_cpu(device) {
        true => free,
        false => default.max(free.saturating_sub(GPU_SPARE)),
    };
    let memory = job.memory.map_or(default, |given| given.min(most));
    let costs = Costs::new(job, &shape, block_bytes, token_bytes);
    let room = costs.blocks_in(memory).min(shape.blocks);
    let blocks = shape.blocks;
    let length = job.span.map(|span| span.len()).or(job.blocks);
    if job.span.is_some_and(|span| span.end > blocks) || length > Some(blocks) {
        return Err(
            FailureKind::Usage.because(format!("the model has only {}", count(blocks, "block")))
        );
    }
    let length = length.unwrap_or(room.max(1));
    if length > room {
        let needed = show_size(costs.of(length));
        let has = show_size(memory);
        let text = format!(
            "it does not fit: {} and the cache need {needed}, and {device} has {has} to give",
            count(length, "block")
        );
        return Err(FailureKind::Failed
            .because(text)
            .hint("try fewer --blocks, --dtype int8, a smaller --cache or more --memory"));
    }
    let tokens = MAX_CACHED_TOKENS.clamp(shape.context, MAX_SESSIONS * shape.context);
    let wanted = match (job.cache, job.memory) {
        (Some(cache), _) => cache,
        (None, Some(_)) => u64::MAX,
        (None, None) => token_bytes.saturating_mul((tokens * length) as u64),
    };
    Ok(Fit {
        device: device.to_owned(),
        shape,
        memory,
        cache: wanted.min(memory - block_bytes * length as u64),
        block_bytes,
        token_bytes,
        room,
        length,
    })
}

/// Shrinks a fit to that much memory.
pub fn confine(fit: &mut Fit, job: &ServeJob, memory: u64) {
    let costs = Costs::new(job, &fit.shape, fit.block_bytes, fit.token_bytes);
    fit.memory = memory.min(fit.memory);
    fit.room = costs.blocks_in(fit.memory).clamp(fit.length, fit.room);
}
