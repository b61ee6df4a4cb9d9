//! Codecs: how tensors are made smaller for the wire, for both averaging and sharing.
//!
//! A *dense* codec sends every value, in fewer bits. A *sparse* one sends only some values, and is
//! for sharing alone. Either encodes one chunk at a time, into a [`frame`].
//!
//! To add a codec, write one file in `dense` or `sparse`, and list it in that folder's `mod.rs`.

mod dense;
mod feedback;
pub mod frame;
mod sparse;

use std::fmt;
use std::str::FromStr;

pub use self::dense::DenseCodec;
pub use self::feedback::Residuals;
pub use self::sparse::{Contribution, Packet, PublicCopy, SparseCodec};
use crate::cluster::sanitize;

/// Any codec, as a sharing run chooses it. Averaging takes only a [`DenseCodec`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    Dense(DenseCodec),
    Sparse(SparseCodec),
}

/// Why a text does not name a codec.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CodecError {
    #[error("there is no codec \"{0}\": choose {known}", known = choices(DenseCodec::names()))]
    NoSuchDenseCodec(String),
    #[error(
        "there is no codec \"{0}\" for sharing: choose {known}",
        known = choices(DenseCodec::names().chain(SparseCodec::usages()))
    )]
    NoSuchCodec(String),
    #[error("in the codec \"{0}\", each number must be above 0 and at most 1")]
    BadNumber(String),
}

impl Codec {
    pub const NONE: Self = Self::Dense(DenseCodec::None);

    /// What an edge's Metropolis-Hastings weight is multiplied by.
    pub fn gain(self) -> f64 {
        match self {
            Self::Dense(_) => 1.0,
            Self::Sparse(codec) => codec.gamma.unwrap_or(1.0),
        }
    }

    /// Whether the two ends of an edge compute exactly opposite flows.
    pub fn keeps_the_mean(self) -> bool {
        self.public_copy() != PublicCopy::Compared
    }

    /// Whether a member keeps a copy of its tensors as its neighbours last saw them.
    pub fn has_public_copy(self) -> bool {
        self.public_copy() != PublicCopy::None
    }

    /// Whether the members mix those copies in place of the tensors, as CHOCO does.
    pub fn mixes_public_copies(self) -> bool {
        self.public_copy() == PublicCopy::Mixed
    }

    fn public_copy(self) -> PublicCopy {
        match self {
            Self::Dense(_) => PublicCopy::None,
            Self::Sparse(codec) => codec.public_copy(),
        }
    }
}

/// Members compare this text, to see that they use the same codec.
impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(codec) => codec.fmt(f),
            Self::Sparse(codec) => codec.fmt(f),
        }
    }
}

/// A name, and for a sparse codec up to two numbers after it: `choco:0.1:0.5`.
impl FromStr for Codec {
    type Err = CodecError;

    fn from_str(text: &str) -> Result<Self, CodecError> {
        let unknown = || CodecError::NoSuchCodec(sanitize(text));
        let mut words = text.split(':').map(str::trim);
        let name = words.next().unwrap_or_default();
        let codec = match name.parse() {
            Ok(dense) => Self::Dense(dense),
            Err(_) => {
                let next_number = || {
                    words
                        .next()
                        .map(|word| parse_number(word, text))
                        .transpose()
                };
                Self::Sparse(SparseCodec::parse(name, next_number)?.ok_or_else(unknown)?)
            }
        };
        match words.next() {
            None => Ok(codec),
            Some(_) => Err(unknown()),
        }
    }
}

fn parse_number(word: &str, codec: &str) -> Result<f64, CodecError> {
    let number = word
        .parse()
        .ok()
        .filter(|&number| number > 0.0 && number <= 1.0);
    number.ok_or_else(|| CodecError::BadNumber(sanitize(codec)))
}

/// Words `names` as `a, b or c`.
fn choices(names: impl Iterator<Item = &'static str>) -> String {
    let mut names: Vec<_> = names.collect();
    let last = names.pop().unwrap_or_default();
    format!("{} or {last}", names.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_codec_is_one_word_with_numbers_or_without() {
        let read = |text: &str| text.parse::<Codec>().map(|codec| codec.to_string());
        assert_eq!(read("topk").unwrap(), "topk:0.15");
        assert_eq!(read("top-k:0.5").unwrap(), "topk:0.5");
        assert_eq!(read("choco").unwrap(), "choco:0.15:0.375");
        assert_eq!(read("choco:0.05:1").unwrap(), "choco:0.05:1");
        assert_eq!(read("bf16").unwrap(), "bf16");
        for wrong in [
            "random:0",
            "topk:10",
            "topk:nan",
            "topk:0.1:1",
            "none:1",
            "zip",
        ] {
            assert!(read(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn averaging_is_offered_only_the_dense_codecs() {
        let dense = "topk".parse::<DenseCodec>().unwrap_err().to_string();
        let any = "zip".parse::<Codec>().unwrap_err().to_string();
        assert!(
            dense.contains("choose none, fp16, bf16") && !dense.contains("FRACTION"),
            "{dense}"
        );
        assert!(
            any.contains("int8, ") && any.contains("topk:FRACTION, "),
            "{any}"
        );
    }
}
