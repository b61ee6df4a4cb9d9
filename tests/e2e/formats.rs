//! Every format against its golden copy. A golden copy is added to and never changed: what it
//! holds must go on being read, and being written.

use std::path::Path;

use serde_json::{Value, json};
use zwerm_core::averaging::Schema;
use zwerm_core::codec::{Contribution, DenseCodec};
use zwerm_core::sharing;
use zwerm_core::sharing::mixing::{Form, Mixer, Scratch};
use zwerm_core::tensor::{Dtype, Layout};
use zwerm_proto::frame::Encoding::{Cbor, Json};

use crate::golden::{Check, GOLDEN, Message, covers, is_same_type, lines, with_its_type};
use crate::harness::{Sandbox, copy_files, free_address, until};

struct AsItWas;

impl Check for AsItWas {
    type Verdict = ();

    /// A sample is a message as JSON and, if peers send it, as CBOR in hexadecimal.
    fn check<T: Message>(self, sample: &Value) {
        let message: T = Json
            .decode(&Json.encode(&sample["json"]))
            .unwrap_or_else(|error| panic!("{error}: {sample}"));
        let written = serde_json::to_value(&message).unwrap();
        assert!(
            covers(&written, &sample["json"], Value::eq),
            "{written} lacks some of {sample}"
        );
        assert_eq!(Cbor.decode::<T>(&Cbor.encode(&message)).unwrap(), message);
        if let Some(hex) = sample["cbor"].as_str() {
            let bytes: Vec<_> = (0..hex.len())
                .step_by(2)
                .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
                .collect();
            assert_eq!(Cbor.decode::<T>(&bytes).unwrap(), message);
            // Whatever is done to a message, reading it gives an error at worst.
            for at in 0..bytes.len() {
                assert!(Cbor.decode::<T>(&bytes[..at]).is_err());
                let mut damaged = bytes.clone();
                damaged[at] ^= 0x1b;
                Cbor.decode::<T>(&damaged).ok();
            }
        }
    }
}

#[test]
fn messages_are_read_and_written_as_they_were() {
    let samples = lines("messages.jsonl");
    assert!(samples.len() >= 50);
    for sample in &samples {
        with_its_type(sample, AsItWas);
    }
}

