//! The Prometheus endpoint: this node's own figures, and how the cluster looks from here.
//!
//! Each scrape builds the cluster state that a console would get, and `render` turns it into text.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};
use zwerm_core::cluster::{Gpu, NodeState, Readings, sanitize};
use zwerm_core::diagnosis::{ClusterState, NodeInfo, diagnose, is_healthy};

use super::Api;
use crate::node::http;

const FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
const MAX_CONNECTIONS: usize = 64;

impl Api {
    /// Serves `/metrics` on that port.
    pub async fn serve_metrics(
        self: Arc<Self>,
        port: std::net::TcpListener,
    ) -> std::io::Result<()> {
        // One page is made at a time, so that scrapers cannot take every thread.
        let api = Arc::new(Mutex::new(self));
        let is_loopback = port.local_addr()?.ip().is_loopback();
        let page = async move |headers: HeaderMap| {
            if is_loopback && let Err(cause) = http::check_not_from_web(&headers) {
                return Err((StatusCode::FORBIDDEN, cause));
            }
            let state = super::cluster_state::current(&*api.lock().await);
            Ok(([(CONTENT_TYPE, FORMAT)], render(&state)))
        };
        let routes = Router::new().route("/metrics", get(page));
        let slots = Semaphore::new(MAX_CONNECTIONS).into();
        http::serve(TcpListener::from_std(port)?, routes, slots).await;
        Ok(())
    }
}

type Labels<'a> = &'a [(&'a str, &'a str)];

/// The metrics of one scrape, by name. The text format is written here, because prometheus-client
/// does not escape label values, and users choose some of them.
#[derive(Default)]
struct Page {
    metrics: BTreeMap<&'static str, Metric>,
}

struct Metric {
    help: &'static str,
    /// The value for each set of labels.
    series: BTreeMap<String, f64>,
}

impl Page {
    /// Adds a value to the metric with that name and help text. Values with the same labels are
    /// summed. A value that is `None` or not finite is left out.
    fn add(
        &mut self,
        (name, help): (&'static str, &'static str),
        labels: Labels,
        value: impl Into<Option<f64>>,
    ) {
        let Some(value) = value.into().filter(|value| value.is_finite()) else {
            return;
        };
        let escaped = |text| sanitize(text).replace('\\', r"\\").replace('"', "\\\"");
        let labels = labels
            .iter()
            .map(|(key, text)| format!("{key}=\"{}\"", escaped(text)));
        let Metric { series, .. } = self.metrics.entry(name).or_insert(Metric {
            help,
            series: BTreeMap::new(),
        });
        *series
            .entry(labels.collect::<Vec<_>>().join(","))
            .or_default() += value;
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for (name, Metric { help, series }) in &self.metrics {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            writeln!(
                text,
                "# HELP zwerm_{name} {help}\n# TYPE zwerm_{name} {kind}"
            )
            .ok();
            for (labels, value) in series {
                match labels.is_empty() {
                    true => writeln!(text, "zwerm_{name} {value}").ok(),
                    false => writeln!(text, "zwerm_{name}{{{labels}}} {value}").ok(),
                };
            }
        }
        text
    }
}

fn flag(holds: bool) -> f64 {
    f64::from(u8::from(holds))
}

/// The page in Prometheus's text format.
fn render(state: &ClusterState) -> String {
    let mut page = Page::default();
    let findings = diagnose(state);
    let healthy = ("healthy", "1 unless a finding is grave.");
    page.add(healthy, &[], flag(is_healthy(&findings)));
    for finding in &findings {
        let kind = serde_json::json!(finding.kind);
        let labels = [
            ("kind", kind.as_str().unwrap_or_default()),
            ("severity", finding.severity.as_str()),
            ("node", finding.nodes.first().map_or("", |n| n.as_str())),
            ("run", finding.run.as_ref().map_or("", |run| run.as_str())),
        ];
        page.add(("findings", "Open findings."), &labels, 1.0);
    }
    for node in &state.nodes {
        let up = ("node_up", "1 if it answers.");
        let is_up = node.state == NodeState::Up;
        page.add(up, &[("node", node.name.as_str())], flag(is_up));
    }
    if let Some(this_node) = state.node(&state.via) {
        add_agent_metrics(&mut page, state, this_node);
        add_work_metrics(&mut page, this_node);
        if let Some(readings) = this_node.readings() {
            add_machine_metrics(&mut page, readings);
        }
    }
    page.text()
}

