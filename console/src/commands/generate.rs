//! `zwerm generate`: sends a prompt to a served model, and prints the answer as it comes.

use std::io::Read;

use anyhow::Result;
use clap::Args;
use serde_json::json;
use zwerm_core::cluster::{ModelName, NodeName};
use zwerm_proto::Failure;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::serving::{ChatMessage, Finish, Generation, MAX_PROMPT_BYTES, Prompt, Sampling};
use zwerm_proto::text::decode_text;

use super::parsing::parse_model;
use super::serve::generation_request;
use crate::client::ReplyStream;
use crate::options::GlobalOptions;
use crate::output;

/// Have a served model answer a prompt
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm generate Qwen/Qwen3-8B --prompt 'Why is the sky blue?'")]
pub struct Generate {
    #[arg(value_parser = parse_model)]
    model: ModelName,
    /// The text, or - for standard input
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    prompt: String,
    /// Go on from the prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,
    /// A system message before the prompt
    #[arg(long, value_name = "S", conflicts_with = "raw")]
    system: Option<String>,
    /// [default: 1024, or the model's own limit if that is lower]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 takes the likeliest token [default: the model's if it asks for sampling, or else 0]
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    temperature: Option<f64>,
    /// When sampling, draw among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// When sampling, draw among this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// When sampling, leave out tokens with less than this share of the likeliest's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f64>,
    /// Above 1, tokens of the prompt and the answer are less likely to come again
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f64>,
    /// [default: at random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End before this text; it may be given several times
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The node that drives the answer [default: one that serves the model]
    #[arg(long, value_name = "NODE")]
    via: Option<NodeName>,
}

impl Generate {
    /// Sends the prompt to an entry node, and prints the tokens that it streams back.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let generation = self.generation()?;
        let session = global.session().await?;
        let request = generation_request(&session.planner()?, generation, self.via.as_ref())?;
        print_answer(global, session.stream(request).await?).await
    }

    /// Builds and checks the request from the arguments. It reads standard input for `--prompt -`.
    fn generation(&self) -> Result<Generation> {
        let mut text = self.prompt.clone();
        if text == "-" {
            let mut bytes = Vec::new();
            // Enough for the longest prompt after a byte-order mark, and to notice a longer one.
            let limit = MAX_PROMPT_BYTES as u64 + 4;
            std::io::stdin().take(limit).read_to_end(&mut bytes)?;
            text = decode_text(&bytes)
                .map_err(|cause| Failure::usage(format!("standard input: {cause}")))?;
        }
        let message = |role: &str, content| ChatMessage {
            role: role.to_owned(),
            content,
            name: None,
        };
        let prompt = match self.system.clone() {
            Some(system) => Prompt::Chat(vec![message("system", system), message("user", text)]),
            None if self.raw => Prompt::Raw(text),
            None => Prompt::Plain(text),
        };
        let generation = Generation {
            max_tokens: self.max_tokens,
            sampling: Sampling {
                temperature: self.temperature,
                top_p: self.top_p,
                top_k: self.top_k,
                min_p: self.min_p,
                repetition_penalty: self.repetition_penalty,
                seed: self.seed.unwrap_or_else(rand::random),
                ..Sampling::default()
            },
            stop: self.stop.clone(),
            ..Generation::plain(self.model.clone(), prompt)
        };
        generation.check().map_err(Failure::usage)?;
        Ok(generation)
    }
}

/// Prints each token as it comes: as text, or with `--json` as a document on a line of its own.
async fn print_answer(global: &GlobalOptions, mut replies: ReplyStream) -> Result<()> {
    let mut generated = 0;
    let mut last_wait = String::new();
    let mut is_mid_line = false;
    let finish = loop {
        match replies.next().await {
            Ok(Some(ReplyPart::Token {
                token,
                route,
                prompt_tokens,
            })) => {
                generated += 1;
                if global.json {
                    let mut document =
                        json!({ "id": token.id, "text": token.text, "route": route });
                    if let Some(finish) = token.finish {
                        document["finish"] = json!(finish);
                        document["usage"] = json!({
                            "prompt_tokens": prompt_tokens,
                            "completion_tokens": generated,
                        });
                    }
                    output::print_json(document);
                } else if !token.text.is_empty() {
                    output::piece(&token.text);
                    is_mid_line = !token.text.ends_with('\n');
                }
                if let Some(finish) = token.finish {
                    break Ok(finish);
                }
            }
            Ok(Some(ReplyPart::Waiting { text })) if !is_mid_line && text != last_wait => {
                output::note(format!("waiting for {text}"));
                last_wait = text;
            }
            Ok(Some(_)) => {}
            Ok(None) => break Ok(Finish::Stop),
            Err(failure) => break Err(failure),
        }
    };
    if is_mid_line {
        output::piece("\n");
    }
    if finish? == Finish::Length && !global.json {
        output::note(format!(
            "(cut off after {generated} tokens, by --max-tokens or the model's context)"
        ));
    }
    Ok(())
}
