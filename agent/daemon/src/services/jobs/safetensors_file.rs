//! Reading a safetensors file into a flat buffer, and writing one with the mean in its place.
//!
//! The file is read rather than mapped, since a mapped file that shrinks kills its reader.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype as Stored;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;
use zwerm_core::tensor::{Dtype, Layout, TensorSpec};
use zwerm_local::{Arena, files};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

enum Values {
    /// These bytes of the flat buffer.
    Averaged(Range<usize>),
    /// Integers and booleans, which stay as they are.
    Kept(Vec<u8>),
}

/// All of a file but the values that are averaged.
pub struct SafetensorsFile {
    metadata: Option<BTreeMap<String, String>>,
    tensors: Vec<(String, TensorInfo, Values)>,
}

/// `None` for a type that stays local.
fn averaged_type(name: &str, stored: Stored) -> Result<Option<Dtype>> {
    use Stored::{BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    Ok(match stored {
        F64 => Some(Dtype::F64),
        F32 => Some(Dtype::F32),
        F16 => Some(Dtype::F16),
        BF16 => Some(Dtype::Bf16),
        BOOL | U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64 => None,
        other => {
            bail!("its tensor {name} is {other:?}; only F64, F32, F16 and BF16 can be averaged")
        }
    })
}

/// The header, and where the data starts.
fn read_header(file: &File) -> Result<(Metadata, u64)> {
    let (size, mut length) = (file.metadata()?.len(), [0; 8]);
    ensure!(
        size >= 8,
        "it is not a safetensors file: it has only {size} bytes"
    );
    file.read_exact_at(&mut length, 0)?;
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= MAX_HEADER.min(size - 8),
        "it is not a safetensors file, or is cut short"
    );
    let mut header = vec![0; length as usize];
    file.read_exact_at(&mut header, 8)?;
    let header: Metadata =
        serde_json::from_slice(&header).context("its safetensors header is damaged")?;
    let (has, needs) = (size - 8 - length, header.data_len() as u64);
    ensure!(
        has == needs,
        "it is cut short or damaged: its tensors take {needs} bytes, and it has {has}"
    );
    Ok((header, 8 + length))
}

impl SafetensorsFile {
    /// `fits` is asked about the size of the data before any of it is read.
    pub fn read(
        path: &Path,
        fits: impl FnOnce(u64) -> Result<()>,
    ) -> Result<(Self, Layout, Arena)> {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        let file = File::open(path)?;
        let (header, start) = read_header(&file)?;
        fits(header.data_len() as u64)?;
        let by_name: BTreeMap<_, _> = header.tensors().into_iter().collect();
        let mut specs = Vec::new();
        for (name, info) in &by_name {
            if let Some(dtype) = averaged_type(name, info.dtype)? {
                let shape = info.shape.iter().map(|&side| side as u64).collect();
                specs.push(TensorSpec {
                    name: name.clone(),
                    dtype,
                    shape,
                });
            }
        }
        let layout = Layout::try_from(specs)?;
        let mut arena = Arena::create(layout.bytes())?;
        let mut ranges = layout.ranges().iter().cloned();
        let mut tensors = Vec::new();
        for (name, info) in by_name {
            let (from, to) = info.data_offsets;
            let mut values = match averaged_type(&name, info.dtype)?.and_then(|_| ranges.next()) {
                Some(range) => Values::Averaged(range),
                None => Values::Kept(vec![0; to - from]),
            };
            let into = match &mut values {
                Values::Averaged(range) => &mut arena.bytes_mut()[range.clone()],
                Values::Kept(bytes) => bytes,
            };
            file.read_exact_at(into, start + from as u64)?;
            tensors.push((name, info.clone(), values));
        }
        // Widest first keeps every tensor aligned.
        tensors.sort_by_key(|(_, info, _)| std::cmp::Reverse(info.dtype.bitsize()));
        let metadata = header.metadata().clone().map(BTreeMap::from_iter);
        Ok((Self { metadata, tensors }, layout, arena))
    }

    /// Keys and tensors go in a fixed order, so equal contents make equal files.
    pub fn write(&self, path: &Path, mean: &[u8]) -> Result<()> {
        let data: Vec<&[u8]> = (self.tensors.iter())
            .map(|(_, _, values)| match values {
                Values::Averaged(range) => &mean[range.clone()],
                Values::Kept(bytes) => bytes,
            })
            .collect();
        let mut header = BTreeMap::new();
        header.extend(
            self.metadata
                .iter()
                .map(|metadata| ("__metadata__", json!(metadata))),
        );
        let mut end = 0;
        for ((name, info, _), bytes) in self.tensors.iter().zip(&data) {
            let data_offsets = (end, end + bytes.len());
            header.insert(
                name.as_str(),
                json!(TensorInfo {
                    data_offsets,
                    ..info.clone()
                }),
            );
            end = data_offsets.1;
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        path.parent().map(std::fs::create_dir_all).transpose()?;
        Ok(files::replace_with(path, files::ORDINARY, |file| {
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            data.iter().try_for_each(|bytes| file.write_all(bytes))
        })?)
    }
}
