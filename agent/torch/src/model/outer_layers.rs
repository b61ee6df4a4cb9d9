//! The layers outside the transformer blocks: the embeddings before them, and the final norm and LM
//! head after them.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::family::Family;
use super::layout::{EMBEDDING_NORM, LM_HEAD, Layout, POSITION_EMBEDDINGS};
use super::linear::Linear;
use super::norm::Norm;
use super::{Config, Engine, WeightSource};

pub struct OuterLayers {
    engine: Engine,
    /// The token embeddings are not held in memory. Each row is read from the checkpoint when
    /// needed.
    embeddings_name: &'static str,
    embeddings_shape: [i64; 2],
    /// GPT-2's learned position embeddings.
    position_embeddings: Option<Tensor>,
    /// BLOOM's norm on the embeddings.
    embedding_norm: Option<Norm>,
    final_norm: Norm,
    lm_head: Linear,
}

impl OuterLayers {
    pub fn load(tensors: &mut dyn WeightSource, config: &Config, engine: Engine) -> Result<Self> {
        let layout = Layout::of(config);
        // As in transformers, tying only fills in the matrix that the checkpoint leaves out.
        let mut stored_or_tied = |name, other| {
            let is_left_out =
                config.tie_word_embeddings && !tensors.has(name)? && tensors.has(other)?;
            anyhow::Ok(if is_left_out { other } else { name })
        };
        let embeddings_name = stored_or_tied(layout.embeddings, LM_HEAD)?;
        let lm_head = stored_or_tied(LM_HEAD, layout.embeddings)?;
        let hidden_size = config.hidden_size;
        let shape = [config.vocab_size, hidden_size];
        // Read one row, so that missing or misshapen embeddings fail now and not on the first
        // prompt.
        _ = tensors.rows(embeddings_name, &shape, 0..1)?;
        let position_embeddings = (config.family == Family::Gpt2)
            .then(|| tensors.whole(POSITION_EMBEDDINGS, &[config.max_model_len, hidden_size]));
        let mut norm = |name| Norm::load(tensors, name, hidden_size, config, engine);
        let embedding_norm = (config.family == Family::Bloom).then(|| norm(EMBEDDING_NORM));
        Ok(Self {
            engine,
            embeddings_name,
            embeddings_shape: shape,
            position_embeddings: position_embeddings
                .transpose()?
                .map(|table| engine.convert(&table)),
            embedding_norm: embedding_norm.transpose()?,
            final_norm: norm(layout.final_norm)?,
            lm_head: Linear::read(
                engine,
                shape[0],
                |rows| tensors.rows(lm_head, &shape, rows),
                None,
            )?,
        })
    }

    /// Embeds tokens, the first of which is at `position`. The caller must have checked that the
    /// ids are in the vocabulary, and that the positions are within the context length.
    pub fn embed(
        &self,
        tensors: &mut dyn WeightSource,
        ids: &[u32],
        position: usize,
    ) -> Result<Tensor> {
        let rows = ids.iter().map(|&id| {
            tensors.rows(
                self.embeddings_name,
                &self.embeddings_shape,
                id.into()..i64::from(id) + 1,
            )
        });
        let x = Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0);
        if self.position_embeddings.is_none() && self.embedding_norm.is_none() {
            return Ok(x);
        }
        let mut x = self.engine.convert(&x);
        if let Some(position_embeddings) = &self.position_embeddings {
            x += position_embeddings.narrow(0, position as i64, ids.len() as i64);
        }
        if let Some(norm) = &self.embedding_norm {
            x = norm.forward(&x);
        }
        Ok(x)
    }

    /// Maps `[rows, hidden_size]` to `[rows, vocab_size]`, in f32 on the CPU.
    pub fn logits(&self, x: &Tensor) -> Tensor {
        let logits = self.lm_head.forward(&self.final_norm.forward(x));
        logits.to_kind(Kind::Float).to_device(Device::Cpu)
    }
}
