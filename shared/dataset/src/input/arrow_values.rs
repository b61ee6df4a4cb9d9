//! Converts Arrow values to plain data, which JSON and a pickle without classes can hold.

use std::ops::Range;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::temporal_conversions::timestamp_s_to_datetime;
use arrow_array::types::{
    self, ArrowPrimitiveType, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type,
    Float16Type, Float32Type, Float64Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef, downcast_dictionary_array};
use arrow_schema::{DataType, Field, Fields, TimeUnit};
use num_bigint::BigInt;

use super::record::{Record, RecordResult, record_error};
use crate::error::{Result, failed};
use crate::value::{Container, JsonWriter, Scalar, Sink};

const SECONDS_PER_DAY: i64 = 86_400;
/// The Julian day of 1970-01-01.
const UNIX_JULIAN_DAY: i64 = 2_440_588;

/// How to interpret a fixed-size binary column, which its Arrow type does not say.
#[derive(Clone, Copy, PartialEq)]
pub enum LogicalKind {
    Plain,
    /// A UUID of 16 bytes.
    Uuid,
    /// Parquet's legacy timestamp of 12 bytes: nanoseconds, and then a Julian day.
    Int96,
}

/// A column's name, and those of its nested columns.
pub struct Column {
    name: String,
    logical_kind: LogicalKind,
    children: Vec<Column>,
}

/// One row of a record batch, or one value of a struct column.
pub struct Row<'a> {
    pub columns: &'a [Column],
    pub arrays: &'a [ArrayRef],
    pub index: usize,
}

/// Builds the columns of a schema, and refuses a type that has no plain form. `logical_kind` is
/// called for each leaf, depth first.
pub fn columns(
    path: &Path,
    fields: &Fields,
    mut logical_kind: impl FnMut(&Field) -> LogicalKind,
) -> Result<Vec<Column>> {
    let column = |field: &Field| {
        Column::new(field, field.data_type(), &mut logical_kind).map_err(|kind| {
            let path = path.display();
            let name = field.name();
            failed(format!(
                "{path}: the column \"{name}\" has the type {kind}, which is not read"
            ))
            .hint("leave it out with --columns, or cast it to a number or to text")
        })
    };
    fields.iter().map(AsRef::as_ref).map(column).collect()
}

