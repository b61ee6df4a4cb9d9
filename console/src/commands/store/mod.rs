//! `zwerm store`: open, list, show, get, set, reset and close.

mod report;

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::{Duration as StdDuration, Instant};

use anyhow::{Context, Result};
use zwerm_core::cluster::{Duration, NodeState, StoreName, list};
use zwerm_core::diagnosis::StoreInfo;
use zwerm_core::store::{Blob, Spec};
use zwerm_proto::console::Said;
use zwerm_proto::store::{StoreAnswer, StoreDeed, StoreQuestion};
use zwerm_proto::{Failure, FailureKind};

use super::session::{Session, print_dry_run};
use crate::cli::{Global, StoreCommand, StoreEnd, StoreOpen};
use crate::orders::{Operation, find_store};
use crate::{output, show};

/// Longer than it takes to count a silent node down.
const SETTLE_LIMIT: Duration = Duration::from_secs(12);
/// A command is one message, which passes through other agents.
const MAX_VALUE: u64 = 1 << 20;

pub async fn run(global: &Global, command: StoreCommand) -> Result<()> {
    let mut session = Session::open(global).await?;
    match command {
        StoreCommand::Open(arguments) => open(global, &mut session, &arguments).await?,
        StoreCommand::List => report::list(global, &session.cluster_state),
        StoreCommand::Show { name } => {
            let store = find_store(&session.cluster_state, &name)?;
            // Who may not ask the home, or cannot, is shown what it last announced.
            let answers = ask(&session, &name, None).await.unwrap_or_default();
            match answers.first() {
                Some(StoreAnswer::Contents(contents)) => {
                    report::show(global, &store, Some(contents), Duration::ZERO)
                }
                _ => report::show(global, &store, store.contents(), store.age),
            }
        }
        StoreCommand::Get { name, key } => {
            let key = Blob::key_named(key.as_bytes());
            let mut value = Vec::new();
            for answer in ask(&session, &name, Some(key.clone())).await? {
                if let StoreAnswer::Value { bytes } = answer {
                    value.extend_from_slice(&bytes);
                }
            }
            report::value(global, &key, &value);
        }
        StoreCommand::Set {
            name,
            key,
            value,
            file,
        } => {
            let (id, key) = (
                find_store(&session.cluster_state, &name)?.record.id,
                Blob::key_named(key.as_bytes()),
            );
            let deed = StoreDeed::Set {
                name,
                id,
                key,
                value: read_value(value, file)?,
            };
            let orders = session.plan(&Operation::Store(deed))?;
            session.perform(global, &orders).await?;
        }
        StoreCommand::Reset(arguments) => {
            end(global, &mut session, arguments, |name, id| {
                StoreDeed::Reset { name, id }
            })
            .await?
        }
        StoreCommand::Close(arguments) => {
            end(global, &mut session, arguments, |name, id| {
                StoreDeed::Close { name, id }
            })
            .await?
        }
    }
    Ok(())
}

fn read_value(given: Option<OsString>, file: Option<PathBuf>) -> Result<Blob> {
    let mut bytes = given.unwrap_or_default().into_vec();
    if let Some(path) = file {
        let reading =
            File::open(&path).and_then(|file| file.take(MAX_VALUE + 1).read_to_end(&mut bytes));
        reading.with_context(|| format!("cannot read {}", path.display()))?;
    }
    match bytes.len() as u64 > MAX_VALUE {
        true => Err(FailureKind::Usage
            .because("this command sets values of 1MiB at most")
            .into()),
        false => Ok(bytes.into()),
    }
}

async fn ask(
    session: &Session,
    name: &StoreName,
    key: Option<Blob>,
) -> Result<Vec<StoreAnswer>, Failure> {
    let question = StoreQuestion {
        name: name.clone(),
        id: find_store(&session.cluster_state, name)?.record.id,
        key,
    };
    let mut stream = session
        .stream(&session.plan(&Operation::AskStore(question))?[0])
        .await?;
    let mut answers = Vec::new();
    while let Some(said) = stream.next().await? {
        if let Said::Store { answer } = said {
            answers.push(*answer);
        }
    }
    Ok(answers)
}

