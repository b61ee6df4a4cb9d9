//! Writing records, and keeping them and the addresses on disk.

use std::sync::Arc;

use zwerm_core::cluster::{Level, RecordKey};
use zwerm_net::Peer;
use zwerm_proto::peer::Facts;
use zwerm_proto::{Failure, FailureKind};

use super::Cluster;

impl Cluster {
    /// Adds a key that has passed admission to the roster, if it is new.
    pub fn enrol(&self, peer: &Peer) {
        if let Some(record) = self.roster.enrol(peer) {
            self.endpoint.publish(&Facts {
                records: vec![record],
                ..Facts::default()
            });
            self.roster_changed();
        }
    }

    /// Signs a record, or with no value its tombstone, and tells every node that is up.
    pub fn write_record(
        self: &Arc<Self>,
        key: RecordKey,
        value: Option<Vec<u8>>,
    ) -> Result<(), Failure> {
        let is_full = || FailureKind::Failed.because("the cluster has no room for another record");
        let record = self.roster.write(key, value).ok_or_else(is_full)?;
        let (cluster, records) = (self.clone(), vec![record]);
        let facts = Facts {
            records,
            ..Facts::default()
        };
        self.endpoint.publish(&facts);
        tokio::spawn(async move { cluster.tell(facts).await });
        self.roster_changed();
        Ok(())
    }

    pub(super) fn roster_changed(&self) {
        self.roster
            .unwelcome()
            .iter()
            .for_each(|node| self.endpoint.disconnect(node));
        self.review_standing();
        self.choose_watched();
        self.services()
            .for_each(|service| service.records_changed());
        self.unsaved.notify_one();
        self.changed.send_replace(());
    }

    pub(super) async fn keep_saving(self: Arc<Self>) {
        loop {
            self.unsaved.notified().await;
            let (cluster, versions) = (self.clone(), self.roster.versions());
            if let Ok(true) = tokio::task::spawn_blocking(move || cluster.save()).await {
                self.services()
                    .for_each(|service| service.records_saved(&versions));
            }
        }
    }

    /// Says whether the records were saved.
    pub(super) fn save(&self) -> bool {
        let addresses = self.state.lock().addresses.to_file();
        let results = [self.roster.save(&self.folder), addresses.save(&self.folder)];
        for result in &results {
            if let Err(error) = result {
                self.events
                    .log(Level::Error, "state_not_saved", format!("{error:#}"));
            }
        }
        results[0].is_ok()
    }
}
