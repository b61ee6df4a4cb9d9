//! `zwerm cluster`: making a cluster, inviting to it, and joining it as a person.

use std::path::Path;

use anyhow::Result;
use serde_json::json;
use zwerm_core::cluster::{Duration, NodeName, Role};
use zwerm_local::paths;
use zwerm_net::{Authority, Invitation};
use zwerm_proto::{Failure, FailureKind};

use super::keys;
use crate::cli::{ClusterCommand, Global};
use crate::context::Context;
use crate::invitations::{self, Note};
use crate::link::dial_any;
use crate::output;

/// They travel in every handshake, which has a limit of its own.
const MAX_ADDRESSES: usize = 16;

pub async fn run(global: &Global, command: ClusterCommand) -> Result<()> {
    let path = Context::path(global);
    match command {
        ClusterCommand::List => keys::show(global).await?,
        ClusterCommand::Revoke { what, dry_run } => keys::revoke(global, &what, dry_run).await?,
        ClusterCommand::Init { name, address } => {
            check_addresses(&address)?;
            let context = found(&path?, &name, address);
            keep(global, &context)?;
            if !global.json {
                output::note(
                    "Next: `zwerm cluster invite --role node`, then `ZWERM_JOIN=TOKEN zwermd` on each node.",
                );
            }
        }
        ClusterCommand::Invite {
            role,
            expires,
            address,
        } => {
            let context = Context::load(&path?)?;
            let authority = context.authority.as_ref().ok_or_else(|| {
                let text = format!(
                    "denied: the context {} does not hold the cluster's authority key",
                    context.path.display()
                );
                FailureKind::Denied
                    .because(text)
                    .hint("only the operator who ran `zwerm cluster init` can invite")
            })?;
            let addresses = if address.is_empty() {
                &context.addresses
            } else {
                &address
            };
            check_addresses(addresses)?;
            let invitation = authority.invite(role.into(), Some(expires), addresses);
            let (token, key) = (invitation.to_token(), invitation.key());
            note(&context, key.clone(), role.into(), expires)?;
            match global.json {
                true => output::document(
                    json!({ "token": token, "key": key, "role": Role::from(role), "expires_in": expires }),
                ),
                false => output::verbatim(&token),
            }
        }
        ClusterCommand::Join { token, name } => {
            let invitation = Invitation::from_token(&token).map_err(Failure::from)?;
            let credential = invitation.accept(&name.unwrap_or_else(user_name));
            credential
                .identity()
                .check_expiry()
                .map_err(Failure::from)?;
            let addresses = credential.identity().addresses.clone();
            let context = Context {
                path: path?,
                addresses,
                credential,
                authority: None,
                tunnel: global.connect.clone(),
            };
            // Meeting an agent now puts the new key in the roster, where it outlasts the token.
            match dial_any(&context).await {
                Ok(_) => {}
                Err(failure) if failure.kind == FailureKind::Denied => return Err(failure.into()),
                Err(failure) => output::note(format!(
                    "warning: {failure}; use this context before the token expires"
                )),
            }
            keep(global, &context)?;
        }
    }
    Ok(())
}

/// A token that is not noted could not be listed or revoked, so it is not given out.
fn note(context: &Context, key: String, role: Role, lasts: Duration) -> Result<(), Failure> {
    let now = jiff::Timestamp::now().as_millisecond();
    let note = Note {
        authority: context.credential.identity().authority.clone(),
        key,
        role,
        expires_unix_ms: now.saturating_add((1e3 * lasts.as_secs_f64()) as i64),
    };
    invitations::add(context, &note).map_err(|error| {
        let beside = context.path.display();
        FailureKind::Failed.because(format!(
            "cannot note the invitation beside {beside}: {error}"
        ))
    })
}

/// A new authority, and its first operator.
pub fn found(path: &Path, cluster: &str, addresses: Vec<String>) -> Context {
    let authority = Authority::new(cluster);
    let credential = authority
        .invite(Role::Operator, None, &[])
        .accept(&user_name());
    Context {
        path: path.to_owned(),
        addresses,
        credential,
        authority: Some(authority),
        tunnel: None,
    }
}

fn check_addresses(addresses: &[String]) -> Result<(), Failure> {
    match addresses
        .iter()
        .find(|a| a.starts_with("0.0.0.0:") || a.starts_with("[::]:") || a.ends_with(":0"))
    {
        Some(address) => Err(FailureKind::Usage
            .because(format!("{address} can be listened on, but not dialled"))
            .hint(
                "give the host name or address, and the port, by which others reach that machine",
            )),
        None if addresses.len() > MAX_ADDRESSES => Err(FailureKind::Usage
            .because(format!("a token holds at most {MAX_ADDRESSES} addresses"))
            .hint("one is enough: agents learn the others from it")),
        None => Ok(()),
    }
}

fn keep(global: &Global, context: &Context) -> Result<()> {
    let (path, identity) = (context.path.display(), context.credential.identity());
    if context.path.metadata().is_ok_and(|file| file.len() > 0) {
        output::confirm(
            global.yes,
            &format!("replace {path}, and lose the keys in it"),
        )
        .map_err(|failure| {
            failure.hint("give --context FILE to write another, or --yes to replace it")
        })?;
    }
    context.save()?;
    let (cluster, name, role) = (&identity.cluster, &identity.name, identity.role);
    match global.json {
        true => output::document(
            json!({ "cluster": cluster, "name": name, "role": role, "context": path.to_string() }),
        ),
        false => output::line(format!(
            "wrote {path}: you are {name}, with the role {role} in cluster \"{cluster}\""
        )),
    }
    Ok(())
}

fn user_name() -> NodeName {
    let given = ["USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| paths::name_from(&std::env::var(name).ok()?));
    let numbered = || format!("user-{}", rustix::process::getuid().as_raw()).parse();
    given.unwrap_or_else(|| numbered().expect("a word and a number"))
}
