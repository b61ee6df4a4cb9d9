//! `zwerm serve status`: the served models, their servers and their requests.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use zwerm_core::cluster::ModelName;
use zwerm_core::diagnosis::{ClusterState, ServedModel};
use zwerm_core::serving::Server;

use crate::commands::parsing::parse_model;
use crate::options::GlobalOptions;
use crate::{output, show};

/// Show the models, their servers and their requests
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm serve status --json")]
pub struct Status {
    /// Only this one
    #[arg(value_parser = parse_model)]
    model: Option<ModelName>,
}

impl Status {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = global.session().await?;
        print(global, &session.cluster_state, self.model.as_ref());
        Ok(())
    }
}

/// Prints all models, or `only` one.
pub fn print(global: &GlobalOptions, cluster_state: &ClusterState, only: Option<&ModelName>) {
    let mut models = cluster_state.models();
    models.retain(|model| only.is_none_or(|only| model.name == only));
    if global.json {
        let models: Value = models.iter().map(document).collect();
        return output::print_json(json!({ "models": models }));
    }
    if models.is_empty() {
        return match only {
            Some(name) => output::note(format!("{name} is not served.")),
            None => output::note("No model is served."),
        };
    }
    for (index, model) in models.iter().enumerate() {
        if index > 0 {
            output::line("");
        }
        print_model(model);
    }
}

fn print_model(model: &ServedModel) {
    output::line(format!("{}: {}", model.name, show::model_state(model)));
    for (node, endpoint) in &model.endpoints {
        let state = match &endpoint.trouble {
            Some(cause) => format!(" is closed: {cause}"),
            None => String::new(),
        };
        output::line(format!("http://{}/v1 on {node}{state}", endpoint.address));
    }
    let header = [
        "NODE", "DEVICE", "BLOCKS", "DTYPE", "TOKENS/S", "CACHE", "REQUESTS", "STATE",
    ];
    output::table(header, model.servers.iter().map(server_row));
    let running: Vec<_> = model
        .requests
        .iter()
        .filter(|request| request.ending.is_none())
        .map(|request| {
            [
                request.id.to_string(),
                show::request_tokens(request),
                show::request_route(request),
            ]
        })
        .collect();
    if !running.is_empty() {
        output::table(["REQUEST", "TOKENS", "ROUTE"], running);
    }
}

fn server_row(server: &Server) -> [String; 8] {
    let has_read_model = server.shape.is_some();
    let has_cache = has_read_model && server.state.serves_now_or_soon();
    [
        server.node().to_string(),
        server.device.clone(),
        show::or_dash(server.place()),
        server.dtype(),
        show::or_dash(has_read_model.then(|| show::figure(server.throughput()))),
        show::or_dash(has_cache.then(|| show::cache_use(server))),
        server.requests.to_string(),
        server.describe(),
    ]
}

fn document(model: &ServedModel) -> Value {
    let endpoints = model.endpoints.iter().map(|(node, endpoint)| {
        json!({
            "node": node,
            "url": format!("http://{}/v1", endpoint.address),
            "needs_key": endpoint.needs_key,
            "trouble": endpoint.trouble,
        })
    });
    let (bottleneck, _) = model.bottleneck();
    json!({
        "name": model.name,
        "complete": model.is_complete(),
        "servers": model.servers.iter().map(server_document).collect::<Value>(),
        "shape": model.shape(),
        "holes": model.holes(),
        "bottleneck": bottleneck,
        "tokens_per_second": model.rate,
        "requests": model.requests,
        "endpoints": endpoints.collect::<Value>(),
    })
}

fn server_document(server: &Server) -> Value {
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
}
