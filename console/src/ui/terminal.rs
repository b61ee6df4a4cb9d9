//! Takes over the terminal, reads its input, and restores it: on return, on a panic, or on a
//! hang-up.
//!
//! Start at `Screen::enter`.

use std::io::{self, IsTerminal, Stdout};
use std::mem::ManuallyDrop;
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
use rustix::io::Errno;
use tokio::sync::mpsc;
use zwerm_proto::Failure;

use crate::output::UI_IS_OPEN;

/// After a hang-up the program has this long to end by itself.
const HANG_UP_GRACE: Duration = Duration::from_secs(1);
/// With this environment variable set, a debug build panics after its first frame. A test uses it
/// to check that the terminal is restored.
const TEST_PANIC: &str = "ZWERM_TEST_PANIC";

pub enum TerminalInput {
    Event(Event),
    HangUp,
}

pub fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// The terminal, in raw mode and on its alternate screen until this is dropped.
pub struct Screen {
    /// Never dropped: on a dead terminal ratatui's own clean-up would panic.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<Stdout>>>,
}

impl Screen {
    /// Takes over the terminal, and sets a panic hook that restores it. Also returns the terminal's
    /// input, which threads of its own read.
    pub fn enter() -> Result<(Self, mpsc::Receiver<TerminalInput>)> {
        if !has_terminal() {
            let failure = Failure::usage("the terminal UI needs a terminal");
            bail!(failure.hint("use `ssh -t`, or a command such as `zwerm status`"));
        }
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report_panic(panic);
            // Whichever thread panicked, the others must not go on drawing.
            std::process::exit(101);
        }));
        let screen = Self {
            terminal: ManuallyDrop::new(Terminal::new(CrosstermBackend::new(io::stdout()))?),
        };
        UI_IS_OPEN.store(true, Ordering::Relaxed);
        enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen, EnableBracketedPaste)?;
        let (events, input) = mpsc::channel(256);
        let hang_ups = events.clone();
        // Neither thread is joined: crossterm's reader spins for ever on a dead terminal.
        std::thread::spawn(move || {
            while let Ok(event) = crossterm::event::read() {
                if events.blocking_send(TerminalInput::Event(event)).is_err() {
                    break;
                }
            }
        });
        std::thread::spawn(move || {
            await_hang_up();
            hang_ups.try_send(TerminalInput::HangUp).ok();
            std::thread::sleep(HANG_UP_GRACE);
            std::process::exit(0);
        });
        Ok((screen, input))
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(draw)?;
        let must_panic = cfg!(debug_assertions) && std::env::var_os(TEST_PANIC).is_some();
        assert!(!must_panic, "{TEST_PANIC} is set");
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

/// Gives the terminal back to the shell. It cannot panic, and does no harm if it runs twice.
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

/// Blocks until the terminal hangs up. `poll` reports that even if it is asked for no events, so
/// this takes no input from the reading thread.
fn await_hang_up() {
    let stdin = io::stdin();
    loop {
        let result = poll(&mut [PollFd::new(&stdin, PollFlags::empty())], None);
        if result != Err(Errno::INTR) {
            return;
        }
    }
}
