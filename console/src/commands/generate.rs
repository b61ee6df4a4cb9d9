//! `zwerm generate`.

use std::io::Read;

use anyhow::Result;
use serde_json::json;
use zwerm_proto::FailureKind;
use zwerm_proto::console::Said;
use zwerm_proto::serving::{ChatMessage, Finish, Generation, MAX_PROMPT_BYTES, Prompt, Sampling};
use zwerm_proto::text::decode_text;

use super::session::Session;
use crate::cli::{Generate, Global};
use crate::orders::Operation;
use crate::output;

pub async fn run(global: &Global, arguments: Generate) -> Result<()> {
    let via = arguments.via.clone();
    let generation = generation(arguments)?;
    let session = Session::open(global).await?;
    let orders = session.plan(&Operation::Generate(generation.into(), via))?;
    let mut stream = session.stream(&orders[0]).await?;
    let (mut made, mut waited, mut is_mid_line) = (0, String::new(), false);
    let ended = loop {
        match stream.next().await {
            Ok(Some(Said::Token {
                token,
                route,
                prompt_tokens,
            })) => {
                made += 1;
                let mut line = json!({ "id": token.id, "text": token.text, "route": route });
                if let Some(finish) = token.finish {
                    line["finish"] = json!(finish);
                    line["usage"] =
                        json!({ "prompt_tokens": prompt_tokens, "completion_tokens": made });
                }
                if global.json {
                    output::document(line);
                } else if !token.text.is_empty() {
                    output::piece(&token.text);
                    is_mid_line = !token.text.ends_with('\n');
                }
                if let Some(finish) = token.finish {
                    break Ok(finish);
                }
            }
            Ok(Some(Said::Waiting { text })) if !is_mid_line && text != waited => {
                output::note(format!("waiting for {text}"));
                waited = text;
            }
            Ok(Some(_)) => {}
            Ok(None) => break Ok(Finish::Stop),
            Err(failure) => break Err(failure),
        }
    };
    if is_mid_line {
        output::piece("\n");
    }
    if ended? == Finish::Length && !global.json {
        output::note(format!(
            "(cut off after {made} tokens, by --max-tokens or the model's context)"
        ));
    }
    Ok(())
}

fn generation(arguments: Generate) -> Result<Generation> {
    let wrong = |cause: String| FailureKind::Usage.because(cause);
    let mut text = arguments.prompt;
    if text == "-" {
        let mut bytes = Vec::new();
        (std::io::stdin().take(MAX_PROMPT_BYTES as u64 + 4)).read_to_end(&mut bytes)?;
        text = decode_text(&bytes).map_err(|cause| wrong(format!("standard input: {cause}")))?;
    }
    let message = |(role, content): (&str, String)| ChatMessage {
        role: role.to_owned(),
        content,
        name: None,
    };
    let prompt = match arguments.system {
        Some(system) => Prompt::Chat([("system", system), ("user", text)].map(message).into()),
        None if arguments.raw => Prompt::Raw(text),
        None => Prompt::Plain(text),
    };
    let generation = Generation {
        max_tokens: arguments.max_tokens,
        sampling: Sampling {
            temperature: arguments.temperature,
            top_p: arguments.top_p,
            top_k: arguments.top_k,
            min_p: arguments.min_p,
            repetition_penalty: arguments.repetition_penalty,
            seed: arguments.seed.unwrap_or_else(rand::random),
            ..Sampling::default()
        },
        stop: arguments.stop,
        ..Generation::plain(arguments.model, prompt)
    };
    generation.check().map_err(wrong)?;
    Ok(generation)
}
