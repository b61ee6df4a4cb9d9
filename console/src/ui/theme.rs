//! Colours and line characters. Colour only ever repeats what a word or a sign already says.

use ratatui::style::{Color, Modifier, Style};
use ratatui::symbols::{bar, border};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Plain,
    Faint,
    Good,
    Busy,
    Warning,
    Bad,
}

#[derive(Clone, Copy)]
pub struct Theme {
    pub colour: bool,
    pub unicode: bool,
}

const ASCII_BORDER: border::Set = border::Set {
    top_left: "+",
    top_right: "+",
    bottom_left: "+",
    bottom_right: "+",
    vertical_left: "|",
    vertical_right: "|",
    horizontal_top: "-",
    horizontal_bottom: "-",
};

const ASCII_LEVELS: bar::Set = bar::Set {
    full: "#",
    seven_eighths: "#",
    three_quarters: "=",
    five_eighths: "=",
    half: "-",
    three_eighths: "-",
    one_quarter: "_",
    one_eighth: "_",
    empty: " ",
};

impl Theme {
    pub fn from_environment() -> Self {
        let set = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"]
            .into_iter()
            .find_map(set)
            .unwrap_or_default();
        Self {
            colour: set("NO_COLOR").is_none(),
            unicode: locale.to_lowercase().replace('-', "").contains("utf8"),
        }
    }

    /// The terminal's own named colours, which its owner has tuned to its background.
    pub fn style(self, tone: Tone) -> Style {
        let colour = match tone {
            Tone::Plain => return Style::new(),
            Tone::Faint => return Style::new().add_modifier(Modifier::DIM),
            Tone::Good => Color::Green,
            Tone::Busy => Color::Cyan,
            Tone::Warning => Color::Yellow,
            Tone::Bad => Color::Red,
        };
        if self.colour {
            Style::new().fg(colour)
        } else {
            Style::new()
        }
    }

    pub fn border(self) -> border::Set<'static> {
        if self.unicode {
            border::PLAIN
        } else {
            ASCII_BORDER
        }
    }

    /// The cells of a plot's columns.
    pub fn levels(self) -> bar::Set<'static> {
        if self.unicode {
            bar::NINE_LEVELS
        } else {
            ASCII_LEVELS
        }
    }

    /// A heatmap's cells, from the lowest.
    pub fn shades(self) -> [&'static str; 4] {
        match self.unicode {
            true => ["░", "▒", "▓", "█"],
            false => [":", "=", "%", "#"],
        }
    }

    pub fn ellipsis(self) -> &'static str {
        if self.unicode { "…" } else { "~" }
    }

    pub fn bar(self, fraction: f64, width: usize) -> String {
        let full = (fraction.clamp(0.0, 1.0) * width as f64) as usize;
        let (on, off) = if self.unicode {
            ("█", "░")
        } else {
            ("#", ".")
        };
        on.repeat(full) + &off.repeat(width - full)
    }
}
