//! The worker's devices. Having a test here also makes `cargo test` build the program, which the
//! end-to-end tests start.

use std::process::{Command, Output};

use zwerm_core::training::Devices;

fn worker(line: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zwerm-torch"));
    command.env("CUDA_VISIBLE_DEVICES", "");
    command.args(line.split(' ')).output().unwrap()
}

#[test]
fn with_no_gpu_to_be_seen_it_offers_the_cpu() {
    let devices: Devices = serde_json::from_slice(&worker("devices").stdout).unwrap();
    assert_eq!(devices.usable, ["cpu"]);
}

#[test]
fn a_gpu_that_is_not_there_is_an_error_and_not_the_cpu() {
    let ran = worker("train --agent nowhere --run r --device cuda:0");
    assert_eq!(ran.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&ran.stderr).contains("cannot use cuda:0"));
}
