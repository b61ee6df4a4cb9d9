//! A completion as OpenAI's clients expect it: whole, or as server-sent events.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use futures::stream::{self, BoxStream, select_all};
use serde::Serialize;
use serde_json::{Value, json};
use zwerm_core::cluster::ModelName;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::serving::{Finish, Token};

use super::budget::{ALLOWANCE, Reservation};
use super::logprobs::{Logprobs, characters_begun};
use super::refusal::Refusal;
use super::request::{Api, CompletionRequest};
use super::{EndpointState, document, to_json};

/// About what a token, and each of its probabilities, takes in memory and then as JSON.
const KEPT_BYTES: usize = 200;

/// The parts of all choices' answers, each with its choice's index.
type Updates = BoxStream<'static, (usize, ReplyPart)>;

/// Whether an [`Object`] is a whole response, or one event of a stream.
enum Form {
    Whole,
    Chunk,
}

struct Completion {
    api: Api,
    id: String,
    created: i64,
    model: ModelName,
    choices_per_prompt: usize,
    choices: Vec<Progress>,
    reservation: Reservation,
}

#[derive(Clone, Default)]
struct Progress {
    prompt_tokens: usize,
    tokens: usize,
    characters: usize,
}

#[derive(Serialize)]
struct Object<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a ModelName,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<Finish>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Content {
    Text(String),
    Message(Value),
    Delta(Value),
}

/// Parses a request, starts a generation for each choice, and answers with them.
pub async fn answer(endpoint: EndpointState, api: Api, body: Body) -> Result<Response, Refusal> {
    let parse = |object| CompletionRequest::parse(api, &endpoint.model, object);
    let (request, mut reservation) = endpoint.serving.endpoints.budget.read(body, parse).await?;
    if let Some(name) = &request.model {
        endpoint.check_model(name)?;
    }
    reservation.grow(ALLOWANCE * (request.choices.len() - 1))?;
    let prefix = if api == Api::Chat { "chatcmpl" } else { "cmpl" };
    let completion = Completion {
        api,
        id: format!("{prefix}-{:016x}", rand::random::<u64>()),
        created: jiff::Timestamp::now().as_second(),
        model: endpoint.model.clone(),
        choices_per_prompt: request.choices_per_prompt,
        choices: vec![Progress::default(); request.choices.len()],
        reservation,
    };
    let generate = |(index, generation)| {
        let next = move |mut stream: crate::services::framework::Stream| async move {
            Some(((index, stream.next().await?), stream))
        };
        stream::unfold(endpoint.serving.generate(generation), next).boxed()
    };
    let updates = select_all(request.choices.into_iter().enumerate().map(generate)).boxed();
    match request.is_streamed {
        true => completion.stream(updates, request.wants_usage).await,
        false => completion.whole(updates).await,
    }
}

impl Completion {
    /// Collects all tokens, and answers with one JSON object.
    async fn whole(mut self, mut updates: Updates) -> Result<Response, Refusal> {
        let mut answers = vec![Vec::new(); self.choices.len()];
        while let Some((index, part)) = updates.next().await {
            if let Some(token) = self.count(index, part)? {
                self.reservation
                    .grow(KEPT_BYTES * (1 + token.logprobs.len()))?;
                answers[index].push(token);
            }
        }
        let choices = answers.iter().enumerate().map(|(index, tokens)| {
            let text: String = tokens.iter().map(|token| token.text.as_str()).collect();
            Choice {
                index,
                content: match self.api {
                    Api::Text => Content::Text(text),
                    Api::Chat => Content::Message(json!({ "role": "assistant", "content": text })),
                },
                logprobs: Logprobs::new(self.api, tokens, 0),
                finish_reason: tokens.last().and_then(|token| token.finish),
            }
        });
        Ok(document(&Object {
            usage: Some(self.usage()),
            ..self.object(choices.collect(), Form::Whole)
        }))
    }

