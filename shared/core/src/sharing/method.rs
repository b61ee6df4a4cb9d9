//! What a member sends of its tensors.

use std::fmt;
use std::str::FromStr;

use crate::cluster::clean;
use crate::tensor::Codec;

/// With f32, that is just under a fifth of the bytes.
const DEFAULT_FRACTION: f64 = 0.15;
/// CHOCO's default gamma, in fractions. A value is sent once in 1 / fraction rounds, and is pulled
/// all that time, so that members overshoot one another from about 3 fractions on.
const GAMMA_FRACTIONS: f64 = 2.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// Every value.
    Dense(Codec),
    /// The values that have changed most since they were last sent.
    TopK { fraction: f64 },
    /// The values that the round's number picks, which are the same on all members.
    Random { fraction: f64 },
    /// The largest changes to a public copy. It is the public copies that are mixed.
    Choco { fraction: f64, gamma: f64 },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoSuchMethod {
    #[error(
        "there is no codec \"{0}\" for sharing: choose none, fp16, bf16, int8, topk:FRACTION, \
         random:FRACTION or choco:FRACTION:GAMMA"
    )]
    Name(String),
    #[error("in the codec \"{0}\", each number must be above 0 and at most 1")]
    Number(String),
}

impl Method {
    /// What an edge's Metropolis-Hastings weight is multiplied by.
    pub fn gain(self) -> f64 {
        match self {
            Self::Choco { gamma, .. } => gamma,
            _ => 1.0,
        }
    }

    pub fn keeps_the_mean(self) -> bool {
        !matches!(self, Self::TopK { .. })
    }

    pub fn is_choco(self) -> bool {
        matches!(self, Self::Choco { .. })
    }

    /// Whether the member keeps a copy of its tensors as they were last sent.
    pub fn has_public_copy(self) -> bool {
        matches!(self, Self::TopK { .. } | Self::Choco { .. })
    }
}

/// Members compare this text.
impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(codec) => codec.fmt(f),
            Self::TopK { fraction } => write!(f, "topk:{fraction}"),
            Self::Random { fraction } => write!(f, "random:{fraction}"),
            Self::Choco { fraction, gamma } => write!(f, "choco:{fraction}:{gamma}"),
        }
    }
}

impl FromStr for Method {
    type Err = NoSuchMethod;

    fn from_str(text: &str) -> Result<Self, NoSuchMethod> {
        let mut words = text.split(':').map(str::trim);
        let name = words.next().unwrap_or_default();
        let mut number = |default| match words.next() {
            None => Ok(default),
            Some(word) => (word.parse().ok())
                .filter(|&number: &f64| number > 0.0 && number <= 1.0)
                .ok_or_else(|| NoSuchMethod::Number(clean(text))),
        };
        let unknown = || NoSuchMethod::Name(clean(text));
        let method = match name {
            "topk" | "top-k" => Self::TopK {
                fraction: number(DEFAULT_FRACTION)?,
            },
            "random" => Self::Random {
                fraction: number(DEFAULT_FRACTION)?,
            },
            "choco" => {
                let fraction = number(DEFAULT_FRACTION)?;
                let rounded = format!("{:.2e}", GAMMA_FRACTIONS * fraction).parse();
                let gamma = number(rounded.map_or(1.0, |gamma: f64| gamma.min(1.0)))?;
                Self::Choco { fraction, gamma }
            }
            _ => Self::Dense(name.parse().map_err(|_| unknown())?),
        };
        words.next().map_or(Ok(method), |_| Err(unknown()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_one_word_with_numbers_or_without() {
        let read = |text: &str| text.parse::<Method>().map(|method| method.to_string());
        assert_eq!(read("topk").unwrap(), "topk:0.15");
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
}
