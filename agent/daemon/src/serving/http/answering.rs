//! A completion as OpenAI's clients expect it: whole, or as server-sent events.

use std::convert::Infallible;
use std::fmt::Display;

use axum::body::{Body, Bytes};
use axum::extract::rejection::BytesRejection;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use futures::stream::{self, select_all};
use serde_json::{Value, json};
use zwerm_proto::console::Said;
use zwerm_proto::serving::{Logprob, Token};
use zwerm_proto::{Failure, FailureKind};

use super::asking::{Api, read};
use super::{MAX_BODY, Site};

pub struct Refusal {
    status: StatusCode,
    message: String,
}

struct Completion {
    api: Api,
    /// The fields that every chunk has too.
    header: Value,
    each: usize,
    /// For each choice: its prompt's length, and its tokens.
    choices: Vec<(usize, Vec<Token>)>,
}

pub fn document(value: &Value) -> Response {
    (
        [(header::CONTENT_TYPE, "application/json")],
        value.to_string(),
    )
        .into_response()
}

pub async fn answer(
    site: Site,
    api: Api,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Refusal> {
    let body = body.map_err(|e| {
        Refusal::new(
            e.status(),
            format!("the body is broken off, or over {MAX_BODY} bytes"),
        )
    })?;
    let asked =
        read(api, &site.model, &body).map_err(|e| Refusal::new(StatusCode::BAD_REQUEST, e))?;
    asked
        .model
        .iter()
        .try_for_each(|name| site.check_model(name))?;
    let prefix = if api == Api::Chat { "chatcmpl" } else { "cmpl" };
    let mut completion = Completion {
        api,
        header: json!({
            "id": format!("{prefix}-{:016x}", rand::random::<u64>()),
            "created": jiff::Timestamp::now().as_second(),
            "model": site.model,
        }),
        each: asked.each,
        choices: vec![(0, Vec::new()); asked.choices.len()],
    };
    let generate = |(index, generation)| {
        let next = move |mut stream: crate::stream::Stream| async move {
            Some(((index, stream.next().await?), stream))
        };
        stream::unfold(site.serving.generate(generation), next).boxed()
    };
    let mut all = select_all(asked.choices.into_iter().enumerate().map(generate));
    // A stream begins only with its first token, so that what fails before has its own status.
    while let Some((index, said)) = all.next().await {
        if let Some(first) = completion.take(index, said)?.filter(|_| asked.is_streamed) {
            let rest = stream::unfold(Some((completion, all)), move |state| async move {
                let (mut completion, mut all) = state?;
                let Some((index, said)) = all.next().await else {
                    return Some((completion.last_events(asked.wants_usage), None));
                };
                Some(match completion.take(index, said) {
                    Ok(event) => (event.unwrap_or(":\n\n".to_owned()), Some((completion, all))),
                    Err(refusal) => (event(refusal.body()), None),
                })
            });
            let events = stream::iter([first]).chain(rest).map(Ok::<_, Infallible>);
            let headers = [
                (header::CONTENT_TYPE, "text/event-stream"),
                (header::CACHE_CONTROL, "no-cache"),
            ];
            return Ok((headers, Body::from_stream(events)).into_response());
        }
    }
    Ok(document(&completion.whole()))
}

fn event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}

impl Completion {
    /// Returns the event for a token.
    fn take(&mut self, index: usize, said: Said) -> Result<Option<String>, Refusal> {
        let (token, prompt_tokens) = match said {
            Said::Token {
                token,
                prompt_tokens,
                ..
            } => (token, prompt_tokens),
            Said::Failed(failure) => return Err(failure.into()),
            _ => return Ok(None),
        };
        let mut choice = self.choice(index, std::slice::from_ref(&token), "delta");
        if let Some(delta) = choice.get_mut("delta").and_then(Value::as_object_mut) {
            delta.retain(|key, _| key != "role" || self.choices[index].1.is_empty());
        }
        self.choices[index].0 = prompt_tokens;
        self.choices[index].1.push(token);
        Ok(Some(event(self.object(vec![choice], true))))
    }

