//! Fingerprints by which two workers check that they have the same model, though each has read only
//! a part of it.
//!
//! Start at [`ModelFingerprint::difference`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::sanitize;

/// Identifies the parts of a model that one worker has read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelFingerprint {
    /// A digest of what the configuration says about the arithmetic, and of the shards' names.
    pub config: String,
    /// The hub's commit, which also fixes the shards that the worker has not fetched.
    pub revision: Option<String>,
    /// A digest of the tensors of each shard that the worker has read.
    pub shards: BTreeMap<String, String>,
}

/// What a server announces of its weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightsInfo {
    pub fingerprint: ModelFingerprint,
    /// The server has served with these weights, so a newcomer whose weights differ must give way.
    pub has_served: bool,
}

impl ModelFingerprint {
    /// Names what differs between two models, if the fingerprints show a difference.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let differs = |(name, own): &(&String, &String)| {
            other.shards.get(*name).is_some_and(|theirs| theirs != *own)
        };
        let short = |commit: &str| sanitize(commit).chars().take(8).collect::<String>();
        match (&self.revision, &other.revision) {
            (Some(own), Some(theirs)) if own != theirs => {
                Some(format!("revisions {} and {}", short(own), short(theirs)))
            }
            _ if self.config != other.config => Some("config.json".to_owned()),
            _ => (self.shards.iter().find(differs)).map(|(name, _)| sanitize(name)),
        }
    }
}
