//! Revoking a key, and ending the connections of those who held it.
//!
//! The record `revoked/KEY` holds the operator's own signed command, so no node can make one up.
//! It has no tombstone, so none can take one back. The holder could come back with a new key, so
//! the record `closed/INVITATION` shuts its token to newcomers.

use std::sync::Arc;

use zwerm_core::cluster::{Duration, NodeName, Record, Role};
use zwerm_net::{Credential, Domain};
use zwerm_proto::command::{Action, Command, CommandResult};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::Signed;

use super::Cluster;
use crate::clock;

pub const REVOKED: &str = "revoked/";
pub const CLOSED: &str = "closed/";
/// Before each sweep. The first lets the command's answer and its record get out.
const PAUSE: Duration = Duration::from_millis(400);
/// Together they outlast a handshake that began before the record came.
const SWEEPS: usize = 15;

/// The operator who asked for that record, if one did.
pub fn revoker(credential: &Credential, record: &Record) -> Option<NodeName> {
    let signed = Cbor.decode(record.value.as_ref()?).ok()?;
    let (command, signer): (Command, _) = credential.verify(Domain::Command, &signed).ok()?;
    let key = record.key.strip_prefix(REVOKED)?.to_owned();
    (signer.role == Role::Operator && command.action == Action::Revoke { key })
        .then_some(signer.name)
}

impl Cluster {
    pub fn revoke(self: &Arc<Self>, key: &str, order: &Signed) -> CommandResult {
        let holders = self.roster.holders();
        if let Some(holder) = holders.entries.iter().find(|entry| entry.key == key) {
            self.write_record(format!("{CLOSED}{}", holder.invitation), Some(Vec::new()))?;
        }
        self.write_record(format!("{REVOKED}{key}"), Some(Cbor.encode(order)))?;
        Ok(format!("revoked {key}"))
    }

    pub(super) async fn keep_cutting(self: Arc<Self>) {
        let roster = &self.roster;
        let mut revocations = roster.revocations();
        loop {
            let sweeps = SWEEPS * usize::from(!revocations.borrow_and_update().is_empty());
            for _ in 0..sweeps {
                clock::sleep(PAUSE).await;
                self.endpoint
                    .cut(|peer| roster.check_unrevoked(peer).is_err());
                (roster.unwelcome().iter()).for_each(|node| self.endpoint.disconnect(node));
                if let Err(refusal) = roster.check_unrevoked(self.credential.identity()) {
                    self.refused.send_replace(Some(refusal));
                }
            }
            revocations.changed().await.ok();
        }
    }
}