impl Column {
    fn new(
        field: &Field,
        kind: &DataType,
        logical_kind: &mut impl FnMut(&Field) -> LogicalKind,
    ) -> std::result::Result<Self, &'static str> {
        let inner = match kind {
            DataType::Interval(_) => return Err("INTERVAL"),
            DataType::Union(..) => return Err("union"),
            DataType::RunEndEncoded(..) => return Err("run_end_encoded"),
            DataType::Dictionary(_, values) => return Self::new(field, values, logical_kind),
            DataType::Struct(fields) => &fields[..],
            DataType::List(item)
            | DataType::LargeList(item)
            | DataType::ListView(item)
            | DataType::LargeListView(item)
            | DataType::FixedSizeList(item, _)
            | DataType::Map(item, _) => std::slice::from_ref(item),
            _ => &[],
        };
        let mut children = Vec::new();
        for child in inner {
            children.push(Self::new(child, child.data_type(), logical_kind)?);
        }
        Ok(Self {
            name: field.name().clone(),
            logical_kind: if inner.is_empty() {
                logical_kind(field)
            } else {
                LogicalKind::Plain
            },
            children,
        })
    }

    /// Sends the value at `index` of `array` to `sink`.
    fn emit(&self, array: &dyn Array, index: usize, sink: &mut impl Sink) -> RecordResult {
        if array.is_null(index) {
            sink.scalar(Scalar::Null);
            return Ok(());
        }
        let (items, range) = match array.data_type() {
            DataType::Struct(_) => {
                let columns = &self.children[..];
                let arrays = array.as_struct().columns();
                return Row {
                    columns,
                    arrays,
                    index,
                }
                .emit(sink);
            }
            DataType::Map(..) => return self.emit_map(array, index, sink),
            DataType::Dictionary(..) => {
                let (values, key) = downcast_dictionary_array! {
                    array => (array.values(), array.key(index)),
                    other => return Err(record_error(0, format!("{other} is no dictionary")))
                };
                return self.emit(values, key.unwrap_or(0), sink);
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                (
                    list.values(),
                    span(list.value_offsets()[index], list.value_length(index)),
                )
            }
            DataType::LargeList(_) => {
                let list = array.as_list::<i64>();
                (
                    list.values(),
                    span(list.value_offsets()[index], list.value_length(index)),
                )
            }
            DataType::ListView(_) => {
                let list = array.as_list_view::<i32>();
                (
                    list.values(),
                    span(list.value_offsets()[index], list.value_sizes()[index]),
                )
            }
            DataType::LargeListView(_) => {
                let list = array.as_list_view::<i64>();
                (
                    list.values(),
                    span(list.value_offsets()[index], list.value_sizes()[index]),
                )
            }
            DataType::FixedSizeList(_, length) => {
                let start = index as i64 * i64::from(*length);
                (
                    array.as_fixed_size_list().values(),
                    span(start, (*length).into()),
                )
            }
            _ => return self.emit_leaf(array, index, sink),
        };
        sink.open(Container::Array);
        for item in range {
            self.children[0].emit(items, item, sink)?;
        }
        sink.close(Container::Array);
        Ok(())
    }

    /// Sends a map as an object. A key that is not a string is replaced by its JSON text.
    fn emit_map(&self, array: &dyn Array, index: usize, sink: &mut impl Sink) -> RecordResult {
        let map = array.as_map();
        let key_and_value = &self.children[0].children;
        sink.open(Container::Object);
        for item in span(map.value_offsets()[index], map.value_length(index)) {
            let mut json = Vec::new();
            key_and_value[0].emit(map.keys(), item, &mut JsonWriter::new(&mut json))?;
            let key = serde_json::from_slice(&json).map_or(json, String::into_bytes);
            sink.scalar(Scalar::Text(&key));
            key_and_value[1].emit(map.values(), item, sink)?;
        }
        sink.close(Container::Object);
        Ok(())
    }

    fn emit_leaf(&self, array: &dyn Array, index: usize, sink: &mut impl Sink) -> RecordResult {
        let (big, text);
        sink.scalar(match array.data_type() {
            DataType::Null => Scalar::Null,
            DataType::Boolean => Scalar::Bool(array.as_boolean().value(index)),
            DataType::UInt64 => {
                let value = value::<UInt64Type>(array, index);
                big = BigInt::from(value);
                i64::try_from(value).map_or(Scalar::BigInt(&big), Scalar::Int)
            }
            DataType::Float16 => Scalar::Float(value::<Float16Type>(array, index).into()),
            DataType::Float32 => Scalar::Float(value::<Float32Type>(array, index).into()),
            DataType::Float64 => Scalar::Float(value::<Float64Type>(array, index)),
            DataType::Utf8 => Scalar::Text(array.as_string::<i32>().value(index).as_bytes()),
            DataType::LargeUtf8 => Scalar::Text(array.as_string::<i64>().value(index).as_bytes()),
            DataType::Utf8View => Scalar::Text(array.as_string_view().value(index).as_bytes()),
            DataType::Binary => Scalar::Bytes(array.as_binary::<i32>().value(index)),
            DataType::LargeBinary => Scalar::Bytes(array.as_binary::<i64>().value(index)),
            DataType::BinaryView => Scalar::Bytes(array.as_binary_view().value(index)),
            DataType::FixedSizeBinary(_) if self.logical_kind == LogicalKind::Plain => {
                Scalar::Bytes(array.as_fixed_size_binary().value(index))
            }
            _ => match integer(array, index) {
                Some(value) => Scalar::Int(value),
                None => {
                    let cause = || format!("the value of \"{}\" is out of range", self.name);
                    text = self
                        .text(array, index)
                        .ok_or_else(|| record_error(0, cause()))?;
                    Scalar::Text(text.as_bytes())
                }
            },
        });
        Ok(())
    }

    /// Formats a decimal, a UUID, a date or a time. Returns `None` if the value is out of range.
    fn text(&self, array: &dyn Array, index: usize) -> Option<String> {
        use TimeUnit::{Microsecond, Millisecond, Second};
        match array.data_type() {
            DataType::Decimal32(..) => Some(decimal::<Decimal32Type>(array, index)),
            DataType::Decimal64(..) => Some(decimal::<Decimal64Type>(array, index)),
            DataType::Decimal128(..) => Some(decimal::<Decimal128Type>(array, index)),
            DataType::Decimal256(..) => Some(decimal::<Decimal256Type>(array, index)),
            DataType::FixedSizeBinary(_) => {
                let bytes = array.as_fixed_size_binary().value(index);
                if self.logical_kind == LogicalKind::Uuid {
                    uuid(bytes)
                } else {
                    int96(bytes)
                }
            }
            DataType::Date32 => date(int::<types::Date32Type>(array, index) * SECONDS_PER_DAY),
            DataType::Date64 => date(int::<types::Date64Type>(array, index).div_euclid(1_000)),
            DataType::Time32(Second) => time(int::<types::Time32SecondType>(array, index), 0),
            DataType::Time32(_) => time(int::<types::Time32MillisecondType>(array, index), 3),
            DataType::Time64(_) => time(int::<types::Time64MicrosecondType>(array, index), 6),
            DataType::Timestamp(unit, zone) => {
                let (count, digits) = match unit {
                    Second => (int::<types::TimestampSecondType>(array, index), 0),
                    Millisecond => (int::<types::TimestampMillisecondType>(array, index), 3),
                    Microsecond => (int::<types::TimestampMicrosecondType>(array, index), 6),
                    TimeUnit::Nanosecond => return None,
                };
                let per_day = SECONDS_PER_DAY * 10i64.pow(digits);
                let day = date(count.div_euclid(per_day).checked_mul(SECONDS_PER_DAY)?)?;
                let offset = if zone.is_some() { " +00:00" } else { "" };
                Some(format!(
                    "{day} {}{offset}",
                    time(count.rem_euclid(per_day), digits)?
                ))
            }
            _ => None,
        }
    }
}

