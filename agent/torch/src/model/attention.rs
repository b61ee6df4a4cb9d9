//! Causal attention over each sequence of a batch, with its cache of keys and values.

use tch::{Kind, Tensor};

use super::Positions;

/// A cache grows by doubling, from this many tokens up to its limit.
const FIRST_CAPACITY: i64 = 128;

/// Of one sequence in one block.
pub struct Cache {
    /// Keys' heads and then values', × capacity × head size.
    store: Option<Tensor>,
    limit: i64,
}

/// Some rows of a batch, which follow `position` earlier ones of their sequence.
pub struct Segment<'a> {
    pub position: i64,
    pub rows: i64,
    /// With none, the position is 0.
    pub cache: Option<&'a mut Cache>,
}

pub struct Attention {
    pub shared_heads: i64,
    pub scale: f64,
    pub window: Option<i64>,
}

impl Cache {
    pub fn new(limit: usize) -> Self {
        let (store, limit) = (None, limit as i64);
        Self { store, limit }
    }

    /// Adds heads × rows × head size at `position`, and returns all from `first` on.
    fn extend(&mut self, new: &Tensor, position: i64, first: i64) -> Tensor {
        let (heads, rows, size) = new.size3().unwrap_or_default();
        let end = position + rows;
        let store = match self.store.take() {
            Some(store) if store.size()[1] >= end => store,
            old => {
                let capacity = (2 * end).max(FIRST_CAPACITY).min(self.limit).max(end);
                let store = Tensor::empty([heads, capacity, size], (new.kind(), new.device()));
                old.inspect(|old| {
                    store
                        .narrow(1, 0, position)
                        .copy_(&old.narrow(1, 0, position))
                });
                store
            }
        };
        store.narrow(1, position, rows).copy_(new);
        self.store.insert(store).narrow(1, first, end - first)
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
        let (mut row, mut attended) = (0, Vec::new());
        for segment in batch {
            let own = |all: &Tensor| all.narrow(0, row, segment.rows).transpose(0, 1);
            let (queries, mut pairs) = (own(queries), own(pairs));
            let first = (self.window).map_or(0, |window| (segment.position + 1 - window).max(0));
            if let Some(cache) = &mut segment.cache {
                pairs = cache.extend(&pairs, segment.position, first);
            }
            attended.push(self.attend(&queries, &pairs, positions));
            row += segment.rows;
        }
        Tensor::cat(&attended, 0)
    }

    /// The queries are those of the last of the pairs.
    fn attend(&self, queries: &Tensor, pairs: &Tensor, positions: &Positions) -> Tensor {
        let ((heads, rows, size), length) = (queries.size3().unwrap_or_default(), pairs.size()[1]);
        let shared = self.shared_heads;
        let pairs = pairs.unsqueeze(0);
        let (keys, values) = (pairs.narrow(1, 0, shared), pairs.narrow(1, shared, shared));
        let sees_all = positions.slopes.is_none() && self.window.is_none_or(|w| length <= w);
        let (is_single, is_causal) = (sees_all && rows == 1, sees_all && rows == length);
        let mask = (!is_single && !is_causal).then(|| self.mask(queries, length, positions));
        // One row's heads can stand as rows of the head that they share.
        let queries = match is_single {
            true => queries.reshape([1, shared, heads / shared, size]),
            false => queries.unsqueeze(0),
        };
        let attended = Tensor::scaled_dot_product_attention(
            &queries,
            &keys,
            &values,
            mask,
            0.0,
            is_causal && !is_single,
            self.scale,
            !is_single && heads > shared,
        );
        match is_single {
            true => attended.reshape([1, -1]),
            false => attended.transpose(1, 2).reshape([rows, -1]),
        }
    }

    /// What is added to the scores.
    fn mask(&self, queries: &Tensor, length: i64, positions: &Positions) -> Tensor {
        let (rows, device) = (queries.size()[1], queries.device());
        let places = Tensor::arange(length, (Kind::Float, device));
        let back = places.narrow(0, length - rows, rows).unsqueeze(1) - &places;
        let hidden = (back.lt(0)).logical_or(&back.ge(self.window.unwrap_or(length)));
        let slopes = Tensor::from_slice(positions.slopes.as_deref().unwrap_or(&[0.0]));
        let bias = -back * slopes.to_device(device).reshape([1, -1, 1, 1]);
        (bias.masked_fill(&hidden, f64::NEG_INFINITY)).to_kind(queries.kind())
    }
}
