//! What has happened: `events`, `logs`, `record` and `replay`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use jiff::tz::TimeZone;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use zwerm_core::cluster::{Duration, Event, count};
use zwerm_core::diagnosis::{ClusterState, diagnose};
use zwerm_proto::console::{LogLine, Said};

use super::session::Session;
use crate::cli::{Events, Global, Logs, Replay};
use crate::link::{Link, News, Wish};
use crate::orders::known_node;
use crate::recording::{Player, Recorder};
use crate::stream::{Question, Stream};
use crate::{output, show, ui};

fn print(zone: &TimeZone, unix_ms: i64, words: String) {
    output::line(format!("{}  {words}", show::time(unix_ms, zone, "%F %T")));
}

fn print_event(global: &Global, zone: &TimeZone, event: &Event) {
    let Event {
        node, level, text, ..
    } = event;
    match global.json {
        true => output::document(json!(event)),
        false => print(
            zone,
            event.unix_ms,
            format!("{node}  {:7}  {text}", level.as_str()),
        ),
    }
}

pub async fn events(global: &Global, which: Events) -> Result<()> {
    let follow = which.follow;
    let (mut link, zone) = (Link::of(global, Wish::Events)?, TimeZone::system());
    let (mut began, mut connected) = (false, false);
    loop {
        match link.next_raw().await {
            News::Events(mut events) => {
                events.retain(|event| which.wants(event));
                match global.json && !follow {
                    true => output::document(json!({ "events": events })),
                    false => events.iter().for_each(|e| print_event(global, &zone, e)),
                }
                if !follow {
                    return Ok(());
                }
                (began, connected) = (true, true);
            }
            News::Lost(failure) if !began => return Err(failure.into()),
            News::Lost(failure) if std::mem::take(&mut connected) => {
                output::note(format!("{failure}; trying again"))
            }
            _ => {}
        }
    }
}

pub async fn logs(
    global: &Global,
    Logs {
        node,
        level,
        follow,
    }: Logs,
) -> Result<()> {
    let (session, zone) = (Session::open(global).await?, TimeZone::system());
    known_node(&session.cluster_state, &node)?;
    let question = Question::logs(&session.cluster_state, &node, level, follow);
    let mut stream = Stream::open(&session.link.access, question).await?;
    let document = |line: &LogLine| json!({ "node": node, "unix_ms": line.unix_ms, "level": line.level, "text": line.text });
    while let Some(said) = stream.next().await? {
        let Said::Log { lines, skipped } = said else {
            continue;
        };
        if skipped > 0 {
            output::note(format!("{} came too fast", count(skipped as usize, "line")));
        }
        match (global.json, follow) {
            (true, true) => lines.iter().map(document).for_each(output::document),
            (true, false) => {
                output::document(json!({ "lines": lines.iter().map(document).collect::<Vec<_>>() }))
            }
            (false, _) => lines.iter().for_each(|line| {
                print(
                    &zone,
                    line.unix_ms,
                    format!("{:7}  {}", line.level.as_str(), line.text),
                )
            }),
        }
    }
    Ok(())
}

pub async fn record(global: &Global, path: &Path, length: Option<Duration>) -> Result<()> {
    if path.metadata().is_ok_and(|file| file.len() > 0) {
        output::confirm(global.yes, &format!("replace {}", path.display()))?;
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let Session {
        mut link,
        cluster_state,
    } = Session::begin(Link::of(global, Wish::Record)?).await?;
    let (began, place) = (Instant::now(), || {
        format!("cannot write {}", path.display())
    });
    if path
        .metadata()
        .is_ok_and(|file| file.is_file() && file.len() > 0)
    {
        output::confirm(global.yes, &format!("replace {}", path.display()))?;
    }
    let mut recorder = Recorder::create(path).with_context(place)?;
    (recorder.add(Duration::ZERO, News::ClusterState(cluster_state))).with_context(place)?;
    if length.is_none() {
        output::note(format!("Recording to {}; Ctrl-C ends it.", path.display()));
    }
    let mut end = std::pin::pin!(tokio::time::sleep(length.unwrap_or(Duration::MAX).into()));
    let mut was_lost = false;
    loop {
        let news = tokio::select! {
            news = link.next_raw() => news,
            () = &mut end => break,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        };
        let is_lost = matches!(news, News::Lost(_));
        if !(std::mem::replace(&mut was_lost, is_lost) && is_lost) {
            (recorder.add(began.elapsed().into(), news)).with_context(place)?;
        }
    }
    let seconds = Duration::from(began.elapsed());
    match global.json {
        true => output::document(json!({ "file": path.to_string_lossy(), "seconds": seconds })),
        false => output::line(format!("recorded {seconds} in {}", path.display())),
    }
    Ok(())
}

pub async fn replay(global: &Global, Replay { file, at, speed }: Replay) -> Result<()> {
    let mut player = Player::open(&file)?;
    if ui::has_terminal() && !global.json {
        return ui::replay(global, player, at, speed).await;
    }
    if let Some(warning) = player.ends_before(at) {
        output::note(format!("warning: {warning}"));
    }
    let at = at.min(player.length);
    let (zone, mut cluster_state) = (TimeZone::system(), None::<ClusterState>);
    let (mut open, mut next) = (BTreeMap::new(), Some((at, player.seek(at)?)));
    while let Some((at, news)) = next {
        for news in news {
            match (news, &mut cluster_state) {
                (News::ClusterState(new), _) => cluster_state = Some(new),
                (News::Patch(patch), Some(cluster_state)) => cluster_state.apply(patch),
                (News::Events(all), _) => all.iter().for_each(|e| print_event(global, &zone, e)),
                _ => {}
            }
        }
        let findings = cluster_state
            .iter()
            .flat_map(diagnose)
            .map(|f| (f.id.clone(), f));
        let before = std::mem::replace(&mut open, findings.collect());
        let is_new = |id, kind| before.get(id).is_none_or(|old| old.kind != kind);
        let opened = open
            .values()
            .filter(|f| is_new(&f.id, f.kind))
            .map(|f| ("opened", f));
        let cleared = before.values().filter(|f| !open.contains_key(&f.id));
        let unix_ms = player.unix_ms(at);
        for (event, finding) in opened.chain(cleared.map(|f| ("cleared", f))) {
            match global.json {
                true => output::document(
                    json!({ "event": event, "at": at, "unix_ms": unix_ms, "finding": finding }),
                ),
                false => print(&zone, unix_ms, format!("{event} at {at}: {}", finding.text)),
            }
        }
        next = match player.upcoming() {
            Some(at) => Some((at, player.advance(at)?)),
            None => None,
        };
    }
    Ok(())
}
