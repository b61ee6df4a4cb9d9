//! What `zwerm store` prints.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::net::{Ipv4Addr, SocketAddr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, NodeName, count};
use zwerm_core::diagnosis::{ClusterState, StoreInfo};
use zwerm_core::store::{Blob, Contents};

use crate::cli::Global;
use crate::{output, show};

/// The most rows of each list that people are shown.
const ROWS: usize = 50;

fn endpoints<'a>(store: &StoreInfo<'a>) -> BTreeMap<&'a NodeName, SocketAddr> {
    store
        .endpoints
        .iter()
        .filter_map(|endpoint| Some((&endpoint.node.name, endpoint.address?)))
        .collect()
}

fn summary(store: &StoreInfo, contents: Option<&Contents>) -> Value {
    let spec = &store.record.spec;
    json!({
        "name": spec.name,
        "home": spec.home,
        "available": store.trouble().is_none(),
        "trouble": store.trouble(),
        "endpoints": endpoints(store),
        "world_size": spec.world_size,
        "keys": contents.map(|c| c.keys),
        "queues": contents.map(|c| c.queues),
        "bytes": contents.map(|c| c.bytes),
        "clients": contents.map(|c| c.clients),
        "waiters": contents.map(|c| c.waiting),
        "leftovers": contents.map(|c| c.leftovers),
    })
}

fn print_endpoints(store: &StoreInfo) {
    output::table(
        ["NODE", "CLIENTS", "ENDPOINT"],
        store.endpoints.iter().map(show::store_endpoint),
    );
}

