//! Colours and line characters. Colour only ever repeats what a word or a sign already says.

use ratatui::style::{Color, Modifier, Style};
use ratatui::symbols::{bar, border};

use crate::cli::Global;

/// Viridis, as near as 256 colours come. It grows lighter all the way, so it reads the same to
/// those who confuse red and green.
const RAMP: [u8; 10] = [53, 54, 60, 25, 31, 30, 36, 71, 149, 226];
/// From here on, black is the easier to read on it.
const LIGHT_FROM: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Palette {
    Dark,
    Light,
    /// No colours
    None,
}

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
    pub palette: Palette,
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
    pub fn chosen(global: &Global) -> Self {
        let set = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"]
            .into_iter()
            .find_map(set)
            .unwrap_or_default();
        let background = set("COLORFGBG").and_then(|pair| pair.rsplit(';').next()?.parse().ok());
        let usual = match background {
            _ if set("NO_COLOR").is_some() => Palette::None,
            Some(7u8 | 9..=15) => Palette::Light,
            _ => Palette::Dark,
        };
        Self {
            palette: global.theme.unwrap_or(usual),
            unicode: !global.ascii && locale.to_lowercase().replace('-', "").contains("utf8"),
        }
    }

    pub fn without_colour(self) -> Self {
        let palette = Palette::None;
        Self { palette, ..self }
    }

    /// On a dark background, the terminal's own colours. Its yellow and cyan are too pale for a
    /// light one.
    pub fn style(self, tone: Tone) -> Style {
        let (on_dark, on_light) = match tone {
            Tone::Plain => return Style::new(),
            Tone::Faint => return Style::new().add_modifier(Modifier::DIM),
            Tone::Good => (Color::Green, 28),
            Tone::Busy => (Color::Cyan, 25),
            Tone::Warning => (Color::Yellow, 130),
            Tone::Bad => (Color::Red, 160),
        };
        match self.palette {
            Palette::Dark => Style::new().fg(on_dark),
            Palette::Light => Style::new().fg(Color::Indexed(on_light)),
            Palette::None => Style::new(),
        }
    }

    /// For a share of a heatmap's scale: the character, its style, and that of text on it. Under
    /// colour the character cannot be seen, and still tells in a copy.
    pub fn heat(self, share: f64) -> (&'static str, Style, Style) {
        let level = ((share * RAMP.len() as f64) as usize).min(RAMP.len() - 1);
        let lowest = if self.unicode { "·" } else { "." };
        let shade = (level / 2)
            .checked_sub(1)
            .map_or(lowest, |at| self.shades()[at]);
        let (colour, ink) = (
            Color::Indexed(RAMP[level]),
            if level < LIGHT_FROM { 231 } else { 16 },
        );
        let on = |ink| Style::new().fg(ink).bg(colour);
        match self.palette {
            Palette::None => (shade, Style::new(), Style::new()),
            _ => (shade, on(colour), on(Color::Indexed(ink))),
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
