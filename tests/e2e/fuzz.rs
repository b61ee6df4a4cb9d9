//! Every parser of ours on seeded damage to real inputs: it may refuse them, and must not panic.
//! `ZWERM_FUZZ` multiplies the number of tries.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt, SeedableRng};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use zwerm_core::diagnosis::diagnose;
use zwerm_core::sharing::{self, Format};
use zwerm_dataset::{Dataset, Options};
use zwerm_net::{Authority, Credential, Invitation};
use zwerm_proto::frame::Encoding::{Cbor, Json};
use zwerm_proto::store::{c10d, klv};
use zwerm_proto::{command, console};

use crate::golden::{Check, GOLDEN, Message, lines, with_its_type};
use crate::harness::{Sandbox, copy_files};

/// `attempt` says whether its input was accepted. Some must be and some must not, or the damage
/// never reached the parser's depths, or never did harm.
fn fuzz(tries: u64, mut attempt: impl FnMut(&mut StdRng) -> bool) {
    let tries = tries * std::env::var("ZWERM_FUZZ").map_or(1, |times| times.parse().unwrap());
    let is_accepted = |seed: &u64| {
        let mut rng = StdRng::seed_from_u64(*seed);
        catch_unwind(AssertUnwindSafe(|| attempt(&mut rng)))
            .unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let accepted = (0..tries).filter(is_accepted).count() as u64;
    assert!(0 < accepted && accepted < tries, "{accepted} of {tries}");
}

fn damage(rng: &mut impl Rng, whole: &[u8]) -> Vec<u8> {
    const EDGES: [&[u8]; 6] = [
        &[0],
        &[0x7f],
        &[0xff; 4],
        &[0xff; 8],
        &[0, 0, 0, 0x80],
        b"4294967296",
    ];
    let mut bytes = whole.to_vec();
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..=bytes.len());
        let span = at..(at + rng.random_range(1..9)).min(bytes.len());
        match rng.random_range(0..8) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(span)),
            2 => drop(bytes.splice(at..at, bytes[span].repeat(rng.random_range(1..300)))),
            3 | 4 => {
                let edge = EDGES.choose(rng).unwrap().iter();
                bytes[at..].iter_mut().zip(edge).for_each(|(b, e)| *b = *e)
            }
            _ => bytes
                .get_mut(at)
                .into_iter()
                .for_each(|b| *b = rng.random()),
        }
    }
    bytes
}

/// Changes about one leaf or list in `rarity`, and mostly keeps its type.
fn distort(rng: &mut impl Rng, value: &mut Value, rarity: u32) {
    let is_hit = rng.random_ratio(1, rarity);
    let extremes = match value {
        Value::Object(fields) => return fields.values_mut().for_each(|v| distort(rng, v, rarity)),
        Value::Array(items) if !is_hit => {
            return items.iter_mut().for_each(|v| distort(rng, v, rarity));
        }
        Value::Array(items) => json!([[], items.iter().chain(&*items).collect::<Vec<_>>()]),
        Value::Number(number) if number.is_f64() => json!([0.0, -1.0, 1e-300, 1e18, 1e300]),
        Value::Number(_) => json!([0, 1, u32::MAX, i64::MAX, u64::MAX]),
        Value::String(_) => json!(["n0", "n9", "down", "数\u{1b}[2J"]),
        Value::Bool(_) | Value::Null => json!([true, false, null]),
    };
    if is_hit {
        *value = extremes.as_array().unwrap().choose(rng).unwrap().clone();
    }
}

fn decode<T: DeserializeOwned>(rng: &mut impl Rng, sample: &Value) -> Option<T> {
    let mut message = sample["json"].clone();
    distort(rng, &mut message, 20);
    let encoding = *[Cbor, Json].choose(rng).unwrap();
    let bytes = encoding.encode(&message);
    encoding
        .decode(&if rng.random() {
            damage(rng, &bytes)
        } else {
            bytes
        })
        .ok()
}

struct IsRead<'a>(&'a mut StdRng);

impl Check for IsRead<'_> {
    type Verdict = bool;

    fn check<T: Message>(self, sample: &Value) -> bool {
        decode::<T>(self.0, sample).is_some()
    }
}

#[test]
fn messages_of_peers_consoles_and_trainers() {
    let samples = lines("messages.jsonl");
    fuzz(40_000, |rng| {
        let sample = samples.choose(rng).unwrap();
        match sample["of"].as_str().unwrap() {
            "command" => decode::<command::Command>(rng, sample)
                .map(|c| c.action.to_string())
                .is_some(),
            "console update" => match decode(rng, sample) {
                Some(console::Update::ClusterState { cluster_state, .. }) => {
                    diagnose(&cluster_state).is_empty()
                }
                other => other.is_some(),
            },
            _ => with_its_type(sample, IsRead(rng)),
        }
    });
}

