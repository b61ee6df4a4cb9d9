//! What commands print. Data goes to standard output; progress, questions and errors do not.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use zwerm_core::cluster::clean;
use zwerm_proto::{Failure, FailureKind};

/// The version of every JSON document. Fields may be added within it.
const SCHEMA: u32 = 1;
/// Set for a command that the UI's prompt runs. A question then goes to standard error as a line
/// that starts with `QUESTION`, which cleaned text never holds, and its answer comes as input.
pub const FROM_PROMPT: &str = "ZWERM_FROM_PROMPT";
pub const QUESTION: char = '\x01';

/// While the UI has the terminal, work that runs beside it must not write there.
pub static UI_IS_OPEN: AtomicBool = AtomicBool::new(false);

pub fn is_from_prompt() -> bool {
    std::env::var_os(FROM_PROMPT).is_some()
}

pub fn end_with_console() {
    if is_from_prompt() {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).ok();
    }
}

/// Of the terminal that the output goes to, if it does.
pub fn width() -> Option<u16> {
    let size = std::io::stdout()
        .is_terminal()
        .then(crossterm::terminal::size);
    size?
        .ok()
        .map(|(width, _)| width)
        .filter(|width| *width > 0)
}

fn print(text: &str) {
    raw(&format!("{text}\n"));
}

/// Ends the program quietly if whoever reads the output has gone, as `head` does.
pub fn raw(text: &(impl AsRef<[u8]> + ?Sized)) {
    let mut out = std::io::stdout();
    if let Err(error) = out.write_all(text.as_ref()).and_then(|()| out.flush()) {
        let gone = error.kind() == std::io::ErrorKind::BrokenPipe;
        if !gone {
            note(format!("error: cannot write the output: {error}"));
        }
        std::process::exit(i32::from(!gone));
    }
}

pub fn line(text: impl Display) {
    print(&clean(&text.to_string()));
}

/// Text of this program's own, which must be printed whole.
pub fn verbatim(text: &str) {
    print(text);
}

/// A part of a model's answer, as it is. Only a terminal is spared its control characters.
pub fn piece(text: &str) {
    let is_harmful = |c: char| c.is_control() && !"\n\t".contains(c);
    match std::io::stdout().is_terminal() {
        true => raw(&text.replace('\r', "").replace(is_harmful, "\u{fffd}")),
        false => raw(text),
    }
}

/// It is drawn only on a terminal.
pub fn progress_bar() -> ProgressBar {
    if UI_IS_OPEN.load(Ordering::Relaxed) {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {wide_msg}");
    ProgressBar::new(1).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

pub fn show_progress(bar: &ProgressBar, fraction: Option<f64>, text: &str) {
    const STEPS: u64 = 1_000;
    bar.set_length(STEPS);
    bar.set_position((fraction.unwrap_or(0.0) * STEPS as f64) as u64);
    bar.set_message(clean(text));
}

pub fn note(text: impl Display) {
    if UI_IS_OPEN.load(Ordering::Relaxed) {
        return tracing::info!("{}", clean(&text.to_string()));
    }
    writeln!(std::io::stderr(), "{}", clean(&text.to_string())).ok();
}

/// Prints an object, with the schema number added.
pub fn document(object: Value) {
    print(&with_schema(object).to_string());
}

pub fn with_schema(mut object: Value) -> Value {
    object["schema"] = SCHEMA.into();
    object
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| clean(&cell))));
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    print(&table.trim_fmt());
}

pub fn error_document(failure: &Failure) {
    document(json!({ "error": failure }));
}

pub fn failure(failure: &Failure, json: bool) {
    if json {
        error_document(failure);
    }
    writeln!(std::io::stderr(), "{}", failure.report()).ok();
}

/// Asks before something is destroyed. The answer is no unless it is yes.
pub fn confirm(yes: bool, deed: &str) -> Result<(), Failure> {
    if yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() && !is_from_prompt() {
        let failure = FailureKind::Usage.because(format!(
            "this would {deed}, and there is no terminal to ask on"
        ));
        return Err(failure.hint("add --yes to go ahead"));
    }
    let question = match is_from_prompt() {
        true => format!("{QUESTION}This will {}.\n", clean(deed)),
        false => format!("This will {}. Go ahead? [y/N] ", clean(deed)),
    };
    std::io::stderr().write_all(question.as_bytes()).ok();
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).ok();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(FailureKind::Failed.because("nothing was done")),
    }
}
