//! Finding a store, and reaching its *home*: the one node that holds its keys.

use zwerm_core::cluster::{StoreName, list};
use zwerm_core::diagnosis::{ClusterState, StoreInfo};
use zwerm_core::store::Blob;
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::store::{StoreAnswer, StoreQuestion};
use zwerm_proto::{Failure, FailureKind};

use crate::client::Session;
use crate::operation::{AgentRequest, Planner};

/// Looks a store up, or fails with the names that exist.
pub fn find_store<'a>(
    cluster_state: &'a ClusterState,
    name: &StoreName,
) -> Result<StoreInfo<'a>, Failure> {
    cluster_state.store(name).ok_or_else(|| {
        let failure = FailureKind::Failed.because(format!("there is no store {name}"));
        match cluster_state.stores.is_empty() {
            true => failure.hint(format!(
                "`zwerm store open {name} --home {}` opens it",
                cluster_state.via
            )),
            false => failure.hint(format!(
                "the stores are {}",
                list(cluster_state.stores.iter().map(|store| &store.spec.name))
            )),
        }
    })
}

/// Addresses an action to the store's home. Fails if that node is down.
pub fn request_to_home(
    planner: &Planner,
    name: &StoreName,
    action: Action,
) -> Result<AgentRequest, Failure> {
    let store = find_store(planner.cluster_state, name)?;
    let home = &store.record.spec.home;
    if store.is_home_down {
        let text = format!("store {name} is unavailable: its home {home} is down");
        return Err(FailureKind::Unreachable
            .because(text)
            .hint(format!("start zwermd on {home}")));
    }
    Ok(AgentRequest {
        target: planner.target(home)?,
        action,
    })
}

/// Asks for a key's value, which comes in parts, or with no key for the store's contents.
pub async fn ask_home(
    session: &Session,
    name: &StoreName,
    key: Option<Blob>,
) -> Result<Vec<StoreAnswer>, Failure> {
    let action = Action::AskStore(StoreQuestion {
        name: name.clone(),
        id: find_store(&session.cluster_state, name)?.record.id,
        key,
    });
    let request = request_to_home(&session.query_planner()?, name, action)?;
    let mut replies = session.stream(request).await?;
    let mut answers = Vec::new();
    while let Some(reply) = replies.next().await? {
        if let ReplyPart::Store { answer } = reply {
            answers.push(*answer);
        }
    }
    Ok(answers)
}
