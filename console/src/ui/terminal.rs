//! Taking the terminal, reading it, and giving it back as it was: on return, panic or hang-up.

use std::io::{self, IsTerminal, Stdout};
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, bail};
use crossterm::event::{DisableBracketedPaste, EnableBracketedPaste, Event};
use crossterm::terminal::{
    EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode,
};
use crossterm::{cursor, execute};
use ratatui::backend::CrosstermBackend;
use ratatui::{Frame, Terminal};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::mpsc;
use zwerm_proto::FailureKind;

use crate::output::UI_IS_OPEN;

/// After a hang-up the program has this long to end by itself.
const HANG_UP_GRACE: Duration = Duration::from_secs(1);

/// With this set, a build for tests panics after its first frame.
const STAGED_PANIC: &str = "ZWERM_TEST_PANIC";

pub enum Input {
    Event(Event),
    HangUp,
}

pub fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

pub struct Screen {
    /// Never dropped: on a dead terminal ratatui's own clean-up would panic.
    terminal: std::mem::ManuallyDrop<Terminal<CrosstermBackend<Stdout>>>,
}

impl Screen {
    pub fn enter() -> Result<(Self, mpsc::Receiver<Input>)> {
        if !has_terminal() {
            let failure = FailureKind::Usage.because("the terminal UI needs a terminal");
            bail!(failure.hint("use `ssh -t`, or a command such as `zwerm status`"));
        }
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report(panic);
            // Whichever thread it was, the rest must not go on drawing.
            std::process::exit(101);
        }));
        let screen = Self {
            terminal: std::mem::ManuallyDrop::new(Terminal::new(CrosstermBackend::new(
                io::stdout(),
            ))?),
        };
        UI_IS_OPEN.store(true, Ordering::Relaxed);
        enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen, EnableBracketedPaste)?;

        let (sender, input) = mpsc::channel(256);
        let watcher = sender.clone();
        // Neither thread is joined: crossterm's reader spins for ever on a dead terminal.
        std::thread::spawn(move || {
            while let Ok(event) = crossterm::event::read()
                && sender.blocking_send(Input::Event(event)).is_ok()
            {}
        });
        std::thread::spawn(move || {
            await_hang_up();
            watcher.try_send(Input::HangUp).ok();
            std::thread::sleep(HANG_UP_GRACE);
            std::process::exit(0);
        });
        Ok((screen, input))
    }

    pub fn draw(&mut self, view: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(view)?;
        let is_staged = cfg!(debug_assertions) && std::env::var_os(STAGED_PANIC).is_some();
        assert!(!is_staged, "{STAGED_PANIC} is set");
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

/// It cannot panic, and does no harm if it runs twice.
fn restore() {
    UI_IS_OPEN.store(false, Ordering::Relaxed);
    disable_raw_mode().ok();
    execute!(
        io::stdout(),
        DisableBracketedPaste,
        LeaveAlternateScreen,
        cursor::Show
    )
    .ok();
}

/// Asking for no event still reports a hang-up, and takes no input from the reader.
fn await_hang_up() {
    let input = io::stdin();
    while poll(&mut [PollFd::new(&input, PollFlags::empty())], None) == Err(rustix::io::Errno::INTR)
    {
    }
}
