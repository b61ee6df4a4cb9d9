//! The UI's event loop. It passes input and agents' messages to the [`App`], carries out the
//! effects, and draws at a pace that a slow link can take.
//!
//! `run` and `replay` set it up, and `EventLoop::run` is the loop.

use std::sync::Arc;
use std::time::Duration as StdDuration;

use anyhow::Result;
use crossterm::event::{Event, KeyEventKind};
use futures::stream::{self, LocalBoxStream};
use futures::{FutureExt, Stream, StreamExt};
use jiff::tz::TimeZone;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_proto::Failure;

use super::app::{App, Effect, Message};
use super::playback::Playback;
use super::prompt::{Subprocess, history};
use super::shared::{DemoInfo, Shared};
use super::terminal::{Screen, TerminalInput};
use super::view::{Reply, StreamChange};
use crate::client::{Access, Connection, ReplyStream, StreamRequest};
use crate::operation::Permission;
use crate::recording::Player;
use crate::show;
use crate::theme::{Theme, Tone};

/// The screen is redrawn at least this often, so that the ages on it move.
const IDLE_FRAME_TIME: StdDuration = StdDuration::from_secs(1);
/// The least time between two frames, unless a key was pressed.
const MIN_FRAME_TIME: StdDuration = StdDuration::from_millis(200);
/// How many lines of this console's own log are kept.
const OWN_LOG_LINES: usize = 500;

/// What `zwerm demo` adds to the UI.
pub struct DemoControls {
    /// Why no model is being trained, if none is.
    pub no_training: Option<String>,
    /// For the Serving view.
    pub suggested_prompt: &'static str,
    /// Takes the nodes that the user wants killed.
    pub kill_requests: mpsc::Sender<NodeName>,
    /// How long a killed node stays down.
    pub downtime: Duration,
}

/// Shows a live cluster until the user quits. `grammar` describes the command line, for completion
/// at the prompt.
pub async fn run(
    theme: Theme,
    grammar: clap::Command,
    connection: Connection,
    demo: Option<DemoControls>,
) -> Result<()> {
    let shared = Shared::new(connection.permission, theme, TimeZone::system());
    let mut event_loop = EventLoop::new(App::new(shared, grammar), Source::Live(connection.into()));
    if let Some(demo) = demo {
        event_loop.kill_requests = Some(demo.kill_requests);
        event_loop.app.shared.demo = Some(DemoInfo {
            no_training: demo.no_training,
            suggested_prompt: demo.suggested_prompt,
            downtime: demo.downtime,
        });
    }
    event_loop.run().await
}

/// Plays a recording from the time `at`, until the user quits.
pub async fn replay(
    theme: Theme,
    grammar: clap::Command,
    player: Player,
    at: Duration,
    speed: f64,
) -> Result<()> {
    let mut shared = Shared::new(Permission::ReadOnly, theme, TimeZone::system());
    shared.playback = Some(Playback::new(player.length, at, speed));
    let mut app = App::new(shared, grammar);
    if let Some(warning) = player.ends_before(at) {
        app.notify(Tone::Warning, &warning);
    }
    let mut event_loop = EventLoop::new(app, Source::Recording(player.into()));
    event_loop.carry_out(Effect::Seek)?;
    event_loop.run().await
}

/// Where the cluster's states and events come from.
enum Source {
    Live(Box<Connection>),
    Recording(Box<Player>),
}

/// The app, and all the I/O that feeds it.
struct EventLoop {
    app: App,
    source: Source,
    /// Each view's stream of replies, by the view's index. A stream that has no more replies stays
    /// pending, and never ends.
    streams: Vec<LocalBoxStream<'static, Reply>>,
    /// The command that the prompt runs.
    subprocess: Option<Subprocess>,
    kill_requests: Option<mpsc::Sender<NodeName>>,
    began: Instant,
}

impl EventLoop {
    fn new(mut app: App, source: Source) -> Self {
        app.prompt.history = history::load();
        Self {
            streams: app.tabs.all.iter().map(|_| no_replies()).collect(),
            app,
            source,
            subprocess: None,
            kill_requests: None,
            began: Instant::now(),
        }
    }

    /// Takes over the terminal. Then, until the user quits: waits for a message, updates the app,
    /// carries out the effect, and draws if a frame is due.
    async fn run(mut self) -> Result<()> {
        let mut quit_signals = quit_signals()?;
        let (mut screen, mut input) = Screen::enter()?;
        start_own_log();
        let mut last_frame = Instant::now();
        let mut next_frame = last_frame;
        loop {
            let (mut pending, is_input) = tokio::select! {
                biased;
                _ = quit_signals.next() => return Ok(()),
                event = input.recv() => (Some(to_message(event)), true),
                () = sleep_until(next_frame) => (None, false),
                message = self.next_message() => (Some(message), false),
            };
            self.advance_time()?;
            while let Some(message) = pending.take() {
                match self.app.update(message) {
                    Effect::Quit => return Ok(()),
                    effect => self.carry_out(effect)?,
                }
                // All waiting input is handled before one frame, so that typing does not lag.
                if is_input {
                    pending = input.recv().now_or_never().map(to_message);
                }
            }
            self.update_streams();
            if !is_input && Instant::now() < last_frame + MIN_FRAME_TIME {
                next_frame = next_frame.min(last_frame + MIN_FRAME_TIME);
                continue;
            }
            tui_logger::move_events();
            if screen.draw(|frame| self.app.draw(frame)).is_err() {
                // The terminal has gone.
                return Ok(());
            }
            last_frame = Instant::now();
            next_frame = match &self.app.shared.playback {
                Some(playback) if playback.is_playing() => last_frame + MIN_FRAME_TIME,
                _ => last_frame + IDLE_FRAME_TIME,
            };
        }
    }

