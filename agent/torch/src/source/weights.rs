//! Finds a model's tensors by name, in one safetensors file or many shards. Each shard is fetched
//! when it is first needed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tch::{Kind, Tensor};
use xxhash_rust::xxh3::xxh3_128;
use zwerm_core::serving::{ModelFingerprint, Progress};
use zwerm_proto::FailureKind;
use zwerm_proto::worker::Setup;

use super::hub;
use super::shard::{Shard, peek_header, weights_dtype};
use super::{Reporter, Source};
use crate::model::{Config, TENSOR_PREFIXES, WeightSource, is_inert_tensor, tensor_names};

pub(super) const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub struct Weights {
    pub source: Source,
    /// Digests of the config and of each opened shard, by which nodes check that they serve the
    /// same model.
    pub fingerprint: ModelFingerprint,
    /// Maps each tensor's name to its shard's. `None` if all tensors are in one file.
    index: Option<BTreeMap<String, String>>,
    shards: BTreeMap<String, Shard>,
    /// The tensors that the model reads, without their prefix.
    expected: HashSet<String>,
    digests: PathBuf,
    report: Reporter,
}

impl Weights {
    /// Reads the config and the index. Every shard that is already on disk is checked, and added to
    /// the fingerprint.
    pub fn open(setup: &Setup, report: Reporter) -> Result<(Self, Config)> {
        let source = Source::open(setup.origin.clone(), report.clone())?;
        ensure!(
            !source.has(ADAPTER_CONFIG)?,
            FailureKind::Usage
                .because(format!("it has an {ADAPTER_CONFIG}, and adapters are not supported"))
                .hint("merge the adapter with PEFT's merge_and_unload(), and save that to a new folder")
        );
        let config = source.fields("config.json")?;
        let config = config.ok_or_else(|| source.missing_file_error("config.json"))?;
        let mut config = Config::parse(config, source.fields("generation_config.json")?)?;
        // If both are there, transformers reads the single file.
        let index: Option<Index> = match source.has(SINGLE_FILE)? {
            true => None,
            false => source.json(INDEX_FILE)?,
        };
        let index = index.map(|index| index.weight_map);
        let names: BTreeSet<_> = match &index {
            Some(index) => index.values().cloned().collect(),
            None => [SINGLE_FILE.to_owned()].into(),
        };
        for name in &names {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            let is_plain = name.chars().all(is_allowed) && !name.starts_with('.');
            ensure!(
                is_plain,
                "{INDEX_FILE} names {name:?}, which is no plain file name"
            );
        }
        let described = format!("{} {names:?}", config.identity());
        let mut weights = Self {
            fingerprint: ModelFingerprint {
                config: format!("{:032x}", xxh3_128(described.as_bytes())),
                revision: match &source {
                    Source::Hub(hub) => Some(hub.commit.clone()),
                    Source::Folder(_) => None,
                },
                shards: BTreeMap::new(),
            },
            source,
            index,
            shards: BTreeMap::new(),
            expected: tensor_names(&config).into_iter().collect(),
            digests: setup.digests.clone(),
            report,
        };
        if let Some(index) = &weights.index {
            weights.check_tensors(INDEX_FILE, index.keys())?;
        }
        for name in &names {
            let path = weights.source.path(name);
            if path.is_file() {
                weights.open_shard(name, &path)?;
            }
        }
        if let (Source::Folder(_), Some(first)) = (&weights.source, names.first()) {
            ensure!(
                !weights.shards.is_empty(),
                weights.source.missing_file_error(first)
            );
        }
        config.weights_dtype = weights.detect_dtype(&names).unwrap_or(config.weights_dtype);
        Ok((weights, config))
    }

    /// Reads the weights' dtype from a shard's header, since `config.json` often names none, or the
    /// wrong one.
    fn detect_dtype(&self, names: &BTreeSet<String>) -> Option<Kind> {
        match (self.shards.values().next(), &self.source) {
            (Some(shard), _) => weights_dtype(&shard.header),
            (None, Source::Hub(hub)) => weights_dtype(&peek_header(hub, names.first()?)?),
            (None, Source::Folder(_)) => None,
        }
    }

    fn open_shard(&mut self, name: &str, path: &Path) -> Result<()> {
        let on_progress = |done, total| {
            (self.report)(format!("checking {name}"), Some(Progress { done, total }));
        };
        let open = || {
            let shard = Shard::open(path)?;
            let checksum = match self.source {
                Source::Hub(_) => hub::Checksum::of_cached(path)?,
                Source::Folder(_) => None,
            };
            anyhow::Ok((shard.digest(&self.digests, checksum, on_progress)?, shard))
        };
        let (digest, shard) = open().map_err(|error| {
            let text = format!("cannot use {}: {error:#}", path.display());
            (FailureKind::Failed.because(text)).hint("remove that file, and copy or fetch it again")
        })?;
        let tensors = shard.header.offset_keys();
        self.check_tensors(name, tensors.iter())?;
        if let Some(index) = &self.index {
            let is_unlisted =
                |tensor: &&String| !index.contains_key(*tensor) && !is_inert_tensor(tensor);
            if let Some(tensor) = tensors.iter().find(is_unlisted) {
                bail!("{name} has the tensor {tensor}, which {INDEX_FILE} does not list");
            }
        }
        self.fingerprint.shards.insert(name.to_owned(), digest);
        self.shards.insert(name.to_owned(), shard);
        Ok(())
    }

    /// Refuses a tensor that the model would not use, since ignoring it might change the logits.
    fn check_tensors<'a>(&self, file: &str, names: impl Iterator<Item = &'a String>) -> Result<()> {
        let mut seen = HashSet::new();
        for name in names.filter(|name| !is_inert_tensor(name)) {
            let mut unprefixed = TENSOR_PREFIXES
                .iter()
                .filter_map(|prefix| name.strip_prefix(prefix));
            let Some(unprefixed) =
                unprefixed.find(|unprefixed| self.expected.contains(*unprefixed))
            else {
                bail!("{file} has the tensor {name}, which the model in config.json does not use");
            };
            ensure!(
                seen.insert(unprefixed),
                "{file} has the tensor {unprefixed} under two names"
            );
        }
        Ok(())
    }

    /// Returns the shard that holds a tensor, and the tensor's full name there.
    fn find(&mut self, name: &str) -> Result<Option<(&Shard, String)>> {
        let names = TENSOR_PREFIXES.map(|prefix| format!("{prefix}{name}"));
        let file = match &self.index {
            None => Some(SINGLE_FILE.to_owned()),
            Some(index) => names.iter().find_map(|name| index.get(name)).cloned(),
        };
        let Some(file) = file else { return Ok(None) };
        if !self.shards.contains_key(&file) {
            self.open_shard(&file, &self.source.fetch(&file)?)?;
        }
        let shard = &self.shards[&file];
        let name = names.into_iter().find(|n| shard.header.info(n).is_some());
        Ok(name.map(|name| (shard, name)))
    }
}

impl WeightSource for Weights {
    fn has(&mut self, name: &str) -> Result<bool> {
        Ok(self.find(name)?.is_some())
    }

    fn rows(&mut self, name: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor> {
        let Some((shard, found)) = self.find(name)? else {
            bail!("its weights have no tensor {name}");
        };
        (shard.read(&found, shape, rows)).with_context(|| format!("tensor {found}"))
    }
}
