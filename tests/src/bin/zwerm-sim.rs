//! Runs the simulator over many seeds, or replays one.

use std::process::ExitCode;

use clap::Parser;
use zwerm_core::averaging::commit;
use zwerm_tests::sim::{self, Tally};

/// Drives zwerm's averaging through simulated faults, and checks its promises.
#[derive(Parser)]
struct Options {
    /// How many seeds to run, counting from 0.
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// Run this seed alone, and print every event.
    #[arg(long, value_name = "SEED")]
    replay: Option<u64>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let seeds = options
        .replay
        .map_or(0..options.seeds, |seed| seed..seed + 1);
    let (mut total, mut clean, mut broken) = (Tally::default(), 0, 0);
    for seed in seeds {
        match sim::run(seed, commit::rule, options.replay.is_some()) {
            Ok(tally) => {
                total += tally;
                clean += 1;
            }
            Err(violation) => {
                println!("seed {seed} {violation}\n  replay it with: make sim SEED={seed}");
                broken += 1;
            }
        }
    }
    println!("{total:?}\n{clean} seeds clean, {broken} broke a promise");
    ExitCode::from(u8::from(broken > 0))
}
