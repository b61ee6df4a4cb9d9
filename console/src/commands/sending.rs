//! The last step of most commands: send the planned requests and print the results, or for
//! `--dry-run` only list the requests.

use anyhow::Result;
use serde_json::{Value, json};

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
    let mut done = Vec::new();
    let mut failures = Vec::new();
    for (request, result) in requests.iter().zip(session.send_each(requests).await?) {
        match result {
            Ok(text) => done.push((&request.target.name, text)),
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
