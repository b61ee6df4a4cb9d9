//! Opens a Parquet file, and works out how much memory its pages need.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::{ArrowBinaryType, ArrowStringType, ProjectionMask};
use parquet::basic::{LogicalType, Type as PhysicalType};
use parquet::column::page::PageReader;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type, TypePtr};

use super::arrow_values::{self, Column, LogicalKind};
use super::columnar::{ColumnarReader, Footprint, catch_panics};
use crate::Control;
use crate::error::{Cannot, Result};
use crate::source::Source;

/// The approximate memory that one batch of rows may take.
const BATCH_BYTES: u64 = 1 << 20;
const MAX_BATCH_ROWS: u64 = 256;
/// A smaller column chunk is counted as one page, without reading its pages' headers.
const SMALL_CHUNK: u64 = 256 << 10;
const INT96_BYTES: i32 = 12;

pub struct ParquetFile {
    file: File,
    metadata: ArrowReaderMetadata,
    /// The indices of the chosen leaf columns.
    leaves: Vec<usize>,
    columns: Vec<Column>,
    batch_rows: usize,
    pub footprint: Footprint,
}

/// The memory that reading one column chunk takes, in bytes.
#[derive(Default)]
struct ChunkCost {
    /// The dictionary, and the data pages that are held at once.
    held: u64,
    /// The largest compressed page. Only one page is decompressed at a time.
    stored: u64,
    /// The size of a row in the page with the longest values.
    row_bytes: u64,
}

impl ParquetFile {
    pub fn open(source: &Source, control: &Control) -> Result<Self> {
        let path = &source.path;
        let file = control.open(&source.path)?;
        // Views point into the pages, so a dictionary's long values are not copied for each row.
        let options = ArrowReaderOptions::new()
            .with_skip_arrow_metadata(true)
            .with_arrow_string_type(Some(ArrowStringType::Utf8View))
            .with_arrow_binary_type(Some(ArrowBinaryType::BinaryView));
        let mut metadata =
            catch_panics(path, || ArrowReaderMetadata::load(&file, options.clone()))?;
        let schema = metadata.metadata().file_metadata().schema_descr_ptr();
        if schema
            .columns()
            .iter()
            .any(|leaf| logical_kind(leaf) == LogicalKind::Int96)
        {
            metadata = catch_panics(path, || {
                let schema = SchemaDescriptor::new(int96_as_bytes(&schema.root_schema_ptr())?);
                ArrowReaderMetadata::load(&file, options.with_parquet_schema(schema.into()))
            })?;
        }
        let roots = schema.root_schema().get_fields();
        let chosen = source.choose_columns(&roots.iter().map(|f| f.name()).collect::<Vec<_>>())?;
        let leaves: Vec<_> = (0..schema.num_columns())
            .filter(|&leaf| chosen.contains(&schema.get_column_root_idx(leaf)))
            .collect();
        let fields = metadata
            .schema()
            .project(&chosen)
            .cannot("read", path)?
            .fields;
        let mut logical_kinds = leaves
            .iter()
            .map(|&leaf| logical_kind(&schema.column(leaf)));
        let columns = arrow_values::columns(path, &fields, |_| {
            logical_kinds.next().unwrap_or(LogicalKind::Plain)
        })?;
        let mut opened = Self {
            file,
            metadata,
            leaves,
            columns,
            batch_rows: 1,
            footprint: Footprint {
                bytes: 0,
                memory: 0,
            },
        };
        catch_panics(path, || opened.measure())?;
        Ok(opened)
    }

    /// Sets `footprint` and `batch_rows` from the sizes of the pages.
    fn measure(&mut self) -> ParquetResult<()> {
        let headers = Arc::new(PageHeaders {
            file: self.file.try_clone()?,

            sizes: Mutex::default(),
        });
        let mut pages = 0;
        let mut row_bytes = 1;
        for group in self.metadata.metadata().row_groups() {
            let mut all = ChunkCost::default();
            let rows = group.num_rows().max(1) as u64;
            for chunk in self.leaves.iter().map(|&leaf| group.column(leaf)) {
                let cost = chunk_cost(&headers, chunk, rows)?;
                all.held += cost.held;
                all.stored = all.stored.max(cost.stored);
                all.row_bytes += cost.row_bytes;
                self.footprint.bytes += chunk.uncompressed_size().max(0) as u64;
            }
            pages = pages.max(all.held + all.stored);
            row_bytes = row_bytes.max(all.row_bytes);
        }
        self.batch_rows = (BATCH_BYTES / row_bytes).clamp(1, MAX_BATCH_ROWS) as usize;
        let metadata = self.metadata.metadata().memory_size() as u64;
        self.footprint.memory = pages + metadata + row_bytes * self.batch_rows as u64;
        Ok(())
    }

