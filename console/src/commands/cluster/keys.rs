//! `zwerm cluster list`, which shows who holds a key to the cluster, and `zwerm cluster revoke`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use clap::Args;
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use zwerm_core::cluster::{NodeName, Role, list};
use zwerm_net::Invitation;
use zwerm_proto::command::Action;
use zwerm_proto::console::{ReplyPart, Request};
use zwerm_proto::peer::RosterEntry;
use zwerm_proto::roster::Holders;
use zwerm_proto::{Failure, FailureKind};

use crate::client::invitations::{self, IssuedInvitation};
use crate::client::{Access, Session};
use crate::operation::{AgentRequest, Permission};
use crate::options::GlobalOptions;
use crate::{output, show};

/// All keys begin alike, so a key is shown and named by this many of its last characters.
const SHORT_KEY_LENGTH: usize = 8;

/// List the nodes and people that hold a key, and the invitations
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm cluster list")]
pub struct List {}

impl List {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let keys = Keys::fetch(&global.session().await?).await?;
        match global.json {
            true => output::print_json(document(&keys)),
            false => print_tables(&keys),
        }
        Ok(())
    }
}

fn document(keys: &Keys) -> Value {
    let holders = &keys.holders;
    let members = holders.entries.iter().map(|entry| {
        let mut member = json!(entry);
        member["can_launch"] = json!(entry.can_launch);
        member["revoked_by"] = json!(holders.revoker_of(entry));
        member
    });
    let invitations = keys.invitations.keys().map(|key| {
        json!({
            "key": key,
            "role": keys.role(key),
            "expires_unix_ms": keys.expiry(key),
            "members": keys.names(key),
            "revoked_by": holders.revoker(key),
            "closed": holders.closed.contains(key),
        })
    });
    json!({ "members": members.collect::<Value>(), "invitations": invitations.collect::<Value>() })
}

fn print_tables(keys: &Keys) {
    let holders = &keys.holders;
    let revoked_by = |name: Option<&NodeName>| name.map_or(String::new(), |by| format!("by {by}"));
    let members = holders.entries.iter().map(|entry| {
        [
            entry.name.to_string(),
            format!(
                "{}{}",
                entry.role,
                if entry.can_launch { ", can launch" } else { "" }
            ),
            short(&entry.key),
            short(&entry.invitation),
            revoked_by(holders.revoker_of(entry)),
        ]
    });
    output::table(["MEMBER", "ROLE", "KEY", "INVITATION", "REVOKED"], members);
    output::line("");
    let zone = TimeZone::system();
    let invitations = keys.invitations.keys().map(|key| {
        let expires = match holders.closed.contains(key) {
            true => "closed".to_owned(),
            false => show::or_dash(keys.expiry(key).map(|at| show::time(at, &zone, "%F %R"))),
        };
        [
            short(key),
            show::or_dash(keys.role(key)),
            expires,
            list(keys.names(key)),
            revoked_by(holders.revoker(key)),
        ]
    });
    let header = ["INVITATION", "ROLE", "EXPIRES", "USED BY", "REVOKED"];
    output::table(header, invitations);
}

/// Shut out a node, a person, or an invitation and all who came in on it, for good
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm cluster revoke n2 --dry-run")]
pub struct Revoke {
    /// A name or a key, as `zwerm cluster list` shows them, or a token
    what: String,
    /// Only say who would be shut out
    #[arg(long)]
    dry_run: bool,
}

impl Revoke {
    /// Finds the key, says who would be shut out, and after a yes has an agent revoke it.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        global.check_writable()?;
        let session = global.session().await?;
        let keys = Keys::fetch(&session).await?;
        let key = keys.find(&self.what)?;
        let members: Vec<_> = keys.members(&key).collect();
        let names = list(keys.names(&key));
        // With no holder, the key is an invitation's.
        let holder = members.iter().find(|entry| entry.key == key);
        let description = match holder {
            Some(entry) => format!("the key of {} {names}", entry.role),
            None => format!("invitation {}, on which {names} came in", short(&key)),
        };
        let nodes: BTreeSet<_> = members
            .iter()
            .filter(|entry| entry.role == Role::Node)
            .map(|entry| &entry.name)
            .collect();
        check_may_revoke(&session, &key)?;
        let mut stores = session.cluster_state.stores.iter().map(|store| &store.spec);
        if let Some(store) = stores.find(|store| nodes.contains(&store.home)) {
            output::note(format!(
                "warning: store {} is lost with its home, {}",
                store.name, store.home
            ));
        }
        if !self.dry_run {
            global.confirm(&format!("revoke {description}, for good"))?;
            let mut session = reconnect_avoiding(global, session, &nodes).await;
            let request = AgentRequest {
                target: session.planner()?.any_target()?,
                action: Action::Revoke { key: key.clone() },
            };
            session.send_all(&[request]).await?;
        }
        if global.json {
            output::print_json(json!({ "dry_run": self.dry_run, "key": key, "members": members }));
        } else if self.dry_run {
            output::line(format!("would revoke {description}"));
        } else {
            output::line(format!("revoked {description}"));
        }
        if let Some(entry) = holder
            && keys.holders.revoker(&entry.invitation).is_none()
        {
            output::note(format!(
                "With that, invitation {} admits nobody new. Others who came in on it stay.",
                short(&entry.invitation)
            ));
        }
        Ok(())
    }
}

