//! The body of a request for a completion. An option that would change the answer and is not built
//! is refused, never passed over.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use zwerm_core::cluster::ModelName;
use zwerm_proto::serving::{ChatMessage, Generation, Prompt, Sampling};

const MAX_CHOICES: usize = 16;
/// OpenAI's, for `/v1/completions`.
const TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Text,
    Chat,
}

pub struct Asked {
    pub model: Option<String>,
    /// `each` choices for one prompt, then for the next.
    pub choices: Vec<Generation>,
    pub each: usize,
    pub is_streamed: bool,
    pub wants_usage: bool,
}

struct Body(Map<String, Value>);

impl Body {
    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        let value = self.0.get(name).filter(|value| !value.is_null());
        let parsed = value.map(|value| T::deserialize(value)).transpose();
        parsed.map_err(|error| format!("{name}: {error}"))
    }
}

pub fn read(api: Api, model: &ModelName, body: &[u8]) -> Result<Asked, String> {
    let body = serde_json::from_slice(body)
        .map_err(|error| format!("the body is no JSON object: {error}"));
    let body = Body(body?);
    let harmless = [
        ("tools", json!([])),
        ("functions", json!([])),
        ("logit_bias", json!({})),
        ("response_format", json!({ "type": "text" })),
        ("echo", json!(false)),
        ("suffix", json!("")),
        ("best_of", json!(1)),
    ];
    for (name, usual) in harmless {
        if body.get::<Value>(name)?.is_some_and(|value| value != usual) {
            return Err(format!("{name} is not supported"));
        }
    }
    let (prompts, logprobs, usual_tokens) = match api {
        Api::Text => (
            prompts(body.get("prompt")?.ok_or("prompt is missing")?)?,
            body.get("logprobs")?,
            Some(TEXT_TOKENS),
        ),
        Api::Chat => {
            let top = body.get("top_logprobs")?.unwrap_or(0);
            let wanted = body.get("logprobs")?.unwrap_or(false);
            (
                vec![chat(body.get("messages")?.unwrap_or_default())?],
                wanted.then_some(top),
                None,
            )
        }
    };
    let each: usize = body.get("n")?.unwrap_or(1);
    if !(1..=MAX_CHOICES).contains(&each.saturating_mul(prompts.len())) {
        return Err(format!(
            "a request can have 1 to {MAX_CHOICES} choices, of all its prompts together"
        ));
    }
    let seed = body
        .get::<u64>("seed")
        .or_else(|_| body.get("seed").map(|s| s.map(i64::cast_unsigned)))?;
    let sampling = Sampling {
        temperature: body.get("temperature")?.unwrap_or(1.0),
        top_p: body.get("top_p")?,
        top_k: (body.get::<i64>("top_k")?)
            .filter(|&k| k > 0)
            .map(|k| k as usize),
        presence_penalty: body.get("presence_penalty")?.unwrap_or_default(),
        frequency_penalty: body.get("frequency_penalty")?.unwrap_or_default(),
        seed: seed.unwrap_or_else(rand::random),
    };
    let max_tokens = body
        .get("max_completion_tokens")?
        .or(body.get("max_tokens")?)
        .or(usual_tokens);
    let stop = body
        .get("stop")
        .or_else(|_| body.get("stop").map(|one| one.map(|one| vec![one])))?;
    let mut choices = Vec::new();
    for (prompt, number) in prompts
        .iter()
        .flat_map(|p| (0..each as u64).map(move |n| (p, n)))
    {
        choices.push(Generation {
            model: model.clone(),
            prompt: prompt.clone(),
            max_tokens,
            sampling: Sampling {
                seed: sampling.seed.wrapping_add(number),
                ..sampling
            },
            stop: stop.clone().unwrap_or_default(),
            logprobs,
        });
    }
    let options: Value = body.get("stream_options")?.unwrap_or_default();
    Ok(Asked {
        model: body.get("model")?,
        choices,
        each,
        is_streamed: body.get("stream")?.unwrap_or(false),
        wants_usage: options["include_usage"] == true,
    })
}

fn prompts(given: Value) -> Result<Vec<Prompt>, String> {
    let one = |given: &Value| match given {
        Value::String(text) => Some(Prompt::Raw(text.clone())),
        ids => serde_json::from_value(ids.clone()).ok().map(Prompt::Ids),
    };
    let several = || given.as_array()?.iter().map(one).collect();
    let prompts = one(&given).map(|prompt| vec![prompt]).or_else(several);
    prompts.ok_or("prompt must be a string, a list of token ids, or a list of either".to_owned())
}

fn chat(messages: Vec<Value>) -> Result<Prompt, String> {
    let one = |(index, message): (usize, &Value)| {
        let content = match &message["content"] {
            Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
            content => content.as_str().map(str::to_owned),
        };
        let role = message["role"]
            .as_str()
            .map(|role| if role == "developer" { "system" } else { role });
        let message = role.zip(content).map(|(role, content)| ChatMessage {
            role: role.to_owned(),
            content,
        });
        message.ok_or(format!(
            "messages[{index}] needs a role, and content that is all text"
        ))
    };
    match messages.is_empty() {
        true => Err("messages is missing or empty".to_owned()),
        false => Ok(Prompt::Chat(
            messages
                .iter()
                .enumerate()
                .map(one)
                .collect::<Result<_, _>>()?,
        )),
    }
}
