//! Measures a server's decode speed. It uses dummy weights, since the speed is needed before any
//! shard is chosen and fetched.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::model::{
    Block, Config, Engine, KvCache, Positions, Segment, WeightSource, serialize_rows,
};

/// Enough blocks are used to reach this size. Fewer weights would stay in the CPU's cache, which a
/// real span does not.
const MIN_WEIGHT_BYTES: u64 = 64 << 20;
const MIN_STEPS: i64 = 3;
const MAX_STEPS: usize = 64;
/// How long to measure. Only the quickest step counts, so that a burst of other work does not.
const DURATION: Duration = Duration::from_millis(300);

struct DummyWeights(Kind);

impl WeightSource for DummyWeights {
    fn has(&mut self, _: &str) -> Result<bool> {
        Ok(true)
    }

    fn rows(&mut self, _: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor> {
        let shape = [&[rows.end - rows.start], &shape[1..]].concat();
        Ok(Tensor::f_full(shape, 1e-3, (self.0, Device::Cpu))?)
    }
}

/// Returns the tokens a second that one block decodes at batch size 1.
pub fn block_rate(config: &Config, engine: Engine, max_blocks: usize) -> Result<f64> {
    let count = (MIN_WEIGHT_BYTES.div_ceil(engine.block_bytes(config)) as usize).min(max_blocks);
    let load = |_| {
        Ok((
            Block::load(&mut DummyWeights(config.weights_dtype), config, engine, 0)?,
            KvCache::allocate(config, engine, 1, MAX_STEPS as i64).remove(0),
        ))
    };
    let mut blocks = (0..count).map(load).collect::<Result<Vec<_>>>()?;
    let began = Instant::now();
    let mut quickest = Duration::MAX;
    for position in 0..MAX_STEPS as i64 {
        if position >= MIN_STEPS && began.elapsed() >= DURATION {
            break;
        }
        let start = Instant::now();
        let positions = Positions::new(config, engine, position..position + 1);
        let mut x = Tensor::ones(
            [1, config.hidden_size],
            (engine.activation_dtype(), engine.device),
        );
        for (block, cache) in &mut blocks {
            let segment = Segment {
                position,
                rows: 1,
                cache: Some(cache),
            };
            x = block.forward(&x, &mut [segment], &positions);
        }
        // A GPU has not finished until its result is read.
        serialize_rows(&x);
        quickest = quickest.min(start.elapsed());
    }
    Ok(count as f64 / quickest.as_secs_f64())
}