/// The variables and the flags for a client at that host and port.
fn launch(store: &StoreInfo, host: &str, port: &str) -> ([(&'static str, String); 5], String) {
    let variables = [
        ("MASTER_ADDR", host),
        ("MASTER_PORT", port),
        ("TORCHELASTIC_USE_AGENT_STORE", "True"),
        ("CUPYX_DISTRIBUTED_HOST", host),
        ("CUPYX_DISTRIBUTED_PORT", port),
    ];
    let (name, host) = (
        &store.record.spec.name,
        if host.contains(':') {
            format!("[{host}]")
        } else {
            host.to_owned()
        },
    );
    let flags = format!(
        "--rdzv-backend c10d --rdzv-endpoint {host}:{port} --rdzv-id {name} --rdzv-conf is_host=0"
    );
    (
        variables.map(|(name, value)| (name, value.to_owned())),
        flags,
    )
}

pub fn opened(global: &Global, store: &StoreInfo) {
    let (spec, endpoints) = (&store.record.spec, endpoints(store));
    if !spec.address.is_loopback() {
        output::note(format!(
            "warning: whoever can reach {} on these nodes may read and write store {}",
            spec.address, spec.name
        ));
    }
    let host = if spec.address.is_unspecified() {
        Ipv4Addr::LOCALHOST.into()
    } else {
        spec.address
    }
    .to_string();
    if global.json {
        let for_node = |(node, address): (&&NodeName, &SocketAddr)| {
            let (variables, torchrun) = launch(store, &host, &address.port().to_string());
            (
                node.to_string(),
                json!({ "variables": BTreeMap::from(variables), "torchrun": torchrun }),
            )
        };
        let mut document = summary(store, store.contents());
        document["launch"] = Value::Object(endpoints.iter().map(for_node).collect());
        return output::document(document);
    }
    output::line(format!(
        "store {} is open, at home on {}",
        spec.name, spec.home
    ));
    print_endpoints(store);
    let mut ports: Vec<_> = endpoints
        .values()
        .map(|address| address.port().to_string())
        .collect();
    ports.dedup();
    let (port, remark) = match ports.as_slice() {
        [only] => (only.as_str(), ""),
        _ => ("PORT", "\nPORT is that of the rank's own node."),
    };
    let (variables, flags) = launch(store, &host, port);
    let [address, port, agent, cupy_host, cupy_port] =
        variables.map(|(name, value)| format!("{name}={value}"));
    let cupy = match spec.world_size {
        Some(_) => format!("\nFor CuPy:\n  {cupy_host} {cupy_port}"),
        None => String::new(),
    };
    output::verbatim(&format!(
        "\nFor PyTorch, beside RANK and WORLD_SIZE:\n  {address} {port} {agent}\nFor torchrun:\n  {flags}{cupy}{remark}"
    ));
}

pub fn list(global: &Global, cluster_state: &ClusterState) {
    let stores = cluster_state.all_stores();
    if global.json {
        let stores: Vec<_> = stores
            .iter()
            .map(|store| summary(store, store.contents()))
            .collect();
        output::document(json!({ "stores": stores }));
    } else if stores.is_empty() {
        output::note("no store is open; `zwerm store open NAME --home NODE` opens one");
    } else {
        output::table(show::STORE_COLUMNS, stores.iter().map(show::store_row));
    }
}

/// The contents were true `age` ago.
pub fn show(global: &Global, store: &StoreInfo, contents: Option<&Contents>, age: Duration) {
    let (spec, contents) = (
        &store.record.spec,
        contents.filter(|_| store.trouble().is_none()),
    );
    let gatherings = contents.map_or(&[][..], |contents| &contents.gatherings);
    let waiters = gatherings.iter().flat_map(|gathering| {
        gathering
            .waiters
            .iter()
            .map(move |waiter| (gathering, waiter))
    });
    if global.json {
        let mut document = summary(store, contents);
        let waiting = waiters.map(|(gathering, waiter)| {
            let mut row = json!(waiter);
            (row["for"], row["key"], row["seconds"]) = (
                json!(gathering.awaited),
                json!(gathering.key),
                json!(waiter.seconds + age),
            );
            row
        });
        document["waiting"] = waiting.collect();
        document["awaited"] = gatherings
            .iter()
            .map(|g| json!({ "for": g.awaited, "key": g.key, "size": g.size, "arrived": g.arrived, "missing": g.missing, "absent": g.absent }))
            .collect();
        document["listed"] = json!(contents.map_or(&[][..], |contents| &contents.listed));
        document["leftover_used"] =
            json!(contents.and_then(|contents| contents.leftover_used.as_ref()));
        document["settings"] = json!(spec);
        return output::document(document);
    }
    output::line(format!(
        "store {}, at home on {}, opened by {}",
        spec.name, spec.home, store.record.by
    ));
    output::line(show::store_settings(spec));
    output::line(store.trouble().map_or_else(
        || show::store_contents(contents),
        |trouble| format!("unavailable: {trouble}"),
    ));
    output::line("");
    print_endpoints(store);
    let Some(contents) = contents else { return };
    for gathering in gatherings.iter().take(ROWS) {
        output::line("");
        output::line(format!(
            "{} at {gathering}, waiting for {}",
            gathering.tally(),
            gathering.latecomers()
        ));
        output::table(
            ["NODE", "WAITED", "PROCESS"],
            gathering
                .waiters
                .iter()
                .take(ROWS)
                .map(|waiter| show::store_waiter(waiter, age)),
        );
        more(gathering.arrived, gathering.waiters.len(), "waiter");
    }
    if !contents.listed.is_empty() {
        output::line("");
        output::table(
            ["SIZE", "NOTE", "KEY"],
            contents.listed.iter().take(ROWS).map(show::store_key),
        );
        more(
            contents.keys + contents.queues,
            contents.listed.len(),
            "key",
        );
    }
    if contents.leftovers > 0 {
        output::line("");
        output::line(format!(
            "Earlier jobs left {}, which no later PyTorch job sees. `zwerm store reset {}` deletes all keys.",
            count(contents.leftovers, "key"),
            spec.name
        ));
    }
}

fn more(total: usize, known: usize, noun: &str) {
    if total > known.min(ROWS) {
        output::line(format!("and {} more", count(total - known.min(ROWS), noun)));
    }
}

/// A terminal is shown the value. Anything else gets its very bytes.
pub fn value(global: &Global, key: &Blob, value: &[u8]) {
    let text = std::str::from_utf8(value).ok();
    match (global.json, std::io::stdout().is_terminal()) {
        (true, _) => output::document(
            json!({ "key": key.to_string(), "value": text, "base64": BASE64.encode(value) }),
        ),
        (_, true) => output::piece(&format!(
            "{}\n",
            text.map_or_else(|| value.escape_ascii().to_string(), str::to_owned)
        )),
        (_, false) => output::raw(value),
    }
}
