//! The terminal UI, through a pseudo-terminal, against real agents.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::OFlags;
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use zwerm_core::averaging::Outcome;

use crate::golden::GOLDEN;
use crate::harness::{Sandbox, signal, until};
use crate::pty::Terminal;

#[test]
fn keys_show_each_view_and_trigger_a_waiting_run() {
    let sandbox = Sandbox::with_cluster(3);
    let run = sandbox.waiting_run("gpt", 3);
    let mut terminal = Terminal::open(&sandbox, "");
    terminal.shows("local 3/3 up operator");
    terminal.shows("Press t to trigger run gpt");
    terminal.press("2");
    terminal.shows("gpt n2 awaiting trigger 1");
    terminal.press("3");
    terminal.shows("n2 up");
    terminal.press("4t");
    assert!(
        run.join()
            .unwrap()
            .iter()
            .all(|outcome| matches!(outcome, Some(Outcome::Done(_))))
    );
    terminal.shows("round 1 with n0, n1 and n2");
    terminal.shows("connected to the agent of");
    terminal.press("q");
    assert_eq!(terminal.exit_code(), 0);
}

#[test]
fn a_cancel_asks_first_and_hits_only_the_selected_step() {
    let sandbox = Sandbox::with_cluster(3);
    let run = sandbox.waiting_run("gpt", 3);
    let mut terminal = Terminal::open(&sandbox, "");
    terminal.shows("awaiting trigger 3/3");
    terminal.press("2c");
    terminal.shows("Cancel 1 step of run gpt, on n0?");
    terminal.press("\rjc");
    terminal.shows("Cancel 1 step of run gpt, on n1?");
    terminal.press("y");
    terminal.shows("had its step cancelled by ada");
    terminal.press("t");
    let kinds: Vec<_> = run
        .join()
        .unwrap()
        .into_iter()
        .map(|outcome| outcome.unwrap().as_str())
        .collect();
    assert_eq!(kinds, ["done", "cancelled", "done"]);
}

#[test]
fn a_key_starts_an_all_reduce_and_the_console_outlives_its_agent() {
    let sandbox = Sandbox::with_cluster(3);
    let mut terminal = Terminal::open(&sandbox, "");
    terminal.shows("3/3 up");
    terminal.press("a");
    terminal.shows("done on 3 nodes");
    let via = terminal.text().split("via ").nth(1).unwrap()[..2].to_owned();
    sandbox.signal_agent(&via, Signal::KILL);
    terminal.shows("2/3 up");
    terminal.shows(&format!("{via} is down"));
    sandbox.zwerm("local down --dir .").ok();
    terminal.shows("NO AGENT: this state is");
}

#[test]
fn the_terminal_is_as_it_was_after_a_key_or_a_signal() {
    let sandbox = Sandbox::with_cluster(1);
    for by_signal in [false, true] {
        let mut terminal = Terminal::open(&sandbox, "");
        terminal.shows("1/1 up");
        let is_raw = |terminal: &Terminal| {
            !format!("{:?}", terminal.master.get_termios().unwrap().local_flags).contains("ICANON")
        };
        assert!(is_raw(&terminal));
        match by_signal {
            true => signal(terminal.child.process_id().unwrap(), Signal::TERM),
            false => terminal.press("\x03"),
        }
        assert_eq!(terminal.exit_code(), 0);
        assert!(!is_raw(&terminal));
        until("the screen is restored", || {
            let parser = terminal.parser.lock().unwrap();
            !parser.screen().alternate_screen() && !parser.screen().hide_cursor()
        });
    }
}

/// The terminal is not its controlling one, so no SIGHUP comes to help.
#[test]
fn the_console_ends_when_its_terminal_hangs_up() {
    let sandbox = Sandbox::with_cluster(1);
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
    let name = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
    let slave = || {
        File::options()
            .read(true)
            .write(true)
            .custom_flags(OFlags::NOCTTY.bits() as i32)
            .open(&name)
            .unwrap()
    };
    let mut console = sandbox
        .command("zwerm", "")
        .stdin(slave())
        .stdout(slave())
        .stderr(slave())
        .spawn()
        .unwrap();
    File::from(master).read_exact(&mut [0; 8]).unwrap();
    until("the console ends", || console.try_wait().unwrap().is_some());
    assert!(console.wait().unwrap().code().is_some());
}

#[test]
fn a_replay_that_starts_past_the_end_says_so() {
    let (sandbox, warning) = (Sandbox::new(), "before --at 2h");
    std::fs::copy(format!("{GOLDEN}/recording-1.jsonl"), sandbox.path("night")).unwrap();
    Terminal::open(&sandbox, "replay night --at 2h").shows(warning);
    for command in ["replay night", "snapshot --from night"] {
        let [within, past] = ["1s", "2h"].map(|at| sandbox.zwerm(&format!("{command} --at {at}")));
        assert_eq!(within.err, "");
        assert!(past.err.contains(warning), "{}", past.err);
        assert!(!past.ok().contains("at 2h"));
    }
}

#[test]
fn a_command_asks_on_a_terminal_and_takes_no_for_an_answer() {
    let sandbox = Sandbox::with_cluster(2);
    let run = sandbox.waiting_run("gpt", 2);
    for (answer, code) in [("\n", 1), ("y\n", 0)] {
        let mut terminal = Terminal::open(&sandbox, "step cancel --run gpt");
        terminal.shows("cancel 2 steps on n0 and n1. Go ahead?");
        terminal.press(answer);
        assert_eq!(terminal.exit_code(), code);
    }
    assert!(
        run.join()
            .unwrap()
            .iter()
            .all(|outcome| outcome.as_ref().unwrap().as_str() == "cancelled")
    );
    sandbox.zwerm("").fails(2, &["needs a terminal"]);
}
