//! Parses `generation_config.json`, which holds a model's default sampling parameters.

use anyhow::{Result, anyhow};
use zwerm_proto::fields::Fields;
use zwerm_proto::serving::{DEFAULT_MAX_TOKENS, Generation, Sampling, check_stops};

/// transformers' default `max_length`. Older releases wrote it into every config, so it counts as
/// unset.
const UNSET_MAX_LENGTH: usize = 20;

/// The keys that [`GenerationConfig::take`] reads.
const HONOURED: &[&str] = &[
    "do_sample",
    "eos_token_id",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "repetition_penalty",
    "stop_strings",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
];

/// The keys that change no token, whatever their values.
const INERT: &[&str] = &[
    // Where the file came from.
    "_commit_hash",
    "_from_model_config",
    "transformers_version",
    // Only Qwen 1's own code reads these, but fine-tunes of later Qwens still carry them.
    "chat_format",
    "max_window_size",
    "trust_remote_code",
    // For padded batches, empty prompts and encoder-decoder models.
    "bos_token_id",
    "decoder_start_token_id",
    "pad_token_id",
    // For beam search, which `num_beams` has to turn on.
    "early_stopping",
    "length_penalty",
    "low_memory",
    // How transformers computes, and what it returns besides the tokens.
    "attn_implementation",
    "cache_config",
    "cache_implementation",
    "compile_config",
    "continuous_batching_config",
    "disable_compile",
    "max_cache_len",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "prefill_chunk_size",
    "renormalize_logits",
    "return_dict_in_generate",
    "use_cache",
    // For speculative decoding, which only makes the same answer sooner.
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "is_assistant",
    "max_matching_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "prompt_lookup_num_tokens",
    "speculation_type",
    "target_lookbehind",
    "use_mtp",
];

/// Decoding methods that are not implemented. Each key is accepted only with the value that
/// disables it.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("bad_words_ids", "[]"),
    ("begin_suppress_tokens", "[]"),
    ("diversity_penalty", "0"),
    ("encoder_no_repeat_ngram_size", "0"),
    ("encoder_repetition_penalty", "1"),
    ("epsilon_cutoff", "0"),
    ("eta_cutoff", "0"),
    ("guidance_scale", "1"),
    ("num_beam_groups", "1"),
    ("num_beams", "1"),
    ("num_return_sequences", "1"),
    ("penalty_alpha", "0"),
    ("remove_invalid_values", "false"),
    ("token_healing", "false"),
    ("typical_p", "1"),
];

#[derive(Clone, Debug, Default)]
pub struct GenerationConfig {
    do_sample: Option<bool>,
    sampling: Sampling,
    max_new_tokens: Option<usize>,
    min_new_tokens: Option<usize>,
    /// Unlike the two above, `max_length` and `min_length` include the prompt.
    max_length: Option<usize>,
    min_length: Option<usize>,
    stop_strings: Vec<String>,
    pub eos_token_ids: Vec<u32>,
    pub suppress_tokens: Vec<u32>,
    /// No n-gram of this size may occur twice. 0 means no limit.
    pub no_repeat_ngram_size: usize,
}

impl GenerationConfig {
    /// Takes its keys from `fields`, and leaves those that it does not know.
    pub fn take(fields: &mut Fields) -> Result<Self> {
        let max_length = fields.take("max_length")?;
        let top_k: Option<i64> = fields.take("top_k")?;
        let config = Self {
            do_sample: fields.take("do_sample")?,
            sampling: Sampling {
                temperature: fields.take("temperature")?,
                top_p: fields.take("top_p")?,
                top_k: top_k.map(|k| k.max(0) as usize),
                min_p: fields.take("min_p")?,
                repetition_penalty: fields.take("repetition_penalty")?,
                ..Sampling::default()
            },
            max_new_tokens: fields.take("max_new_tokens")?,
            min_new_tokens: fields.take("min_new_tokens")?,
            max_length: max_length.filter(|&length| length != UNSET_MAX_LENGTH),
            min_length: fields.take("min_length")?,
            stop_strings: fields.take_list("stop_strings")?,
            eos_token_ids: fields.take_list("eos_token_id")?,
            suppress_tokens: fields.take_list("suppress_tokens")?,
            no_repeat_ngram_size: fields.take("no_repeat_ngram_size")?.unwrap_or(0),
        };
        fields.ignore(INERT);
        fields.ignore_neutral(UNSUPPORTED);
        let checked = config.sampling.check();
        checked
            .and(check_stops(&config.stop_strings))
            .map_err(|cause| anyhow!("its generation defaults cannot be used: {cause}"))?;
        Ok(config)
    }

    /// Drops the generation keys of a `config.json`, when `generation_config.json` overrides them.
    pub fn ignore_keys(fields: &mut Fields) {
        fields.ignore(HONOURED);
        fields.ignore(INERT);
        for (name, _) in UNSUPPORTED {
            fields.ignore(&[name]);
        }
    }

    /// Fills in the parameters that `request` leaves unset.
    pub fn apply(&self, request: &mut Generation, prompt_tokens: usize) {
        let requested = &mut request.sampling;
        let defaults = &self.sampling;
        let temperature = match self.do_sample.unwrap_or(requested.samples_by_default) {
            true => defaults.temperature.unwrap_or(1.0),
            false => 0.0,
        };
        requested.temperature.get_or_insert(temperature);
        requested.top_p = requested.top_p.or(defaults.top_p);
        requested.top_k = requested.top_k.or(defaults.top_k);
        requested.min_p = requested.min_p.or(defaults.min_p);
        requested.repetition_penalty = requested.repetition_penalty.or(defaults.repetition_penalty);

        let after_prompt = |length: Option<usize>| length?.checked_sub(prompt_tokens);
        let min_tokens = self.min_new_tokens.or(after_prompt(self.min_length));
        request.min_tokens = request.min_tokens.or(min_tokens);
        // Servers reserve cache for the longest answer, so a model's limit can only lower ours.
        let max_tokens = self.max_new_tokens.or(after_prompt(self.max_length));
        let max_tokens =
            max_tokens.filter(|max_tokens| (1..DEFAULT_MAX_TOKENS).contains(max_tokens));
        let max_tokens = max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        let max_tokens = max_tokens.max(request.min_tokens.unwrap_or(0));
        request.max_tokens.get_or_insert(max_tokens);
        if request.stop.is_empty() {
            request.stop.clone_from(&self.stop_strings);
        }
    }
}
