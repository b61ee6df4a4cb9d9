//! `zwerm serve status`.

use serde_json::{Value, json};
use zwerm_core::cluster::ModelName;
use zwerm_core::diagnosis::{ClusterState, ServedModel};
use zwerm_core::serving::{Request, Server};

use crate::cli::Global;
use crate::{output, show};

pub fn print(global: &Global, cluster_state: &ClusterState, only: Option<&ModelName>) {
    let mut models = cluster_state.models();
    models.retain(|model| only.is_none_or(|only| model.name == only));
    if global.json {
        return output::document(
            json!({ "models": models.iter().map(document).collect::<Value>() }),
        );
    } else if models.is_empty() {
        output::note(only.map_or("No model is served.".to_owned(), |only| {
            format!("{only} is not served.")
        }));
    }
    for (index, model) in models.iter().enumerate() {
        (index > 0).then(|| output::line(""));
        output::line(format!("{}: {}", model.name, show::model_state(model)));
        for (node, endpoint) in &model.endpoints {
            let state = endpoint
                .trouble
                .as_ref()
                .map_or(String::new(), |cause| format!(" is closed: {cause}"));
            output::line(format!("http://{}/v1 on {node}{state}", endpoint.address));
        }
        let header = [
            "NODE", "DEVICE", "BLOCKS", "DTYPE", "TOKENS/S", "CACHE", "REQUESTS", "STATE",
        ];
        output::table(header, model.servers.iter().map(row));
        let running = model.requests.iter().filter(|r| r.ending.is_none());
        let request = |r: &&Request| {
            [
                r.id.to_string(),
                show::request_tokens(r),
                show::request_route(r),
            ]
        };
        if running.clone().next().is_some() {
            output::table(["REQUEST", "TOKENS", "ROUTE"], running.map(request));
        }
    }
}

fn row(server: &Server) -> [String; 8] {
    let known = server.shape.as_ref();
    [
        server.node().to_string(),
        server.device.clone(),
        show::or_dash(server.place()),
        server.dtype(),
        show::or_dash(known.map(|_| show::figure(server.throughput()))),
        show::or_dash(known.filter(|_| server.state.counts()).map(|_| {
            [server.cache_used, server.cache_total]
                .map(show::size)
                .join(" of ")
        })),
        server.requests.to_string(),
        server.describe(),
    ]
}

fn document(model: &ServedModel) -> Value {
    let server = |server: &Server| {
        json!({
            "node": server.node(),
            "device": server.device,
            "start": server.place().map(|span| span.start),
            "end": server.place().map(|span| span.end),
            "throughput": server.throughput(),
            "state": server.state,
            "id": server.id,
            "dtype": server.precision,
            "weights": server.weights,
            "gpu": server.gpu,
            "text": server.text,
            "progress": server.progress,
            "target": server.target,
            "former": server.former,
            "reason": server.reason,
            "room": server.room,
            "pinned": server.pinned,
            "speed": server.speed,
            "tokens_per_second": server.rate,
            "requests": server.requests,
            "cache_used": server.cache_used,
            "cache_total": server.cache_total,
            "pid": server.pid,
            "restarts": server.restarts,
        })
    };
    let endpoint = |(node, endpoint): &(_, &zwerm_core::serving::Endpoint)| {
        let url = format!("http://{}/v1", endpoint.address);
        json!({ "node": node, "url": url, "needs_key": endpoint.needs_key, "trouble": endpoint.trouble })
    };
    json!({
        "name": model.name,
        "complete": model.is_complete(),
        "servers": model.servers.iter().map(server).collect::<Value>(),
        "shape": model.shape(),
        "holes": model.holes(),
        "bottleneck": model.bottleneck().0,
        "tokens_per_second": model.rate,
        "requests": model.requests,
        "endpoints": model.endpoints.iter().map(endpoint).collect::<Value>(),
    })
}
