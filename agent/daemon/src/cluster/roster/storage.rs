//! Keeps the records on disk, and rebuilds them from peers when that file is damaged.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zwerm_core::cluster::RecordKey;
use zwerm_proto::handshake::{Refusal, RefusalKind};
use zwerm_proto::{Failure, FailureKind};

use super::Roster;
use crate::node::state::Reading;

#[derive(Serialize, Deserialize)]
struct RecordsFile {
    /// Signed records in CBOR, in base64.
    records: Vec<String>,
}

impl Roster {
    /// Reads the records from disk, and begins a rebuild if any are lost. A damaged file stays in
    /// place until it is rebuilt, so that a restart does not hide the loss.
    pub(super) fn load_records(&self) -> Result<()> {
        let cause = match self.file.read::<RecordsFile>()? {
            Reading::Missing if self.marker().exists() => {
                self.begin_rebuilding("it is missing");
                return Ok(());
            }
            Reading::Missing => return Ok(()),
            Reading::Damaged(cause) => cause,
            Reading::Valid(RecordsFile { records }) => {
                let decoded = records.iter().filter_map(|text| BASE64.decode(text).ok());
                let valid =
                    decoded.filter(|signed| self.merge(signed) || self.verify(signed).is_some());
                match records.len() - valid.count() {
                    0 => return Ok(()),
                    bad => format!("{bad} of its records fail their check"),
                }
            }
        };
        self.file.keep_damaged(&cause)?;
        self.begin_rebuilding(&cause);
        Ok(())
    }

    fn begin_rebuilding(&self, cause: &str) {
        self.is_rebuilding.store(true, SeqCst);
        self.file.report_rebuilding(Some(cause));
    }

    /// The path of an empty file that exists once records have been saved. By it, a lost records
    /// file is told apart from a first start.
    fn marker(&self) -> PathBuf {
        self.file.path().with_extension("expected")
    }

    fn create_marker(&self) {
        File::create(self.marker()).ok();
    }

    /// Ends a rebuild, since this agent now has all the records of a peer.
    pub fn end_rebuilding(&self) {
        if self.is_rebuilding.swap(false, SeqCst) {
            self.file.report_rebuilding(None);
            self.file.save_soon();
        }
    }

    /// Fails while the records are being rebuilt, since nobody can tell then who is revoked.
    pub(super) fn check_not_rebuilding(&self) -> Result<(), Refusal> {
        let name = &self.credential.identity().name;
        match self.is_rebuilding.load(SeqCst) {
            true => Err(RefusalKind::Rebuilding.because(format!(
                "{name} has a damaged {}, and waits for another node to supply its records",
                self.file.path().display()
            ))),
            false => Ok(()),
        }
    }

    /// Blocks until the records are on disk. It does nothing during a rebuild, so that the damaged
    /// file stays, or while there are no records.
    pub fn save(&self) -> Result<(), Failure> {
        if self.check_not_rebuilding().is_err() || self.records.lock().iter().next().is_none() {
            return Ok(());
        }
        self.file
            .save_then(|| self.contents_with(None), || self.create_marker())
    }

    /// Signs and stores a record, and returns it. It takes effect only once it is on disk. With no
    /// value, it is a tombstone.
    pub fn write_durably(
        &self,
        key: RecordKey,
        value: Option<Vec<u8>>,
    ) -> Result<ByteBuf, Failure> {
        self.check_not_rebuilding()?;
        if !self.records.lock().has_room_for(&key) {
            return Err(FailureKind::Failed.because("the cluster has no room for another record"));
        }
        let signed = self.sign(key, value);
        let contents = || self.contents_with(Some(&signed));
        match self.file.save_then(contents, || self.merge(&signed))? {
            true => {
                self.create_marker();
                Ok(signed.into())
            }
            false => Err(FailureKind::Failed
                .because("another node changed the same thing just now")
                .hint("see how it stands, and give the command again")),
        }
    }

    /// The file's contents, with `new` added. If two records have the same key, loading keeps the
    /// newer.
    fn contents_with(&self, new: Option<&Vec<u8>>) -> RecordsFile {
        let records = self.records.lock();
        let signed = records.iter().map(|record| &record.signed).chain(new);
        RecordsFile {
            records: signed.map(|signed| BASE64.encode(signed)).collect(),
        }
    }
}
