//! The UI's loop: it feeds the model, carries out its effects, and draws at a pace that a slow link
//! can take.

use std::sync::Arc;
use std::time::Duration as StdDuration;

use anyhow::Result;
use crossterm::event::{Event, KeyEventKind};
use futures::stream::{self, LocalBoxStream};
use futures::{FutureExt, StreamExt};
use jiff::tz::TimeZone;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_proto::Failure;

use super::errand::{Errand, History};
use super::model::Model;
use super::playback::Playback;
use super::terminal::{Input, Screen};
use super::theme::{Theme, Tone};
use super::update::{Effect, Message, Part, tell, update};
use super::{desk, tail, views};
use crate::cli::Global;
use crate::context::Access;
use crate::link::Link;
use crate::orders::Reach;
use crate::recording::Player;
use crate::show;
use crate::stream::{Question, Stream};

/// Ages on screen move this often when nothing else does.
const TICK: StdDuration = StdDuration::from_secs(1);
/// The least time between two frames, unless a key was pressed.
const FRAME: StdDuration = StdDuration::from_millis(200);
/// The lines of this console's own log that are kept.
const OWN_LOG: usize = 500;

type Parts = LocalBoxStream<'static, Message>;

enum Source {
    Live(Box<Link>),
    Recording(Box<Player>),
}

struct Session {
    model: Model,
    source: Source,
    /// Of a served model.
    answer: Parts,
    /// To the question about data.
    reply: Parts,
    /// Of the agent that the Log view follows.
    log: Parts,
    errand: Option<Errand>,
    history: History,
    victims: Option<mpsc::Sender<NodeName>>,
    began: Instant,
}

/// What the console has in the demo alone.
pub struct Demo {
    /// Why there is no model to show.
    pub no_training: Option<String>,
    /// One to suggest for the model.
    pub prompt: &'static str,
    /// Takes the nodes to kill, which stay dead for `absence`.
    pub victims: mpsc::Sender<NodeName>,
    pub absence: Duration,
}

pub async fn run(global: &Global, link: Link, demo: Option<Demo>) -> Result<()> {
    let mut session = Session::new(new_model(global, link.reach), Source::Live(link.into()));
    if let Some(demo) = demo {
        let model = &mut session.model;
        (model.no_training, model.talk.input) = (demo.no_training, demo.prompt.into());
        (model.absence, session.victims) = (Some(demo.absence), Some(demo.victims));
    }
    session.run().await
}

pub async fn replay(global: &Global, player: Player, at: Duration, speed: f64) -> Result<()> {
    let mut model = new_model(global, Reach::ReadOnly);
    model.playback = Some(Playback::new(player.length, at, speed));
    if let Some(warning) = player.ends_before(at) {
        tell(&mut model, Tone::Warning, &warning);
    }
    let mut session = Session::new(model, Source::Recording(player.into()));
    session.carry_out(Effect::Seek)?;
    session.run().await
}

fn new_model(global: &Global, reach: Reach) -> Model {
    Model::new(
        reach,
        Theme::chosen(global),
        TimeZone::system(),
        rand::random(),
    )
}

fn silence() -> Parts {
    stream::pending().boxed_local()
}

impl Session {
    fn new(mut model: Model, source: Source) -> Self {
        let history = History::usual();
        model.prompt.history = history.load();
        Self {
            model,
            source,
            answer: silence(),
            reply: silence(),
            log: silence(),
            errand: None,
            history,
            victims: None,
            began: Instant::now(),
        }
    }

    async fn run(mut self) -> Result<()> {
        let kinds = [
            SignalKind::terminate(),
            SignalKind::hangup(),
            SignalKind::interrupt(),
            SignalKind::quit(),
        ];
        let listen = |kind| {
            let mut signal = signal(kind)?;
            anyhow::Ok(stream::poll_fn(move |cx| signal.poll_recv(cx)))
        };
        let mut signals =
            stream::select_all(kinds.into_iter().map(listen).collect::<Result<Vec<_>>>()?);
        let (mut screen, mut input) = Screen::enter()?;
        start_own_log();
        let (mut drawn, mut due) = (Instant::now(), Instant::now());
        loop {
            let (mut next, is_input) = tokio::select! {
                biased;
                _ = signals.next() => return Ok(()),
                key = input.recv() => (Some(from_terminal(key)), true),
                () = sleep_until(due) => (None, false),
                message = self.next() => (Some(message), false),
            };
            self.keep_time()?;
            // All input is taken before one drawing, so that typing does not lag on a slow link.
            while let Some(message) = next.take() {
                let effect = update(&mut self.model, message);
                if effect == Effect::Quit {
                    return Ok(());
                }
                self.carry_out(effect)?;
                next = is_input
                    .then(|| input.recv().now_or_never().map(from_terminal))
                    .flatten();
            }
            self.ask_what_is_shown();
            if !is_input && Instant::now() < drawn + FRAME {
                due = due.min(drawn + FRAME);
                continue;
            }
            tui_logger::move_events();
            if screen
                .draw(|frame| views::draw(frame, &self.model))
                .is_err()
            {
                return Ok(());
            }
            let is_playing = self
                .model
                .playback
                .as_ref()
                .is_some_and(Playback::is_playing);
            drawn = Instant::now();
            due = drawn + if is_playing { FRAME } else { TICK };
        }
    }