    /// Answers with server-sent events. The response begins only with the first token, so that an
    /// earlier failure gets its own HTTP status.
    async fn stream(
        mut self,
        mut updates: Updates,
        wants_usage: bool,
    ) -> Result<Response, Refusal> {
        let mut first = self.opening_events();
        while let Some((index, part)) = updates.next().await {
            if let Some(event) = self.token_event(index, part)? {
                first.push(event);
                break;
            }
        }
        let rest = stream::unfold(Some((self, updates)), move |state| async move {
            let (mut completion, mut updates) = state?;
            let Some((index, part)) = updates.next().await else {
                return Some((completion.closing_events(wants_usage), None));
            };
            Some(match completion.token_event(index, part) {
                Ok(event) => {
                    let event = event.unwrap_or(Event::DEFAULT_KEEP_ALIVE);
                    (vec![event], Some((completion, updates)))
                }
                Err(refusal) => (vec![event(&refusal.body())], None),
            })
        });
        let events = stream::iter(first).chain(rest.flat_map(stream::iter));
        Ok(Sse::new(events.map(Ok::<_, Infallible>)).into_response())
    }

    /// Counts a token towards the usage, and returns it. Any other part gives `None`, or the
    /// failure.
    fn count(&mut self, index: usize, part: ReplyPart) -> Result<Option<Token>, Refusal> {
        match part {
            ReplyPart::Token {
                token,
                prompt_tokens,
                ..
            } => {
                let choice = &mut self.choices[index];
                choice.prompt_tokens = prompt_tokens;
                choice.tokens += 1;
                choice.characters += characters_begun(&token);
                Ok(Some(token))
            }
            ReplyPart::Failed(failure) => Err(failure.into()),
            _ => Ok(None),
        }
    }

    /// Clients expect a chat's choices to appear first in the order of their indices.
    fn opening_events(&self) -> Vec<Event> {
        let opening = |index| {
            let choice = Choice {
                index,
                content: Content::Delta(json!({ "role": "assistant", "content": "" })),
                logprobs: None,
                finish_reason: None,
            };
            event(&self.object(vec![choice], Form::Chunk))
        };
        match self.api {
            Api::Chat => (0..self.choices.len()).map(opening).collect(),
            Api::Text => Vec::new(),
        }
    }

    /// Counts a token, and makes its server-sent event. `None` for a part that is no token.
    fn token_event(&mut self, index: usize, part: ReplyPart) -> Result<Option<Event>, Refusal> {
        let offset = self.choices[index].characters;
        let Some(token) = self.count(index, part)? else {
            return Ok(None);
        };
        let choice = Choice {
            index,
            content: match self.api {
                Api::Text => Content::Text(token.text.clone()),
                Api::Chat => Content::Delta(json!({ "content": token.text })),
            },
            logprobs: Logprobs::new(self.api, std::slice::from_ref(&token), offset),
            finish_reason: token.finish,
        };
        Ok(Some(event(&self.object(vec![choice], Form::Chunk))))
    }

    fn closing_events(&self, wants_usage: bool) -> Vec<Event> {
        let usage = wants_usage.then(|| {
            event(&Object {
                usage: Some(self.usage()),
                ..self.object(Vec::new(), Form::Chunk)
            })
        });
        let done = Event::default().data("[DONE]");
        usage.into_iter().chain([done]).collect()
    }

    fn object<'a>(&'a self, choices: Vec<Choice<'a>>, form: Form) -> Object<'a> {
        Object {
            id: &self.id,
            object: match (self.api, form) {
                (Api::Text, _) => "text_completion",
                (Api::Chat, Form::Whole) => "chat.completion",
                (Api::Chat, Form::Chunk) => "chat.completion.chunk",
            },
            created: self.created,
            model: &self.model,
            choices,
            usage: None,
        }
    }

    fn usage(&self) -> Value {
        let first_of_each_prompt = self.choices.iter().step_by(self.choices_per_prompt);
        let prompts: usize = first_of_each_prompt.map(|c| c.prompt_tokens).sum();
        let answers: usize = self.choices.iter().map(|choice| choice.tokens).sum();
        json!({
            "prompt_tokens": prompts,
            "completion_tokens": answers,
            "total_tokens": prompts + answers,
        })
    }
}

fn event(data: &impl Serialize) -> Event {
    Event::default().data(to_json(data))
}
