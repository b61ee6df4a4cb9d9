//! How many blocks a device has room for, and how its memory is divided.

use zwerm_core::cluster::count;
use zwerm_proto::serving::{Fit, ServeJob};
use zwerm_proto::units::show_size;
use zwerm_proto::worker::Description;
use zwerm_proto::{Failure, FailureKind};

use super::MAX_SESSIONS;

/// The share of free memory that a server may use. The rest is for activations and for loading.
const SHARE: f64 = 0.8;
/// A span leaves room for the cache of this many tokens, or of one whole context if that is less.
const MIN_CACHED_TOKENS: usize = 4_096;
/// By default a cache holds no more tokens than this, or one whole context if that is more. The
/// rest of the device stays free for other models.
const MAX_CACHED_TOKENS: usize = 131_072;

/// `free` is what this server could have of its device.
pub fn fit(
    job: &ServeJob,
    device: &str,
    described: &Description,
    free: u64,
) -> Result<Fit, Failure> {
    let Description {
        shape,
        block_bytes,
        token_bytes,
        ..
    } = described.clone();
    let memory = job
        .memory
        .map_or((free as f64 * SHARE) as u64, |given| given.min(free));
    let least_cache = token_bytes * MIN_CACHED_TOKENS.min(shape.context) as u64;
    let (fixed, each) = match job.cache {
        Some(cache) => (cache, block_bytes),
        None => (0, block_bytes.saturating_add(least_cache)),
    };
    let room = (memory.saturating_sub(fixed) / each.max(1)).min(shape.blocks as u64) as usize;
    let (blocks, length) = (shape.blocks, job.span.map(|span| span.len()).or(job.blocks));
    if job.span.is_some_and(|span| span.end > blocks) || length > Some(blocks) {
        return Err(
            FailureKind::Usage.because(format!("the model has only {}", count(blocks, "block")))
        );
    }
    let length = length.unwrap_or(room.max(1));
    if length > room {
        let (needed, has) = (
            show_size(fixed.saturating_add(each.saturating_mul(length as u64))),
            show_size(memory),
        );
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
