//! Saves and loads the built-in trainer's checkpoint, which is a folder that transformers can open
//! as a model with its tokenizer.
//!
//! Only `model.safetensors` changes between saves, and it is replaced atomically. Its metadata
//! records the round.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, Value, json};
use zwerm_core::averaging::Lineage;
use zwerm_local::files;

use super::sums;

const WEIGHTS_FILE: &str = "model.safetensors";
const METADATA_KEY: &str = "zwerm";
const VERSION: u64 = 1;

/// The name and shape of each f32 tensor of a flat buffer, in order.
pub type Shapes = [(String, Vec<usize>)];

pub fn save(folder: &Path, shapes: &Shapes, mut values: &[u8], lineage: &Lineage) -> Result<()> {
    fs::create_dir_all(folder)?;
    for (name, json) in json_files()? {
        let text = serde_json::to_vec_pretty(&json)?;
        if fs::read(folder.join(name)).ok().as_ref() != Some(&text) {
            files::replace(&folder.join(name), files::ORDINARY, &text)?;
        }
    }
    let mut tensors = Vec::new();
    for (name, shape) in shapes {
        let data = values.split_off(..size_of::<f32>() * shape.iter().product::<usize>());
        let data = data.context("the weights are too few")?;
        tensors.push((name, TensorView::new(Dtype::F32, shape.clone(), data)?));
    }
    let record = json!({ "version": VERSION, "round": lineage.position.round, "attempt": lineage.position.attempt });
    let metadata = [
        ("format", "pt".to_owned()),
        (METADATA_KEY, record.to_string()),
    ];
    let metadata = HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value)));
    let bytes = safetensors::serialize(tensors, Some(metadata))?;
    Ok(files::replace(
        &folder.join(WEIGHTS_FILE),
        files::ORDINARY,
        &bytes,
    )?)
}

/// Returns the flat weights and their lineage, or `None` if the folder has no weights. Fails if the
/// folder holds another model, so that it is never overwritten.
pub fn load(folder: &Path, shapes: &Shapes) -> Result<Option<(Vec<u8>, Lineage)>> {
    const FOREIGN_MODEL: &str = "it holds a model that the built-in trainer did not write";
    let read = |name: &str| fs::read(folder.join(name)).ok();
    for (name, ours) in json_files()? {
        let theirs = read(name).map(|text| serde_json::from_slice::<Value>(&text).ok());
        ensure!(
            theirs.is_none_or(|theirs| theirs == Some(ours)),
            FOREIGN_MODEL
        );
    }
    if !folder.join(WEIGHTS_FILE).exists() {
        return Ok(None);
    }
    let bytes = fs::read(folder.join(WEIGHTS_FILE))?;
    let (_, header) =
        SafeTensors::read_metadata(&bytes).context(format!("{WEIGHTS_FILE} is damaged"))?;
    let record = header
        .metadata()
        .as_ref()
        .and_then(|all| all.get(METADATA_KEY));
    let record: Value = serde_json::from_str(record.context(FOREIGN_MODEL)?)?;
    ensure!(
        record["version"].as_u64() <= Some(VERSION),
        "it is of a later zwerm"
    );
    let tensors = SafeTensors::deserialize(&bytes)?;
    let mut values = Vec::new();
    for (name, shape) in shapes {
        let tensor = tensors.tensor(name)?;
        ensure!(
            tensor.dtype() == Dtype::F32 && tensor.shape() == shape,
            FOREIGN_MODEL
        );
        values.extend_from_slice(tensor.data());
    }
    Ok(Some((values, serde_json::from_value(record)?)))
}

/// Returns the name and contents of each config and tokenizer file.
fn json_files() -> Result<[(&'static str, Value); 3]> {
    let mut config = serde_json::to_value(sums::config())?;
    config["architectures"] = json!(["LlamaForCausalLM"]);
    config["model_type"] = json!("llama");
    config["hidden_act"] = json!("silu");
    config["tie_word_embeddings"] = json!(false);
    config["bos_token_id"] = Value::Null;
    config["eos_token_id"] = json!(sums::EOS_TOKEN_ID);
    config["dtype"] = json!("float32");
    let tokens = sums::ALPHABET.chars().zip(0..);
    let vocabulary: Map<_, _> = tokens.map(|(c, id)| (c.to_string(), json!(id))).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "decoder": { "type": "Fuse" },
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    });
    let tokenizer_config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "\n",
        "model_input_names": ["input_ids", "attention_mask"],
    });
    Ok([
        ("config.json", config),
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", tokenizer_config),
    ])
}
