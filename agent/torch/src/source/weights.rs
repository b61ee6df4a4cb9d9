//! A model's tensors by name, from one shard or many. A shard is fetched when it is first needed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tch::Tensor;
use xxhash_rust::xxh3::xxh3_128;
use zwerm_core::serving::{Progress, Proof};
use zwerm_proto::FailureKind;
use zwerm_proto::worker::Setup;

use super::shard::Shard;
use super::{Report, Source};
use crate::model::{Config, Tensors};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub struct Weights {
    pub source: Source,
    pub proof: Proof,
    /// From a tensor's name to its shard's. With none, all are in one file.
    index: Option<BTreeMap<String, String>>,
    shards: BTreeMap<String, Shard>,
    digests: PathBuf,
    report: Report,
}

impl Weights {
    /// Every shard that is here already is checked, and goes into the proof.
    pub fn open(setup: &Setup, report: Report) -> Result<(Self, Config)> {
        let source = Source::open(setup.origin.clone(), report.clone())?;
        let config = source.json("config.json")?;
        let config = Config::parse(&config.with_context(|| lacks(&source, "config.json"))?)?;
        let index = source.json(INDEX)?.map(serde_json::from_value::<Index>);
        let index = index.transpose().context(INDEX)?.map(|i| i.weight_map);
        let names: BTreeSet<_> = match &index {
            Some(index) => index.values().cloned().collect(),
            None => [WHOLE.to_owned()].into(),
        };
        for name in &names {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            let is_plain = name.chars().all(is_plain) && !name.starts_with('.');
            ensure!(
                is_plain,
                "{INDEX} names {name:?}, which is no plain file name"
            );
        }
        let described = format!("{} {names:?}", config.identity());
        let mut weights = Self {
            proof: Proof {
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
            digests: setup.digests.clone(),
            report,
        };
        for name in &names {
            let path = match &weights.source {
                Source::Folder(folder) => folder.join(name),
                Source::Hub(hub) => hub.cached(name),
            };
            if path.is_file() {
                weights.add(name, &path)?;
            }
        }
        if let (Source::Folder(_), Some(first)) = (&weights.source, names.first()) {
            ensure!(!weights.shards.is_empty(), lacks(&weights.source, first));
        }
        Ok((weights, config))
    }

    fn add(&mut self, name: &str, path: &Path) -> Result<()> {
        let advanced = |done, total| {
            (self.report)(format!("checking {name}"), Some(Progress { done, total }));
        };
        let opened = Shard::open(path).and_then(|s| Ok((s.digest(&self.digests, advanced)?, s)));
        let (digest, shard) = opened.map_err(|error| {
            let text = format!("cannot use {}: {error:#}", path.display());
            (FailureKind::Failed.because(text)).hint("remove that file, and copy or fetch it again")
        })?;
        self.proof.shards.insert(name.to_owned(), digest);
        self.shards.insert(name.to_owned(), shard);
        Ok(())
    }

    /// Its shard and its name there. A base model's tensors lack the prefix of a whole one's.
    fn find(&mut self, name: &str) -> Result<Option<(&Shard, String)>> {
        let names = ["", "model.", "transformer."].map(|prefix| format!("{prefix}{name}"));
        let file = match &self.index {
            None => Some(WHOLE.to_owned()),
            Some(index) => names.iter().find_map(|name| index.get(name)).cloned(),
        };
        let Some(file) = file else { return Ok(None) };
        if !self.shards.contains_key(&file) {
            let path = self.source.file(&file)?;
            self.add(&file, &path.with_context(|| lacks(&self.source, &file))?)?;
        }
        let shard = &self.shards[&file];
        let name = names.into_iter().find(|n| shard.table.info(n).is_some());
        Ok(name.map(|name| (shard, name)))
    }
}

impl Tensors for Weights {
    fn rows(&mut self, name: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor> {
        let Some((shard, found)) = self.find(name)? else {
            bail!("its weights have no tensor {name}");
        };
        (shard.read(&found, shape, rows)).with_context(|| format!("tensor {found}"))
    }
}

fn lacks(source: &Source, file: &str) -> String {
    let note = match file {
        WHOLE => " (only safetensors weights are read)",
        _ => "",
    };
    match source {
        Source::Folder(folder) => format!("there is no {}{note}", folder.join(file).display()),
        Source::Hub(hub) => match hub.excuse() {
            Some(cause) => format!("{file} is not in the cache, and {cause}"),
            None => format!("it has no {file}{note}"),
        },
    }
}
