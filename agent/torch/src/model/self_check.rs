//! Checks the fast paths before a worker serves.
//!
//! Each one runs on random inputs of the model's own sizes, and is compared with the plain
//! implementation in f32 on the CPU. A path that differs or fails is turned off.

use anyhow::{Result, anyhow, ensure};
use tch::{Device, Kind, Tensor};
use zwerm_core::serving::Precision;

use super::attention::{Attention, KvCache, Segment};
use super::cpu_layers::{self, elementwise};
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
const OUT_FEATURES: i64 = 200;
const ROW_COUNTS: [i64; 4] = [1, 5, 19, 70];
/// The tokens in a first prefill chunk, a second one, and a decode step.
const CHUNKS: [i64; 3] = [150, 37, 1];
const SLIDING_WINDOW: i64 = 48;

/// The kind of worker. A head runs no attention, so it does not check that.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Server,
    Head,
}

#[derive(Clone, Copy, PartialEq)]
enum OpKind {
    Linear,
    Attention,
    Elementwise,
}

/// Returns an engine with only the fast paths that pass, and a message for each one that does not.
/// Fails if that engine still differs from the reference. Messages follow the worker's name.
pub fn checked_engine(
    device: &devices::Device,
    precision: Precision,
    config: &Config,
    role: Role,
) -> Result<(Engine, Vec<String>)> {
    let role_uses = |op_kind| role == Role::Server || op_kind != OpKind::Attention;
    let mut engine = Engine::new(device, precision, config)?;
    let mut fallbacks = Vec::new();
    for path in FastPath::ALL {
        let op_kind = OpKind::of(path);
        if !engine.uses(path) || !role_uses(op_kind) {
            continue;
        }
        // Turn off the other fast paths for this kind of op, so that this one alone is tested.
        let mut tested = engine;
        for other in FastPath::ALL {
            if other != path && OpKind::of(other) == op_kind {
                tested = tested.without(other);
            }
        }
        if let Err(error) = op_kind.check(tested, config) {
            fallbacks.push(format!("its fast path {path} is off, since {error}"));
            engine = engine.without(path);
        }
    }
    for op_kind in [OpKind::Linear, OpKind::Attention, OpKind::Elementwise] {
        if role_uses(op_kind) {
            let explain = |error| anyhow!("its device fails the self-check: {error}");
            op_kind.check(engine, config).map_err(explain)?;
        }
    }
    Ok((engine, fallbacks))
}

impl OpKind {
    fn of(path: FastPath) -> Self {
        match path {
            FastPath::Avx512 | FastPath::Avx2 | FastPath::Int8Kernel => Self::Linear,
            FastPath::CpuAttention | FastPath::FlashAttention | FastPath::FusedAttention => {
                Self::Attention
            }
            FastPath::CpuElementwise | FastPath::FusedNorm => Self::Elementwise,
        }
    }

    /// Fails if this kind of op's results with `engine` differ from the reference engine's.
    fn check(self, engine: Engine, config: &Config) -> Result<()> {
        let run = |engine| {
            tch::manual_seed(0);
            let results = match self {
                Self::Linear => run_linear(engine, config)?,
                Self::Attention => run_attention(engine, config),
                Self::Elementwise => run_elementwise(engine, config),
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
        let integers = Tensor::randint_low(-127, 128, [OUT_FEATURES, inputs], floats);
        // With 127 as each row's maximum, the row's int8 scale is that power of two.
        _ = integers.select(1, 0).fill_(127);
        let matrix = integers * Tensor::randint_low(-12, -8, [OUT_FEATURES, 1], floats).exp2();
        let linear = Linear::new(engine, &matrix.to_kind(config.weights_dtype), None)?;
        results.extend(ROW_COUNTS.map(|rows| linear.forward(&random(engine, &[rows, inputs]))));
    }
    Ok(results)
}

fn run_attention(engine: Engine, config: &Config) -> Vec<Tensor> {
    let has_window = config.sliding_windows.iter().any(Option::is_some);
    let mut results = Vec::new();
    for window in [None]
        .into_iter()
        .chain(has_window.then_some(Some(SLIDING_WINDOW)))
    {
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

/// Runs a norm, and then RoPE, the gated activation and a residual sum.
fn run_elementwise(engine: Engine, config: &Config) -> Vec<Tensor> {
    const ROWS: i64 = 5;
    let vector = || random(engine, &[config.hidden_size]);
    let rows = |width| random(engine, &[ROWS, width]);
    let weight = vector();
    let bias = (!config.is_llama_like()).then(vector);
    let normed =
        Norm::new(engine, weight, bias, config.norm_eps).forward(&rows(config.hidden_size));

    let positions = Positions::new(config, engine, 0..ROWS);
    let heads = random(engine, &[ROWS, 2, config.head_dim]);
    let gate_and_up = rows(2 * OUT_FEATURES);
    let [y, residual] = [OUT_FEATURES; 2].map(rows);
    // The reference engine always takes the second branch.
    if cpu_layers::accepts(engine, FastPath::CpuElementwise, &y) {
        let rotated = positions.apply_rope_in_place(heads, 2);
        let gated = elementwise::gated_silu(&gate_and_up);
        vec![normed, rotated, gated, elementwise::add(y, &residual)]
    } else {
        let halves = gate_and_up.chunk(2, 1);
        let gated = halves[0].silu() * &halves[1];
        vec![normed, positions.apply_rope(heads), gated, y + residual]
    }
}
