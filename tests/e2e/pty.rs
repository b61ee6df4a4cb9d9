//! A program on a real pseudo-terminal, and the screen that a person would see.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use crate::harness::{Sandbox, program, until};

pub struct Terminal {
    pub child: Box<dyn Child + Send + Sync>,
    pub master: Box<dyn MasterPty + Send>,
    pub parser: Arc<Mutex<vt100::Parser>>,
    keys: Box<dyn Write + Send>,
}

impl Terminal {
    pub fn open(sandbox: &Sandbox, line: &str) -> Self {
        let pair = native_pty_system().openpty(PtySize::default()).unwrap();
        let mut command = CommandBuilder::new(program("zwerm"));
        command.args(line.split_whitespace());
        command.cwd(sandbox.path(""));
        command.env_clear();
        sandbox
            .environment()
            .into_iter()
            .for_each(|(name, value)| command.env(name, value));
        command.env("LANG", "C.UTF-8");
        let child = pair.slave.spawn_command(command).unwrap();
        let parser = Arc::new(Mutex::new(vt100::Parser::default()));
        let (mut output, shared) = (pair.master.try_clone_reader().unwrap(), parser.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4_096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shared.lock().unwrap().process(&bytes[..count]);
            }
        });
        Self {
            child,
            keys: pair.master.take_writer().unwrap(),
            master: pair.master,
            parser,
        }
    }

    pub fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// With every run of spaces as one.
    pub fn text(&self) -> String {
        let contents = self.parser.lock().unwrap().screen().contents();
        contents
            .split(' ')
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    pub fn shows(&self, words: &str) {
        until(&format!("the screen shows {words:?}"), || {
            self.text().contains(words)
        });
    }

    pub fn exit_code(&mut self) -> u32 {
        until("the program ends", || {
            self.child.try_wait().unwrap().is_some()
        });
        self.child.wait().unwrap().exit_code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the screen:\n{}", self.text());
        }
        if self.child.try_wait().is_ok_and(|ended| ended.is_none()) {
            self.child.kill().ok();
        }
    }
}
