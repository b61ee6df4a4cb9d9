//! The position and speed of a replay, and the keys that change them.

use zwerm_core::cluster::Duration;

const SHORT_SEEK: Duration = Duration::from_secs(5);
/// A long seek is a tenth of the recording, and at least this.
const MIN_LONG_SEEK: Duration = Duration::from_secs(30);
pub const HELP: &str = "Space pauses, , and . seek, < and > further, - and + speed";
pub const KEY_HINTS: &[(&str, &str)] = &[
    ("Space", "pause"),
    (",/.", "5s"),
    ("</>", "further"),
    ("-/+", "speed"),
    ("/", "filter"),
];

/// Where a replay stands. It reads no file: the event loop has the `Player` follow `at`.
pub struct Playback {
    /// The time since the recording began.
    pub at: Duration,
    pub length: Duration,
    pub speed: f64,
    pub is_paused: bool,
}

impl Playback {
    pub fn new(length: Duration, at: Duration, speed: f64) -> Self {
        Self {
            at: at.min(length),
            length,
            speed,
            is_paused: false,
        }
    }

    pub fn is_playing(&self) -> bool {
        !self.is_paused && self.at < self.length
    }

    /// Plays on for that much real time.
    pub fn advance(&mut self, elapsed: Duration) {
        if self.is_playing() {
            self.at = (self.at + elapsed * self.speed).min(self.length);
        }
    }

    /// Pauses, seeks or changes the speed. Returns whether the key is one of the replay's.
    pub fn on_key(&mut self, key: char) -> bool {
        let long_seek = (self.length * 0.1).max(MIN_LONG_SEEK);
        match key {
            ' ' => self.is_paused = !self.is_paused,
            '+' | '=' => self.speed = (self.speed * 2.0).min(256.0),
            '-' => self.speed = (self.speed / 2.0).max(0.125),
            ',' => self.at = self.at - SHORT_SEEK,
            '.' => self.at = (self.at + SHORT_SEEK).min(self.length),
            '<' => self.at = self.at - long_seek,
            '>' => self.at = (self.at + long_seek).min(self.length),
            _ => return false,
        }
        true
    }
}
