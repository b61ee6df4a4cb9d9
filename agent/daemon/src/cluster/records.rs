//! Writing records, and keeping them and the addresses on disk.

use std::sync::Arc;

use zwerm_core::cluster::RecordKey;
use zwerm_net::Peer;
use zwerm_proto::Failure;
use zwerm_proto::peer::Facts;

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

    /// Signs a record, or with no value its tombstone, stores it, and tells every node that is up.
    /// It waits for the disk. If it fails, nothing has changed.
    pub fn write_record(
        self: &Arc<Self>,
        key: RecordKey,
        value: Option<Vec<u8>>,
    ) -> Result<(), Failure> {
        let record = self.roster.write_durably(key, value)?;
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
        self.roster.file.save_soon();
        self.peers_file.save_soon();
        self.changed.send_replace(());
    }

    pub(super) fn keep_saving(self: &Arc<Self>) {
        let cluster = self.clone();
        tokio::spawn((self.roster.file.clone()).keep_saved(move || cluster.save_records()));
        let cluster = self.clone();
        tokio::spawn((self.peers_file.clone()).keep_saved(move || cluster.save_addresses()));
        tokio::spawn(self.folder.clone().keep_tending());
    }

    pub(super) fn save_records(&self) -> Result<(), Failure> {
        let versions = self.roster.versions();
        self.roster.save()?;
        self.services()
            .for_each(|service| service.records_saved(&versions));
        Ok(())
    }

    pub(super) fn save_addresses(&self) -> Result<(), Failure> {
        (self.peers_file).save(|| self.state.lock().addresses.to_file())
    }
}
