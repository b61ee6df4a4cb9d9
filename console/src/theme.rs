//! Colours and drawing characters. Colour only ever repeats what a word or a sign already says.
//!
//! `Theme::detect` chooses a theme, and `Theme::style` gives a `Tone` its colour.

use ratatui::style::{Color, Modifier, Style};
use ratatui::symbols::{bar, border};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};
use zwerm_core::cluster::sanitize;

/// Viridis, as near as 256 colours come. It grows lighter all the way, so it reads the same to
/// people who confuse red and green.
const HEAT_COLOURS: [u8; 10] = [53, 54, 60, 25, 31, 30, 36, 71, 149, 226];
/// From this index of `HEAT_COLOURS` on, black text is easier to read than white.
const FIRST_LIGHT_COLOUR: usize = 6;
const WHITE: Color = Color::Indexed(231);
const BLACK: Color = Color::Indexed(16);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Palette {
    Dark,
    Light,
    /// No colours
    None,
}

/// What a piece of text means. The theme chooses its colour.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Plain,
    Faint,
    Good,
    Busy,
    Warning,
    Bad,
}

/// Which colours to draw in, and whether characters beyond ASCII may be used.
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

/// How a heatmap draws one cell.
pub struct HeatStyle {
    /// The character that fills the cell. In colour it is invisible, but it survives copying.
    pub shade: &'static str,
    pub fill: Style,
    /// For text that is written over the cell.
    pub text: Style,
}

impl Theme {
    /// Chooses the theme from `--theme` and `--ascii`, or else from the environment.
    pub fn detect(palette: Option<Palette>, ascii: bool) -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"]
            .into_iter()
            .find_map(variable)
            .unwrap_or_default();
        let background =
            variable("COLORFGBG").and_then(|pair| pair.rsplit(';').next()?.parse().ok());
        let detected = match background {
            _ if variable("NO_COLOR").is_some() => Palette::None,
            Some(7u8 | 9..=15) => Palette::Light,
            _ => Palette::Dark,
        };
        Self {
            palette: palette.unwrap_or(detected),
            unicode: !ascii && locale.to_lowercase().replace('-', "").contains("utf8"),
        }
    }

    pub fn without_colour(self) -> Self {
        Self {
            palette: Palette::None,
            ..self
        }
    }

    /// The style of a tone. A dark background gets the terminal's own colours. A light one gets
    /// darker ones, since yellow and cyan are too pale on it.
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

    /// The style of a heatmap's cell whose value is at that fraction of the scale.
    pub fn heat(self, fraction: f64) -> HeatStyle {
        let level = ((fraction * HEAT_COLOURS.len() as f64) as usize).min(HEAT_COLOURS.len() - 1);
        let shade = match level / 2 {
            0 => self.dot(),
            step => self.shades()[step - 1],
        };
        if self.palette == Palette::None {
            return HeatStyle {
                shade,
                fill: Style::new(),
                text: Style::new(),
            };
        }
        let colour = Color::Indexed(HEAT_COLOURS[level]);
        let text_colour = if level < FIRST_LIGHT_COLOUR {
            WHITE
        } else {
            BLACK
        };
        HeatStyle {
            shade,
            fill: Style::new().fg(colour).bg(colour),
            text: Style::new().fg(text_colour).bg(colour),
        }
    }

    pub fn border(self) -> border::Set<'static> {
        if self.unicode {
            border::PLAIN
        } else {
            ASCII_BORDER
        }
    }

    /// The characters of a plot's columns.
    pub fn levels(self) -> bar::Set<'static> {
        if self.unicode {
            bar::NINE_LEVELS
        } else {
            ASCII_LEVELS
        }
    }

    /// The character for a cell that is nearly empty.
    pub fn dot(self) -> &'static str {
        if self.unicode { "·" } else { "." }
    }

    /// The characters for fuller cells, from the lightest.
    pub fn shades(self) -> [&'static str; 4] {
        match self.unicode {
            true => ["░", "▒", "▓", "█"],
            false => [":", "=", "%", "#"],
        }
    }

    /// A progress bar of `width` characters.
    pub fn bar(self, fraction: f64, width: usize) -> String {
        let filled = (fraction.clamp(0.0, 1.0) * width as f64) as usize;
        let (done, left) = if self.unicode {
            ("█", "░")
        } else {
            ("#", ".")
        };
        done.repeat(filled) + &left.repeat(width - filled)
    }
}

/// Cleans text, and cuts it to `width` columns, with an ellipsis if anything was cut.
pub fn fit(text: &str, width: usize, theme: Theme) -> String {
    let text = sanitize(text);
    if text.width() <= width {
        return text;
    }
    let mut kept = String::new();
    let mut used = 0;
    for letter in text.chars() {
        used += letter.width().unwrap_or(0);
        if used >= width {
            break;
        }
        kept.push(letter);
    }
    if width > 0 {
        kept.push(if theme.unicode { '…' } else { '~' });
    }
    kept
}
