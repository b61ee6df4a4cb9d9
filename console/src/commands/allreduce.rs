//! `zwerm allreduce`.

use anyhow::Result;
use serde_json::json;
use zwerm_core::cluster::{JobId, count};
use zwerm_core::jobs::JobStatus;
use zwerm_proto::FailureKind;
use zwerm_proto::command::Source;

use super::job;
use super::session::{Session, print_dry_run};
use crate::cli::{Allreduce, Global};
use crate::orders::Operation;
use crate::{output, show};

pub async fn run(global: &Global, arguments: Allreduce) -> Result<()> {
    let Allreduce {
        run,
        file,
        out,
        probe,
        nodes,
        timeout,
        detach,
        dry_run,
    } = arguments;
    let in_place = file.clone().filter(|file| Some(file) == out.as_ref());
    let files = file.zip(out);
    let everyone = nodes.is_empty();
    let as_job = |replace_output| {
        let source = match files.clone() {
            Some((input, output)) => Source::File {
                input,
                output,
                replace_inputs: global.yes || in_place.is_some(),
                replace_output,
            },
            None => Source::Probe {
                bytes: probe.unwrap_or_default(),
            },
        };
        Operation::allreduce(source, nodes.clone(), timeout, rand::random())
    };
    let (mut id, job) = as_job(global.yes || in_place.is_some());
    let operation = run.map_or(job, Operation::Request);
    let mut session = Session::open(global).await?;
    let orders = session.plan(&operation)?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    if let Operation::Request(_) = operation {
        return Ok(session.perform(global, &orders).await?);
    }
    if let Some(file) = &in_place {
        output::confirm(
            global.yes,
            &format!("overwrite {file} on {}", count(orders.len(), "node")),
        )?;
    }
    if everyone && files.is_some() {
        job::confirm_absent(global, &session.cluster_state)?;
    } else if everyone {
        job::warn_of_absent(&session.cluster_state);
    }
    match job::start(&mut session, &id, &orders).await {
        Err(failure) if failure.kind == FailureKind::Unconfirmed => {
            output::confirm(global.yes, &format!("replace its output: {failure}"))?;
            let (new_id, job) = as_job(true);
            let orders = session.plan(&job)?;
            id = new_id;
            job::start(&mut session, &id, &orders).await?;
        }
        started => started?,
    }
    match detach {
        true => job::print_id(global, &id),
        false => print(global, &id, &job::follow(&mut session, &id).await?),
    }
    Ok(())
}

pub fn print(global: &Global, id: &JobId, shares: &[JobStatus]) {
    let results = || shares.iter().filter_map(|share| share.result.as_ref());
    let Some(slowest) = results().max_by_key(|result| result.seconds) else {
        return;
    };
    if global.json {
        return output::document(json!({
            "job": id,
            "nodes": shares.iter().map(|share| &share.node).collect::<Vec<_>>(),
            "bytes": slowest.bytes,
            "seconds": slowest.seconds,
            "digest": slowest.digest,
            "results": shares,
        }));
    }
    shares
        .iter()
        .for_each(|share| output::line(format!("{}: {}", share.node, share.text)));
    let rate = show::rate((slowest.bytes as f64 / slowest.seconds.as_secs_f64().max(1e-6)) as u64);
    output::line(format!(
        "job {id}: the same mean on {}, at {rate}",
        count(shares.len(), "node")
    ));
}
