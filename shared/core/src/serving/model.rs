//! The basic types of serving: spans of blocks, a model's shape, and the operator's choices.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const MAX_BLOCKS: usize = 1_024;
const MAX_HIDDEN: usize = 1 << 17;
/// Activations travel, and are computed, in chunks of at most this many bytes and rows.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNK_ROWS: usize = 256;

/// A span: the blocks `start..end` of a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Blocks {
    pub start: usize,
    pub end: usize,
}

impl Blocks {
    pub fn at(start: usize, length: usize) -> Self {
        let end = start + length;
        Self { start, end }
    }

    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }

    pub fn len(self) -> usize {
        self.range().len()
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn has(self, block: usize) -> bool {
        self.range().contains(&block)
    }

    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end && !other.is_empty()
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        let (start, end) = (self.start.max(other.start), self.end.min(other.end));
        (start < end).then_some(Self { start, end })
    }

    /// The maximal spans within `self` whose blocks all satisfy `holds`.
    pub fn runs(self, holds: impl Fn(usize) -> bool) -> Vec<Self> {
        let mut runs = Vec::<Self>::new();
        for block in self.range().filter(|&block| holds(block)) {
            match runs.last_mut().filter(|run| run.end == block) {
                Some(run) => run.end += 1,
                None => runs.push(Self::at(block, 1)),
            }
        }
        runs
    }
}

impl fmt::Display for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.start, self.end)
    }
}

impl FromStr for Blocks {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ends = text.split_once(':').and_then(|(start, end)| {
            let (start, end) = (start.trim().parse().ok()?, end.trim().parse().ok()?);
            (start < end).then_some(Self { start, end })
        });
        ends.ok_or("expected A:B with A below B, such as 0:10 for the first ten blocks")
    }
}

/// The dimensions of a model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// The `model_type` of the model's configuration.
    pub family: String,
    pub blocks: usize,
    /// The hidden size. One token's hidden values travel as a *row* of little-endian f32.
    pub hidden: usize,
    /// The most tokens of a prompt and its answer together.
    pub context: usize,
}

impl Shape {
    /// Whether the dimensions are within the limits, so that a peer's shape is safe to compute
    /// with.
    pub fn is_sound(&self) -> bool {
        (1..=MAX_BLOCKS).contains(&self.blocks)
            && (1..=MAX_HIDDEN).contains(&self.hidden)
            && (1..=1 << 24).contains(&self.context)
    }

    pub fn all(&self) -> Blocks {
        Blocks::at(0, self.blocks)
    }

    pub fn row_bytes(&self) -> usize {
        4 * self.hidden
    }

    /// The most rows in one chunk of activations.
    pub fn chunk_rows(&self) -> usize {
        (CHUNK_BYTES / self.row_bytes()).clamp(1, CHUNK_ROWS)
    }
}

/// The type in which a server holds its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    /// The weights stay as they are stored.
    #[default]
    Auto,
    F32,
    Bf16,
    Int8,
}

impl Precision {
    pub const ALL: [Self; 4] = [Self::Auto, Self::F32, Self::Bf16, Self::Int8];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        }
    }
}

/// Which rule places a model's servers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    /// Petals' rule, which moves one server at a time.
    Petals,
    /// zwerm's planner, which places all servers together.
    #[default]
    Planner,
}
