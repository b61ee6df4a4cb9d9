//! Where a replay stands, and its keys.

use zwerm_core::cluster::Duration;

use super::update::Effect;

pub struct Playback {
    pub at: Duration,
    pub length: Duration,
    pub speed: f64,
    pub is_paused: bool,
}

impl Playback {
    pub fn new(length: Duration, at: Duration, speed: f64) -> Self {
        let (at, is_paused) = (at.min(length), false);
        Self {
            at,
            length,
            speed,
            is_paused,
        }
    }

    pub fn is_playing(&self) -> bool {
        !self.is_paused && self.at < self.length
    }

    /// Returns where it stands after that much real time.
    pub fn advance(&mut self, by: Duration) -> Duration {
        if self.is_playing() {
            self.at = (self.at + by * self.speed).min(self.length);
        }
        self.at
    }

    /// `None` for a key that is not its own.
    pub fn press(&mut self, key: char) -> Option<Effect> {
        let (short, long) = (
            Duration::from_secs(5),
            (self.length * 0.1).max(Duration::from_secs(30)),
        );
        let before = self.at;
        match key {
            ' ' => self.is_paused ^= true,
            '+' | '=' => self.speed = (self.speed * 2.0).min(256.0),
            '-' => self.speed = (self.speed / 2.0).max(0.125),
            ',' => self.at = before - short,
            '.' => self.at = (before + short).min(self.length),
            '<' => self.at = before - long,
            '>' => self.at = (before + long).min(self.length),
            _ => return None,
        }
        Some(if self.at == before {
            Effect::None
        } else {
            Effect::Seek
        })
    }
}
