//! The agent's settings. Flags override `ZWERM_*` variables, which override the TOML file and the
//! defaults. Start at `Settings::load`.

mod keys;
mod values;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use toml::{Table, Value};
use zwerm_core::averaging;
use zwerm_core::cluster::{DetectorConfig, NodeName, RunName};
use zwerm_local::{files, paths};
use zwerm_proto::{Failure, FailureKind};

use self::keys::{KEYS, key_of_variable, nearest};

/// The value of every setting. `keys::KEYS` says which key sets each field.
pub struct Settings {
    pub name: Option<NodeName>,
    pub state_dir: Option<PathBuf>,
    pub listen: Option<String>,
    /// The address that other nodes should dial.
    pub advertise: Option<String>,
    /// The invitation's token, for the first start.
    pub join: Option<String>,
    pub data_roots: Vec<PathBuf>,
    /// How many dataset jobs may run at once.
    pub data_jobs: usize,
    /// How many more dataset jobs may wait.
    pub data_queue: usize,
    pub checkpoints_dir: Option<PathBuf>,
    /// How many checkpoints of a run this node keeps.
    pub checkpoints_keep: usize,
    /// On how many nodes a run's newest checkpoint should be.
    pub checkpoints_copies: usize,
    /// The Unix group whose members may use the agent's socket.
    pub socket_group: Option<u32>,
    pub log_level: tracing::Level,
    /// The number of bulk threads, which do encryption and arithmetic.
    pub threads: usize,
    /// Bulk lanes drop TLS after admission, if the peer has this setting too.
    pub plain_lanes: bool,
    /// The link's rate in bytes a second, in place of a measurement.
    pub bandwidth: Option<u64>,
    pub detector: DetectorConfig,
    /// The runs for which the agent is an auxiliary member.
    pub assist: Vec<RunName>,
    pub averaging: averaging::Config,
    /// Where `zwerm-torch` is, if not in a usual place.
    pub worker: Option<PathBuf>,
    /// How many of the requests that enter at this node may wait for each model.
    pub serving_queue: usize,
    /// The most bytes of hops' inputs that this node keeps, over all requests, to replay them.
    pub replay_memory: u64,
    /// Operators who have the right may run commands on this node.
    pub tasks_enabled: bool,
    /// Addresses of other agents, which are dialled like those in the token.
    pub peers: Vec<String>,
    /// The address of the Prometheus endpoint.
    pub metrics: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            state_dir: None,
            listen: None,
            advertise: None,
            join: None,
            data_roots: Vec::new(),
            data_jobs: 2,
            data_queue: 16,
            checkpoints_dir: None,
            checkpoints_keep: 2,
            checkpoints_copies: 2,
            socket_group: None,
            log_level: tracing::Level::INFO,
            threads: std::thread::available_parallelism()
                .map_or(1, usize::from)
                .min(8),
            plain_lanes: false,
            bandwidth: None,
            detector: DetectorConfig::default(),
            assist: Vec::new(),
            averaging: averaging::Config::default(),
            worker: None,
            serving_queue: 64,
            replay_memory: 1 << 30,
            tasks_enabled: false,
            peers: Vec::new(),
            metrics: None,
        }
    }
}

impl Settings {
    /// Reads the settings. Each source overrides those before it: the file, the environment's
    /// `variables`, the `assignments` of `--set`, and the `flags`.
    pub fn load<'a>(
        file: Option<&Path>,
        variables: impl IntoIterator<Item = (String, String)>,
        assignments: &[String],
        flags: impl IntoIterator<Item = (&'a str, String)>,
    ) -> Result<Self, Failure> {
        let mut settings = Self::default();
        let default_file = paths::config_dir()
            .map(|dir| dir.join("agent.toml"))
            .filter(|f| f.exists());
        if let Some(file) = file.or(default_file.as_deref()) {
            settings.apply_table(&file.display(), "", &read_table(file)?)?;
        }
        for (name, value) in variables.into_iter().filter(|(_, value)| !value.is_empty()) {
            if let Some(key) = key_of_variable(&name)? {
                settings.apply(&name, key, &Value::String(value))?;
            }
        }
        for assignment in assignments {
            let (key, value) = assignment.split_once('=').ok_or_else(|| {
                let failure =
                    FailureKind::Usage.because(format!("--set {assignment} has no value"));
                failure.hint("write --set KEY=VALUE, such as --set log.level=debug")
            })?;
            // A value may be written as it is in the file: quoted, or as a list.
            let as_toml = value
                .trim()
                .parse()
                .ok()
                .filter(|v: &Value| v.is_str() || v.is_array());
            settings.apply(
                &"--set",
                key.trim(),
                &as_toml.unwrap_or_else(|| value.into()),
            )?;
        }
        for (key, value) in flags {
            settings.apply(
                &format!("--{}", key.replace('_', "-")),
                key,
                &Value::String(value),
            )?;
        }
        settings.check()?;
        Ok(settings)
    }

