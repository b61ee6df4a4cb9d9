//! Causal grouped-query attention over a batch of sequences, each with its own KV cache.

use tch::{Kind, Tensor};

use super::cpu_layers::{self, attention::Decode};
use super::fast_path::FastPath;
use super::{Config, Engine, Positions};
use crate::cuda;

/// The KV cache of one sequence in one block. The shape is `[2 * num_key_value_heads, tokens,
/// head_dim]`, with the keys' heads first.
pub struct KvCache(Tensor);

/// One sequence's share of a batch: `rows` consecutive tokens, the first at `position`.
pub struct Segment<'a> {
    pub position: i64,
    pub rows: i64,
    /// Without a cache, `position` must be 0.
    pub cache: Option<&'a mut KvCache>,
}

pub struct Attention {
    pub engine: Engine,
    pub num_key_value_heads: i64,
    /// The factor on the attention scores, usually `1 / sqrt(head_dim)`.
    pub scale: f64,
    /// The sliding window: how many tokens each token attends to, itself included.
    pub window: Option<i64>,
}

/// One sequence's attention inputs, each `[1, heads, tokens, head_dim]`. The queries belong to the
/// last tokens.
struct Qkv {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
}

impl KvCache {
    /// Allocates a cache for each of `blocks` blocks. They share one allocation, so a request gets
    /// its whole cache or none.
    pub fn allocate(config: &Config, engine: Engine, blocks: usize, tokens: i64) -> Vec<Self> {
        let shape = [
            blocks as i64,
            2 * config.num_key_value_heads,
            tokens,
            config.head_dim,
        ];
        let all = Tensor::empty(shape, (engine.activation_dtype(), engine.device));
        (0..shape[0]).map(|block| Self(all.get(block))).collect()
    }

    /// Writes `new` (`[heads, rows, head_dim]`) at `position`, and returns the cache from
    /// `window_start` through the new rows.
    fn append(&mut self, new: &Tensor, position: i64, window_start: i64) -> Tensor {
        let rows = new.size()[1];
        self.0.narrow(1, position, rows).copy_(new);
        self.0
            .narrow(1, window_start, position + rows - window_start)
    }
}

impl Attention {
    /// Attends within each segment, and returns `[rows, heads * head_dim]`. `queries` and `kv` are
    /// `[rows, heads, head_dim]`, and `kv` has the keys' heads before the values'.
    pub fn forward(
        &self,
        queries: &Tensor,
        kv: &Tensor,
        batch: &mut [Segment],
        positions: &Positions,
    ) -> Tensor {
        let mut row = 0;
        let mut attended = Vec::new();
        for segment in batch {
            attended.push(self.attend_segment(queries, kv, row, segment, positions));
            row += segment.rows;
        }
        match attended.len() {
            1 => attended.remove(0),
            _ => Tensor::cat(&attended, 0),
        }
    }

    /// Caches and attends the segment whose rows start at `row`.
    fn attend_segment(
        &self,
        queries: &Tensor,
        kv: &Tensor,
        row: i64,
        segment: &mut Segment,
        positions: &Positions,
    ) -> Tensor {
        let window_start = (self.window).map_or(0, |window| (segment.position + 1 - window).max(0));
        if let Some(KvCache(cache)) = &mut segment.cache
            && segment.rows == 1
            && cpu_layers::accepts(self.engine, FastPath::CpuAttention, queries)
        {
            let decode = Decode {
                queries,
                kv,
                row,
                position: segment.position as usize,
                window_start: window_start as usize,
                scale: self.scale as f32,
            };
            return decode.attend(cache);
        }
        let of_segment = |all: &Tensor| all.narrow(0, row, segment.rows).transpose(0, 1);
        let queries = of_segment(queries);
        let mut kv = of_segment(kv);
        if let Some(cache) = &mut segment.cache {
            kv = cache.append(&kv, segment.position, window_start);
        }
        let kv = kv.unsqueeze(0);
        let kv_heads = self.num_key_value_heads;
        let qkv = Qkv {
            queries: queries.unsqueeze(0),
            keys: kv.narrow(1, 0, kv_heads),
            values: kv.narrow(1, kv_heads, kv_heads),
        };
        self.attend(&qkv, positions).reshape([segment.rows, -1])
    }