    async fn next(&mut self) -> Message {
        let news = async {
            match &mut self.source {
                Source::Live(link) => Message::News(link.next_raw().await),
                Source::Recording(_) => std::future::pending().await,
            }
        };
        let printed = async {
            match &mut self.errand {
                Some(errand) => Message::Printed(errand.next().await),
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            message = news => message,
            message = printed => message,
            Some(part) = self.answer.next() => part,
            Some(part) = self.reply.next() => part,
            Some(part) = self.log.next() => part,
        }
    }

    fn keep_time(&mut self) -> Result<(), Failure> {
        let (now, model) = (Duration::from(self.began.elapsed()), &mut self.model);
        let mut unix_ms = jiff::Timestamp::now().as_millisecond();
        if let (Source::Recording(player), Some(playback)) = (&mut self.source, &mut model.playback)
        {
            let at = playback.advance(now - model.now);
            unix_ms = player.unix_ms(at);
            for news in player.advance(at)? {
                update(model, Message::News(news));
            }
        }
        let clock = show::time(unix_ms, &model.zone, "%T");
        update(model, Message::Time { now, clock });
        Ok(())
    }

    fn carry_out(&mut self, effect: Effect) -> Result<(), Failure> {
        let model = &mut self.model;
        match (effect, &mut self.source) {
            (Effect::Fail(failure), _) => return Err(failure),
            (Effect::Ask(question), Source::Live(link)) => {
                self.answer = ask(link.access.clone(), question, Message::Said)
            }
            (Effect::Hush, _) => self.answer = silence(),
            (Effect::Send(orders), Source::Live(link)) => {
                if let Some(failure) = orders.into_iter().find_map(|o| link.send(o).err()) {
                    update(model, Message::Unsent(failure));
                }
            }
            (Effect::Run(words), Source::Live(link)) => {
                self.history.save(&model.prompt.history);
                self.errand = Some(Errand::start(link, model.theme, &words));
            }
            (Effect::Answer(is_yes), _) => self.errand.iter_mut().for_each(|e| e.answer(is_yes)),
            (Effect::Kill(node), _) => drop(self.victims.as_ref().map(|to| to.try_send(node))),
            (Effect::Abandon, _) => self.errand = None,
            (Effect::Seek, Source::Recording(player)) => {
                model.timeline = Default::default();
                let at = model.playback.as_ref().map_or(Duration::ZERO, |own| own.at);
                for news in player.seek(at)? {
                    update(model, Message::News(news));
                }
                self.keep_time()?;
            }
            _ => {}
        }
        Ok(())
    }

    fn ask_what_is_shown(&mut self) {
        let Source::Live(link) = &self.source else {
            return;
        };
        if let Some(question) = desk::next_question(&mut self.model) {
            self.reply = ask(link.access.clone(), question, Message::Replied);
        }
        if let Some(change) = tail::next_question(&mut self.model) {
            let follow = |question| ask(link.access.clone(), question, Message::Logged);
            self.log = change.map_or_else(silence, follow);
        }
    }
}

/// The parts of an answer, and then nothing for ever.
fn ask(access: Arc<Access>, question: Question, wrap: fn(Part) -> Message) -> Parts {
    let opening = async move { Stream::open(&access, question).await };
    let parts = opening.into_stream().flat_map(move |opened| {
        stream::unfold(Some(opened), move |opened| async move {
            let (part, stream) = match opened? {
                Ok(mut stream) => (stream.next().await, Some(stream)),
                Err(failure) => (Err(failure), None),
            };
            let rest = stream.filter(|_| matches!(part, Ok(Some(_))));
            Some((wrap(part), rest.map(Ok)))
        })
    });
    parts.chain(stream::pending()).boxed_local()
}

fn from_terminal(input: Option<Input>) -> Message {
    match input {
        Some(Input::Event(Event::Key(key))) if key.kind != KeyEventKind::Release => {
            Message::Key(key)
        }
        Some(Input::Event(Event::Paste(text))) => Message::Paste(text),
        Some(Input::Event(_)) => Message::Redraw,
        Some(Input::HangUp) | None => Message::HangUp,
    }
}

fn start_own_log() {
    tui_logger::set_default_level(tui_logger::LevelFilter::Info);
    tui_logger::set_hot_buffer_depth(OWN_LOG);
    tui_logger::set_buffer_depth(OWN_LOG);
    let ours = Targets::new().with_target("zwerm", Level::INFO);
    tracing_subscriber::registry()
        .with(tui_logger::TuiTracingSubscriberLayer)
        .with(ours)
        .try_init()
        .ok();
}