fn add_agent_metrics(page: &mut Page, state: &ClusterState, node: &NodeInfo) -> Option<()> {
    let summary = node.summary.as_ref()?;
    let labels = [
        ("cluster", state.cluster.as_str()),
        ("node", node.name.as_str()),
        ("version", &summary.version),
    ];
    page.add(("agent_info", "Always 1."), &labels, 1.0);
    let uptime = ("agent_uptime_seconds", "Since it started.");
    page.add(uptime, &[], node.uptime().as_secs_f64());
    page.add(
        ("drained", "1 if this node is."),
        &[],
        flag(summary.drained),
    );
    let traffic = summary.traffic.as_ref()?;
    let lanes = ("lane_bytes_total", "Moved to and from other nodes.");
    page.add(lanes, &[("direction", "sent")], traffic.sent as f64);
    page.add(lanes, &[("direction", "received")], traffic.received as f64);
    Some(())
}

fn add_work_metrics(page: &mut Page, node: &NodeInfo) {
    for member in &node.averaging.members {
        let run = &member.run;
        let name = &member.name;
        let who = [("run", run.as_str()), ("member", name.as_str())];
        page.add(("round", "The member's last."), &who, member.round as f64);
        let age = (member.round_ago).map(|ago| (ago + node.averaging_age).as_secs_f64());
        page.add(("round_age_seconds", "Since its last round."), &who, age);
        if let Some(timing) = node
            .member_log
            .timings(run, name)
            .and_then(|timings| timings.back())
        {
            let parts = [
                ("compute", timing.compute),
                ("wait", timing.wait),
                ("transfer", timing.transfer),
            ];
            for (part, span) in parts {
                let labels = [who[0], who[1], ("part", part)];
                page.add(
                    ("round_seconds", "Of its last round."),
                    &labels,
                    span.as_secs_f64(),
                );
            }
        }
    }
    for curve in &node.curves {
        let run = [("run", curve.run.as_str())];
        page.add(("loss", "The latest."), &run, curve.loss.map(f64::from));
        let rate = curve.rate.map(f64::from);
        page.add(("samples_per_second", "On this node."), &run, rate);
    }
    for (model, rate) in &node.serving.rates {
        let tokens = ("tokens_per_second", "Of the requests that enter here.");
        page.add(tokens, &[("model", model.as_str())], *rate);
    }
    for server in &node.serving.servers {
        let labels = [("model", server.model.as_str()), ("device", &server.device)];
        let requests = ("server_requests", "Under way on this node's server.");
        page.add(requests, &labels, server.requests as f64);
    }
    for job in &node.jobs {
        let jobs = ("jobs", "Those under way, and the last that ended.");
        page.add(jobs, &[("state", job.state.as_str())], 1.0);
    }
}

fn add_machine_metrics(page: &mut Page, readings: &Readings) {
    page.add(
        ("cpu_ratio", "Of all cores."),
        &[],
        readings.cpu_percent / 100.0,
    );
    let totals = [
        (
            ("memory_used_bytes", "Of the machine."),
            readings.memory_used,
        ),
        (("memory_bytes", "Of the machine."), readings.memory_total),
    ];
    for (metric, value) in totals {
        page.add(metric, &[], value as f64);
    }
    for disk in readings.disks.iter().filter(|disk| disk.hung_for.is_none()) {
        let figures = [
            (("disk_free_bytes", "For the agent's user."), disk.free),
            (("disk_bytes", "The disk's size."), disk.total),
            (
                ("disk_free_inodes", "For the agent's user."),
                disk.inodes_free,
            ),
        ];
        for (metric, value) in figures {
            page.add(metric, &[("mount", &disk.mount)], value as f64);
        }
    }
    let gpus = readings.gpus.iter().filter(|gpus| gpus.hung_for.is_none());
    for gpu in gpus.flat_map(|gpus| &gpus.devices) {
        add_gpu_metrics(page, gpu);
    }
}

fn add_gpu_metrics(page: &mut Page, gpu: &Gpu) {
    let wide = |value: Option<u64>| value.map(|value| value as f64);
    let load = gpu.load_percent.map(|percent| f64::from(percent) / 100.0);
    let figures = [
        (("gpu_load_ratio", "Of the time."), load),
        (
            ("gpu_memory_used_bytes", "Of the GPU."),
            wide(gpu.memory_used),
        ),
        (("gpu_memory_bytes", "Of the GPU."), wide(gpu.memory_total)),
        (
            ("gpu_celsius", "Its temperature."),
            gpu.celsius.map(f64::from),
        ),
        (("gpu_watts", "What it draws."), gpu.watts.map(f64::from)),
        (
            ("gpu_throttled", "1 if heat or power slows it."),
            Some(flag(gpu.throttled.is_some())),
        ),
        (
            ("gpu_ecc_uncorrected_total", "Since the driver was loaded."),
            wide(gpu.ecc_uncorrected),
        ),
        (
            ("gpu_last_xid", "Within an hour."),
            wide(gpu.xids.last().copied()),
        ),
    ];
    let index = gpu.index.to_string();
    for (metric, value) in figures {
        page.add(metric, &[("gpu", &index), ("name", &gpu.name)], value);
    }
}
