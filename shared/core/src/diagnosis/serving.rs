//! Findings about serving: holes, servers that have failed, and requests that wait or fail.

use super::findings::LONG_WAIT;
use super::{ClusterState, Finding, FindingKind, Remedy, ServedModel, Severity};
use crate::cluster::{NodeName, count, list, shell_word};
use crate::serving::{Server, ServerState};

/// The findings of every served model, each with the action that shows its servers.
pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    let mut findings = Vec::new();
    for model in cluster.models() {
        let first = findings.len();
        findings.extend(holes(&model));
        findings.extend(failing(&model));
        findings.extend(model.servers.iter().filter_map(trouble));
        findings.extend(waiting(&model));
        findings.extend(unserved(&model));
        findings.extend(fallbacks(cluster, &model));
        findings.extend(model.endpoints.iter().filter_map(|(node, endpoint)| {
            let name = model.name;
            let cause = endpoint.trouble.as_ref()?;
            let text = format!("the endpoint of {name} is closed: {cause}");
            let remedy = "free that port, and run `zwerm serve http` again".to_owned();
            let id = format!("endpoint:{name}:{node}");
            Some(
                warning(
                    id,
                    FindingKind::EndpointClosed,
                    vec![(*node).clone()],
                    &text,
                    remedy,
                )
                .with_remedies([Remedy::CloseEndpoint(name.clone(), (*node).clone())]),
            )
        }));
        for finding in &mut findings[first..] {
            finding
                .actions
                .push(Remedy::ShowServing(model.name.clone()));
        }
    }
    findings
}

/// The finding for a model whose requests fail on some entry node.
fn failing(model: &ServedModel) -> Option<Finding> {
    let name = model.name;
    let (node, trouble) = model.failing.first()?;
    let nodes = model.failing.iter().map(|(node, _)| (*node).clone());
    let text = format!(
        "requests for {name} fail on {}: {}",
        list(nodes.clone()),
        trouble.cause
    );
    let advice = (trouble.hint.as_deref())
        .unwrap_or("give every node the same files, or stop the model and start it again");
    let remedy = format!("{advice}; a request that succeeds clears this");
    let finding = Finding::new(
        format!("failing:{name}"),
        FindingKind::RequestsFailing,
        text,
        remedy,
    );
    let retry = Remedy::TryModel(name.clone(), (*node).clone());
    Some(
        finding
            .with_severity(Severity::Grave)
            .on(nodes)
            .with_remedies([retry]),
    )
}

/// A finding for each of the model's workers that does without a fast path.
fn fallbacks(cluster: &ClusterState, model: &ServedModel) -> Vec<Finding> {
    let mut findings = Vec::new();
    for node in cluster.live() {
        let own = node.serving.fallbacks.iter();
        for fallback in own.filter(|fallback| fallback.model == *model.name) {
            let name = &node.name;
            let worker = &fallback.worker;
            let text = format!(
                "{name}/{worker} serves {} more slowly: {}",
                model.name,
                fallback.causes.join("; ")
            );
            let remedy = "its answers are right; the GPU check qualifies that machine, \
                          and a new worker tries again";
            let id = format!("fallback:{}:{name}:{worker}", model.name);
            findings
                .push(Finding::new(id, FindingKind::FastPathOff, text, remedy).on([name.clone()]));
        }
    }
    findings
}

fn warning(
    id: String,
    kind: FindingKind,
    nodes: Vec<NodeName>,
    text: &str,
    remedy: String,
) -> Finding {
    Finding::new(id, kind, text, remedy).on(nodes)
}

