//! Causal attention over each sequence of a batch, with its cache of keys and values.

use tch::{Kind, Tensor};

use super::fast_path::FastPath;
use super::{Config, Engine, Positions};
use crate::cuda;

/// Of one sequence in one block: keys' heads and then values', × tokens × head size.
pub struct Cache(Tensor);

/// Some rows of a batch, which follow `position` earlier ones of their sequence.
pub struct Segment<'a> {
    pub position: i64,
    pub rows: i64,
    /// With none, the position is 0.
    pub cache: Option<&'a mut Cache>,
}

pub struct Attention {
    pub engine: Engine,
    pub shared_heads: i64,
    pub scale: f64,
    pub window: Option<i64>,
}

/// One sequence's, each 1 × heads × rows × head size. The queries are those of the last keys.
struct Heads {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
}

impl Cache {
    /// One for each block, all in one allocation: a request has its whole cache, or none.
    pub fn for_span(config: &Config, engine: Engine, blocks: usize, tokens: i64) -> Vec<Self> {
        let shape = [
            blocks as i64,
            2 * config.shared_heads,
            tokens,
            config.head_size,
        ];
        let all = Tensor::empty(shape, (engine.kind(), engine.device));
        (0..shape[0]).map(|block| Self(all.get(block))).collect()
    }

    /// Adds heads × rows × head size at `position`, and returns all from `first` on.
    fn extend(&mut self, new: &Tensor, position: i64, first: i64) -> Tensor {
        let rows = new.size()[1];
        self.0.narrow(1, position, rows).copy_(new);
        self.0.narrow(1, first, position + rows - first)
    }
}

impl Attention {
    /// `queries` are rows × heads × head size. So are `pairs`, whose heads are keys' and then values'.
    pub fn forward(
        &self,
        queries: &Tensor,
        pairs: &Tensor,
        batch: &mut [Segment],
        positions: &Positions,
    ) -> Tensor {
        let mut row = 0;
        let mut attended = Vec::new();
        for segment in batch {
            let own = |all: &Tensor| all.narrow(0, row, segment.rows).transpose(0, 1);
            let (queries, mut pairs) = (own(queries), own(pairs));
            let first = (self.window).map_or(0, |window| (segment.position + 1 - window).max(0));
            if let Some(cache) = &mut segment.cache {
                pairs = cache.extend(&pairs, segment.position, first);
            }
            let (pairs, shared) = (pairs.unsqueeze(0), self.shared_heads);
            let heads = Heads {
                queries: queries.unsqueeze(0),
                keys: pairs.narrow(1, 0, shared),
                values: pairs.narrow(1, shared, shared),
            };
            attended.push(self.attend(&heads, positions).reshape([segment.rows, -1]));
            row += segment.rows;
        }
        match attended.len() {
            1 => attended.remove(0),
            _ => Tensor::cat(&attended, 0),
        }
    }

    /// Its values are in the order rows, heads, head size.
    fn attend(&self, heads: &Heads, positions: &Positions) -> Tensor {
        if self.engine.uses(FastPath::FlashAttention) && !heads.queries.requires_grad() {
            FastPath::FlashAttention.deliver(self.flash(heads))
        } else if self.engine.uses(FastPath::FusedAttention) {
            FastPath::FusedAttention.deliver(self.fused(heads, positions))
        } else {
            self.plain(heads, positions)
        }
    }

    fn flash(&self, heads: &Heads) -> Tensor {
        let window = self.window.filter(|&window| window < heads.keys.size()[2]);
        let [queries, keys, values] =
            [&heads.queries, &heads.keys, &heads.values].map(|each| each.transpose(1, 2));
        cuda::attention::flash(&queries, &keys, &values, self.scale, window)
    }

    fn fused(&self, heads: &Heads, positions: &Positions) -> Tensor {
        let (_, count, rows, size) = heads.queries.size4().unwrap_or_default();
        let (shared, length) = (self.shared_heads, heads.keys.size()[2]);
        let sees_all = positions.slopes.is_none() && self.window.is_none_or(|w| length <= w);
        let (is_single, is_causal) = (sees_all && rows == 1, sees_all && rows == length);
        let mask = (!is_single && !is_causal).then(|| self.mask(&heads.queries, length, positions));
        // One row's heads can stand as rows of the head that they share.
        let queries = match is_single {
            true => heads.queries.reshape([1, shared, count / shared, size]),
            false => heads.queries.shallow_clone(),
        };
        let attended = Tensor::scaled_dot_product_attention(
            &queries,
            &heads.keys,
            &heads.values,
            mask,
            0.0,
            is_causal && !is_single,
            self.scale,
            !is_single && count > shared,
        );
        match is_single {
            true => attended,
            false => attended.transpose(1, 2),
        }
    }

    fn plain(&self, heads: &Heads, positions: &Positions) -> Tensor {
        let queries = heads.queries.to_kind(Kind::Float);
        let group = queries.size()[1] / self.shared_heads;
        let [keys, values] = [&heads.keys, &heads.values].map(|each| {
            each.repeat_interleave_self_int(group, 1, None)
                .to_kind(Kind::Float)
        });
        let scores = queries.matmul(&keys.transpose(2, 3)) * self.scale
            + self.mask(&queries, keys.size()[2], positions);
        let attended = scores.softmax(-1, Kind::Float).matmul(&values);
        attended.transpose(1, 2).to_kind(heads.queries.kind())
    }

    /// What is added to the scores.
    fn mask(&self, queries: &Tensor, length: i64, positions: &Positions) -> Tensor {
        let (rows, device) = (queries.size()[2], queries.device());
        let places = Tensor::arange(length, (Kind::Float, device));
        let back = places.narrow(0, length - rows, rows).unsqueeze(1) - &places;
        let hidden = (back.lt(0)).logical_or(&back.ge(self.window.unwrap_or(length)));
        let slopes = Tensor::from_slice(positions.slopes.as_deref().unwrap_or(&[0.0]));
        let bias = -back * slopes.to_device(device).reshape([1, -1, 1, 1]);
        (bias.masked_fill(&hidden, f64::NEG_INFINITY)).to_kind(queries.kind())
    }
}
