//! A store's state as JSON and as text, for the subcommands of `zwerm store`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, NodeName, count};
use zwerm_core::diagnosis::StoreInfo;
use zwerm_core::store::Contents;

use crate::{output, show};

/// The most rows of each list that are printed as text.
const MAX_ROWS: usize = 50;

/// For each node that listens for the store's clients: its address.
pub fn endpoint_addresses<'a>(store: &StoreInfo<'a>) -> BTreeMap<&'a NodeName, SocketAddr> {
    store
        .endpoints
        .iter()
        .filter_map(|endpoint| Some((&endpoint.node.name, endpoint.address?)))
        .collect()
}

/// The fields that every JSON document about a store has.
pub fn summary(store: &StoreInfo, contents: Option<&Contents>) -> Value {
    let spec = &store.record.spec;
    json!({
        "name": spec.name,
        "home": spec.home,
        "available": store.trouble().is_none(),
        "trouble": store.trouble(),
        "endpoints": endpoint_addresses(store),
        "world_size": spec.world_size,
        "keys": contents.map(|contents| contents.keys),
        "queues": contents.map(|contents| contents.queues),
        "bytes": contents.map(|contents| contents.bytes),
        "clients": contents.map(|contents| contents.clients),
        "waiters": contents.map(|contents| contents.waiting),
        "leftovers": contents.map(|contents| contents.leftovers),
    })
}

/// The summary, with who waits for what, and the keys. `contents` were reported `age` ago.
pub fn details(store: &StoreInfo, contents: Option<&Contents>, age: Duration) -> Value {
    let mut waiting = Vec::new();
    let mut awaited = Vec::new();
    for group in contents.iter().flat_map(|contents| &contents.wait_groups) {
        for waiter in &group.waiters {
            let mut row = json!(waiter);
            row["for"] = json!(group.awaited);
            row["key"] = json!(group.key);
            row["seconds"] = json!(waiter.seconds + age);
            waiting.push(row);
        }
        awaited.push(json!({
            "for": group.awaited,
            "key": group.key,
            "size": group.size,
            "arrived": group.arrived,
            "missing": group.missing,
            "absent": group.absent,
        }));
    }
    let mut document = summary(store, contents);
    document["waiting"] = waiting.into();
    document["awaited"] = awaited.into();
    document["listed"] = json!(contents.map_or(&[][..], |contents| &contents.listed));
    document["leftover_used"] =
        json!(contents.and_then(|contents| contents.leftover_used.as_ref()));
    document["settings"] = json!(store.record.spec);
    document
}

pub fn print_endpoints(store: &StoreInfo) {
    let rows = store.endpoints.iter().map(show::store_endpoint);
    output::table(["NODE", "CLIENTS", "ENDPOINT"], rows);
}

/// As [`details`], as text.
pub fn print_details(store: &StoreInfo, contents: Option<&Contents>, age: Duration) {
    let spec = &store.record.spec;
    output::line(format!(
        "store {}, at home on {}, opened by {}",
        spec.name, spec.home, store.record.by
    ));
    output::line(show::store_settings(spec));
    match store.trouble() {
        Some(trouble) => output::line(format!("unavailable: {trouble}")),
        None => output::line(show::store_contents(contents)),
    }
    output::line("");
    print_endpoints(store);
    let Some(contents) = contents else { return };
    for group in contents.wait_groups.iter().take(MAX_ROWS) {
        output::line("");
        output::line(format!(
            "{} at {group}, waiting for {}",
            group.tally(),
            group.latecomers()
        ));
        let waiters = group.waiters.iter().take(MAX_ROWS);
        let rows = waiters.map(|waiter| show::store_waiter(waiter, age));
        output::table(["NODE", "WAITED", "PROCESS"], rows);
        print_remainder(group.arrived, group.waiters.len(), "waiter");
    }
    if !contents.listed.is_empty() {
        output::line("");
        let rows = contents.listed.iter().take(MAX_ROWS).map(show::store_key);
        output::table(["SIZE", "NOTE", "KEY"], rows);
        let total = contents.keys + contents.queues;
        print_remainder(total, contents.listed.len(), "key");
    }
    if contents.leftovers > 0 {
        output::line("");
        output::line(format!(
            "Earlier jobs left {}, which no later PyTorch job sees. `zwerm store reset {}` deletes \
             all keys.",
            count(contents.leftovers, "key"),
            spec.name
        ));
    }
}

/// Prints "and N more" after a table that shows only some of `total` things. The agent listed
/// `listed` of them.
fn print_remainder(total: usize, listed: usize, noun: &str) {
    let shown = listed.min(MAX_ROWS);
    if total > shown {
        output::line(format!("and {} more", count(total - shown, noun)));
    }
}