/// The finding for blocks that have no server. It is grave if the model was complete before.
fn holes(model: &ServedModel) -> Option<Finding> {
    let name = model.name;
    let holes = model.holes();
    let concerned = || {
        let touches = |server: &&Server| {
            let spans = server.target.into_iter().chain(server.span);
            (spans.flat_map(|span| holes.iter().map(move |hole| span.overlap(*hole))))
                .any(|o| o.is_some())
        };
        model.servers.iter().filter(touches)
    };
    let is_coming = |block| {
        concerned().any(|s| s.state.serves_now_or_soon() && s.target.is_some_and(|t| t.has(block)))
    };
    let will_close = holes.iter().flat_map(|hole| hole.range()).all(is_coming);
    let states = concerned().map(|server| format!("; {} is {}", server.label(), server.describe()));
    let text = format!(
        "no server has blocks {} of {name}{}",
        list(&holes),
        states.take(3).collect::<String>()
    );
    let remedy = match will_close {
        true => "requests wait until they are loaded".to_owned(),
        false => format!(
            "add a server: `zwerm serve start {} --nodes NODE`",
            shell_word(name.as_str())
        ),
    };
    let nodes = concerned().map(|server| server.node().clone()).collect();
    let finding = warning(
        format!("blocks:{name}"),
        FindingKind::BlocksMissing,
        nodes,
        &text,
        remedy,
    );
    let is_wanted = |s: &Server| !matches!(s.state, ServerState::Offline | ServerState::Draining);
    let severity = match model.servers.iter().any(|server| server.was_complete) {
        true => Severity::Grave,
        false if will_close => Severity::Note,
        false => Severity::Warning,
    };
    (!holes.is_empty() && model.servers.iter().any(is_wanted)).then(|| {
        let held = |server: &Server| format!("{} is {}", server.label(), server.describe());
        finding
            .with_severity(severity)
            .with_evidence(model.servers.iter().take(6).map(held))
    })
}

/// The finding for an endpoint whose model has no server at all.
fn unserved(model: &ServedModel) -> Option<Finding> {
    let (node, _) = model
        .endpoints
        .first()
        .filter(|_| model.servers.is_empty())?;
    let name = shell_word(model.name.as_str());
    let text = format!(
        "{node} has an endpoint for {}, which has no server",
        model.name
    );
    let remedy =
        format!("`zwerm serve start {name}`, or `zwerm serve http {name} --node {node} --close`");
    Some(
        warning(
            format!("blocks:{}", model.name),
            FindingKind::BlocksMissing,
            vec![(*node).clone()],
            &text,
            remedy,
        )
        .with_severity(Severity::Grave)
        .with_remedies([Remedy::CloseEndpoint(model.name.clone(), (*node).clone())]),
    )
}

/// The finding for a server that has failed, is frozen or is restarting.
fn trouble(server: &Server) -> Option<Finding> {
    let label = server.label();
    let model = &server.model;
    let remedy = match server.state {
        ServerState::Failed => server.hint.clone().unwrap_or(format!(
            "`zwerm serve start` tries again, and `zwerm serve stop {} --nodes {}` gives it up",
            shell_word(model.as_str()),
            server.node()
        )),
        ServerState::Frozen | ServerState::Restarting => {
            "requests go on elsewhere, and its agent replaces the worker".to_owned()
        }
        _ => return None,
    };
    let id = format!("server:{model}:{label}");
    let nodes = vec![server.node().clone()];
    let text = format!("{label}, a server of {model}, is {}", server.describe());
    let give_up = (server.state == ServerState::Failed)
        .then(|| Remedy::StopServing(model.clone(), server.node().clone()));
    Some(warning(id, FindingKind::ServerFailed, nodes, &text, remedy).with_remedies(give_up))
}

/// The finding for requests that have long made no progress.
fn waiting(model: &ServedModel) -> Option<Finding> {
    let slow = || {
        model
            .requests
            .iter()
            .filter(|r| r.ending.is_none() && r.waited >= LONG_WAIT)
    };
    let name = model.name;
    let longest = slow().max_by_key(|request| request.waited)?;
    let number = count(slow().count(), "request");
    let wait = longest.wait.as_ref()?;
    let text = format!(
        "{name} has {number} waiting, up to {} for {wait}",
        longest.waited
    );
    let words: Vec<_> = wait.split([' ', ',', '/', ':']).collect();
    let named = model
        .servers
        .iter()
        .map(Server::node)
        .filter(|n| words.contains(&n.as_str()));
    let remedy = "`zwerm serve status` shows each server's load and cache".to_owned();
    Some(warning(
        format!("requests:{name}"),
        FindingKind::RequestWaiting,
        named.cloned().collect(),
        &text,
        remedy,
    ))
}