    fn choice(&self, index: usize, tokens: &[Token], field: &str) -> Value {
        let text: String = tokens.iter().map(|token| token.text.as_str()).collect();
        let finish = tokens.last().and_then(|token| token.finish);
        let mut choice =
            json!({ "index": index, "finish_reason": finish, "logprobs": self.logprobs(tokens) });
        match self.api {
            Api::Text => choice["text"] = text.into(),
            Api::Chat => choice[field] = json!({ "role": "assistant", "content": text }),
        }
        choice
    }

    fn logprobs(&self, tokens: &[Token]) -> Option<Value> {
        let all: Vec<_> = tokens
            .iter()
            .map(|t| t.logprobs.split_first())
            .collect::<Option<_>>()?;
        let one = |l: &Logprob| json!({ "token": l.token, "logprob": l.logprob, "bytes": l.token.as_bytes() });
        let with_top = |(own, top): &(&Logprob, &[Logprob])| {
            let mut entry = one(own);
            entry["top_logprobs"] = top.iter().map(one).collect();
            entry
        };
        let by_name = |top: &[Logprob]| {
            top.iter()
                .rev()
                .map(|l| (l.token.clone(), l.logprob))
                .collect::<Value>()
        };
        Some(match self.api {
            Api::Chat => json!({ "content": all.iter().map(with_top).collect::<Value>() }),
            Api::Text => json!({
                "tokens": all.iter().map(|(own, _)| own.token.as_str()).collect::<Value>(),
                "token_logprobs": all.iter().map(|(own, _)| own.logprob).collect::<Value>(),
                "top_logprobs": all.iter().map(|(_, top)| by_name(top)).collect::<Value>(),
            }),
        })
    }

    fn object(&self, choices: Vec<Value>, is_chunk: bool) -> Value {
        let mut object = self.header.clone();
        object["choices"] = choices.into();
        object["object"] = match (self.api, is_chunk) {
            (Api::Text, _) => "text_completion",
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
        }
        .into();
        object
    }

    fn with_usage(&self, mut object: Value) -> Value {
        let prompts: usize = self
            .choices
            .iter()
            .step_by(self.each)
            .map(|(prompt, _)| prompt)
            .sum();
        let made: usize = self.choices.iter().map(|(_, tokens)| tokens.len()).sum();
        object["usage"] = json!({ "prompt_tokens": prompts, "completion_tokens": made, "total_tokens": prompts + made });
        object
    }

    fn whole(&self) -> Value {
        let choices = self.choices.iter().enumerate();
        let choices = choices.map(|(index, (_, tokens))| self.choice(index, tokens, "message"));
        self.with_usage(self.object(choices.collect(), false))
    }

    fn last_events(&self, wants_usage: bool) -> String {
        let usage = wants_usage.then(|| event(self.with_usage(self.object(Vec::new(), true))));
        usage.unwrap_or_default() + &event("[DONE]")
    }
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let message = message.to_string();
        Self { status, message }
    }

    fn body(&self) -> Value {
        let (kind, code) = match self.status {
            StatusCode::UNAUTHORIZED => ("invalid_request_error", Some("invalid_api_key")),
            StatusCode::TOO_MANY_REQUESTS => ("rate_limit_error", Some("overloaded")),
            status if status.is_client_error() => ("invalid_request_error", None),
            _ => ("server_error", None),
        };
        json!({ "error": { "message": self.message, "type": kind, "param": null, "code": code } })
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let status = match failure.kind {
            FailureKind::Usage => StatusCode::BAD_REQUEST,
            FailureKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        let hint = failure
            .hint
            .map_or(String::new(), |hint| format!(": {hint}"));
        Self::new(status, failure.message + &hint)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, document(&self.body())).into_response()
    }
}
