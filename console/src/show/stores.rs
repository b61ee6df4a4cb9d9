//! Key-value stores, their endpoints, their waiting clients and their keys as text.

use zwerm_core::cluster::{Duration, count};
use zwerm_core::diagnosis::{StoreEndpoint, StoreInfo};
use zwerm_core::store::{Contents, KeyStatus, Spec, WaitGroup, Waiter};

use super::values::{or_dash, size};

pub const STORE_COLUMNS: [&str; 6] = ["STORE", "HOME", "KEYS", "SIZE", "CLIENTS", "STATE"];

/// A store's cells under `STORE_COLUMNS`.
pub fn store_row(store: &StoreInfo) -> [String; 6] {
    let spec = &store.record.spec;
    let contents = store.contents();
    [
        spec.name.to_string(),
        spec.home.to_string(),
        or_dash(contents.map(|contents| contents.keys + contents.queues)),
        or_dash(contents.map(|contents| size(contents.bytes))),
        or_dash(contents.map(|contents| contents.clients)),
        store_state(store),
    ]
}

fn store_state(store: &StoreInfo) -> String {
    let trouble = store.trouble();
    let (None, Some(contents)) = (&trouble, store.contents()) else {
        return format!("unavailable: {}", trouble.unwrap_or_default());
    };
    if let Some(longest) = contents.wait_groups.iter().map(WaitGroup::longest).max() {
        let waited = longest + store.age;
        format!("{} waiting, for up to {waited}", contents.waiting)
    } else if contents.leftovers > 0 {
        format!("{} of an earlier job", count(contents.leftovers, "key"))
    } else if contents.clients > 0 {
        "in use".to_owned()
    } else {
        "ready".to_owned()
    }
}

/// A store's limits, in one line.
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

/// Such as `3 keys in 900 B, and 2 clients`. The contents are unknown while the home node is down.
pub fn store_contents(contents: Option<&Contents>) -> String {
    match contents {
        None => "what it holds".to_owned(),
        Some(contents) => format!(
            "{} in {}, and {}",
            count(contents.keys + contents.queues, "key"),
            size(contents.bytes),
            count(contents.clients, "client")
        ),
    }
}

/// What is lost if a store is `reset` or `close`d, in words that follow "This will".
pub fn store_loss(verb: &str, store: &StoreInfo) -> String {
    let name = &store.record.spec.name;
    let contents = store_contents(store.contents());
    format!("{verb} store {name}, with {contents}")
}

/// The cells of a row: the node, its number of clients, and its address or what is wrong.
pub fn store_endpoint(endpoint: &StoreEndpoint) -> [String; 3] {
    let has_lost_home = endpoint
        .status
        .is_some_and(|status| status.apart_for.is_some());
    let address = match endpoint.address {
        Some(address) if has_lost_home => format!("{address}, with no home"),
        Some(address) => address.to_string(),
        None => endpoint.trouble().unwrap_or_default().to_owned(),
    };
    [
        endpoint.node.name.to_string(),
        or_dash(endpoint.status.map(|status| status.clients)),
        address,
    ]
}

/// The cells of a row: the node, the time waited, and the process. The report is `age` old.
pub fn store_waiter(waiter: &Waiter, age: Duration) -> [String; 3] {
    let remark = if waiter.reachable {
        ""
    } else {
        " (out of reach)"
    };
    [
        waiter.node.to_string(),
        (waiter.seconds + age).to_string(),
        format!("{}{remark}", waiter.process),
    ]
}

/// The cells of a row: the value's size, a note, and the key.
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
