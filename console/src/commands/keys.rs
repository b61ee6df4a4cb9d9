//! `zwerm cluster list` and `revoke`: who holds a key, and taking one away.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::tz::TimeZone;
use serde_json::json;
use zwerm_core::cluster::{NodeName, Role, list};
use zwerm_net::Invitation;
use zwerm_proto::command::Action;
use zwerm_proto::console::Said;
use zwerm_proto::peer::RosterEntry;
use zwerm_proto::roster::Holders;
use zwerm_proto::{Failure, FailureKind};

use super::session::Session;
use crate::cli::Global;
use crate::context::Access;
use crate::invitations::{self, Note};
use crate::orders::{Order, Reach, known_node};
use crate::stream::{Question, Stream};
use crate::{output, show};

/// The keys all begin alike, so they are shown and named by their ends.
const SHORT: usize = 8;

fn short(key: &str) -> String {
    let start = key.char_indices().rev().nth(SHORT - 1);
    key[start.map_or(0, |(at, _)| at)..].to_owned()
}

struct Keys {
    holders: Holders,
    /// By their keys: those that this context made, that a member came in on, or that are revoked.
    invitations: BTreeMap<String, Option<Note>>,
}

impl Keys {
    async fn fetch(session: &Session) -> Result<Self, Failure> {
        let (access, via) = (&*session.link.access, &session.cluster_state.via);
        let mut stream = Stream::open(access, Question::holders(&session.cluster_state)).await?;
        let said = stream.next().await.map_err(|failure| match failure.kind {
            FailureKind::Denied => failure.hint(format!("{via} may be too old to list keys")),
            _ => failure,
        })?;
        let Some(Said::Holders { holders }) = said else {
            return Err(FailureKind::Failed.because(format!("{via} did not list the keys")));
        };
        let revoked = holders.revocations.iter().map(|own| &own.key);
        let unheld = revoked.filter(|key| holders.entries.iter().all(|entry| entry.key != **key));
        let used = holders.entries.iter().map(|entry| &entry.invitation);
        let mut invitations: BTreeMap<_, _> = used.map(|key| (key.clone(), None)).collect();
        if let Access::Context(context) = access {
            let notes = invitations::read(context).into_iter();
            invitations.extend(notes.map(|note| (note.key.clone(), Some(note))));
        }
        unheld.for_each(|key| _ = invitations.entry(key.clone()).or_default());
        Ok(Self {
            holders,
            invitations,
        })
    }

    /// Those who lose their place with that key.
    fn members(&self, key: &str) -> impl Iterator<Item = &RosterEntry> {
        let entries = self.holders.entries.iter();
        entries.filter(move |entry| entry.key == key || entry.invitation == key)
    }

    fn find(&self, what: &str) -> Result<String, Failure> {
        if what.trim_start().starts_with("zwerm1-") {
            return Ok(Invitation::from_token(what)?.key());
        }
        let entries = || self.holders.entries.iter();
        let named = |is_revoked: bool| {
            let alike = move |e: &&RosterEntry| self.holders.revoker_of(e).is_some() == is_revoked;
            let named = entries().filter(|entry| entry.name.as_str() == what);
            named.filter(alike).map(|entry| &entry.key)
        };
        let keys = entries().map(|e| &e.key).chain(self.invitations.keys());
        let keyed = keys.filter(|key| what.len() >= SHORT && key.ends_with(what));
        let mut found: BTreeSet<_> = named(false).chain(keyed).collect();
        if found.is_empty() {
            found.extend(named(true).take(1));
        }
        let failure = match Vec::from_iter(found)[..] {
            [only] => return Ok(only.clone()),
            [] => format!("no member or invitation is known as \"{what}\""),
            ref several => {
                let keys = list(several.iter().map(|key| short(key)));
                format!("\"{what}\" may mean {keys}: give one of these keys")
            }
        };
        let hint = "`zwerm cluster list` shows the names and keys";
        Err(FailureKind::Failed.because(failure).hint(hint))
    }
}

