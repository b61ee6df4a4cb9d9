//! A server's speed, from blocks of made-up weights: it is needed before any shard is chosen.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::model::{Block, Cache, Config, Engine, Positions, Segment, Tensors, pack};

/// Fewer weights than this would stay in the processor's cache, as a real span does not.
const ENOUGH_BYTES: u64 = 64 << 20;
const MAX_STEPS: usize = 64;
/// The quickest step within this time counts, so that another process's burst does not.
const DURATION: Duration = Duration::from_millis(300);

struct MadeUp(Kind);

impl Tensors for MadeUp {
    fn has(&mut self, _: &str) -> Result<bool> {
        Ok(true)
    }

    fn rows(&mut self, _: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor> {
        let shape = [&[rows.end - rows.start], &shape[1..]].concat();
        Ok(Tensor::f_full(shape, 1e-3, (self.0, Device::Cpu))?)
    }
}

/// Tokens a second through one block, one token at a time.
pub fn block_rate(config: &Config, engine: Engine, most: usize) -> Result<f64> {
    let count = (ENOUGH_BYTES.div_ceil(config.block_bytes(engine)) as usize).min(most);
    let load = |_| {
        Ok((
            Block::load(&mut MadeUp(config.stored), config, engine, 0)?,
            Cache::for_span(config, engine, 1, MAX_STEPS as i64).remove(0),
        ))
    };
    let mut blocks = (0..count).map(load).collect::<Result<Vec<_>>>()?;
    let (began, mut quickest) = (Instant::now(), Duration::MAX);
    for position in (0..MAX_STEPS as i64).take_while(|&done| done < 3 || began.elapsed() < DURATION)
    {
        let start = Instant::now();
        let positions = Positions::new(config, engine, position..position + 1);
        let mut x = Tensor::ones([1, config.hidden], (engine.kind(), engine.device));
        for (block, cache) in &mut blocks {
            let (rows, cache) = (1, Some(cache));
            x = block.forward(
                &x,
                &mut [Segment {
                    position,
                    rows,
                    cache,
                }],
                &positions,
            );
        }
        // A GPU has not finished until its result is read.
        pack(&x);
        quickest = quickest.min(start.elapsed());
    }
    Ok(count as f64 / quickest.as_secs_f64())
}
