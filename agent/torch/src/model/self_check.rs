//! Checks the fast paths before a worker serves.
//!
//! Each one runs on random inputs of the model's own sizes, and is compared with the plain
//! implementation in f32 on the CPU. A path that differs or fails is turned off.

use anyhow::{Result, anyhow, ensure};
use tch::{Device, Kind, Tensor};
use zwerm_core::serving::Precision;

use super::attention::{Attention, KvCache, Segment};
use super::fast_path::FastPath;
use super::linear::Linear;
use super::norm::Norm;
use super::{Config, Engine, Positions};
use crate::{devices, recovery};

/// The largest relative error in the L2 norm for 16-bit activations. It is about five times what
/// rounding gives.
const HALF_TOLERANCE: f64 = 2e-2;
const F32_TOLERANCE: f64 = 1e-4;
/// These sizes fill no kernel's tiles evenly, and reach every variant of each kernel.
const OUTPUTS: i64 = 200;
const ROW_COUNTS: [i64; 4] = [1, 5, 19, 70];
/// The tokens in a first prefill chunk, a second one, and a decode step.
const CHUNKS: [i64; 3] = [150, 37, 1];
const WINDOW: i64 = 48;

/// The kind of worker. A head runs no attention, so it does not check that.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Server,
    Head,
}

#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Linear,
    Attention,
    Norm,
}

/// Returns an engine with only the fast paths that pass, and a message for each one that does not.
pub fn checked_engine(
    device: &devices::Device,
    precision: Precision,
    config: &Config,
    role: Role,
) -> Result<(Engine, Vec<String>)> {
    let is_computed = |layer| role == Role::Server || layer != Layer::Attention;
    let mut engine = Engine::new(device, precision, config)?;
    let mut fallbacks = Vec::new();
    for (index, path) in FastPath::ALL.into_iter().enumerate() {
        let layer = Layer::of(path);
        if !engine.uses(path) || !is_computed(layer) {
            continue;
        }
        // Turn off the paths that would be preferred, so that this one runs.
        let mut tested = engine;
        for &other in &FastPath::ALL[..index] {
            if Layer::of(other) == layer {
                tested = tested.without(other);
            }
        }
        if let Err(error) = layer.check(tested, config) {
            fallbacks.push(format!("its fast path {path} is off, since {error}"));
            engine = engine.without(path);
        }
    }
    for layer in [Layer::Linear, Layer::Attention, Layer::Norm] {
        if is_computed(layer) {
            let explain = |error| anyhow!("its device fails the self-check: {error}");
            layer.check(engine, config).map_err(explain)?;
        }
    }
    Ok((engine, fallbacks))
}

impl Layer {
    fn of(path: FastPath) -> Self {
        match path {
            FastPath::Avx512 | FastPath::Avx2 | FastPath::Int8Kernel => Self::Linear,
            FastPath::FlashAttention | FastPath::FusedAttention => Self::Attention,
            FastPath::FusedNorm => Self::Norm,
        }
    }

    /// Fails if this layer's results with `engine` differ from the reference engine's.
    fn check(self, engine: Engine, config: &Config) -> Result<()> {
        let run = |engine| {
            tch::manual_seed(0);
            let results = match self {
                Self::Linear => run_linear(engine, config)?,
                Self::Attention => run_attention(engine, config),
                Self::Norm => vec![run_norm(engine, config)],
            };
            let on_cpu = |y: Tensor| y.to_device(Device::Cpu).to_kind(Kind::Double);
            anyhow::Ok(results.into_iter().map(on_cpu).collect::<Vec<_>>())
        };
        let actual = recovery::catch(|| run(engine)).map_err(|e| anyhow!("it fails: {e}"))??;
        let tolerance = match engine.activation_dtype() {
            Kind::Float => F32_TOLERANCE,
            _ => HALF_TOLERANCE,
        };
        for (actual, expected) in actual.iter().zip(run(Engine::REFERENCE)?) {
            let error = ((actual - &expected).norm() / expected.norm()).double_value(&[]);
            ensure!(
                error <= tolerance,
                "it differs from the plain path by {:.2}%",
                100.0 * error
            );
        }
        Ok(())
    }
}

/// Returns normally distributed values, rounded so that every floating-point dtype holds them
/// exactly.
fn random(engine: Engine, shape: &[i64]) -> Tensor {
    let values = Tensor::randn(shape, (Kind::Float, Device::Cpu));
    engine.convert(&((values * 16).round() / 16))
}

fn run_linear(engine: Engine, config: &Config) -> Result<Vec<Tensor>> {
    let floats = (Kind::Float, Device::Cpu);
    let mut results = Vec::new();
    for inputs in [config.hidden_size, config.intermediate_size] {
        // int8 holds these exactly too: each row is a power of two times whole numbers up to 127.
        let integers = Tensor::randint_low(-127, 128, [OUTPUTS, inputs], floats);
        _ = integers.select(1, 0).fill_(127);
        let matrix = integers * Tensor::randint_low(-12, -8, [OUTPUTS, 1], floats).exp2();
        let linear = Linear::new(engine, &matrix.to_kind(config.weights_dtype), None)?;
        results.extend(ROW_COUNTS.map(|rows| linear.forward(&random(engine, &[rows, inputs]))));
    }
    Ok(results)
}

fn run_attention(engine: Engine, config: &Config) -> Vec<Tensor> {
    let has_window = config.sliding_windows.iter().any(Option::is_some);
    let mut results = Vec::new();
    for window in [None].into_iter().chain(has_window.then_some(Some(WINDOW))) {
        let attention = Attention {
            engine,
            num_key_value_heads: config.num_key_value_heads,
            scale: config.attention_scales[0],
            window,
        };
        let mut cache = KvCache::allocate(config, engine, 1, CHUNKS.iter().sum()).remove(0);
        let mut position = 0;
        for rows in CHUNKS {
            let heads = |count| random(engine, &[rows, count, config.head_dim]);
            let queries = heads(config.num_attention_heads);
            let kv = heads(2 * config.num_key_value_heads);
            let positions = Positions::new(config, engine, position..position + rows);
            let segment = Segment {
                position,
                rows,
                cache: Some(&mut cache),
            };
            results.push(attention.forward(&queries, &kv, &mut [segment], &positions));
            position += rows;
        }
    }
    results
}

fn run_norm(engine: Engine, config: &Config) -> Tensor {
    let vector = || random(engine, &[config.hidden_size]);
    let weight = vector();
    let bias = (!config.is_llama_like()).then(vector);
    Norm::new(engine, weight, bias, config.norm_eps)
        .forward(&random(engine, &[5, config.hidden_size]))
}
