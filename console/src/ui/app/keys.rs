//! Sends each key to whatever has the focus, and handles the keys that work in every view.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{App, Effect};
use crate::commands::parsing::split_words;
use crate::theme::Tone;
use crate::ui::overlay::{Content, Overlay};
use crate::ui::prompt::CommandOutput;
use crate::ui::view::{KeyResult, Outcome, Subject};
use crate::ui::widgets::type_into;
use crate::ui::{actions, playback};

/// The rows that PgUp and PgDn move by.
const PAGE: isize = 10;
/// The help for the keys that work in every view. Each view adds its own.
const HELP: &str = "\
1-0, T, Tab  change the view; j, k, arrows, PgUp, PgDn, Home, End select
Enter, Esc   go into what is selected, and back
:            any command of the shell, with Tab to complete and Up to recall
/, f         show only rows with these words (!word: without), or faults
o, O         sort by the next column; the other way round
t, c         trigger the run that waits; cancel the selected run or step
a, p, s      ask the run to average; test with an all-reduce; shuffle
q            quit";

impl App {
    /// Handles one key. It goes to the text field that is being typed in, or else to the overlay,
    /// or else to the view.
    pub(super) fn on_key(&mut self, key: KeyEvent) -> Effect {
        // A slow link delivers Esc together with the next key. The two then read as Alt+key.
        if key.modifiers.contains(KeyModifiers::ALT) {
            let of_escape = self.on_key(KeyCode::Esc.into());
            return match self.on_key(key.code.into()) {
                Effect::None => of_escape,
                effect => effect,
            };
        }
        let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
        if is_control && key.code == KeyCode::Char('c') {
            return self.on_interrupt();
        }
        let only_moves = !self.is_typing() && rows_to_move(key.code).is_some();
        let effect = if self.is_typing() {
            self.on_typed_key(key)
        } else if is_control {
            Effect::None
        } else {
            self.notice = None;
            match self.overlay.take() {
                Some(overlay) => self.on_overlay_key(overlay, key.code),
                None => self.on_view_key(key.code),
            }
        };
        if !only_moves {
            // The key may have changed the view or its rows.
            self.move_selection(0);
        }
        effect
    }

    /// Ctrl-C ends the prompt's command if one is running, and otherwise the console.
    fn on_interrupt(&mut self) -> Effect {
        let is_running = |overlay: &mut Overlay| match &overlay.content {
            Content::Output(output) => output.result.is_none(),
            _ => false,
        };
        match self.overlay.take_if(is_running) {
            Some(_) => Effect::StopCommand,
            None => Effect::Quit,
        }
    }

    /// Gives a key to the text field with the focus: the prompt, the filter, or one of the view's.
    fn on_typed_key(&mut self, key: KeyEvent) -> Effect {
        if self.prompt.input.is_some() {
            return match self.prompt.on_key(key, self.shared.cluster_state.as_ref()) {
                Some(line) => self.run_line(&line),
                None => Effect::None,
            };
        }
        let tab = self.tabs.shown_mut();
        if self.is_typing_filter {
            match key.code {
                KeyCode::Esc => tab.filter.words.reset(),
                _ => type_into(&mut tab.filter.words, key),
            }
            self.is_typing_filter = !matches!(key.code, KeyCode::Esc | KeyCode::Enter);
            return Effect::None;
        }
        let (view, context) = tab.split(&self.shared);
        let result = view.on_typed_key(key, &context);
        self.apply(result)
    }

    /// Runs a line that was entered at the prompt.
    fn run_line(&mut self, line: &str) -> Effect {
        let words = split_words(line);
        match words.as_deref() {
            Some([]) => return Effect::None,
            Some([first, ..]) if first == "q" || first == "quit" => return Effect::Quit,
            _ => self.prompt.remember(line),
        }
        let refusal = match words {
            None => "a quote is not closed",
            Some(_) if self.shared.playback.is_some() => {
                "this is a recording, and takes no command"
            }
            Some(words) => {
                self.open_overlay(Content::Output(CommandOutput::new(line)));
                return Effect::RunCommand(words);
            }
        };
        self.notify(Tone::Bad, refusal);
        Effect::None
    }

