//! The keys of `config.json` that are known not to change a model's logits.

use zwerm_proto::fields::Fields;

use super::family::Family;

/// Keys that say where the file came from.
const PROVENANCE: &[&str] = &[
    "_commit_hash",
    "_name_or_path",
    // transformers runs such code only with `trust_remote_code`.
    "auto_map",
    "finetuning_task",
    "is_llama_config",
    "name_or_path",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
];

/// Keys that matter only to training, or to a head other than the LM head.
const TRAINING: &[&str] = &[
    "_num_labels",
    "attention_dropout",
    "attn_pdrop",
    "classifier_dropout",
    "embd_pdrop",
    "gradient_checkpointing",
    "hidden_dropout",
    "id2label",
    "initializer_range",
    "label2id",
    "num_labels",
    "problem_type",
    "resid_pdrop",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
    "tf_legacy_loss",
];

/// Keys that say how another program computes or returns the same result.
const IMPLEMENTATION: &[&str] = &[
    "_attn_implementation",
    "_attn_implementation_autoset",
    "_flash_attn_2_enabled",
    "attention_softmax_in_fp32",
    "attn_implementation",
    "bias_dropout_fusion",
    "chunk_size_feed_forward",
    "is_decoder",
    "masked_softmax_fusion",
    "offset_alibi",
    "output_past",
    "predict_special_tokens",
    "prefix",
    "pretraining_tp",
    "reorder_and_upcast_attn",
    "return_dict",
    "skip_bias_add",
    "skip_bias_add_qkv",
    "task_specific_params",
    "torchscript",
    "transformers.js_config",
    "use_bfloat16",
    "use_flash_attention",
];

/// Keys that the tokenizer's own files override.
const TOKENIZER: &[&str] = &[
    "mask_token_id",
    "sep_token_id",
    "tokenizer_class",
    "unk_token_id",
];

/// Former names for sizes, which transformers no longer reads.
const FORMER_NAMES: &[&str] = &["max_sequence_length", "n_ctx", "n_vocab", "seq_length"];

/// Features that are not implemented. Each key is accepted only with the value that disables it.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("add_cross_attention", "false"),
    ("attention_bias", "false"),
    ("bias", "false"),
    ("is_causal", "true"),
    ("is_encoder_decoder", "false"),
    ("mlp_bias", "false"),
    ("n_special", "0"),
    ("partial_rotary_factor", "1"),
    ("pruned_heads", "{}"),
    ("rope_interleaved", "false"),
    ("slow_but_exact", "false"),
    ("tie_encoder_decoder", "false"),
    ("use_mrope", "false"),
    ("use_sliding_window", "false"),
];

/// Drops the harmless keys from `fields`. Call this after taking the keys that the family honours.
pub fn ignore(fields: &mut Fields, family: Family) {
    for names in [
        PROVENANCE,
        TRAINING,
        IMPLEMENTATION,
        TOKENIZER,
        FORMER_NAMES,
    ] {
        fields.ignore(names);
    }
    fields.ignore_neutral(UNSUPPORTED);
    if family == Family::Qwen2 {
        // Qwen2's queries, keys and values always have biases, whatever this key says.
        fields.ignore(&["attention_bias"]);
    }
}
