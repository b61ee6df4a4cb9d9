//! What commands print. Data goes to standard output; progress, questions and errors go to standard
//! error. Text from agents is cleaned of control characters.
//!
//! A command prints its result with `line` or `table`, or under `--json` with `document`. `note` is
//! for everything else.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use zwerm_core::cluster::sanitize;
use zwerm_proto::{Failure, FailureKind};

/// The version of every JSON document. Fields may be added within it.
const SCHEMA: u32 = 1;
/// The environment variable that is set for a command that the UI's `:` prompt runs.
pub const FROM_PROMPT: &str = "ZWERM_FROM_PROMPT";
/// A command that the prompt runs asks a question as a line on standard error that starts with this
/// character, which cleaned text never holds. It reads the answer from standard input.
pub const QUESTION: char = '\x01';
/// Set while the UI has the terminal. Notes and progress bars must then not be written there.
pub static UI_IS_OPEN: AtomicBool = AtomicBool::new(false);

/// Whether the UI's `:` prompt started this process.
pub fn is_from_prompt() -> bool {
    std::env::var_os(FROM_PROMPT).is_some()
}

/// If the UI's prompt started this process, has the kernel kill it when the UI dies.
pub fn die_with_parent_ui() {
    if is_from_prompt() {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).ok();
    }
}

/// The width of the terminal on standard output, if there is one.
pub fn terminal_width() -> Option<u16> {
    if !std::io::stdout().is_terminal() {
        return None;
    }
    let (width, _) = crossterm::terminal::size().ok()?;
    (width > 0).then_some(width)
}

/// Writes bytes as they are. Exits quietly if the reader has gone, as `head` does.
pub fn raw(bytes: &(impl AsRef<[u8]> + ?Sized)) {
    let mut stdout = std::io::stdout();
    let written = stdout
        .write_all(bytes.as_ref())
        .and_then(|()| stdout.flush());
    match written {
        Ok(()) => {}
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => {
            note(format!("error: cannot write the output: {error}"));
            std::process::exit(1);
        }
    }
}

/// Prints one line, cleaned.
pub fn line(text: impl Display) {
    verbatim(&sanitize(&text.to_string()));
}

/// Prints text and a line end, without cleaning. Only for text that this program made itself.
pub fn verbatim(text: &str) {
    raw(&format!("{text}\n"));
}

/// Prints a part of a model's answer or of a stored value. Control characters are replaced only on
/// a terminal.
pub fn piece(text: &str) {
    let is_harmful = |c: char| c.is_control() && !"\n\t".contains(c);
    match std::io::stdout().is_terminal() {
        true => raw(&text.replace('\r', "").replace(is_harmful, "\u{fffd}")),
        false => raw(text),
    }
}

/// Makes a progress bar. It is drawn only on a terminal, and never while the UI is open.
pub fn progress_bar() -> ProgressBar {
    if UI_IS_OPEN.load(Ordering::Relaxed) {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {wide_msg}");
    ProgressBar::new(1).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// Updates the bar. `fraction` is from 0 to 1; if it is unknown, the bar stays empty.
pub fn show_progress(bar: &ProgressBar, fraction: Option<f64>, text: &str) {
    const STEPS: u64 = 1_000;
    bar.set_length(STEPS);
    bar.set_position((fraction.unwrap_or(0.0) * STEPS as f64) as u64);
    bar.set_message(sanitize(text));
}

/// Prints a line on standard error, or while the UI is open, into the console's own log.
pub fn note(text: impl Display) {
    if UI_IS_OPEN.load(Ordering::Relaxed) {
        return tracing::info!("{}", sanitize(&text.to_string()));
    }
    writeln!(std::io::stderr(), "{}", sanitize(&text.to_string())).ok();
}

/// Prints a JSON object on one line, with the schema number added.
pub fn print_json(object: Value) {
    verbatim(&with_schema(object).to_string());
}

pub fn with_schema(mut object: Value) -> Value {
    object["schema"] = SCHEMA.into();
    object
}

/// Prints aligned columns under their headings.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| sanitize(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    verbatim(&table.trim_fmt());
}

pub fn error_document(failure: &Failure) {
    print_json(json!({ "error": failure }));
}

/// Reports the error that ends the program.
pub fn failure(failure: &Failure, json: bool) {
    if json {
        error_document(failure);
    }
    writeln!(std::io::stderr(), "{}", failure.report()).ok();
}

/// Asks "This will `consequence`. Go ahead?", and fails unless the answer is yes.
pub fn confirm(consequence: &str) -> Result<(), Failure> {
    if !std::io::stdin().is_terminal() && !is_from_prompt() {
        let text = format!("this would {consequence}, and there is no terminal to ask on");
        return Err(Failure::usage(text).hint("add --yes to go ahead"));
    }
    let question = match is_from_prompt() {
        true => format!("{QUESTION}This will {}.\n", sanitize(consequence)),
        false => format!("This will {}. Go ahead? [y/N] ", sanitize(consequence)),
    };
    std::io::stderr().write_all(question.as_bytes()).ok();
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).ok();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(FailureKind::Failed.because("nothing was done")),
    }
}
