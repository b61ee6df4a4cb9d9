//! Reading a safetensors file into a flat buffer, and writing one with the mean in its place.
//!
//! The file is read rather than mapped, since a mapped file that shrinks kills its reader.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use safetensors::Dtype as Stored;
use safetensors::tensor::TensorInfo;

use zwerm_core::tensor::{Dtype, Layout, TensorSpec};
use zwerm_local::safetensors_header::{self, Header, TensorEntry};
use zwerm_local::{Arena, files};

/// Where a tensor's values are held.
enum Values {
    /// These bytes of the flat buffer.
    Averaged(Range<usize>),
    /// Integers and booleans, which stay as they are.
    Kept(Vec<u8>),
}

/// A file's metadata and tensors, except for the averaged values, which are in the flat buffer.
pub struct SafetensorsFile {
    metadata: Option<HashMap<String, String>>,
    tensors: Vec<(String, TensorInfo, Values)>,
}

/// The type in which a tensor is averaged, or `None` if the tensor is kept unchanged.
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

impl SafetensorsFile {
    /// Reads a file, with the tensors to be averaged in one flat buffer. `fits` is asked about the
    /// size of the data before any of it is read.
    pub fn read(
        path: &Path,
        fits: impl FnOnce(u64) -> Result<()>,
    ) -> Result<(Self, Layout, Arena)> {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        let file = File::open(path)?;
        let Header {
            metadata: header,
            data_start,
        } = safetensors_header::read(&file)?;
        let data_bytes = header.data_len() as u64;
        let present = file.metadata()?.len().saturating_sub(data_start);
        ensure!(
            present == data_bytes,
            "it is damaged: its tensors take {data_bytes} bytes, and it has {present}"
        );
        fits(data_bytes)?;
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
            file.read_exact_at(into, data_start + from as u64)?;
            tensors.push((name, info.clone(), values));
        }
        // Widest first keeps every tensor aligned.
        tensors.sort_by_key(|(_, info, _)| std::cmp::Reverse(info.dtype.bitsize()));
        let metadata = header.metadata().clone();
        Ok((Self { metadata, tensors }, layout, arena))
    }

    /// Writes the file with `mean` in place of the averaged values. Keys and tensors go in a fixed
    /// order, so equal contents make equal files.
    pub fn write(&self, path: &Path, mean: &[u8]) -> Result<()> {
        let data: Vec<&[u8]> = (self.tensors.iter())
            .map(|(_, _, values)| match values {
                Values::Averaged(range) => &mean[range.clone()],
                Values::Kept(bytes) => bytes,
            })
            .collect();
        let entries =
            (self.tensors.iter().zip(&data)).map(|((name, info, _), bytes)| TensorEntry {
                name: name.clone(),
                dtype: info.dtype,
                shape: info.shape.clone(),
                bytes: bytes.len(),
            });
        let header = safetensors_header::encode(self.metadata.clone(), entries)?;
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder)?;
        }
        Ok(files::replace_with(path, files::ORDINARY, |file| {
            file.write_all(&header)?;
            data.iter().try_for_each(|bytes| file.write_all(bytes))
        })?)
    }
}