#[test]
fn requests_of_pytorch() {
    let field = [&2u64.to_le_bytes()[..], b"/k"].concat();
    fuzz(20_000, |rng| {
        let count = 2u64.to_le_bytes().repeat(rng.random_range(0..2));
        let whole = [vec![rng.random_range(0..0x14)], count, field.repeat(4)].concat();
        matches!(c10d::parse(&damage(rng, &whole)), Ok(Some(_)))
    });
}

#[test]
fn requests_of_cupy() {
    fuzz(20_000, |rng| {
        let length = rng.random_range(0..24u32).to_le_bytes();
        let body = [&1u64.to_be_bytes()[..], b"kb", b"value"].concat();
        let whole = [&rng.random_range(0..5u32).to_le_bytes()[..], &length, &body].concat();
        let mut frame = damage(rng, &whole);
        frame.resize(klv::FRAME, 0);
        klv::parse(&frame.try_into().unwrap()).is_ok()
    });
}

#[test]
fn graph_files() {
    let files = [
        (Format::Edges, "4\n# a ring\n0 1\r\n1,2\n2\t3\n3 0\n"),
        (Format::Adjacency, "3\n1 2\n0 2\n0 1\n"),
    ];
    fuzz(20_000, |rng| {
        let (format, text) = *files.choose(rng).unwrap();
        let bytes = damage(rng, text.as_bytes());
        sharing::parse(&String::from_utf8_lossy(&bytes), format, "fuzz").is_ok()
    });
}

#[test]
fn tokens_and_keys() {
    let stored = |name| fs::read_to_string(Path::new(GOLDEN).join("stored-1").join(name)).unwrap();
    let all = stored("token") + &stored("context.toml");
    let secrets = all
        .split(['"', '\n'])
        .filter(|word| word.starts_with("zwerm"));
    let secrets: Vec<_> = secrets.collect();
    assert_eq!(secrets.len(), 3);
    fuzz(3_000, |rng| {
        let whole = secrets.choose(rng).unwrap().as_bytes();
        let text = String::from_utf8_lossy(&damage(rng, whole)).into_owned();
        Invitation::from_token(&text).is_ok()
            | Credential::from_text(&text).is_ok()
            | Authority::from_text(&text).is_ok()
    });
}

#[test]
fn indexes_blocks_and_pickles() {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("cases/cpm");
    let options = Options {
        rank: 0,
        world_size: 1,
        seed: Some(1),
        epoch: 0,
        repeat: false,
    };
    for case in ["values-pickle", "values-json", "pickle"] {
        let (whole, copy) = (cases.join(case), tempfile::tempdir().unwrap());
        copy_files(&whole, copy.path());
        fuzz(1_000, |rng| {
            let (name, bytes) = ["meta.bin", "data"]
                .map(|n| (n, fs::read(whole.join(n)).unwrap()))
                .choose(rng)
                .unwrap()
                .clone();
            fs::write(copy.path().join(name), damage(rng, &bytes)).unwrap();
            let is_read = Dataset::open(copy.path(), options).is_ok_and(|mut dataset| {
                let payloads: Result<Vec<_>, _> = dataset.by_ref().collect();
                let decode = |payload: &Vec<u8>| _ = dataset.to_json(&damage(rng, payload));
                payloads.map(|all| all.iter().for_each(decode)).is_ok()
            });
            fs::write(copy.path().join(name), bytes).unwrap();
            is_read
        });
    }
}

#[test]
fn recordings_in_every_view() {
    let (sandbox, whole) = (Sandbox::new(), lines("recording-1.jsonl"));
    let views = "overview steps nodes log training graph serving jobs stores heat".split(' ');
    let mut commands: Vec<_> = views
        .map(|view| format!("snapshot {view} --from"))
        .collect();
    commands.push("replay".to_owned());
    fuzz(150, |rng| {
        let mut entries = whole.clone();
        entries[1..].iter_mut().for_each(|entry| {
            let fields = entry.as_object_mut().unwrap().iter_mut();
            fields
                .filter(|(key, _)| *key != "at")
                .for_each(|(_, value)| distort(rng, value, 400))
        });
        let text = entries
            .iter()
            .fold(String::new(), |text, entry| format!("{text}{entry}\n"));
        let bytes = match rng.random_ratio(1, 5) {
            true => damage(rng, text.as_bytes()),
            false => text.into_bytes(),
        };
        fs::write(sandbox.path("damaged"), bytes).unwrap();
        let ran = sandbox.zwerm(&format!("{} damaged", commands.choose(rng).unwrap()));
        assert!((0..=2).contains(&ran.status), "{}", ran.err);
        ran.status == 0
    });
}