impl Record for Row<'_> {
    fn emit(&self, sink: &mut impl Sink) -> RecordResult {
        sink.open(Container::Object);
        for (column, array) in self.columns.iter().zip(self.arrays) {
            sink.scalar(Scalar::Text(column.name.as_bytes()));
            column.emit(array, self.index, sink)?;
        }
        sink.close(Container::Object);
        Ok(())
    }
}

fn span<T: Into<i64>>(start: T, length: T) -> Range<usize> {
    let start = start.into() as usize;
    start..start + length.into() as usize
}

fn value<T: ArrowPrimitiveType>(array: &dyn Array, index: usize) -> T::Native {
    array.as_primitive::<T>().value(index)
}

fn int<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &dyn Array, index: usize) -> i64 {
    value::<T>(array, index).into()
}

/// Reads an integer. Durations, and times in nanoseconds, are also given as counts of their unit.
fn integer(array: &dyn Array, index: usize) -> Option<i64> {
    use TimeUnit::{Microsecond, Millisecond, Nanosecond, Second};
    Some(match array.data_type() {
        DataType::Int8 => int::<types::Int8Type>(array, index),
        DataType::Int16 => int::<types::Int16Type>(array, index),
        DataType::Int32 => int::<types::Int32Type>(array, index),
        DataType::Int64 => int::<types::Int64Type>(array, index),
        DataType::UInt8 => int::<types::UInt8Type>(array, index),
        DataType::UInt16 => int::<types::UInt16Type>(array, index),
        DataType::UInt32 => int::<types::UInt32Type>(array, index),
        DataType::Time64(Nanosecond) => int::<types::Time64NanosecondType>(array, index),
        DataType::Timestamp(Nanosecond, _) => int::<types::TimestampNanosecondType>(array, index),
        DataType::Duration(Second) => int::<types::DurationSecondType>(array, index),
        DataType::Duration(Millisecond) => int::<types::DurationMillisecondType>(array, index),
        DataType::Duration(Microsecond) => int::<types::DurationMicrosecondType>(array, index),
        DataType::Duration(Nanosecond) => int::<types::DurationNanosecondType>(array, index),
        _ => return None,
    })
}

fn decimal<T: types::DecimalType>(array: &dyn Array, index: usize) -> String {
    array.as_primitive::<T>().value_as_string(index)
}

fn uuid(bytes: &[u8]) -> Option<String> {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes.try_into().ok()?));
    Some(
        [
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..],
        ]
        .join("-"),
    )
}

fn int96(bytes: &[u8]) -> Option<String> {
    const NANOS_PER_DAY: i64 = SECONDS_PER_DAY * 1_000_000_000;
    let (nanos, day) = bytes.split_first_chunk()?;
    let nanos = i64::from_le_bytes(*nanos);
    let day = i64::from(i32::from_le_bytes(day.try_into().ok()?)) - UNIX_JULIAN_DAY;
    let day = date((day + nanos.div_euclid(NANOS_PER_DAY)) * SECONDS_PER_DAY)?;
    let time = match nanos.rem_euclid(NANOS_PER_DAY) {
        nanos if nanos % 1_000 == 0 => time(nanos / 1_000, 6),
        nanos => time(nanos, 9),
    };
    Some(format!("{day} {}", time?))
}

fn date(unix_seconds: i64) -> Option<String> {
    Some(timestamp_s_to_datetime(unix_seconds)?.date().to_string())
}

/// Formats a time of day. `count` is the time since midnight, in units of `10^-digits` seconds.
fn time(count: i64, digits: u32) -> Option<String> {
    let seconds = count / 10i64.pow(digits);
    let fraction = count % 10i64.pow(digits);
    let clock = format!(
        "{:02}:{:02}:{:02}",
        seconds / 3_600,
        seconds / 60 % 60,
        seconds % 60
    );
    (count >= 0).then(|| match digits as usize {
        0 => clock,
        width => format!("{clock}.{fraction:0width$}"),
    })
}
