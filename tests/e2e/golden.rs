//! Reading the golden copies, and comparing with them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use zwerm_core::averaging::MemberList;
use zwerm_core::cluster::{Links, MemberLog, NodeSummary, ServerId};
use zwerm_core::{serving, sharing, store, training};
use zwerm_proto::serving::{FromHop, ToHop};
use zwerm_proto::store::{Replies, Requests, Welcome};
use zwerm_proto::training::Manifest;
use zwerm_proto::{command, console, data, handshake, local, peer};

pub const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/golden");

pub fn lines(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(Path::new(GOLDEN).join(name)).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Whether `now` has every field of `golden`, with leaves that are `alike`.
pub fn covers(now: &Value, golden: &Value, alike: fn(&Value, &Value) -> bool) -> bool {
    match (now, golden) {
        (Value::Object(now), Value::Object(golden)) => golden
            .iter()
            .all(|(key, golden)| now.get(key).is_some_and(|now| covers(now, golden, alike))),
        (Value::Array(now), Value::Array(golden)) => {
            now.len() >= golden.len()
                && now
                    .iter()
                    .zip(golden)
                    .all(|(now, golden)| covers(now, golden, alike))
        }
        _ => alike(now, golden),
    }
}

pub fn is_same_type(now: &Value, golden: &Value) -> bool {
    golden.is_null() || std::mem::discriminant(now) == std::mem::discriminant(golden)
}

pub trait Message: Serialize + DeserializeOwned + PartialEq + Debug {}
impl<T: Serialize + DeserializeOwned + PartialEq + Debug> Message for T {}

/// Something to do with a sample of `messages.jsonl`, whatever its type.
pub trait Check {
    type Verdict;
    fn check<T: Message>(self, sample: &Value) -> Self::Verdict;
}

pub fn with_its_type<C: Check>(sample: &Value, how: C) -> C::Verdict {
    match sample["of"].as_str().unwrap() {
        "hello" => how.check::<handshake::Hello>(sample),
        "verdict" => how.check::<handshake::Verdict>(sample),
        "call" => how.check::<peer::Call>(sample),
        "reply" => how.check::<peer::Reply>(sample),
        "purpose" => how.check::<peer::Purpose>(sample),
        "service" => how.check::<peer::ServiceMessage>(sample),
        "record" => how.check::<peer::RecordBody>(sample),
        "roster" => how.check::<peer::RosterEntry>(sample),
        "summary" => how.check::<NodeSummary>(sample),
        "drain" => how.check::<peer::DrainEntry>(sample),
        "logbook" => how.check::<MemberLog>(sample),
        "links" => how.check::<Links>(sample),
        "members" => how.check::<MemberList>(sample),
        "offer" => how.check::<peer::Offer>(sample),
        "training" => how.check::<training::Status>(sample),
        "checkpoints" => how.check::<training::Checkpoints>(sample),
        "manifest" => how.check::<Manifest>(sample),
        "curves" => how.check::<Vec<training::Curve>>(sample),
        "graph" => how.check::<peer::GraphEntry>(sample),
        "sharing members" => how.check::<Vec<sharing::RunInfo>>(sample),
        "sharing" => how.check::<sharing::Status>(sample),
        "sketches" => how.check::<Vec<sharing::Sketches>>(sample),
        "serving" => how.check::<serving::Status>(sample),
        "fingerprints" => how.check::<BTreeMap<ServerId, serving::WeightsInfo>>(sample),
        "jobs" => how.check::<Vec<zwerm_core::jobs::JobStatus>>(sample),
        "tasks" => how.check::<Vec<zwerm_core::tasks::TaskStatus>>(sample),
        "trainers" => how.check::<Vec<zwerm_core::inspection::Trainer>>(sample),
        "share offer" => how.check::<data::Offer>(sample),
        "share tally" => how.check::<data::Tally>(sample),
        "store record" => how.check::<store::StoreRecord>(sample),
        "stores" => how.check::<store::Status>(sample),
        "store input" => how.check::<store::Input>(sample),
        "store welcome" => how.check::<Welcome>(sample),
        "store requests" => how.check::<Requests>(sample),
        "store replies" => how.check::<Replies>(sample),
        "to hop" => how.check::<ToHop>(sample),
        "from hop" => how.check::<FromHop>(sample),
        "command" => how.check::<command::Command>(sample),
        "console request" => how.check::<console::Request>(sample),
        "console update" => how.check::<console::Update>(sample),
        "local request" => how.check::<local::Request>(sample),
        "local reply" => how.check::<local::Reply>(sample),
        other => panic!("no type is known as {other}"),
    }
}
