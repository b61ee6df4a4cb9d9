//! The help text, by snapshot. This test also makes cargo build the program for the others.

use std::process::Command;

#[test]
fn help() {
    let mut program = Command::new(env!("CARGO_BIN_EXE_zwerm"));
    let output = program.arg("--help").env_clear().output().unwrap();
    assert!(output.status.success());
    insta::assert_snapshot!(String::from_utf8(output.stdout).unwrap());
}