/// Fails unless this console is an operator's, and `key` is not its own key or invitation.
fn check_may_revoke(session: &Session, key: &str) -> Result<(), Failure> {
    let connection = &session.connection;
    let (Access::Context(context), Permission::Role(Role::Operator)) =
        (&*connection.access, connection.permission)
    else {
        let failure = FailureKind::Denied.because("denied: this console may not revoke");
        return Err(failure.hint("use an operator's --context, without --read-only"));
    };
    let identity = context.credential.identity();
    if identity.key == key || identity.invitation == key {
        let failure = FailureKind::Failed.because("that would revoke your own key");
        return Err(failure.hint("another operator can"));
    }
    Ok(())
}

/// Returns a session through a node that is not among `revoked`, if one can be reached. A node that
/// is being revoked is not trusted to tell the others.
async fn reconnect_avoiding(
    global: &GlobalOptions,
    session: Session,
    revoked: &BTreeSet<&NodeName>,
) -> Session {
    let via = &session.cluster_state.via;
    if !revoked.contains(via) {
        return session;
    }
    // Under `--connect`, no other address may be dialled.
    if global.connect.is_none() {
        let others = session
            .cluster_state
            .up()
            .filter(|node| !revoked.contains(&node.name));
        let addresses = others.filter_map(|node| node.summary.as_ref()?.addresses.first());
        for address in addresses.take(3) {
            let elsewhere = GlobalOptions {
                connect: Some(address.clone()),
                shared_connection: None,
                ..global.clone()
            };
            if let Ok(session) = elsewhere.session().await {
                return session;
            }
        }
    }
    output::note(format!(
        "warning: only {via} can be reached, and it is left to tell the others"
    ));
    session
}

/// The cluster's roster, and the invitations that this console knows of.
struct Keys {
    holders: Holders,
    /// The invitations, by key, that this context issued, that a member joined with, or that are
    /// revoked. Details are known only for the ones that this context issued.
    invitations: BTreeMap<String, Option<IssuedInvitation>>,
}

impl Keys {
    /// Asks the connected agent for the roster, and adds the invitations in this context's log.
    async fn fetch(session: &Session) -> Result<Self, Failure> {
        let via = &session.cluster_state.via;
        let mut replies = session.stream_unsigned(via, Request::Holders).await?;
        let Some(ReplyPart::Holders { holders }) = replies.next().await? else {
            return Err(FailureKind::Failed.because(format!("{via} did not list the keys")));
        };
        let used = holders.entries.iter().map(|entry| &entry.invitation);
        let is_members_key = |key: &String| holders.entries.iter().any(|entry| entry.key == *key);
        let revoked = holders
            .revocations
            .iter()
            .map(|revocation| &revocation.key)
            .filter(|key| !is_members_key(key));
        let mut invitations: BTreeMap<_, _> =
            used.chain(revoked).map(|key| (key.clone(), None)).collect();
        if let Access::Context(context) = &*session.connection.access {
            for issued in invitations::read(context) {
                invitations.insert(issued.key.clone(), Some(issued));
            }
        }
        Ok(Self {
            holders,
            invitations,
        })
    }

    /// The member who holds that key, or all who joined with that invitation.
    fn members(&self, key: &str) -> impl Iterator<Item = &RosterEntry> {
        let entries = self.holders.entries.iter();
        entries.filter(move |entry| entry.key == key || entry.invitation == key)
    }

    fn names(&self, key: &str) -> Vec<&NodeName> {
        self.members(key).map(|entry| &entry.name).collect()
    }

    fn issued(&self, invitation: &str) -> Option<&IssuedInvitation> {
        self.invitations.get(invitation)?.as_ref()
    }

    fn role(&self, invitation: &str) -> Option<Role> {
        match self.issued(invitation) {
            Some(issued) => Some(issued.role),
            None => self.members(invitation).next().map(|entry| entry.role),
        }
    }

    /// When an invitation expires, in Unix milliseconds. Only known if this context issued it.
    fn expiry(&self, invitation: &str) -> Option<i64> {
        Some(self.issued(invitation)?.expires_unix_ms)
    }

    /// The key that the user means by a token, a member's name, or the end of a key.
    fn find(&self, what: &str) -> Result<String, Failure> {
        if what.trim_start().starts_with("zwerm1-") {
            return Ok(Invitation::from_token(what)?.key());
        }
        let entries = &self.holders.entries;
        let (revoked, valid): (Vec<_>, Vec<_>) = entries
            .iter()
            .filter(|entry| entry.name.as_str() == what)
            .partition(|entry| self.holders.revoker_of(entry).is_some());
        let mut found: BTreeSet<_> = valid.iter().map(|entry| &entry.key).collect();
        if what.len() >= SHORT_KEY_LENGTH {
            let keys = entries
                .iter()
                .map(|entry| &entry.key)
                .chain(self.invitations.keys());
            found.extend(keys.filter(|key| key.ends_with(what)));
        }
        if found.is_empty() {
            found.extend(revoked.first().map(|entry| &entry.key));
        }
        let text = match Vec::from_iter(found)[..] {
            [only] => return Ok(only.clone()),
            [] => format!("no member or invitation is known as \"{what}\""),
            ref several => {
                let keys = list(several.iter().map(|key| short(key)));
                format!("\"{what}\" may mean {keys}: give one of these keys")
            }
        };
        let hint = "`zwerm cluster list` shows the names and keys";
        Err(FailureKind::Failed.because(text).hint(hint))
    }
}

fn short(key: &str) -> String {
    let start = key.char_indices().rev().nth(SHORT_KEY_LENGTH - 1);
    key[start.map_or(0, |(at, _)| at)..].to_owned()
}
