//! Runs the simulators over many seeds, or replays one.

use std::fmt::{Debug, Display};
use std::ops::{AddAssign, Range};
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use zwerm_core::averaging::{Quorum, commit};
use zwerm_tests::sim::{averaging, sharing, training};

/// Drives zwerm's averaging, training and sharing through simulated faults, and checks their
/// promises.
#[derive(Parser)]
struct Options {
    /// How many seeds to run, counting from 0.
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// Run this seed alone, and print every event.
    #[arg(long, value_name = "SEED")]
    replay: Option<u64>,
    /// Simulate only this service.
    #[arg(long)]
    only: Option<Service>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Service {
    Averaging,
    Training,
    Sharing,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let seeds = options
        .replay
        .map_or(0..options.seeds, |seed| seed..seed + 1);
    let trace = options.replay.is_some();
    let mut broken = 0;
    let is_wanted = |service| options.only.is_none_or(|only| only == service);
    if is_wanted(Service::Averaging) {
        broken += sweep("averaging", seeds.clone(), |seed| {
            averaging::run(seed, commit::rule, trace)
        });
    }
    if is_wanted(Service::Training) {
        broken += sweep("training", seeds.clone(), |seed| {
            training::run(seed, Quorum::Majority, trace)
        });
    }
    if is_wanted(Service::Sharing) {
        broken += sweep("sharing", seeds, |seed| sharing::run(seed, None, trace));
    }
    ExitCode::from(u8::from(broken > 0))
}

/// Runs each seed, and returns how many broke an invariant.
fn sweep<T: AddAssign + Default + Debug, E: Display>(
    service: &str,
    seeds: Range<u64>,
    run: impl Fn(u64) -> Result<T, E>,
) -> u64 {
    let mut total = T::default();
    let mut clean = 0;
    let mut broken = 0;
    for seed in seeds {
        match run(seed) {
            Ok(coverage) => {
                total += coverage;
                clean += 1;
            }
            Err(violation) => {
                println!("seed {seed} {violation}");
                println!("  replay it with: make sim SEED={seed} ONLY={service}");
                broken += 1;
            }
        }
    }
    println!("{total:?}\n{service}: {clean} seeds clean, {broken} broke a promise");
    broken
}
