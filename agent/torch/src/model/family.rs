//! The model families that can be served, and how `config.json` names them.

use anyhow::{Result, bail};
use serde_json::Value;
use zwerm_proto::FailureKind;
use zwerm_proto::fields::Fields;

/// The variants' names go into model fingerprints, and so must not change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gpt2,
    Bloom,
}

/// Reads `model_type`, and refuses unknown architectures, classifiers and quantized checkpoints.
pub fn take_family(fields: &mut Fields) -> Result<Family> {
    let unsupported = |what: String| {
        let failure = FailureKind::Usage.because(format!("{what} is not supported"));
        failure
            .hint("zwerm serves unquantized Llama, Mistral, Qwen2, Qwen3, GPT-2 and BLOOM models")
    };
    let name: String = fields.require("model_type")?;
    if fields.take::<Value>("quantization_config")?.is_some() {
        bail!(unsupported(
            "a checkpoint that is quantized already".to_owned()
        ));
    }
    // A classifier shares its family's blocks, and has no output layer that predicts tokens.
    for class in fields.take_list::<String>("architectures")? {
        if !class.ends_with("ForCausalLM") && !class.ends_with("Model") {
            bail!(unsupported(format!("config.json: architectures: {class}")));
        }
    }
    Ok(match name.as_str() {
        "llama" => Family::Llama,
        "mistral" => Family::Mistral,
        "qwen2" => Family::Qwen2,
        "qwen3" => Family::Qwen3,
        "gpt2" => Family::Gpt2,
        "bloom" => Family::Bloom,
        _ => bail!(unsupported(format!("the architecture \"{name}\""))),
    })
}
