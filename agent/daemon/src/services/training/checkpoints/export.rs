//! Making a model's files from a checkpoint: safetensors, in shards if they are large.

use std::io;

use serde_json::{Map, json};
use zwerm_core::tensor::Dtype;
use zwerm_local::safetensors_header::{self, TensorEntry};
use zwerm_proto::training::StoredTensor;

use super::file::Reader;

/// The most bytes in a shard, unless a single tensor is larger.
pub const MAX_SHARD_BYTES: u64 = 5_000_000_000;

/// Makes the model's files, a piece at a time. `append` is given a file's name and its next piece.
pub fn export(
    reader: &mut Reader,
    shard_size: u64,
    mut append: impl FnMut(&str, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let model = reader.manifest.model.clone();
    for (stem, tensors) in &model.weights {
        let shards = split_into_shards(tensors, shard_size);
        let mut weight_map = Map::new();
        for (shard, number) in shards.iter().zip(1..) {
            let name = match shards.len() {
                1 => format!("{stem}.safetensors"),
                count => format!("{stem}-{number:05}-of-{count:05}.safetensors"),
            };
            append(&name, &header(shard)?)?;
            for tensor in shard {
                weight_map.insert(tensor.name.clone(), json!(name));
                let range = tensor.offset..tensor.offset.saturating_add(tensor.bytes);
                reader.read(range, |piece| match tensor.narrow_to {
                    Some(dtype) => append(&name, &dtype.cast_from_f32(piece)),
                    None => append(&name, piece),
                })?;
            }
        }
        if shards.len() > 1 {
            let total = tensors
                .iter()
                .map(exported_bytes)
                .fold(0, u64::saturating_add);
            let index = json!({ "metadata": { "total_size": total }, "weight_map": weight_map });
            append(
                &format!("{stem}.safetensors.index.json"),
                format!("{index:#}\n").as_bytes(),
            )?;
        }
    }
    (model.texts.iter()).try_for_each(|(name, text)| append(name, text.as_bytes()))
}

/// The tensor's size in the exported file. One that is cast on export is stored as f32.
fn exported_bytes(tensor: &StoredTensor) -> u64 {
    let cast_bytes = |dtype: Dtype| tensor.bytes / size_of::<f32>() as u64 * dtype.size() as u64;
    tensor.narrow_to.map_or(tensor.bytes, cast_bytes)
}

/// Splits the tensors into shards of at most `limit` bytes, and orders each for alignment.
fn split_into_shards(tensors: &[StoredTensor], limit: u64) -> Vec<Vec<&StoredTensor>> {
    let mut shards = Vec::<Vec<_>>::new();
    let mut filled = 0u64;
    for tensor in tensors {
        filled = filled.saturating_add(exported_bytes(tensor));
        match shards.last_mut() {
            Some(shard) if filled <= limit => shard.push(tensor),
            _ => {
                shards.push(vec![tensor]);
                filled = exported_bytes(tensor);
            }
        }
    }
    // With the widest elements first, each tensor is aligned.
    let element_size = |tensor: &StoredTensor| {
        let elements = tensor
            .shape
            .iter()
            .fold(1, |product: u64, dim| product.saturating_mul(*dim));
        exported_bytes(tensor).checked_div(elements)
    };
    for shard in &mut shards {
        shard.sort_by_key(|tensor| std::cmp::Reverse(element_size(tensor)));
    }
    shards
}

/// The safetensors header of one shard.
fn header(shard: &[&StoredTensor]) -> io::Result<Vec<u8>> {
    let mut entries = Vec::new();
    for tensor in shard {
        entries.push(TensorEntry {
            name: tensor.name.clone(),
            dtype: serde_json::from_value(json!(tensor.dtype))?,
            shape: tensor.shape.iter().map(|&dim| dim as usize).collect(),
            bytes: exported_bytes(tensor) as usize,
        });
    }
    let format = ("format".to_owned(), "pt".to_owned());
    safetensors_header::encode(Some([format].into()), entries)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use safetensors::SafeTensors;

    use super::*;

    const GOLDEN: &str = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/golden/kept-1/checkpoints"
    );

    fn files(shard_size: u64) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::<_, Vec<u8>>::new();
        let append = |name: &str, bytes: &[u8]| {
            files.entry(name.to_owned()).or_default().extend(bytes);
            Ok(())
        };
        let file = std::fs::read_dir(GOLDEN).unwrap().next().unwrap().unwrap();
        export(&mut Reader::open(&file.path()).unwrap(), shard_size, append).unwrap();
        files
    }

    #[test]
    fn a_model_beyond_the_limit_is_cut_into_shards_that_hold_the_same_tensors() {
        let whole = &files(MAX_SHARD_BYTES)["model.safetensors"];
        let whole = SafeTensors::deserialize(whole).unwrap();
        let total: u64 = whole.iter().map(|(_, view)| view.data().len() as u64).sum();
        assert!(files(total).contains_key("model.safetensors"));

        let sharded = files(total - 1);
        assert_eq!(sharded.len(), 3);
        let index: serde_json::Value =
            serde_json::from_slice(&sharded["model.safetensors.index.json"]).unwrap();
        assert_eq!(index["metadata"]["total_size"], total);
        for (name, view) in whole.iter() {
            let shard = &sharded[index["weight_map"][name].as_str().unwrap()];
            assert_eq!(
                SafeTensors::deserialize(shard)
                    .unwrap()
                    .tensor(name)
                    .unwrap(),
                view
            );
        }
    }
}
