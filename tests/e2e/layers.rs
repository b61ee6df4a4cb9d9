//! Imports run one way: programs, then `net`, `local` and `dataset`, then `proto`, then `core`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::harness::Ran;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn layer(package: &str) -> u8 {
    match package {
        "zwerm-core" => 0,
        "zwerm-proto" => 1,
        "zwerm-net" | "zwerm-local" | "zwerm-dataset" => 2,
        "zwerm" | "zwermd" | "zwerm-torch" | "zwerm-tests" => 3,
        other => panic!("{other} has no layer yet: give it one here, and in docs/architecture.md"),
    }
}

#[test]
fn crates_depend_only_on_lower_layers() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args([
            "metadata",
            "--no-deps",
            "--offline",
            "--format-version",
            "1",
        ])
        .current_dir(ROOT);
    let metadata: Value = serde_json::from_str(&Ran::of(&mut cargo).ok()).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    assert!(packages.len() >= 7);
    for package in packages {
        let name = package["name"].as_str().unwrap();
        let dependencies = package["dependencies"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|d| d["kind"] != "dev");
        for used in dependencies.map(|dependency| dependency["name"].as_str().unwrap()) {
            let allowed = match used {
                _ if used.starts_with("zwerm") => layer(used) < layer(name),
                _ if name == "zwerm-core" => [
                    "bytesize",
                    "half",
                    "multiversion",
                    "serde",
                    "serde_bytes",
                    "thiserror",
                    "xxhash-rust",
                ]
                .contains(&used),
                "libp2p" | "rustls" | "tokio-rustls" => name == "zwerm-net",
                "tch" | "torch-sys" => name == "zwerm-torch",
                "ratatui" | "crossterm" => name == "zwerm",
                _ => true,
            };
            assert!(allowed, "{name} may not depend on {used}");
        }
    }
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn the_services_of_core_never_import_one_another_or_do_input_and_output() {
    let core = Path::new(ROOT).join("shared/core/src");
    let mut seen = BTreeSet::new();
    for path in sources(&core) {
        let first = path.strip_prefix(&core).unwrap().iter().next().unwrap();
        let module = first.to_str().unwrap().trim_end_matches(".rs").to_owned();
        let text = fs::read_to_string(&path).unwrap();
        for after in text.split("crate::").skip(1) {
            let used: String = after
                .chars()
                .take_while(|c| c.is_alphanumeric() || *c == '_')
                .collect();
            let allowed = match module.as_str() {
                _ if used == module => true,
                "diagnosis" => true,
                "cluster" => false,
                "tensor" => used == "cluster",
                "codec" => used == "cluster" || used == "tensor",
                _ => ["cluster", "tensor", "codec"].contains(&used.as_str()),
            };
            assert!(allowed, "{} imports {used}", path.display());
            seen.insert(used);
        }
        for banned in [
            "std::fs",
            "std::net",
            "std::io",
            "std::env",
            "std::process",
            "super::super",
        ] {
            assert!(!text.contains(banned), "{} uses {banned}", path.display());
        }
    }
    assert!(seen.contains("averaging") && seen.contains("tensor"));
}