    /// Starts reading the chosen columns. Each row group gets its own reader, so that its pages are
    /// freed before the next group's are loaded.
    pub fn read(self) -> ColumnarReader {
        let Self {
            file,
            metadata,
            leaves,
            columns,
            batch_rows,
            ..
        } = self;
        let groups = metadata.metadata().num_row_groups();
        let rows = metadata.metadata().file_metadata().num_rows().max(0) as u64;
        let open = move |group| -> ParquetResult<_> {
            let mask = ProjectionMask::leaves(metadata.parquet_schema(), leaves.iter().copied());
            ParquetRecordBatchReaderBuilder::new_with_metadata(file.try_clone()?, metadata.clone())
                .with_row_groups(vec![group])
                .with_projection(mask)
                .with_batch_size(batch_rows)
                .build()
        };
        let batches = (0..groups).map(open).flat_map(|opened| {
            let (reader, error) = match opened {
                Ok(reader) => (Some(reader), None),
                Err(error) => (None, Some(Err(error.into()))),
            };
            reader.into_iter().flatten().chain(error)
        });
        ColumnarReader::new(batches, columns, rows)
    }
}

fn logical_kind(leaf: &ColumnDescPtr) -> LogicalKind {
    match (leaf.physical_type(), leaf.logical_type_ref()) {
        (PhysicalType::INT96, _) => LogicalKind::Int96,
        (_, Some(LogicalType::Uuid)) => LogicalKind::Uuid,
        _ => LogicalKind::Plain,
    }
}

/// Rewrites a schema so that INT96 columns are read as 12 raw bytes. The `parquet` crate would read
/// them as i64 nanoseconds, which overflow before 1677 and after 2262.
fn int96_as_bytes(kind: &TypePtr) -> ParquetResult<TypePtr> {
    Ok(Arc::new(match &**kind {
        Type::GroupType { basic_info, fields } => Type::GroupType {
            basic_info: basic_info.clone(),
            fields: fields
                .iter()
                .map(int96_as_bytes)
                .collect::<ParquetResult<_>>()?,
        },
        leaf if leaf.get_physical_type() == PhysicalType::INT96 => {
            Type::primitive_type_builder(leaf.name(), PhysicalType::FIXED_LEN_BYTE_ARRAY)
                .with_length(INT96_BYTES)
                .with_repetition(leaf.get_basic_info().repetition())
                .build()?
        }
        leaf => leaf.clone(),
    }))
}

fn chunk_cost(
    headers: &Arc<PageHeaders>,
    chunk: &ColumnChunkMetaData,
    rows: u64,
) -> ParquetResult<ChunkCost> {
    /// The memory for one decoded value or its view, with its repetition and definition levels.
    const BYTES_PER_VALUE: u64 = 20;
    let size = chunk.uncompressed_size().max(0) as u64;
    let values_per_row = (chunk.num_values().max(1) as u64).div_ceil(rows);
    if size <= SMALL_CHUNK {
        let row_bytes = size / rows + values_per_row * BYTES_PER_VALUE;
        return Ok(ChunkCost {
            held: size,
            stored: size,
            row_bytes,
        });
    }
    let mut pages = SerializedPageReader::new(headers.clone(), chunk, rows as usize, None)?;
    let mut cost = ChunkCost::default();
    let mut previous = 0;
    let mut dictionary = 0;
    while let Some(page) = pages.peek_next_page()? {
        let (size, stored) = headers.sizes.lock().take().unwrap_or((size, size));
        let values = page.num_levels.unwrap_or(1).max(1) as u64;
        cost.stored = cost.stored.max(stored);
        if page.is_dict {
            dictionary = size;
        } else {
            cost.held = cost.held.max(previous + size);
            cost.row_bytes = cost
                .row_bytes
                .max((size / values + BYTES_PER_VALUE) * values_per_row);
            previous = size;
        }
        pages.skip_next_page()?;
    }
    cost.held += dictionary;
    Ok(cost)
}

/// A file that records the sizes in each page header as it is read, since the `parquet` crate does
/// not expose them.
struct PageHeaders {
    file: File,
    /// The latest page's uncompressed and compressed sizes.
    sizes: Mutex<Option<(u64, u64)>>,
}

impl Length for PageHeaders {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for PageHeaders {
    type T = <File as ChunkReader>::T;

    /// A header starts with three integers: the page's type and its two sizes.
    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        let mut header = self
            .file
            .get_read(start)?
            .bytes()
            .map_while(std::io::Result::ok);
        let [kind, size, stored] = [(); 3].map(|()| thrift_integer(&mut header));
        *self.sizes.lock() = kind.and(size.zip(stored));
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        self.file.get_bytes(start, length)
    }
}

/// Reads the next field of a struct in Thrift's compact protocol, if it is a non-negative i32.
fn thrift_integer(bytes: &mut impl Iterator<Item = u8>) -> Option<u64> {
    const NEXT_FIELD_I32: u8 = 0x15;
    bytes.next().filter(|byte| *byte == NEXT_FIELD_I32)?;
    let mut zigzag = 0;
    for shift in (0..35).step_by(7) {
        let byte = bytes.next()?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (zigzag & 1 == 0).then_some(zigzag >> 1);
        }
    }
    None
}