    /// Runs the best available kernel of libtorch. The result is laid out as `[rows, heads, head_dim]`.
    fn attend(&self, qkv: &Qkv, positions: &Positions) -> Tensor {
        if self.engine.uses(FastPath::FlashAttention) && !qkv.queries.requires_grad() {
            FastPath::FlashAttention.output(self.flash(qkv))
        } else if self.engine.uses(FastPath::FusedAttention) {
            FastPath::FusedAttention.output(self.sdpa(qkv, positions))
        } else {
            self.eager(qkv, positions)
        }
    }

    fn flash(&self, qkv: &Qkv) -> Tensor {
        let window = self.window.filter(|&window| window < qkv.keys.size()[2]);
        let [queries, keys, values] =
            [&qkv.queries, &qkv.keys, &qkv.values].map(|each| each.transpose(1, 2));
        cuda::attention::flash(&queries, &keys, &values, self.scale, window)
    }

    /// Attends with libtorch's `scaled_dot_product_attention`, without a mask where possible.
    fn sdpa(&self, qkv: &Qkv, positions: &Positions) -> Tensor {
        let (_, query_heads, rows, head_dim) = qkv.queries.size4().unwrap_or_default();
        let kv_heads = self.num_key_value_heads;
        let kv_len = qkv.keys.size()[2];
        let is_unmasked =
            positions.alibi_slopes.is_none() && self.window.is_none_or(|w| kv_len <= w);
        let is_decode = is_unmasked && rows == 1;
        let is_causal = is_unmasked && rows == kv_len;
        let mask = (!is_decode && !is_causal).then(|| self.mask(&qkv.queries, kv_len, positions));
        // In a decode step, the query heads that share a KV head are treated as rows of one head.
        let queries = match is_decode {
            true => qkv
                .queries
                .reshape([1, kv_heads, query_heads / kv_heads, head_dim]),
            false => qkv.queries.shallow_clone(),
        };
        let attended = Tensor::scaled_dot_product_attention(
            &queries,
            &qkv.keys,
            &qkv.values,
            mask,
            0.0,
            is_causal && !is_decode,
            self.scale,
            !is_decode && query_heads > kv_heads,
        );
        match is_decode {
            true => attended,
            false => attended.transpose(1, 2),
        }
    }

    /// The reference implementation: an explicit softmax, in f32.
    fn eager(&self, qkv: &Qkv, positions: &Positions) -> Tensor {
        let queries = qkv.queries.to_kind(Kind::Float);
        let queries_per_kv_head = queries.size()[1] / self.num_key_value_heads;
        let [keys, values] = [&qkv.keys, &qkv.values].map(|each| {
            each.repeat_interleave_self_int(queries_per_kv_head, 1, None)
                .to_kind(Kind::Float)
        });
        let scores = queries.matmul(&keys.transpose(2, 3)) * self.scale
            + self.mask(&queries, keys.size()[2], positions);
        let attended = scores.softmax(-1, Kind::Float).matmul(&values);
        attended.transpose(1, 2).to_kind(qkv.queries.kind())
    }

    /// Returns the additive attention mask: the ALiBi bias, or minus infinity for keys that lie in
    /// the future or outside the window.
    fn mask(&self, queries: &Tensor, kv_len: i64, positions: &Positions) -> Tensor {
        let rows = queries.size()[2];
        let device = queries.device();
        let key_positions = Tensor::arange(kv_len, (Kind::Float, device));
        let distance = key_positions.narrow(0, kv_len - rows, rows).unsqueeze(1) - &key_positions;
        let is_masked = (distance.lt(0)).logical_or(&distance.ge(self.window.unwrap_or(kv_len)));
        let alibi_slopes = Tensor::from_slice(positions.alibi_slopes.as_deref().unwrap_or(&[0.0]));
        let bias = -distance * alibi_slopes.to_device(device).reshape([1, -1, 1, 1]);
        (bias.masked_fill(&is_masked, f64::NEG_INFINITY)).to_kind(queries.kind())
    }
}