    /// Handles a key while an overlay is open. The overlay has been taken out of `self`, and is put
    /// back unless the key closes it.
    fn on_overlay_key(&mut self, mut overlay: Overlay, key: KeyCode) -> Effect {
        let is_yes = matches!(key, KeyCode::Char('y' | 'Y'));
        match &mut overlay.content {
            Content::Confirm(_, plan) if is_yes && plan.requests.is_empty() => {
                return self.run_line(&plan.shell_line);
            }
            Content::Confirm(_, plan) if is_yes => return Effect::Send(plan.requests.clone()),
            Content::Confirm(..) => return Effect::None,
            Content::Output(output) if output.question.is_some() => {
                output.question = None;
                self.overlay = Some(overlay);
                return Effect::AnswerCommand(is_yes);
            }
            _ => {}
        }
        if let Some(by) = rows_to_move(key) {
            overlay.scroll(by);
            self.overlay = Some(overlay);
            return Effect::None;
        }
        match (&overlay.content, key) {
            (_, KeyCode::Char(':')) => {
                self.prompt.open("");
                return Effect::StopCommand;
            }
            (Content::Finding(finding), KeyCode::Enter) => {
                self.tabs.open_finding(finding.clone(), &self.shared)
            }
            (Content::Finding(finding), KeyCode::Char('x')) => {
                return self.apply(Ok(actions::suggest_remedy(finding)));
            }
            (Content::Output(_), KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q')) => {
                return Effect::StopCommand;
            }
            (Content::Output(_), _) => self.overlay = Some(overlay),
            _ => {}
        }
        Effect::None
    }

    /// Offers a key to the replay controls, then to the shown view, and last to
    /// [`Self::on_global_key`].
    fn on_view_key(&mut self, key: KeyCode) -> Effect {
        if let (Some(playback), KeyCode::Char(letter)) = (&mut self.shared.playback, key) {
            let before = playback.at;
            if playback.on_key(letter) {
                return match playback.at == before {
                    true => Effect::None,
                    false => Effect::Seek,
                };
            }
        }
        let (view, context) = self.tabs.shown_mut().split(&self.shared);
        let result = match view.on_key(key, &context) {
            Ok(Outcome::Ignored) if key == KeyCode::Char('q') => return Effect::Quit,
            Ok(Outcome::Ignored) => self.on_global_key(key),
            result => result,
        };
        self.apply(result)
    }

    /// Handles the keys that work in every view, after the view has ignored one.
    fn on_global_key(&mut self, key: KeyCode) -> KeyResult {
        let shared = &self.shared;
        let tab = self.tabs.shown();
        let selected_run = || tab.view.selected_run(&tab.context(shared));
        match key {
            KeyCode::Char('t') if !tab.view.lists_runs() => {
                let home = self.tabs.home();
                return actions::trigger(shared, home.view.selected_run(&home.context(shared)));
            }
            KeyCode::Char('t') => return actions::trigger(shared, selected_run()),
            KeyCode::Char('c') => return actions::cancel_run(shared, selected_run()),
            KeyCode::Char('a') => return actions::allreduce(shared, selected_run()),
            KeyCode::Char('p') => return actions::allreduce(shared, None),
            KeyCode::Char('K') => return actions::kill_node(shared, |_| true),
            KeyCode::Char('s') => return Ok(Outcome::Open(Subject::NewJob)),
            KeyCode::Char('T') => return Ok(Outcome::Open(Subject::Tasks)),
            KeyCode::Char('?') => self.open_overlay(Content::Help(self.help())),
            KeyCode::Char(':') => self.prompt.open(""),
            KeyCode::Char('0') => self.tabs.switch_to(9),
            KeyCode::Char(digit @ '1'..='9') => self.tabs.switch_to(digit as usize - '1' as usize),
            KeyCode::Tab | KeyCode::Right => self.tabs.cycle(1),
            KeyCode::BackTab | KeyCode::Left => self.tabs.cycle(-1),
            KeyCode::Char(letter @ ('/' | 'f' | 'o' | 'O')) => self.on_filter_key(letter),
            KeyCode::Esc if tab.filter.hides_rows() => self.tabs.shown_mut().filter.show_all(),
            KeyCode::Esc => return Ok(Outcome::Back),
            _ => {
                if let Some(by) = rows_to_move(key) {
                    self.move_selection(by);
                }
            }
        }
        Ok(Outcome::Handled)
    }

