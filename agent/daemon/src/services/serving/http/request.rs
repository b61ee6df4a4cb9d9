//! The fields of a request for a completion. Each is honoured, is known to change nothing, or is
//! refused by name.

use serde_json::{Map, Value};
use zwerm_core::cluster::ModelName;
use zwerm_proto::Failure;
use zwerm_proto::fields::Fields;
use zwerm_proto::serving::{ChatMessage, Generation, Prompt, Sampling};

const MAX_CHOICES: usize = 16;
/// OpenAI's default `max_tokens` for `/v1/completions`.
const DEFAULT_TEXT_MAX_TOKENS: usize = 16;

/// Labels for OpenAI's own accounts, and hints about speed. None changes an answer.
const INERT: &[&str] = &[
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
];

/// Features that are not built, each with the values that ask for nothing.
const TURNED_OFF: &[(&str, &str)] = &[
    ("add_generation_prompt", "true"),
    ("best_of", "1"),
    ("echo", "false"),
    ("function_call", r#""auto""#),
    ("function_call", r#""none""#),
    ("functions", "[]"),
    ("include_stop_str_in_output", "false"),
    ("logit_bias", "{}"),
    ("modalities", r#"["text"]"#),
    ("response_format", r#"{"type": "text"}"#),
    ("skip_special_tokens", "true"),
    ("store", "false"),
    ("suffix", r#""""#),
    ("tool_choice", r#""auto""#),
    ("tool_choice", r#""none""#),
    ("tools", "[]"),
    ("use_beam_search", "false"),
    ("verbosity", r#""medium""#),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Text,
    Chat,
}

pub struct CompletionRequest {
    pub model: Option<String>,
    /// All choices for one prompt, then for the next.
    pub choices: Vec<Generation>,
    /// The request's `n`.
    pub choices_per_prompt: usize,
    pub is_streamed: bool,
    pub wants_usage: bool,
}

impl CompletionRequest {
    /// Turns a request's JSON into one generation for each choice.
    pub fn parse(api: Api, model: &ModelName, body: Map<String, Value>) -> Result<Self, Failure> {
        let mut fields = Fields::new(body, "");
        let prompts = match api {
            Api::Text => prompts(fields.require("prompt")?)?,
            Api::Chat => vec![chat(fields.require("messages")?)?],
        };
        let choices_per_prompt: usize = fields.take("n")?.unwrap_or(1);
        if !(1..=MAX_CHOICES).contains(&choices_per_prompt.saturating_mul(prompts.len())) {
            return Err(Failure::usage(format!(
                "n: a request can have 1 to {MAX_CHOICES} choices, of all its prompts together"
            )));
        }
        let options = options(api, model, &mut fields)?;
        let mut choices = Vec::new();
        for prompt in prompts {
            let first = Generation {
                prompt: prompt.into(),
                ..options.clone()
            };
            first.check().map_err(Failure::usage)?;
            choices.extend((0..choices_per_prompt as u64).map(|number| {
                let mut choice = first.clone();
                choice.sampling.seed = first.sampling.seed.wrapping_add(number);
                choice
            }));
        }
        let mut stream_options = fields.take_object("stream_options")?;
        let request = Self {
            model: fields.take("model")?,
            choices,
            choices_per_prompt,
            is_streamed: fields.take("stream")?.unwrap_or(false),
            wants_usage: stream_options.take("include_usage")?.unwrap_or(false),
        };
        stream_options.ignore(&["include_obfuscation"]);
        stream_options.finish()?;
        fields.ignore(INERT);
        fields.ignore_neutral(TURNED_OFF);
        fields.finish()?;
        Ok(request)
    }
}

/// All that the choices share. Its prompt is empty.
fn options(api: Api, model: &ModelName, fields: &mut Fields) -> Result<Generation, Failure> {
    let max_tokens = fields.take("max_completion_tokens")?;
    let mut options = Generation {
        max_tokens: max_tokens.or(fields.take("max_tokens")?),
        min_tokens: fields.take("min_tokens")?,
        sampling: sampling(fields)?,
        stop: fields.take_list("stop")?,
        stop_token_ids: fields.take_list("stop_token_ids")?,
        ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
        ..Generation::plain(model.clone(), Prompt::Ids(Vec::new()))
    };
    match api {
        Api::Text => {
            options.logprobs = fields.take("logprobs")?;
            let usual = DEFAULT_TEXT_MAX_TOKENS.max(options.min_tokens.unwrap_or(0));
            options.max_tokens.get_or_insert(usual);
        }
        Api::Chat => {
            options.template_kwargs = fields.take("chat_template_kwargs")?.unwrap_or_default();
            let top = fields.take("top_logprobs")?.unwrap_or(0);
            options.logprobs = fields.take("logprobs")?.unwrap_or(false).then_some(top);
            if top > 0 && options.logprobs.is_none() {
                return Err(fields.error("top_logprobs", "needs logprobs to be true"));
            }
        }
    }
    Ok(options)
}

fn sampling(fields: &mut Fields) -> Result<Sampling, Failure> {
    let seed = match fields.peek("seed").is_some_and(Value::is_u64) {
        true => fields.take("seed")?,
        false => fields.take("seed")?.map(i64::cast_unsigned),
    };
    // Other servers take -1 for what 0 means here.
    let top_k = match fields.take::<i64>("top_k")? {
        Some(..-1) => return Err(fields.error("top_k", "must be at least -1")),
        given => given.map(|k| k.max(0) as usize),
    };
    Ok(Sampling {
        temperature: fields.take("temperature")?,
        samples_by_default: true,
        top_p: fields.take("top_p")?,
        top_k,
        min_p: fields.take("min_p")?,
        repetition_penalty: fields.take("repetition_penalty")?,
        presence_penalty: fields.take("presence_penalty")?.unwrap_or_default(),
        frequency_penalty: fields.take("frequency_penalty")?.unwrap_or_default(),
        seed: seed.unwrap_or_else(rand::random),
    })
}

/// Reads `prompt`, which is one prompt or a list of them.
fn prompts(given: Value) -> Result<Vec<Prompt>, Failure> {
    let one = |given| match given {
        Value::String(text) => Some(Prompt::Raw(text)),
        ids => serde_json::from_value(ids).ok().map(Prompt::Ids),
    };
    let prompts = match given {
        Value::Array(all) if all.first().is_some_and(|first| !first.is_number()) => {
            all.into_iter().map(one).collect()
        }
        only => one(only).map(|prompt| vec![prompt]),
    };
    prompts.ok_or_else(|| {
        Failure::usage("prompt must be a string, a list of token ids, or a list of either")
    })
}

fn chat(messages: Vec<Map<String, Value>>) -> Result<Prompt, Failure> {
    if messages.is_empty() {
        return Err(Failure::usage("messages is empty"));
    }
    let messages = messages.into_iter().enumerate();
    let messages = messages.map(|(index, given)| message(given, &format!("messages[{index}].")));
    Ok(Prompt::Chat(messages.collect::<Result<_, _>>()?))
}

/// Reads one message of a chat. `path` names it in errors.
fn message(given: Map<String, Value>, path: &str) -> Result<ChatMessage, Failure> {
    let mut fields = Fields::new(given, path);
    let role: String = fields.require("role")?;
    let role = match role.as_str() {
        "system" | "user" | "assistant" => role,
        "developer" => "system".to_owned(),
        _ => return Err(fields.error("role", &format!("\"{role}\" is not supported"))),
    };
    let content = match fields.peek("content") {
        Some(Value::Array(_)) => Some(text_of_parts(fields.require("content")?, path)?),
        _ => fields.take("content")?,
    };
    let name = fields.take("name")?;
    fields.ignore_neutral(&[("tool_calls", "[]"), ("annotations", "[]")]);
    // A message with tool calls has no content, and is refused for the calls.
    let missing = fields.error("content", "is missing");
    fields.finish()?;
    Ok(ChatMessage {
        role,
        content: content.ok_or(missing)?,
        name,
    })
}

/// Joins a message's content that is given as a list of parts. Only text is supported.
fn text_of_parts(parts: Vec<Map<String, Value>>, path: &str) -> Result<String, Failure> {
    let mut text = String::new();
    for (index, part) in parts.into_iter().enumerate() {
        let mut fields = Fields::new(part, format!("{path}content[{index}]."));
        if let Some(kind) = fields.take::<String>("type")?.filter(|kind| kind != "text") {
            return Err(fields.error("type", &format!("\"{kind}\" is not supported")));
        }
        text += &fields.require::<String>("text")?;
        fields.ignore(&["cache_control", "prompt_cache_breakpoint"]);
        fields.finish()?;
    }
    Ok(text)
}
