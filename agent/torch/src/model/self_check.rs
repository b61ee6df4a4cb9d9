//! Before a worker serves, each fast path runs once on made-up values of the model's own sizes, and
//! is compared with the plain path on the CPU. One that differs or fails is not used.

use anyhow::{Result, anyhow, ensure};
use tch::{Device, Kind, Tensor};
use zwerm_core::serving::Precision;

use super::attention::{Attention, Cache, Segment};
use super::fast_path::FastPath;
use super::linear::Linear;
use super::norm::Norm;
use super::{Config, Engine, Positions};
use crate::{devices, recovery};

/// Of the error's norm, as a share of the result's: about five times what rounding gives.
const NARROW_TOLERANCE: f64 = 2e-2;
const F32_TOLERANCE: f64 = 1e-4;
/// They fill no kernel's tiles evenly, and reach each of its variants.
const OUTPUTS: i64 = 200;
const ROW_COUNTS: [i64; 4] = [1, 5, 19, 70];
/// A prompt, its next chunk, and a decoding step.
const CHUNKS: [i64; 3] = [150, 37, 1];
const WINDOW: i64 = 48;

/// What a worker computes.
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

/// An engine that has passed, and why it does without each fast path that has not.
pub fn checked_engine(
    device: &devices::Device,
    precision: Precision,
    config: &Config,
    role: Role,
) -> Result<(Engine, Vec<String>)> {
    let is_computed = |layer| role == Role::Server || layer != Layer::Attention;
    let mut engine = Engine::new(device, precision, config)?;
    let mut fallbacks = Vec::new();
    for (place, path) in FastPath::ALL.into_iter().enumerate() {
        let layer = Layer::of(path);
        if !engine.uses(path) || !is_computed(layer) {
            continue;
        }
        let preferred = FastPath::ALL[..place].iter();
        let preferred = preferred.filter(|&&other| Layer::of(other) == layer);
        let tested = preferred.fold(engine, |engine, &other| engine.without(other));
        if let Err(error) = layer.check(tested, config) {
            fallbacks.push(format!("its fast path {path} is off, since {error}"));
            engine = engine.without(path);
        }
    }
    for layer in [Layer::Linear, Layer::Attention, Layer::Norm] {
        if is_computed(layer) {
            let wrong = |error| anyhow!("its device fails the self-check: {error}");
            layer.check(engine, config).map_err(wrong)?;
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

    fn check(self, engine: Engine, config: &Config) -> Result<()> {
        let run = |engine| {
            tch::manual_seed(0);
            let results = match self {
                Self::Linear => products(engine, config)?,
                Self::Attention => attentions(engine, config),
                Self::Norm => vec![norm(engine, config)],
            };
            let on_cpu = |y: Tensor| y.to_device(Device::Cpu).to_kind(Kind::Double);
            anyhow::Ok(results.into_iter().map(on_cpu).collect::<Vec<_>>())
        };
        let found = recovery::catch(|| run(engine)).map_err(|e| anyhow!("it fails: {e}"))??;
        let tolerance = match engine.kind() {
            Kind::Float => F32_TOLERANCE,
            _ => NARROW_TOLERANCE,
        };
        for (found, expected) in found.iter().zip(run(Engine::REFERENCE)?) {
            let error = ((found - &expected).norm() / expected.norm()).double_value(&[]);
            ensure!(
                error <= tolerance,
                "it differs from the plain path by {:.2}%",
                100.0 * error
            );
        }
        Ok(())
    }
}

/// Normal values that every floating-point type holds exactly.
fn random(engine: Engine, shape: &[i64]) -> Tensor {
    let values = Tensor::randn(shape, (Kind::Float, Device::Cpu));
    engine.adopt(&((values * 16).round() / 16))
}

fn products(engine: Engine, config: &Config) -> Result<Vec<Tensor>> {
    let floats = (Kind::Float, Device::Cpu);
    let mut results = Vec::new();
    for inputs in [config.hidden, config.wide] {
        // int8 holds these exactly too: each row is a power of two times whole numbers up to 127.
        let whole = Tensor::randint_low(-127, 128, [OUTPUTS, inputs], floats);
        _ = whole.select(1, 0).fill_(127);
        let matrix = whole * Tensor::randint_low(-12, -8, [OUTPUTS, 1], floats).exp2();
        let linear = Linear::new(engine, &matrix.to_kind(config.stored), None)?;
        results.extend(ROW_COUNTS.map(|rows| linear.forward(&random(engine, &[rows, inputs]))));
    }
    Ok(results)
}

fn attentions(engine: Engine, config: &Config) -> Vec<Tensor> {
    let has_window = config.windows.iter().any(Option::is_some);
    let mut results = Vec::new();
    for window in [None].into_iter().chain(has_window.then_some(Some(WINDOW))) {
        let attention = Attention {
            engine,
            shared_heads: config.shared_heads,
            scale: config.scales[0],
            window,
        };
        let mut cache = Cache::for_span(config, engine, 1, CHUNKS.iter().sum()).remove(0);
        let mut position = 0;
        for rows in CHUNKS {
            let heads = |count| random(engine, &[rows, count, config.head_size]);
            let (queries, pairs) = (heads(config.heads), heads(2 * config.shared_heads));
            let positions = Positions::new(config, engine, position..position + rows);
            let segment = Segment {
                position,
                rows,
                cache: Some(&mut cache),
            };
            results.push(attention.forward(&queries, &pairs, &mut [segment], &positions));
            position += rows;
        }
    }
    results
}

fn norm(engine: Engine, config: &Config) -> Tensor {
    let mut vector = || random(engine, &[config.hidden]);
    let (weight, bias) = (vector(), (!config.is_modern()).then(&mut vector));
    Norm::new(engine, weight, bias, config.epsilon).forward(&random(engine, &[5, config.hidden]))
}