    /// The next message from anywhere but the terminal.
    async fn next_message(&mut self) -> Message {
        let incoming = async {
            match &mut self.source {
                Source::Live(connection) => connection.next_raw().await,
                Source::Recording(_) => std::future::pending().await,
            }
        };
        let command_event = async {
            match &mut self.subprocess {
                Some(subprocess) => subprocess.next().await,
                None => std::future::pending().await,
            }
        };
        let any_reply = futures::future::select_all(self.streams.iter_mut().map(StreamExt::next));
        tokio::select! {
            incoming = incoming => Message::Incoming(incoming.into()),
            event = command_event => Message::Command(event),
            (Some(reply), view, _) = any_reply => Message::Reply(view, reply.into()),
        }
    }

    /// Tells the app the time. In a replay, it also plays the recording up to now.
    fn advance_time(&mut self) -> Result<(), Failure> {
        let now = Duration::from(self.began.elapsed());
        let shared = &mut self.app.shared;
        let mut unix_ms = jiff::Timestamp::now().as_millisecond();
        if let Source::Recording(player) = &mut self.source
            && let Some(playback) = &mut shared.playback
        {
            playback.advance(now - shared.now);
            unix_ms = player.unix_ms(playback.at);
            for incoming in player.advance(playback.at)? {
                self.app.receive(incoming);
            }
        }
        let clock = show::time(unix_ms, &self.app.shared.zone, "%T");
        self.app.update(Message::Time { now, clock });
        Ok(())
    }

    /// Does the I/O that the app has asked for. Requests and commands are ignored in a replay.
    fn carry_out(&mut self, effect: Effect) -> Result<(), Failure> {
        let app = &mut self.app;
        match (effect, &mut self.source) {
            (Effect::Fail(failure), _) => return Err(failure),
            (Effect::Send(requests), Source::Live(connection)) => {
                for request in requests {
                    if let Err(failure) = connection.send(request) {
                        app.update(Message::SendFailed(failure));
                        break;
                    }
                }
            }
            (Effect::RunCommand(words), Source::Live(connection)) => {
                history::save(&app.prompt.history);
                self.subprocess = Some(Subprocess::start(connection, app.shared.theme, &words));
            }
            (Effect::AnswerCommand(is_yes), _) => {
                if let Some(subprocess) = &mut self.subprocess {
                    subprocess.answer(is_yes);
                }
            }
            (Effect::StopCommand, _) => self.subprocess = None,
            (Effect::KillNode(node), _) => {
                if let Some(kill_requests) = &self.kill_requests {
                    kill_requests.try_send(node).ok();
                }
            }
            (Effect::Seek, Source::Recording(player)) => {
                app.shared.timeline = Default::default();
                let playback = app.shared.playback.as_ref();
                let at = playback.map_or(Duration::ZERO, |playback| playback.at);
                for incoming in player.seek(at)? {
                    app.receive(incoming);
                }
                self.advance_time()?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Opens and closes reply streams as the views ask. A recording has no streams.
    fn update_streams(&mut self) {
        let Source::Live(connection) = &self.source else {
            return;
        };
        for (view, change) in self.app.poll_streams() {
            self.streams[view] = match change {
                StreamChange::Open(request) => replies(connection.access.clone(), *request),
                StreamChange::Close => no_replies(),
            };
        }
    }
}

fn no_replies() -> LocalBoxStream<'static, Reply> {
    stream::pending().boxed_local()
}

/// A stream that sends `request` when first polled. It yields each part of the reply, then the end
/// or an error, and then stays pending.
fn replies(access: Arc<Access>, request: StreamRequest) -> LocalBoxStream<'static, Reply> {
    // The state is the stream, or the failure to open it. It is `None` after the last reply.
    let next_reply = async |state: Option<Result<ReplyStream, Failure>>| match state? {
        Err(failure) => Some((Err(failure), None)),
        Ok(mut open) => {
            let reply = open.next().await;
            let has_more = matches!(reply, Ok(Some(_)));
            Some((reply, has_more.then_some(Ok(open))))
        }
    };
    let opening = async move {
        let opened = ReplyStream::open(&access, request).await;
        stream::unfold(Some(opened), next_reply)
    };
    opening.flatten_stream().chain(no_replies()).boxed_local()
}

/// Gives an item for each signal that should end the UI in good order.
fn quit_signals() -> std::io::Result<impl Stream<Item = ()> + Unpin> {
    let mut streams = Vec::new();
    for kind in [
        SignalKind::terminate(),
        SignalKind::hangup(),
        SignalKind::interrupt(),
        SignalKind::quit(),
    ] {
        let mut signal = signal(kind)?;
        streams.push(stream::poll_fn(move |task| signal.poll_recv(task)));
    }
    Ok(stream::select_all(streams))
}

fn to_message(input: Option<TerminalInput>) -> Message {
    match input {
        Some(TerminalInput::Event(Event::Key(key))) if key.kind != KeyEventKind::Release => {
            Message::Key(key)
        }
        Some(TerminalInput::Event(Event::Paste(text))) => Message::Paste(text),
        Some(TerminalInput::Event(_)) => Message::Redraw,
        Some(TerminalInput::HangUp) | None => Message::HangUp,
    }
}

/// Sends this program's `tracing` events to the Log view.
fn start_own_log() {
    tui_logger::set_default_level(tui_logger::LevelFilter::Info);
    tui_logger::set_hot_buffer_depth(OWN_LOG_LINES);
    tui_logger::set_buffer_depth(OWN_LOG_LINES);
    let ours = Targets::new().with_target("zwerm", Level::INFO);
    tracing_subscriber::registry()
        .with(tui_logger::TuiTracingSubscriberLayer)
        .with(ours)
        .try_init()
        .ok();
}
