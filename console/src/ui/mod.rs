//! The terminal UI. This loop is all that touches the world: `update` and the views are pure.

mod desk;
mod model;
mod talk;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod update;
mod views;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossterm::event::{Event, KeyEventKind};
use futures::stream::{self, LocalBoxStream};
use futures::{FutureExt, StreamExt};
use jiff::ZonedDateTime;
use jiff::tz::TimeZone;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::model::Model;
pub use self::terminal::has_terminal;
use self::terminal::{Input, Screen};
use self::theme::Theme;
use self::update::{Effect, Message, Part, update};
use crate::context::Access;
use crate::link::Link;
use crate::orders::Order;
use crate::stream::Stream;

/// Ages on screen move this often when nothing else does.
const TICK: Duration = Duration::from_secs(1);
/// The lines of this console's own log that are kept.
const OWN_LOG: usize = 500;

/// `no_training` says why a demo has no model to show, and `prompt` is one that it suggests.
pub async fn run(access: Access, no_training: Option<String>, prompt: &str) -> Result<()> {
    let (mut screen, mut input) = Screen::enter()?;
    start_own_log();
    let mut link = Link::open(access, true);
    let mut model = Model::new(
        link.reach,
        Theme::from_environment(),
        TimeZone::system(),
        rand::random(),
    );
    (model.no_training, model.talk.input) = (no_training, prompt.into());
    let mut answer = stream::pending().boxed_local();
    let mut reply = stream::pending().boxed_local();
    let (mut terminate, mut hang_up) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::hangup())?,
    );
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    let began = Instant::now();
    loop {
        let mut next = tokio::select! {
            key = input.recv() => from_terminal(key),
            news = link.next() => Some(Message::News(news)),
            Some(part) = answer.next() => Some(part),
            Some(part) = reply.next() => Some(part),
            _ = ticks.tick() => None,
            _ = terminate.recv() => return Ok(()),
            _ = hang_up.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
        };
        let clock = ZonedDateTime::now().strftime("%T").to_string();
        update(
            &mut model,
            Message::Time {
                now: began.elapsed().into(),
                clock,
            },
        );
        // All input is taken before one drawing, so that typing does not lag on a slow link.
        while let Some(message) = next
            .take()
            .or_else(|| input.recv().now_or_never().and_then(from_terminal))
            .or_else(|| answer.next().now_or_never().flatten())
            .or_else(|| reply.next().now_or_never().flatten())
        {
            match update(&mut model, message) {
                Effect::None => {}
                Effect::Quit => return Ok(()),
                Effect::Fail(failure) => return Err(failure.into()),
                Effect::Ask(order, addresses) => {
                    answer = ask(link.access.clone(), *order, addresses, Message::Said)
                }
                Effect::Hush => answer = stream::pending().boxed_local(),
                Effect::Send(orders) => {
                    if let Some(failure) =
                        orders.into_iter().find_map(|order| link.send(order).err())
                    {
                        next = Some(Message::Unsent(failure));
                    }
                }
            }
        }
        if let Some((order, addresses)) = desk::next_question(&mut model) {
            reply = ask(link.access.clone(), order, addresses, Message::Replied);
        }
        tui_logger::move_events();
        if screen.draw(|frame| views::draw(frame, &model)).is_err() {
            return Ok(());
        }
    }
}

/// The parts of an answer, and then nothing for ever.
fn ask(
    access: Arc<Access>,
    order: Order,
    addresses: Vec<String>,
    wrap: fn(Part) -> Message,
) -> LocalBoxStream<'static, Message> {
    let opening = async move { Stream::open(&access, order, &addresses).await };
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

fn from_terminal(input: Option<Input>) -> Option<Message> {
    match input {
        Some(Input::Event(Event::Key(key))) if key.kind != KeyEventKind::Release => {
            Some(Message::Key(key))
        }
        Some(Input::Event(_)) => None,
        Some(Input::HangUp) | None => Some(Message::HangUp),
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
