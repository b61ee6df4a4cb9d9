//! Making a model's files from a checkpoint: safetensors, in shards if they are large.

use std::io;

use serde_json::{Map, json};
use zwerm_core::tensor::Dtype;
use zwerm_local::safetensors_header::{self, TensorEntry};
use zwerm_proto::training::StoredTensor;

use super::file::Reader;

/// The most bytes in a shard, unless a single tensor is larger.
pub const SHARD: u64 = 5_000_000_000;

/// Makes the model's files, and passes each to `put` with its name, a piece at a time.
pub fn export(
    reader: &mut Reader,
    shard_size: u64,
    mut put: impl FnMut(&str, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let model = reader.manifest.model.clone();
    for (stem, tensors) in &model.weights {
        let shards = shards(tensors, shard_size);
        let mut places = Map::new();
        for (shard, number) in shards.iter().zip(1..) {
            let name = match shards.len() {
                1 => format!("{stem}.safetensors"),
                count => format!("{stem}-{number:05}-of-{count:05}.safetensors"),
            };
            put(&name, &header(shard)?)?;
            for tensor in shard {
                places.insert(tensor.name.clone(), json!(name));
                let range = tensor.offset..tensor.offset.saturating_add(tensor.bytes);
                reader.read(range, |piece| match tensor.narrow_to {
                    Some(dtype) => put(&name, &dtype.narrow(piece)),
                    None => put(&name, piece),
                })?;
            }
        }
        if shards.len() > 1 {
            let total = tensors.iter().map(size).fold(0, u64::saturating_add);
            let index = json!({ "metadata": { "total_size": total }, "weight_map": places });
            put(
                &format!("{stem}.safetensors.index.json"),
                format!("{index:#}\n").as_bytes(),
            )?;
        }
    }
    (model.texts.iter()).try_for_each(|(name, text)| put(name, text.as_bytes()))
}

/// The tensor's size in the exported file.
fn size(tensor: &StoredTensor) -> u64 {
    let narrowed = |narrow: Dtype| tensor.bytes / size_of::<f32>() as u64 * narrow.size() as u64;
    tensor.narrow_to.map_or(tensor.bytes, narrowed)
}

/// Splits the tensors into shards of at most `limit` bytes.
fn shards(tensors: &[StoredTensor], limit: u64) -> Vec<Vec<&StoredTensor>> {
    let mut shards = Vec::<Vec<_>>::new();
    let mut filled = 0u64;
    for tensor in tensors {
        filled = filled.saturating_add(size(tensor));
        match shards.last_mut() {
            Some(shard) if filled <= limit => shard.push(tensor),
            _ => {
                shards.push(vec![tensor]);
                filled = size(tensor);
            }
        }
    }
    // With the widest elements first, each tensor is aligned.
    let width = |tensor: &StoredTensor| {
        let elements = tensor
            .shape
            .iter()
            .fold(1, |all: u64, side| all.saturating_mul(*side));
        size(tensor).checked_div(elements)
    };
    for shard in &mut shards {
        shard.sort_by_key(|tensor| std::cmp::Reverse(width(tensor)));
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
            shape: tensor.shape.iter().map(|&side| side as usize).collect(),
            bytes: size(tensor) as usize,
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
        let put = |name: &str, bytes: &[u8]| {
            files.entry(name.to_owned()).or_default().extend(bytes);
            Ok(())
        };
        let file = std::fs::read_dir(GOLDEN).unwrap().next().unwrap().unwrap();
        export(&mut Reader::open(&file.path()).unwrap(), shard_size, put).unwrap();
        files
    }

    #[test]
    fn a_model_beyond_the_limit_is_cut_into_shards_that_hold_the_same_tensors() {
        let whole = &files(SHARD)["model.safetensors"];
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