async fn open(
    global: &Global,
    session: &mut Session,
    arguments: &StoreOpen,
) -> Result<(), Failure> {
    let spec = arguments.spec();
    spec.check()
        .map_err(|cause| FailureKind::Usage.because(cause))?;
    let name = spec.name.clone();
    if arguments.dry_run {
        let orders = session.plan(&Operation::Store(StoreDeed::Open { spec: spec.into() }))?;
        print_dry_run(global, &orders);
        return Ok(());
    }
    establish(session, spec).await?;
    report::opened(global, &find_store(&session.cluster_state, &name)?);
    Ok(())
}

/// Returns when clients can use it. A new store that cannot be used is closed again.
pub async fn establish(session: &mut Session, spec: Spec) -> Result<(), Failure> {
    let (name, is_new) = (
        spec.name.clone(),
        session.cluster_state.store(&spec.name).is_none(),
    );
    let orders = session.plan(&Operation::Store(StoreDeed::Open { spec: spec.into() }))?;
    session.demand(&orders).await?;
    let began = Instant::now();
    let failure = loop {
        let store = session.cluster_state.store(&name);
        match store
            .as_ref()
            .map_or(Ok(Some("the cluster to hear of it".to_owned())), lacking)
        {
            Ok(None) => return Ok(()),
            Ok(Some(what)) if began.elapsed() > StdDuration::from(SETTLE_LIMIT) => {
                break FailureKind::TimedOut
                    .because(format!("store {name} has waited {SETTLE_LIMIT} for {what}"));
            }
            Ok(Some(_)) => session.next_cluster_state().await?,
            Err(failure) => break failure,
        }
    };
    if let Some(id) = session
        .cluster_state
        .store(&name)
        .filter(|_| is_new)
        .map(|store| store.record.id)
    {
        let orders = session.plan(&Operation::Store(StoreDeed::Close { name, id }))?;
        session.demand(&orders).await?;
        await_closed(session, id).await?;
    }
    Err(failure)
}

/// What it still waits for before clients can use it on every node that is up.
fn lacking(store: &StoreInfo) -> Result<Option<String>, Failure> {
    let cannot = |cause: String| {
        FailureKind::Failed.because(format!(
            "cannot open store {}: {cause}",
            store.record.spec.name
        ))
    };
    if let Some(trouble) = store.trouble() {
        return store
            .home
            .map_or(Ok(Some(format!("its home: {trouble}"))), |_| {
                Err(cannot(trouble))
            });
    }
    let up = || {
        store
            .endpoints
            .iter()
            .filter(|endpoint| endpoint.node.state != NodeState::Down)
    };
    let silent: Vec<_> = up()
        .filter(|e| {
            e.status.is_none_or(|status| {
                status.apart_for.is_some() || (status.port.is_none() && status.fault.is_none())
            })
        })
        .map(|endpoint| &endpoint.node.name)
        .collect();
    if !silent.is_empty() {
        return Ok(Some(format!(
            "{} to listen and reach its home",
            list(silent)
        )));
    }
    match up().find_map(|endpoint| Some(format!("{} {}", endpoint.node.name, endpoint.trouble()?)))
    {
        Some(trouble) => {
            Err(cannot(trouble).hint("choose another --port, or leave that out for a free one"))
        }
        None => Ok(None),
    }
}

async fn end(
    global: &Global,
    session: &mut Session,
    arguments: StoreEnd,
    deed: fn(StoreName, u32) -> StoreDeed,
) -> Result<(), Failure> {
    let store = find_store(&session.cluster_state, &arguments.name)?;
    let (id, deed) = (store.record.id, deed(arguments.name, store.record.id));
    let (question, is_close) = (
        show::store_deed(&deed, &store),
        matches!(deed, StoreDeed::Close { .. }),
    );
    let orders = session.plan(&Operation::Store(deed))?;
    if arguments.dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    output::confirm(global.yes, &question)?;
    session.perform(global, &orders).await?;
    if is_close {
        await_closed(session, id).await
    } else {
        Ok(())
    }
}

/// Returns when the nodes that are up have let its ports go.
async fn await_closed(session: &mut Session, id: u32) -> Result<(), Failure> {
    let began = Instant::now();
    loop {
        let holding = session.cluster_state.up().filter(|node| {
            node.store
                .endpoints
                .iter()
                .any(|endpoint| endpoint.store == id)
        });
        let holding: Vec<_> = holding.map(|node| &node.name).collect();
        if holding.is_empty() {
            return Ok(());
        } else if began.elapsed() > StdDuration::from(SETTLE_LIMIT) {
            output::note(format!(
                "{} will close it on hearing of this",
                list(holding)
            ));
            return Ok(());
        }
        session.next_cluster_state().await?;
    }
}
