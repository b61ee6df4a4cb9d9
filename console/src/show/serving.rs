//! Served models, their servers and their requests as text.

use zwerm_core::cluster::{count, list};
use zwerm_core::diagnosis::ServedModel;
use zwerm_core::serving::{Hop, Request, Server};

use super::values::{figure, size};

/// Whether every block has a server, and where the bottleneck or the hole is.
pub fn model_state(model: &ServedModel) -> String {
    let Some(shape) = model.shape() else {
        return match model.servers.is_empty() {
            true => "it has no server".to_owned(),
            false => "no server has read it yet".to_owned(),
        };
    };
    let blocks = count(shape.blocks, "block");
    let (throughput, weakest) = model.bottleneck();
    let weakest = list(weakest);
    if throughput <= 0.0 {
        format!("{blocks}, incomplete; no server has {weakest}")
    } else if model.failing.is_empty() {
        let throughput = figure(throughput);
        format!("{blocks}, complete; the bottleneck is {throughput} tokens/s at {weakest}")
    } else {
        let nodes = list(model.failing.iter().map(|(node, _)| node));
        format!("{blocks}, complete; but its requests fail on {nodes}")
    }
}

/// How much of a server's KV cache is in use: `268 MB of 2.1 GB`.
pub fn cache_use(server: &Server) -> String {
    format!(
        "{} of {}",
        size(server.cache_used),
        size(server.cache_total)
    )
}

/// The prompt's tokens, and those generated so far: `40+112`.
pub fn request_tokens(request: &Request) -> String {
    format!("{}+{}", request.prompt_tokens, request.tokens)
}

/// A request's state in one line: how it ended or what it waits for, its hops, and its failovers.
pub fn request_route(request: &Request) -> String {
    let mut parts = Vec::new();
    if let Some(ending) = &request.ending {
        parts.push(ending.clone());
    } else if let Some(wait) = &request.wait {
        parts.push(format!("waits {} for {wait}", request.waited));
    }
    if !request.route.is_empty() {
        parts.push(Vec::from_iter(request.route.iter().map(hop)).join(" > "));
    }
    if request.failovers > 0 {
        parts.push(count(request.failovers as usize, "failover"));
    }
    parts.join("; ")
}

fn hop(hop: &Hop) -> String {
    match hop.seconds {
        Some(took) => format!("{} {:.1}ms", hop.label, 1e3 * took.as_secs_f64()),
        None => hop.label.clone(),
    }
}
