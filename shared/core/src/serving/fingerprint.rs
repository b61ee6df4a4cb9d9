//! How two workers show that they have one and the same model, though each has only a part of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::clean;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelFingerprint {
    /// A digest of what the configuration says about the arithmetic, and of the shards' names.
    pub config: String,
    /// The hub's commit, which fixes the shards that it has not fetched too.
    pub revision: Option<String>,
    /// A digest of the tensors of each shard that it has read.
    pub shards: BTreeMap<String, String>,
}

/// What a server announces of its weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightsInfo {
    pub fingerprint: ModelFingerprint,
    /// It has served with them, so it is a newcomer that must give way.
    pub has_served: bool,
}

impl ModelFingerprint {
    /// What shows that they are different models, if anything does.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let differs = |(name, own): &(&String, &String)| {
            other.shards.get(*name).is_some_and(|theirs| theirs != *own)
        };
        let short = |commit: &str| clean(commit).chars().take(8).collect::<String>();
        match (&self.revision, &other.revision) {
            (Some(own), Some(theirs)) if own != theirs => {
                Some(format!("revisions {} and {}", short(own), short(theirs)))
            }
            _ if self.config != other.config => Some("config.json".to_owned()),
            _ => (self.shards.iter().find(differs)).map(|(name, _)| clean(name)),
        }
    }
}
