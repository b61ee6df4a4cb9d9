//! Closes the connections of revoked keys.

use std::sync::Arc;

use zwerm_core::cluster::Duration;

use super::local_node::LocalNode;
use crate::node::clock;

/// The pause before each sweep. The first pause lets the command's answer and its record be sent.
const SWEEP_INTERVAL: Duration = Duration::from_millis(400);
/// Together, the sweeps outlast a handshake that began before the revocation arrived.
const SWEEPS: usize = 15;

/// Sweeps all connections after each revocation. If this agent itself is revoked, it is stopped.
pub async fn enforce(local: Arc<LocalNode>) {
    let mut revocations = local.roster.revocations();
    loop {
        let has_any = !revocations.borrow_and_update().is_empty();
        if has_any {
            for _ in 0..SWEEPS {
                clock::sleep(SWEEP_INTERVAL).await;
                sweep(&local);
            }
        }
        revocations.changed().await.ok();
    }
}

/// Closes the lanes and connections of revoked peers, and stops this agent if it is revoked.
fn sweep(local: &LocalNode) {
    let roster = &local.roster;
    local
        .endpoint
        .abort_lanes(|peer| roster.check_unrevoked(peer).is_err());
    for node in roster.unwelcome() {
        local.endpoint.disconnect(&node);
    }
    if let Err(refusal) = roster.check_unrevoked(local.credential.identity()) {
        local.expel(refusal);
    }
}
