//! The last step of most commands: send the planned requests and print the results, or for
//! `--dry-run` only list the requests.

use anyhow::Result;
use serde_json::{Value, json};
use zwerm_core::cluster::NodeName;
use zwerm_proto::Failure;

use crate::client::{Session, combine_failures};
use crate::operation::AgentRequest;
use crate::options::GlobalOptions;
use crate::output;

/// Sends the requests, and prints what each agent did. Fails if any request did.
pub async fn send_and_print(
    global: &GlobalOptions,
    session: &mut Session,
    requests: &[AgentRequest],
) -> Result<()> {
    let results = requests.iter().zip(session.send_each(requests).await?);
    let results = results.map(|(request, result)| Ok((request.target.name.clone(), result?)));
    print_results(global, results)
}

/// Prints what each node did. Fails if any result is a failure.
pub fn print_results(
    global: &GlobalOptions,
    results: impl IntoIterator<Item = Result<(NodeName, String), Failure>>,
) -> Result<()> {
    let mut done = Vec::new();
    let mut failures = Vec::new();
    for result in results {
        match result {
            Ok(node_and_text) => done.push(node_and_text),
            Err(failure) => failures.push(failure),
        }
    }
    if !global.json {
        done.iter().for_each(|(_, text)| output::line(text));
    } else if failures.is_empty() {
        let results: Value = done
            .iter()
            .map(|(node, text)| json!({ "node": node, "text": text }))
            .collect();
        output::print_json(json!({ "results": results }));
    } else {
        // Standard output is kept for one JSON document, which will be the error.
        done.iter().for_each(|(_, text)| output::note(text));
    }
    Ok(combine_failures(failures)?)
}

/// Prints the requests for `--dry-run`.
pub fn print_dry_run(global: &GlobalOptions, requests: &[AgentRequest]) {
    if global.json {
        let requests: Value = requests
            .iter()
            .map(|request| json!({ "node": request.target.name, "action": request.action }))
            .collect();
        return output::print_json(json!({ "dry_run": true, "orders": requests }));
    }
    for AgentRequest { target, action } in requests {
        output::line(format!("would ask {} to {action}", target.name));
    }
}