#[test]
fn a_layouts_fingerprint_is_as_it_was() {
    let layout: Layout =
        serde_json::from_str(r#"[{"name": "w", "dtype": "bf16", "shape": [2, 3]}]"#).unwrap();
    assert_eq!(
        serde_json::to_value(layout.fingerprint()).unwrap(),
        15_507_914_261_811_134_863u64
    );
    let schema = Schema {
        layout: layout.into(),
        codec: "int8".parse().unwrap(),
    };
    assert_eq!(
        serde_json::to_value(schema.fingerprint()).unwrap(),
        14_962_855_970_795_558_131u64
    );
}

#[test]
fn a_codecs_frames_are_as_they_were() {
    let frames: [(&str, &[u8]); 3] = [
        ("fp16", &[1, 8, 240, 119, 240, 243, 0, 84]),
        ("bf16", &[1, 0, 254, 66, 126, 194, 128, 62]),
        ("int8", &[1, 0, 0, 0, 128, 63, 127, 192, 0]),
    ];
    for (name, golden) in frames {
        let codec: DenseCodec = name.parse().unwrap();
        let (values, mut frame) = (Dtype::F32.bytes_of([127.0, -63.5, 0.25]), Vec::new());
        codec.encode(Dtype::F32, &values, &mut [0; 3], &mut frame);
        assert_eq!(
            frame,
            [&[golden.len() as u8, 0, 0, 0], golden].concat(),
            "{codec}"
        );
        codec.encode(Dtype::F32, &f32::MAX.to_le_bytes(), &mut [0], &mut frame);
        assert_eq!(frame, [6, 0, 0, 0, 0, 0, 255, 255, 127, 127], "{codec}");
    }
}

/// Agents of two versions must draw the same graphs, pick the same values and take the same sums.
#[test]
fn what_sharing_draws_and_sends_is_as_it_was() {
    let taken: Vec<_> = (0..9).collect();
    let graph = |kind: sharing::Kind| {
        let (degree, seed, size) = (3, 7, None);
        let topology = sharing::Topology::Generated {
            kind,
            degree,
            seed,
            size,
        };
        (
            kind.to_string(),
            json!(topology.graph(&taken, 5).edges().collect::<Vec<_>>()),
        )
    };
    let mut now: serde_json::Map<_, _> = sharing::Kind::ALL.into_iter().map(graph).collect();
    let values = (0..600).map(|at| f64::from(at % 300 * (at % 300)));
    let (layout, values) = (
        Layout::vector(Dtype::F32, 600).unwrap(),
        Dtype::F32.bytes_of(values),
    );
    for method in ["topk:0.005", "random:0.005", "choco:0.005"] {
        let (mixer, mut values) = (Mixer::new(&layout, method.parse().unwrap()), values.clone());
        now.insert("sketch".to_owned(), json!(mixer.sketch(&values).unwrap()));
        let packet = &mixer.pack(1, &mut values, &mut Dtype::F32.bytes_of([1.0; 600]));
        let side = Contribution {
            values: &values,
            round: 5,
            packet,
        };
        let frame = json!(mixer.encode(0, Form::Message, side, &mut Scratch::default()));
        now.insert(method.to_owned(), frame);
    }
    let now = Value::Object(now);
    assert!(covers(&now, &lines("sharing.json")[0], Value::eq), "{now}");
}

#[test]
fn json_documents_keep_their_fields() {
    let sandbox = Sandbox::with_cluster(3);
    let run = sandbox.waiting_run("r", 2);
    until("n0 has readings", || {
        !sandbox.json("nodes")["nodes"][0]["readings"].is_null()
    });
    for sample in lines("documents.jsonl") {
        let now = sandbox.json(sample["command"].as_str().unwrap());
        assert!(
            covers(&now, &sample["prints"], is_same_type),
            "{now} lacks some of {sample}"
        );
    }
    run.join().unwrap();
}

/// The keys in `golden/stored-1` guard nothing, and its addresses are closed loopback ports.
#[test]
fn what_was_stored_opens_whole() {
    let sandbox = Sandbox::new();
    let stored = Path::new(GOLDEN).join("stored-1");
    copy_files(&stored, &sandbox.path(""));
    copy_files(&stored.join("n0"), &sandbox.path("n0"));
    assert_eq!(sandbox.json("local down --dir .")["stopped"], 0);

    let address = free_address();
    let context = std::fs::read_to_string(sandbox.path("context.toml")).unwrap();
    let remembered = std::fs::read_to_string(sandbox.path("context.agents.json")).unwrap();
    assert!(!context.contains(&address));
    std::fs::write(
        sandbox.path("context.agents.json"),
        remembered.replace("127.0.0.1:1", &address),
    )
    .unwrap();
    let token = std::fs::read_to_string(sandbox.path("token")).unwrap();
    let _n0 = sandbox.agent("n0", &format!("--listen {address} --join {token}"));
    sandbox.await_states("", "n0 up, n1 down");
    let nodes = sandbox.json("nodes");
    assert_eq!(nodes["nodes"][0]["incarnation"], 2);
    assert!(
        nodes["nodes"][1]["reason"]
            .as_str()
            .unwrap()
            .contains("127.0.0.1:2"),
        "{nodes}"
    );
    assert!(sandbox.zwerm("events").ok().contains("n1 was admitted"));

    let token = sandbox
        .zwerm(&format!("cluster invite --role node --address {address}"))
        .ok();
    let _n2 = sandbox.join("n2", &token);
    sandbox.await_states("", "n0 up, n1 down, n2 up");
}
