//! A folder of its own for each test, and the real programs to run in it.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use zwerm_core::averaging::{Outcome, StepOptions};
use zwerm_local::Trainer;
use zwerm_net::{Credential, Invitation};

const LIMIT: Duration = Duration::from_secs(60);

pub fn program(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join(name);
    assert!(
        path.exists(),
        "{name} is not built: run `cargo test --workspace`"
    );
    path
}

#[track_caller]
pub fn until(what: &str, holds: impl FnMut() -> bool) {
    until_within(LIMIT, what, holds);
}

pub fn until_within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < limit, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// No two tests get the same, and neither `local up` nor the kernel hands these out.
pub fn free_address() -> String {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 2_000 + (std::process::id() % 40) as u16 * 200;
    let candidates = std::iter::repeat_with(|| first + NEXT.fetch_add(1, Ordering::Relaxed));
    let mut addresses = candidates.map(|port| format!("127.0.0.1:{port}"));
    addresses
        .find(|address| TcpListener::bind(address).is_ok())
        .unwrap()
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// That of a person called eve, who has accepted the token.
pub fn credential(token: &str) -> Credential {
    Invitation::from_token(token)
        .unwrap()
        .accept(&"eve".parse().unwrap())
}

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code().unwrap_or(-1),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{}", self.err);
        self.out.trim_end().to_owned()
    }

    #[track_caller]
    pub fn fails(self, status: i32, words: &[&str]) {
        assert_eq!(self.status, status, "{}{}", self.out, self.err);
        assert!(
            words.iter().all(|word| self.err.contains(word)),
            "{words:?} not in: {}",
            self.err
        );
    }
}

/// Commands run inside it, with it as their home, and `context.toml` as their context.
pub struct Sandbox {
    folder: TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn with_cluster(nodes: usize) -> Self {
        let sandbox = Self::new();
        sandbox
            .zwerm(&format!("local up --dir . --nodes {nodes}"))
            .ok();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn environment(&self) -> [(&str, PathBuf); 5] {
        [
            ("PATH", std::env::var_os("PATH").unwrap_or_default().into()),
            ("HOME", self.path("")),
            ("TMPDIR", self.path("")),
            ("USER", "ada".into()),
            ("ZWERM_CONTEXT", self.path("context.toml")),
        ]
    }

    /// `line` is split at its spaces.
    pub fn command(&self, name: &str, line: &str) -> Command {
        let mut command = Command::new(program(name));
        command
            .args(line.split_whitespace())
            .current_dir(self.folder.path());
        command
            .env_clear()
            .envs(self.environment())
            .stdin(Stdio::null());
        command
    }

    pub fn zwerm(&self, line: &str) -> Ran {
        Ran::of(&mut self.command("zwerm", line))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        let ran = self.zwerm(&format!("{line} --json"));
        let document: Value =
            serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{}", ran.err));
        assert_eq!(document["schema"], 1);
        document
    }

    /// Such as `n0 up, n1 down`, as the agent that `via` picks sees them.
    pub fn states(&self, via: &str) -> String {
        let nodes = self.json(&format!("nodes {via}"));
        let state = |node: &Value| format!("{} {}", node["name"], node["state"]).replace('"', "");
        nodes["nodes"]
            .as_array()
            .into_iter()
            .flatten()
            .map(state)
            .collect::<Vec<_>>()
            .join(", ")
    }

    #[track_caller]
    pub fn await_states(&self, via: &str, expected: &str) {
        until(expected, || self.states(via) == expected);
    }

    /// Starts `zwermd` with the state folder `state`.
    pub fn agent(&self, state: &str, line: &str) -> Process {
        let log = self.path(&format!("{state}.log"));
        let mut command = self.command("zwermd", &format!("--state-dir {state} {line}"));
        Process {
            child: command.stderr(File::create(&log).unwrap()).spawn().unwrap(),
            log,
        }
    }

    /// Starts a new node on any port, with a state folder of its name.
    pub fn join(&self, name: &str, token: &str) -> Process {
        self.agent(
            name,
            &format!("--name {name} --listen 127.0.0.1:0 --join {token}"),
        )
    }

    pub fn first_address(&self) -> String {
        let nodes = self.json("nodes");
        nodes["nodes"][0]["addresses"][0]
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub fn signal_agent(&self, state: &str, which: Signal) {
        let pid = fs::read_to_string(self.path(state).join("agent.pid")).unwrap();
        signal(pid.trim().parse().unwrap(), which);
    }

    /// A trainer on each node, taking one step that needs a trigger. Joining gives the outcomes,
    /// with `None` for a trainer that lost its agent.
    pub fn waiting_run(
        &self,
        run: &str,
        nodes: usize,
    ) -> std::thread::JoinHandle<Vec<Option<Outcome>>> {
        let sockets: Vec<_> = (0..nodes)
            .map(|node| self.path(&format!("n{node}/agent.sock")))
            .collect();
        let name = run.to_owned();
        let stepping = std::thread::spawn(move || block_on(step_together(&sockets, &name)));
        until("the run awaits its trigger", || {
            self.zwerm(&format!("step list --run {run}"))
                .ok()
                .matches("awaiting_trigger")
                .count()
                == nodes
        });
        stepping
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.path("local.json").exists() {
            self.zwerm("local down --dir .");
        }
    }
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(future)
}

async fn step_together(sockets: &[PathBuf], run: &str) -> Vec<Option<Outcome>> {
    let mut trainers = Vec::new();
    for socket in sockets {
        trainers.push(
            Trainer::attach(socket, run.parse().unwrap(), 100_000)
                .await
                .unwrap(),
        );
    }
    let options = StepOptions {
        require_trigger: true,
        timeout: Some((2 * LIMIT).into()),
        ..Default::default()
    };
    let steps = futures::future::join_all(
        trainers
            .iter_mut()
            .map(|trainer| trainer.step(options.clone())),
    );
    steps
        .await
        .into_iter()
        .map(|step| step.ok()?.outcome)
        .collect()
}

/// Killed when it is dropped.
pub struct Process {
    pub child: Child,
    log: PathBuf,
}

impl Process {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn await_log(&self, words: &str) {
        until(&format!("the log says {words:?}"), || {
            self.log().contains(words)
        });
    }

    pub fn end(mut self) -> Ran {
        until("the agent stops", || {
            self.child.try_wait().unwrap().is_some()
        });
        Ran {
            status: self.child.wait().unwrap().code().unwrap_or(-1),
            out: String::new(),
            err: self.log(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub fn copy_files(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from)
        .unwrap()
        .flatten()
        .filter(|entry| entry.path().is_file())
    {
        fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
}
