//! A checkpoint: a folder that Hugging Face's `transformers` opens as a model with its tokenizer.
//!
//! Only `model.safetensors` changes from one to the next, and it is replaced whole. Its metadata
//! says which round it is of.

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

const WEIGHTS: &str = "model.safetensors";
const MARK: &str = "zwerm";
const VERSION: u64 = 1;

/// The name and shape of each f32 tensor of a flat buffer, in order.
pub type Shapes = [(String, Vec<usize>)];

pub fn save(folder: &Path, shapes: &Shapes, mut values: &[u8], lineage: &Lineage) -> Result<()> {
    fs::create_dir_all(folder)?;
    for (name, json) in descriptions()? {
        let text = serde_json::to_vec_pretty(&json)?;
        if fs::read(folder.join(name)).ok().as_ref() != Some(&text) {
            files::replace(&folder.join(name), files::ORDINARY, &text)?;
        }
    }
    let mut tensors = Vec::new();
    for (name, shape) in shapes {
        let own = values.split_off(..4 * shape.iter().product::<usize>());
        let own = own.context("the weights are too few")?;
        tensors.push((name, TensorView::new(Dtype::F32, shape.clone(), own)?));
    }
    let mark = json!({ "version": VERSION, "round": lineage.position.round, "attempt": lineage.position.attempt });
    let metadata = [("format", "pt".to_owned()), (MARK, mark.to_string())];
    let metadata = HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value)));
    let bytes = safetensors::serialize(tensors, Some(metadata))?;
    Ok(files::replace(
        &folder.join(WEIGHTS),
        files::ORDINARY,
        &bytes,
    )?)
}

/// `None` if the folder is new or empty. One with another model is an error, and stays as it is.
pub fn load(folder: &Path, shapes: &Shapes) -> Result<Option<(Vec<u8>, Lineage)>> {
    const FOREIGN: &str = "it holds a model that the built-in trainer did not write";
    let read = |name: &str| fs::read(folder.join(name)).ok();
    for (name, ours) in descriptions()? {
        let theirs = read(name).map(|text| serde_json::from_slice::<Value>(&text).ok());
        ensure!(theirs.is_none_or(|theirs| theirs == Some(ours)), FOREIGN);
    }
    if !folder.join(WEIGHTS).exists() {
        return Ok(None);
    }
    let bytes = fs::read(folder.join(WEIGHTS))?;
    let (_, header) =
        SafeTensors::read_metadata(&bytes).context(format!("{WEIGHTS} is damaged"))?;
    let mark = header.metadata().as_ref().and_then(|all| all.get(MARK));
    let mark: Value = serde_json::from_str(mark.context(FOREIGN)?)?;
    ensure!(
        mark["version"].as_u64() <= Some(VERSION),
        "it is of a later zwerm"
    );
    let (tensors, mut values) = (SafeTensors::deserialize(&bytes)?, Vec::new());
    for (name, shape) in shapes {
        let tensor = tensors.tensor(name)?;
        ensure!(
            tensor.dtype() == Dtype::F32 && tensor.shape() == shape,
            FOREIGN
        );
        values.extend_from_slice(tensor.data());
    }
    Ok(Some((values, serde_json::from_value(mark)?)))
}

fn descriptions() -> Result<[(&'static str, Value); 3]> {
    let mut config = serde_json::to_value(sums::config())?;
    config["architectures"] = json!(["LlamaForCausalLM"]);
    config["model_type"] = json!("llama");
    config["hidden_act"] = json!("silu");
    config["tie_word_embeddings"] = json!(false);
    config["bos_token_id"] = Value::Null;
    config["eos_token_id"] = json!(sums::END);
    config["dtype"] = json!("float32");
    let tokens = sums::ALPHABET.chars().zip(0..);
    let vocabulary: Map<_, _> = tokens.map(|(c, id)| (c.to_string(), json!(id))).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "decoder": { "type": "Fuse" },
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    });
    let usage = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "\n",
        "model_input_names": ["input_ids", "attention_mask"],
    });
    Ok([
        ("config.json", config),
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", usage),
    ])
}
