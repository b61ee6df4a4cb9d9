//! What lies before the first block and after the last: the embeddings, and the output layer.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::config::Family;
use super::layout::{EMBEDDING_NORM, Layout, OUTPUT, POSITIONS};
use super::linear::Linear;
use super::norm::Norm;
use super::{Config, Engine, Tensors};

pub struct Ends {
    engine: Engine,
    /// Its rows are read from the file as they are needed.
    table: (&'static str, [i64; 2]),
    places: Option<Tensor>,
    first_norm: Option<Norm>,
    last_norm: Norm,
    output: Linear,
}

impl Ends {
    pub fn load(tensors: &mut dyn Tensors, config: &Config, engine: Engine) -> Result<Self> {
        let layout = Layout::of(config);
        // As in transformers, tying only fills in the matrix that the checkpoint leaves out.
        let mut stored_or_tied = |name, other| {
            let is_left_out = config.is_tied && !tensors.has(name)? && tensors.has(other)?;
            anyhow::Ok(if is_left_out { other } else { name })
        };
        let table = stored_or_tied(layout.embeddings, OUTPUT)?;
        let output = stored_or_tied(OUTPUT, layout.embeddings)?;
        let (hidden, shape) = (config.hidden, [config.vocabulary, config.hidden]);
        // A table that is missing or of another shape must fail now, and not with the first prompt.
        _ = tensors.rows(table, &shape, 0..1)?;
        let places = (config.family == Family::Gpt2)
            .then(|| tensors.whole(POSITIONS, &[config.context, hidden]));
        let mut norm = |name| Norm::load(tensors, name, hidden, config, engine);
        let first_norm = (config.family == Family::Bloom).then(|| norm(EMBEDDING_NORM));
        Ok(Self {
            engine,
            table: (table, shape),
            places: places.transpose()?.map(|places| engine.adopt(&places)),
            first_norm: first_norm.transpose()?,
            last_norm: norm(layout.final_norm)?,
            output: Linear::read(
                engine,
                shape[0],
                |rows| tensors.rows(output, &shape, rows),
                None,
            )?,
        })
    }

    /// The ids are in the vocabulary, and the positions in the context.
    pub fn embed(&self, tensors: &mut dyn Tensors, ids: &[u32], position: usize) -> Result<Tensor> {
        let (name, shape) = &self.table;
        let rows = ids
            .iter()
            .map(|&id| tensors.rows(name, shape, id.into()..i64::from(id) + 1));
        let x = Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0);
        if self.places.is_none() && self.first_norm.is_none() {
            return Ok(x);
        }
        let mut x = self.engine.adopt(&x);
        if let Some(places) = &self.places {
            x += places.narrow(0, position as i64, ids.len() as i64);
        }
        Ok(self.first_norm.iter().fold(x, |x, norm| norm.forward(&x)))
    }

    /// For each row, one for each token.
    pub fn logits(&self, x: &Tensor) -> Tensor {
        let logits = self.output.forward(&self.last_norm.forward(x));
        logits.to_kind(Kind::Float).to_device(Device::Cpu)
    }
}