pub async fn show(global: &Global) -> Result<()> {
    let keys = Keys::fetch(&Session::open(global).await?).await?;
    let (holders, zone) = (&keys.holders, TimeZone::system());
    let role = |key: &str, note: &Option<Note>| {
        let of_member = || keys.members(key).next().map(|entry| entry.role);
        note.as_ref().map(|note| note.role).or_else(of_member)
    };
    let names = |key: &str| Vec::from_iter(keys.members(key).map(|entry| entry.name.clone()));
    let expiry = |note: &Option<Note>| note.as_ref().map(|note| note.expires_unix_ms);
    if global.json {
        let members = holders.entries.iter().map(|entry| {
            let mut member = json!(entry);
            member["revoked_by"] = json!(holders.revoker_of(entry));
            member
        });
        let invitations = keys.invitations.iter().map(|(key, note)| {
            json!({
                "key": key, "role": role(key, note), "expires_unix_ms": expiry(note),
                "members": names(key), "revoked_by": holders.revoker(key),
                "closed": holders.closed.contains(key),
            })
        });
        let (members, invitations) = (Vec::from_iter(members), Vec::from_iter(invitations));
        output::document(json!({ "members": members, "invitations": invitations }));
        return Ok(());
    }
    let by = |revoker: Option<&NodeName>| revoker.map_or(String::new(), |by| format!("by {by}"));
    let member = |entry: &RosterEntry| {
        let (name, role) = (entry.name.to_string(), entry.role.to_string());
        let revoked = by(holders.revoker_of(entry));
        [
            name,
            role,
            short(&entry.key),
            short(&entry.invitation),
            revoked,
        ]
    };
    let columns = ["MEMBER", "ROLE", "KEY", "INVITATION", "REVOKED"];
    output::table(columns, holders.entries.iter().map(member));
    let invitation = |(key, note): (&String, &Option<Note>)| {
        let role = role(key, note).map_or("-".to_owned(), |role| role.to_string());
        let expires = match expiry(note) {
            _ if holders.closed.contains(key) => "closed".to_owned(),
            Some(at) => show::time(at, &zone, "%F %R"),
            None => "-".to_owned(),
        };
        [
            short(key),
            role,
            expires,
            list(names(key)),
            by(holders.revoker(key)),
        ]
    };
    output::line("");
    let columns = ["INVITATION", "ROLE", "EXPIRES", "USED BY", "REVOKED"];
    output::table(columns, keys.invitations.iter().map(invitation));
    Ok(())
}

pub async fn revoke(global: &Global, what: &str, dry_run: bool) -> Result<()> {
    let session = Session::open(global).await?;
    let keys = Keys::fetch(&session).await?;
    let key = keys.find(what)?;
    let members: Vec<_> = keys.members(&key).collect();
    let names = list(members.iter().map(|entry| &entry.name));
    let own = members.iter().find(|entry| entry.key == key);
    let deed = match own {
        Some(entry) => format!("the key of {} {names}", entry.role),
        None => format!("invitation {}, on which {names} came in", short(&key)),
    };
    let nodes = members.iter().filter(|entry| entry.role == Role::Node);
    let nodes: BTreeSet<_> = nodes.map(|entry| &entry.name).collect();
    check_revocable(&session, &key, &nodes)?;
    if !dry_run {
        output::confirm(global.yes, &format!("revoke {deed}, for good"))?;
        let mut session = avoiding(global, session, &nodes).await?;
        let target = known_node(&session.cluster_state, &session.cluster_state.via)?;
        let action = Action::Revoke { key: key.clone() };
        session.demand(&[Order { target, action }]).await?;
    }
    match (global.json, dry_run) {
        (true, _) => {
            output::document(json!({ "dry_run": dry_run, "key": key, "members": members }))
        }
        (false, true) => output::line(format!("would revoke {deed}")),
        (false, false) => output::line(format!("revoked {deed}")),
    }
    if let Some(entry) = own.filter(|entry| keys.holders.revoker(&entry.invitation).is_none()) {
        output::note(format!(
            "With that, invitation {} admits nobody new. Others who came in on it stay.",
            short(&entry.invitation)
        ));
    }
    Ok(())
}

fn check_revocable(
    session: &Session,
    key: &str,
    nodes: &BTreeSet<&NodeName>,
) -> Result<(), Failure> {
    let (Access::Context(context), Reach::Role(Role::Operator)) =
        (&*session.link.access, session.link.reach)
    else {
        let failure = FailureKind::Denied.because("denied: this console may not revoke");
        return Err(failure.hint("use an operator's --context, without --read-only"));
    };
    let own = context.credential.identity();
    if own.key == key || own.invitation == key {
        let failure = FailureKind::Failed.because("that would revoke your own key");
        return Err(failure.hint("another operator can"));
    }
    let mut stores = session.cluster_state.stores.iter().map(|store| &store.spec);
    if let Some(store) = stores.find(|store| nodes.contains(&store.home)) {
        let (name, home) = (&store.name, &store.home);
        output::note(format!(
            "warning: store {name} is lost with its home, {home}"
        ));
    }
    Ok(())
}

/// A node that is being revoked is not trusted to pass the word on, if another can be reached.
async fn avoiding(
    global: &Global,
    session: Session,
    nodes: &BTreeSet<&NodeName>,
) -> Result<Session> {
    let via = session.cluster_state.via.clone();
    if !nodes.contains(&via) {
        return Ok(session);
    }
    let others = session
        .cluster_state
        .up()
        .filter(|node| !nodes.contains(&node.name));
    let addresses = others.filter_map(|node| node.summary.as_ref()?.addresses.first().cloned());
    let addresses: Vec<_> = addresses
        .filter(|_| global.connect.is_none())
        .take(3)
        .collect();
    for address in addresses {
        let elsewhere = Global {
            connect: Some(address),
            kept: None,
            ..global.clone()
        };
        if let Ok(session) = Session::open(&elsewhere).await {
            return Ok(session);
        }
    }
    output::note(format!(
        "warning: only {via} can be reached, and it is left to tell the others"
    ));
    Ok(session)
}
