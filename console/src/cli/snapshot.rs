//! `zwerm snapshot`: prints one screen of the UI as text.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::PossibleValuesParser;
use serde_json::json;
use zwerm_core::cluster::Duration;
use zwerm_proto::Failure;
use zwerm_proto::units::parse_duration;

use crate::client::Subscription;
use crate::heatmap::MapKind;
use crate::options::GlobalOptions;
use crate::output;
use crate::recording::Player;
use crate::ui::{self, Screenshot};

/// Print a screen of the terminal UI as text
#[derive(Args)]
#[command(
    after_help = "Examples:\n  zwerm snapshot overview\n  zwerm snapshot nodes --from night.jsonl --at 2h"
)]
pub struct Snapshot {
    #[arg(default_value = "overview", value_parser = PossibleValuesParser::new(ui::view_names()))]
    view: String,
    #[arg(long, value_name = "COLUMNSxROWS", default_value = "100x30", value_parser = parse_screen_size)]
    size: (u16, u16),
    /// As `/` does
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// For the heat view [default: time]
    #[arg(long)]
    map: Option<MapKind>,
    /// From this recording
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// That long after it began [default: at its end]
    #[arg(long, value_name = "T", requires = "from", value_parser = parse_duration)]
    at: Option<Duration>,
}

impl Snapshot {
    /// Loads the live cluster or a recording into a UI with no terminal, and prints its screen.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let theme = global.theme().without_colour();
        let mut screenshot = Screenshot::new(theme, &self.view, self.filter.unwrap_or_default());
        if let Some(kind) = self.map
            && !screenshot.choose_heatmap(kind)
        {
            let failure = Failure::usage("only the heat view has a --map");
            return Err(failure.hint("`zwerm snapshot heat` takes it").into());
        }
        match &self.from {
            Some(path) => {
                let player = Player::open(path)?;
                if let Some(warning) = self.at.and_then(|at| player.ends_before(at)) {
                    output::note(format!("warning: {warning}"));
                }
                screenshot.load_recording(player, self.at.unwrap_or(Duration::MAX))?;
            }
            None => {
                let connection = global.connection(Subscription::Screen)?;
                screenshot.load_live(connection).await?;
            }
        }
        let lines = screenshot.render(self.size);
        match global.json {
            true => output::print_json(json!({ "lines": lines })),
            false => lines.iter().for_each(|line| output::verbatim(line)),
        }
        Ok(())
    }
}

fn parse_screen_size(text: &str) -> Result<(u16, u16), String> {
    let side = |text: &str| text.parse().ok().filter(|side| *side <= 2_000);
    let sides = text.split_once('x').and_then(|(x, y)| side(x).zip(side(y)));
    sides.ok_or_else(|| "expected two numbers up to 2000, as in 80x24".to_owned())
}
