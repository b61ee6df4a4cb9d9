//! One safetensors file. It stays open, so a checkpoint that replaces it changes nothing here. It is
//! read and never mapped, so one that is cut short under the worker is an error and no crash.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tch::{Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;
use zwerm_local::files;

use super::hub::{Checksum, Hub};
use crate::model::is_inert_tensor;

const MAX_HEADER: u64 = 100 << 20;
/// With this many remembered, all are forgotten, and computed again as they are needed.
const MAX_DIGESTS: usize = 4_096;

pub struct Shard {
    file: File,
    /// Changes when its contents do.
    stamp: String,
    start: u64,
    pub table: Metadata,
}

fn stamp(file: &File) -> Result<String> {
    let m = file.metadata()?;
    let (device, inode, size) = (m.dev(), m.ino(), m.len());
    Ok(format!(
        "{device}-{inode}-{size}-{}-{}",
        m.mtime(),
        m.mtime_nsec()
    ))
}

/// The type of the largest tensor.
pub fn stored_kind(table: &Metadata) -> Option<Kind> {
    let tensors = table.tensors();
    let weights = tensors.iter().filter(|(name, _)| !is_inert_tensor(name));
    let (_, largest) =
        weights.max_by_key(|(name, info)| (info.shape.iter().product::<usize>(), *name))?;
    Some(match largest.dtype {
        Dtype::F16 => Kind::Half,
        Dtype::BF16 => Kind::BFloat16,
        _ => Kind::Float,
    })
}

/// Of a shard that has not been fetched. Whatever is wrong with it is named once it is.
pub fn peek_table(hub: &Hub, name: &str) -> Option<Metadata> {
    let length = u64::from_le_bytes(hub.peek(name, 8).ok()?.try_into().ok()?);
    let start = hub.peek(name, 8 + length.min(MAX_HEADER)).ok()?;
    serde_json::from_slice(&start[8..]).ok()
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let (size, mut first) = (file.metadata()?.len(), [0; 8]);
        ensure!(size >= 8, "it is cut off: it has only {size} bytes");
        file.read_exact_at(&mut first, 0)?;
        ensure!(
            &first != b"version ",
            "it is a Git LFS pointer: run `git lfs pull`"
        );
        let length = u64::from_le_bytes(first);
        ensure!(length <= MAX_HEADER, "it is no safetensors file");
        ensure!(
            8 + length <= size,
            "it is cut off: it ends within its header"
        );
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8)?;
        let table: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
        let whole = (8 + length).saturating_add(table.data_len() as u64);
        ensure!(
            size >= whole,
            "it is cut off: it has {size} of its {whole} bytes"
        );
        Ok(Self {
            stamp: stamp(&file)?,
            file,
            start: 8 + length,
            table,
        })
    }

    /// Those rows of a tensor that must have that shape.
    pub fn read(&self, name: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor> {
        let info = self.table.info(name).context("it is missing")?;
        let kind = match info.dtype {
            Dtype::F32 => Kind::Float,
            Dtype::F16 => Kind::Half,
            Dtype::BF16 => Kind::BFloat16,
            Dtype::F64 => Kind::Double,
            other => bail!("it is of type {other:?}, and weights must be floating-point"),
        };
        ensure!(
            info.shape
                .iter()
                .map(|&n| n as i64)
                .eq(shape.iter().copied()),
            "its shape is {:?}, and config.json implies {shape:?}",
            info.shape
        );
        let row = shape[1..].iter().product::<i64>() as usize * kind.elt_size_in_bytes();
        let mut bytes = vec![0; (rows.end - rows.start) as usize * row];
        let offset = info.data_offsets.0 + rows.start as usize * row;
        let read = (self.file).read_exact_at(&mut bytes, self.start + offset as u64);
        ensure!(
            stamp(&self.file)? == self.stamp,
            "its file has been written to since it was opened"
        );
        read?;
        let shape = [&[rows.end - rows.start], &shape[1..]].concat();
        Ok(Tensor::f_from_data_size(&bytes, &shape, kind)?)
    }

    /// Of its tensors, whatever their order and its metadata. It is remembered in `folder`, so a
    /// file is read, and compared with the `checksum` that the hub gave it, only once.
    pub fn digest(
        &self,
        folder: &Path,
        checksum: Option<Checksum>,
        mut advanced: impl FnMut(u64, u64),
    ) -> Result<String> {
        let noted = folder.join(&self.stamp);
        if let Some(digest) = fs::read_to_string(&noted).ok().filter(|d| d.len() == 32) {
            return Ok(digest);
        }
        if let Some(mut checksum) = checksum {
            advanced(0, self.table.data_len() as u64);
            let mut file = &self.file;
            file.rewind()?;
            io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut checksum)?;
            ensure!(
                checksum.matches(),
                "its contents do not match the hub's checksum"
            );
        }
        let mut tensors: Vec<_> = self.table.tensors().into_iter().collect();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        let (mut hasher, mut block, mut done) = (Xxh3::new(), vec![0; 1 << 20], 0);
        for (name, info) in tensors {
            hasher.update(format!("{name} {:?} {:?}", info.dtype, info.shape).as_bytes());
            let (start, end) = info.data_offsets;
            for at in (start..end).step_by(block.len()) {
                let piece = &mut block[..(end - at).min(1 << 20)];
                self.file.read_exact_at(piece, self.start + at as u64)?;
                hasher.update(piece);
            }
            done += (end - start) as u64;
            advanced(done, self.table.data_len() as u64);
        }
        let digest = format!("{:032x}", hasher.digest128());
        if fs::read_dir(folder).is_ok_and(|noted| noted.count() >= MAX_DIGESTS) {
            fs::remove_dir_all(folder).ok();
        }
        let written = fs::create_dir_all(folder)
            .and_then(|()| files::replace(&noted, files::ORDINARY, digest.as_bytes()));
        written.ok();
        Ok(digest)
    }
}