    fn on_filter_key(&mut self, key: char) {
        let tab = self.tabs.shown_mut();
        let columns = tab.view.sort_columns().len();
        match key {
            '/' if tab.view.can_filter() => self.is_typing_filter = true,
            'f' if tab.view.can_filter() => tab.filter.only_faults = !tab.filter.only_faults,
            'o' if columns > 0 => tab.filter.sort_by_next(columns),
            'O' if columns > 0 => tab.filter.reverse_sort(),
            _ => self.notify(Tone::Plain, "this view has no list for that"),
        }
    }

    /// Applies the outcome of a key to the screen, and returns whatever needs I/O as an effect.
    fn apply(&mut self, result: KeyResult) -> Effect {
        match result {
            Err(failure) => self.notify(Tone::Bad, &failure.message),
            Ok(Outcome::Ignored | Outcome::Handled) => {}
            Ok(Outcome::Open(subject)) => {
                self.tabs.open(&subject, &self.shared);
            }
            Ok(Outcome::Back) => self.tabs.go_back(),
            Ok(Outcome::ShowFinding(finding)) => self.open_overlay(Content::Finding(finding)),
            Ok(Outcome::Suggest(line)) => self.prompt.open(&line),
            Ok(Outcome::Confirm(question, plan)) => {
                self.open_overlay(Content::Confirm(question, plan))
            }
            Ok(Outcome::Send(plan)) if plan.requests.is_empty() => {
                return self.run_line(&plan.shell_line);
            }
            Ok(Outcome::Send(plan)) => {
                self.notify(Tone::Busy, &plan.shell_line);
                return Effect::Send(plan.requests);
            }
            Ok(Outcome::KillNode(node)) => {
                if let Some(demo) = &self.shared.demo {
                    let downtime = demo.downtime;
                    let text = format!("{node} is killed, and will be started again in {downtime}");
                    self.notify(Tone::Warning, &text);
                }
                return Effect::KillNode(node);
            }
        }
        Effect::None
    }

    fn open_overlay(&mut self, content: Content) {
        self.overlay = Some(Overlay::new(content));
    }

    /// The lines of the `?` overlay.
    fn help(&self) -> Vec<String> {
        let mut lines: Vec<_> = HELP.lines().chain([""]).map(str::to_owned).collect();
        let views = self
            .tabs
            .all
            .iter()
            .map(|tab| (tab.view.title(), tab.view.help()));
        for (title, texts) in views.chain([("Replay", &[playback::HELP][..])]) {
            for (index, text) in texts.iter().enumerate() {
                let label = if index == 0 { title } else { "" };
                lines.push(format!("{label:13}{text}"));
            }
        }
        lines
    }
}

/// How far a key moves a selection down, or up if negative.
fn rows_to_move(key: KeyCode) -> Option<isize> {
    Some(match key {
        KeyCode::Down | KeyCode::Char('j') => 1,
        KeyCode::Up | KeyCode::Char('k') => -1,
        KeyCode::PageDown => PAGE,
        KeyCode::PageUp => -PAGE,
        KeyCode::End => isize::MAX,
        KeyCode::Home => -isize::MAX,
        _ => return None,
    })
}
