//! Draws one screen of the UI in memory, and returns it as lines of text.

use jiff::tz::TimeZone;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use unicode_width::UnicodeWidthStr;
use zwerm_core::cluster::Duration;
use zwerm_proto::Failure;

use super::app::{App, Message};
use super::playback::Playback;
use super::shared::Shared;
use super::view::{StreamChange, Subject};
use super::views::view_names;
use crate::client::{Connection, Incoming, ReplyStream};
use crate::heatmap::MapKind;
use crate::operation::Permission;
use crate::recording::Player;
use crate::show;
use crate::theme::Theme;

/// How long to wait for each stream that the view opens, as the Jobs view does to list datasets.
const STREAM_LIMIT: Duration = Duration::from_secs(5);

/// A UI with no terminal, for `zwerm snapshot`. Create it, load a recording or a live cluster into
/// it, and render it.
pub struct Screenshot {
    app: App,
}

impl Screenshot {
    /// Makes a UI that shows `view`, one of [`view_names`]. `filter` is as typed after `/`.
    pub fn new(theme: Theme, view: &str, filter: String) -> Self {
        let mut shared = Shared::new(Permission::ReadOnly, theme, TimeZone::system());
        shared.is_snapshot = true;
        let mut app = App::new(shared, clap::Command::default());
        if let Some(index) = view_names().position(|name| name == view) {
            app.tabs.switch_to(index);
        }
        app.tabs.shown_mut().filter.words = filter.into();
        Self { app }
    }

    /// Chooses which heatmap is shown. Returns false if the view does not show heatmaps.
    pub fn choose_heatmap(&mut self, kind: MapKind) -> bool {
        let App { tabs, shared, .. } = &mut self.app;
        tabs.select(&Subject::Heatmap(kind), shared) == Some(tabs.shown_index())
    }

    /// Loads the state that the recording has at the time `at`, or at its end.
    pub fn load_recording(&mut self, mut player: Player, at: Duration) -> Result<(), Failure> {
        let at = at.min(player.length);
        self.app.shared.playback = Some(Playback::new(player.length, at, 1.0));
        for incoming in player.seek(at)? {
            self.app.receive(incoming);
        }
        self.set_clock(player.unix_ms(at));
        Ok(())
    }

    /// Waits for the cluster's state, its recent events, and whatever else the view asks for.
    pub async fn load_live(&mut self, mut connection: Connection) -> Result<(), Failure> {
        self.app.shared.permission = connection.permission;
        // The events follow the first state.
        let mut has_events = false;
        while !has_events {
            let incoming = connection.next_raw().await;
            if let Incoming::Lost(failure) = incoming {
                return Err(failure);
            }
            has_events = matches!(incoming, Incoming::Events(_));
            self.app.receive(incoming);
        }
        while let Some((view, StreamChange::Open(request))) = self.app.poll_streams().pop() {
            let reading = async {
                let mut replies = ReplyStream::open(&connection.access, *request).await?;
                while let Some(part) = replies.next().await? {
                    self.app.update(Message::Reply(view, Ok(Some(part)).into()));
                }
                Ok(None)
            };
            if let Ok(last) = tokio::time::timeout(STREAM_LIMIT.into(), reading).await {
                self.app.update(Message::Reply(view, last.into()));
            }
        }
        self.set_clock(jiff::Timestamp::now().as_millisecond());
        Ok(())
    }

    /// Draws the screen, and returns its lines. `size` is the columns and the rows.
    pub fn render(mut self, size: (u16, u16)) -> Vec<String> {
        render(&mut self.app, size)
    }

    fn set_clock(&mut self, unix_ms: i64) {
        self.app.shared.clock = show::time(unix_ms, &self.app.shared.zone, "%T");
    }
}

/// Draws the app on a screen of that size. Colours are lost, and lines end without blanks.
pub fn render(app: &mut App, (width, height): (u16, u16)) -> Vec<String> {
    let Ok(mut terminal) = Terminal::new(TestBackend::new(width, height));
    let Ok(frame) = terminal.draw(|frame| app.draw(frame));
    let line = |y| {
        let mut text = String::new();
        let mut x = 0;
        while x < width {
            let symbol = frame.buffer[(x, y)].symbol();
            text += symbol;
            // A wide character covers the next cell too.
            x += symbol.width().max(1) as u16;
        }
        text.trim_end().to_owned()
    };
    (0..height).map(line).collect()
}
