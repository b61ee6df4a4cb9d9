//! Stores in words, the same in the shell and in the UI.

use zwerm_core::cluster::{Duration, count};
use zwerm_core::diagnosis::{StoreEndpoint, StoreInfo};
use zwerm_core::store::{Contents, Gathering, KeyStatus, Spec, Waiter};
use zwerm_proto::store::StoreDeed;

use super::{or_dash, size};

pub const STORE_COLUMNS: [&str; 6] = ["STORE", "HOME", "KEYS", "SIZE", "CLIENTS", "STATE"];

pub fn store_row(store: &StoreInfo) -> [String; 6] {
    let (spec, contents) = (&store.record.spec, store.contents());
    let state = match (store.trouble(), contents) {
        (None, Some(contents)) => match contents.gatherings.iter().map(Gathering::longest).max() {
            Some(longest) => format!(
                "{} waiting, for up to {}",
                contents.waiting,
                longest + store.age
            ),
            None if contents.leftovers > 0 => {
                format!("{} of an earlier job", count(contents.leftovers, "key"))
            }
            None if contents.clients > 0 => "in use".to_owned(),
            None => "ready".to_owned(),
        },
        (trouble, _) => format!("unavailable: {}", trouble.unwrap_or_default()),
    };
    [
        spec.name.to_string(),
        spec.home.to_string(),
        or_dash(contents.map(|c| c.keys + c.queues)),
        or_dash(contents.map(|c| size(c.bytes))),
        or_dash(contents.map(|c| c.clients)),
        state,
    ]
}

pub fn store_settings(spec: &Spec) -> String {
    let world = spec
        .world_size
        .map_or(String::new(), |size| format!("world size {size}; "));
    format!(
        "{world}at most {}, and {} a node; patience {}",
        size(spec.memory),
        count(spec.connections, "connection"),
        spec.patience
    )
}

pub fn store_contents(contents: Option<&Contents>) -> String {
    contents.map_or("what it holds".to_owned(), |c| {
        format!(
            "{} in {}, and {}",
            count(c.keys + c.queues, "key"),
            size(c.bytes),
            count(c.clients, "client")
        )
    })
}

/// What a reset or a close would destroy.
pub fn store_deed(deed: &StoreDeed, store: &StoreInfo) -> String {
    format!("{deed}, with {}", store_contents(store.contents()))
}

pub fn store_endpoint(endpoint: &StoreEndpoint) -> [String; 3] {
    let place = match (
        endpoint.address,
        endpoint.status.and_then(|status| status.apart_for),
    ) {
        (Some(address), None) => address.to_string(),
        (Some(address), Some(_)) => format!("{address}, with no home"),
        (None, _) => endpoint.trouble().unwrap_or_default().to_owned(),
    };
    [
        endpoint.node.name.to_string(),
        or_dash(endpoint.status.map(|status| status.clients)),
        place,
    ]
}

pub fn store_waiter(waiter: &Waiter, age: Duration) -> [String; 3] {
    let doubt = if waiter.reachable {
        ""
    } else {
        " (out of reach)"
    };
    [
        waiter.node.to_string(),
        (waiter.seconds + age).to_string(),
        format!("{}{doubt}", waiter.process),
    ]
}

pub fn store_key(key: &KeyStatus) -> [String; 3] {
    let notes = [
        key.length.map(|length| format!("queue of {length}")),
        key.is_leftover.then(|| "left".to_owned()),
    ];
    [
        size(key.bytes as u64),
        notes.into_iter().flatten().collect::<Vec<_>>().join(", "),
        key.key.clone(),
    ]
}