    /// The settings that all nodes should agree on, and that differ from the default here.
    pub fn non_default(&self) -> BTreeMap<String, String> {
        let all = |s: &Self| {
            let spans = [
                ("net.heartbeat", s.detector.heartbeat),
                ("net.suspect_after", s.detector.suspect_after),
                ("net.down_after", s.detector.down_after),
                ("averaging.patience", s.averaging.patience),
                ("averaging.assembly", s.averaging.assembly),
                ("averaging.stall", s.averaging.stall),
            ];
            let lanes = if s.plain_lanes { "plain" } else { "tls" };
            let spans = spans.map(|(key, span)| (key.to_owned(), span.to_string()));
            spans
                .into_iter()
                .chain([("net.lanes".to_owned(), lanes.to_owned())])
        };
        let pairs = all(self).zip(all(&Self::default()));
        pairs
            .filter_map(|(here, default)| (here != default).then_some(here))
            .collect()
    }

    fn apply_table(
        &mut self,
        place: &dyn Display,
        prefix: &str,
        table: &Table,
    ) -> Result<(), Failure> {
        table.iter().try_for_each(|(key, value)| match value {
            Value::Table(inner) => self.apply_table(place, &format!("{prefix}{key}."), inner),
            value => self.apply(place, &format!("{prefix}{key}"), value),
        })
    }

    fn apply(&mut self, place: &dyn Display, key: &str, value: &Value) -> Result<(), Failure> {
        let Some((_, set)) = KEYS.iter().find(|(known, _)| *known == key) else {
            let failure =
                FailureKind::Usage.because(format!("{place}: there is no setting \"{key}\""));
            return Err(failure.hint(format!("did you mean \"{}\"?", nearest(key))));
        };
        set(self, value)
            .map_err(|cause| FailureKind::Usage.because(format!("{place}: {key}: {cause}")))
    }

    /// Checks that the failure detector's times are in order.
    fn check(&self) -> Result<(), Failure> {
        let DetectorConfig {
            heartbeat,
            suspect_after,
            down_after,
        } = self.detector;
        if heartbeat * 2.0 <= suspect_after && suspect_after <= down_after {
            return Ok(());
        }
        Err(FailureKind::Usage.because(format!(
            "net.suspect_after ({suspect_after}) must be at least twice net.heartbeat \
             ({heartbeat}), and at most net.down_after ({down_after})"
        )))
    }
}

fn read_table(file: &Path) -> Result<Table, Failure> {
    let wrong =
        |cause: &dyn Display| FailureKind::Usage.because(format!("{}: {cause}", file.display()));
    files::read_toml(file).map_err(|error| wrong(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(toml: &str, variable: Option<&str>, set: &[&str]) -> Result<Settings, Failure> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, toml).unwrap();
        let set: Vec<_> = set.iter().map(ToString::to_string).collect();
        let variables = variable.map(|value| ("ZWERM_NET_THREADS".to_owned(), value.to_owned()));
        Settings::load(Some(file.path()), variables, &set, [])
    }

    #[test]
    fn flags_beat_variables_which_beat_the_file() {
        let file = "[net]\nthreads = 3";
        assert_eq!(load(file, None, &[]).unwrap().threads, 3);
        assert_eq!(load(file, Some("4"), &[]).unwrap().threads, 4);
        assert_eq!(
            load(file, Some("4"), &["net.threads=5"]).unwrap().threads,
            5
        );
    }

    #[test]
    fn an_unknown_key_suggests_the_nearest() {
        let cases = [
            ("lisen = 1", "listen"),
            ("[net]\nlisten = 1", "listen"),
            ("roots = 1", "data.roots"),
        ];
        for (toml, meant) in cases {
            let failure = load(toml, None, &[]).err().unwrap();
            assert_eq!(failure.hint.unwrap(), format!("did you mean \"{meant}\"?"));
        }
    }

    #[test]
    fn a_mistyped_variable_is_an_error_and_another_programs_is_not() {
        assert_eq!(
            key_of_variable("ZWERM_LISTN").unwrap_err().hint.unwrap(),
            "did you mean ZWERM_LISTEN?"
        );
        assert_eq!(key_of_variable("ZWERM_CONTEXT"), Ok(None));
    }

    #[test]
    fn a_character_that_only_looks_right_is_named() {
        let failure = load("name =\u{a0}\"a\"", None, &[]).err().unwrap();
        assert!(
            failure.message.contains("line 1") && failure.message.contains("U+00A0"),
            "{failure}"
        );
    }

    #[test]
    fn a_syntax_error_gives_its_line_and_never_the_token_on_it() {
        let failure = load("name = \"a\"\njoin = zwerm1-secret", None, &[])
            .err()
            .unwrap();
        assert!(
            failure.message.contains("line 2") && !failure.message.contains("secret"),
            "{failure}"
        );
    }

    #[test]
    fn a_list_may_be_written_either_way() {
        for set in ["data.roots=/a, /b", r#"data.roots=["/a", "/b"]"#] {
            assert_eq!(
                load("", None, &[set]).unwrap().data_roots,
                [Path::new("/a"), Path::new("/b")]
            );
        }
    }

    #[test]
    fn the_manual_describes_every_key() {
        let manual = include_str!("../../../../../docs/agent.md");
        for (key, _) in KEYS {
            assert!(manual.contains(&format!("| `{key}` |")), "{key}");
        }
    }
}
