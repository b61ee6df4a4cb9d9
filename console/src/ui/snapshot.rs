//! `zwerm snapshot`: one screen, drawn in memory and printed.

use anyhow::Result;
use jiff::tz::TimeZone;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use serde_json::json;
use unicode_width::UnicodeWidthStr;
use zwerm_core::cluster::Duration;
use zwerm_proto::Failure;

use super::model::{Model, Tab};
use super::playback::Playback;
use super::theme::Theme;
use super::update::{Message, update};
use super::{desk, views};
use crate::cli::{Global, Snapshot};
use crate::link::{Link, News, Wish};
use crate::orders::Reach;
use crate::recording::Player;
use crate::stream::Stream;
use crate::{output, show};

/// For each thing that the Jobs view asks of a disk.
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn snapshot(global: &Global, wish: Snapshot) -> Result<()> {
    let theme = Theme::chosen(global).without_colour();
    let mut model = Model::new(Reach::ReadOnly, theme, TimeZone::system(), 0);
    model.tab = wish.view;
    if let Some(kind) = wish.map {
        if wish.view != Tab::Heat {
            let failure = Failure::usage("only the heat view has a --map");
            return Err(failure.hint("`zwerm snapshot heat` takes it").into());
        }
        model.lens.kind = kind;
    }
    model.arrangement_mut().filter = wish.filter.unwrap_or_default().into();
    let unix_ms = match &wish.from {
        Some(path) => {
            let mut player = Player::open(path)?;
            if let Some(warning) = wish.at.and_then(|at| player.ends_before(at)) {
                output::note(format!("warning: {warning}"));
            }
            let playback = Playback::new(player.length, wish.at.unwrap_or(Duration::MAX), 1.0);
            let at = model.playback.insert(playback).at;
            for news in player.seek(at)? {
                update(&mut model, Message::News(news));
            }
            player.unix_ms(at)
        }
        None => {
            look(&mut model, Link::of(global, Wish::Screen)?).await?;
            jiff::Timestamp::now().as_millisecond()
        }
    };
    model.clock = show::time(unix_ms, &model.zone, "%T");
    let lines = screen(&model, wish.size);
    match global.json {
        true => output::document(json!({ "lines": lines })),
        false => lines.iter().for_each(|line| output::verbatim(line)),
    }
    Ok(())
}

async fn look(model: &mut Model, mut link: Link) -> Result<()> {
    model.reach = link.reach;
    loop {
        let news = link.next_raw().await;
        let is_whole = matches!(news, News::Events(_));
        match news {
            News::Lost(failure) => return Err(failure.into()),
            news => drop(update(model, Message::News(news))),
        }
        if is_whole {
            break;
        }
    }
    while let Some(question) = desk::next_question(model) {
        let asking = async {
            let mut stream = Stream::open(&link.access, question).await?;
            while let Some(said) = stream.next().await? {
                update(model, Message::Replied(Ok(Some(said))));
            }
            Ok(None)
        };
        if let Ok(end) = tokio::time::timeout(PATIENCE.into(), asking).await {
            update(model, Message::Replied(end));
        }
    }
    Ok(())
}

pub(super) fn screen(model: &Model, (width, height): (u16, u16)) -> Vec<String> {
    let Ok(mut terminal) = Terminal::new(TestBackend::new(width, height));
    let Ok(frame) = terminal.draw(|frame| views::draw(frame, model));
    let line = |y| {
        let (mut text, mut x) = (String::new(), 0);
        while x < width {
            let symbol = frame.buffer[(x, y)].symbol();
            text += symbol;
            x += symbol.width().max(1) as u16;
        }
        text.trim_end().to_owned()
    };
    (0..height).map(line).collect()
}
