//! The lower half of the Jobs view: a node's datasets, and the selected dataset's files and first
//! records.
//!
//! The view sends each `Browser::next_query`, and puts its answer in the cache. The `draw_` methods
//! show what the cache has.

use ratatui::Frame;
use ratatui::layout::Rect;
use zwerm_core::cluster::{Duration, JobId, NodeName};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_proto::data::{Answer, FileInfo, Info, Listed, Query, RecordQuery};

use super::query_cache::{Lookup, NodeQuery, QueryCache};
use crate::commands::data::DatasetFile;
use crate::show;
use crate::theme::Tone;
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::widgets::{Table, Text, lines, list_panel, panel, paragraph, plain, prose};

const PREVIEW_RECORDS: u64 = 24;
/// The node cuts each record of the preview to this width.
const PREVIEW_WIDTH: usize = 1_000;

/// The selected node, dataset and file, and what the nodes have answered about them.
#[derive(Default)]
pub struct Browser {
    pub node: Option<NodeName>,
    /// The selected dataset's path.
    pub dataset: Option<String>,
    file: Option<String>,
    pub cache: QueryCache,
    /// The jobs that had ended on the node at the last call of `expire_if_a_job_ended`.
    ended_jobs: Vec<JobId>,
}

impl Browser {
    /// Selects the next node. After the last it selects none, which `move_selections` turns into
    /// the first.
    pub fn next_node(&mut self, shared: &Shared) {
        let nodes = shared
            .cluster_state
            .iter()
            .flat_map(|cluster_state| &cluster_state.nodes);
        let mut from_selected = nodes
            .map(|node| &node.name)
            .skip_while(|name| Some(*name) != self.node.as_ref());
        self.node = from_selected.nth(1).cloned();
    }

    /// Moves in the datasets and in the files, and puts each selection on a row that exists.
    pub fn move_selections(
        &mut self,
        by_datasets: isize,
        by_files: isize,
        cluster_state: &ClusterState,
    ) {
        let nodes = cluster_state.nodes.iter().map(|node| &node.name);
        move_selection(&mut self.node, nodes, 0);
        let paths: Vec<_> = self
            .datasets()
            .iter()
            .map(|dataset| dataset.path.clone())
            .collect();
        move_selection(&mut self.dataset, &paths, by_datasets);
        let names: Vec<_> = self.files().iter().map(|file| file.name.clone()).collect();
        move_selection(&mut self.file, &names, by_files);
    }

    pub fn selected_file(&self) -> Option<DatasetFile> {
        Some(DatasetFile::new(
            self.node.clone()?,
            self.dataset.as_ref()?,
            self.file.as_ref()?,
        ))
    }

    /// Expires the cache if another job has ended on the node, since that may have changed its
    /// datasets.
    pub fn expire_if_a_job_ended(&mut self, node: &NodeInfo) {
        let ended = node.jobs.iter().filter(|job| job.state.has_ended());
        let ended: Vec<_> = ended.map(|job| job.id.clone()).collect();
        if ended != self.ended_jobs {
            self.cache.expire_all();
            self.ended_jobs = ended;
        }
    }

    /// The first of the three panes' queries that has no fresh answer.
    pub fn next_query(&self, now: Duration) -> Option<NodeQuery> {
        [
            self.datasets_query(),
            self.info_query(),
            self.preview_query(),
        ]
        .into_iter()
        .flatten()
        .find(|query| !self.cache.is_fresh(query, now))
    }

    /// The rows of the datasets or of the files, whichever has more.
    pub fn longest_list(&self) -> usize {
        self.datasets().len().max(self.files().len())
    }

    pub fn draw_datasets(&self, frame: &mut Frame, area: Rect, shared: &Shared, has_focus: bool) {
        let theme = shared.theme;
        let what = match self.answer(self.datasets_query()) {
            Some(Answer::Datasets {
                is_whole: false, ..
            }) => "Some datasets",
            _ => "Datasets",
        };
        let title = format!("{what} of {}", show::or_dash(self.node.as_ref()));
        let inside = list_panel(frame, area, theme, has_focus, &title);
        let query = self.datasets_query();
        if query.is_none() {
            return draw_no_answer(frame, inside, shared, Lookup::NotYet);
        }
        let Some(Answer::Datasets { datasets, .. }) =
            self.answer_or_draw_why_not(frame, inside, shared, query)
        else {
            return;
        };
        if datasets.is_empty() {
            let text = "None is under its data roots.";
            return paragraph(frame, inside, theme, text, Tone::Faint);
        }
        let is_selected = |dataset: &Listed| Some(&dataset.path) == self.dataset.as_ref();
        let table = Table {
            columns: [("DATASET", 0), ("RECORDS", 7), ("SIZE", 0)],
            items: datasets,
            selected: datasets.iter().position(is_selected),
        };
        table.draw(frame, inside, theme, dataset_row);
    }

    pub fn draw_files(&self, frame: &mut Frame, area: Rect, shared: &Shared, has_focus: bool) {
        let inside = list_panel(frame, area, shared.theme, has_focus, "Files");
        let answer = self.answer_or_draw_why_not(frame, inside, shared, self.info_query());
        if let Some(Answer::Info(info)) = answer {
            let is_selected = |file: &FileInfo| has_focus && Some(&file.name) == self.file.as_ref();
            let table = Table {
                columns: [("FILE", 0), ("RECORDS", 7), ("STATE", 0)],
                items: &info.files,
                selected: info.files.iter().position(is_selected),
            };
            table.draw(frame, inside, shared.theme, file_row);
        }
    }

    pub fn draw_preview(&self, frame: &mut Frame, area: Rect, shared: &Shared) {
        let title = match self.info() {
            Some(info) => format!("The first of {}", show::dataset(info)),
            None => "Records".to_owned(),
        };
        let inside = panel(frame, area, shared.theme, &title);
        let answer = self.answer_or_draw_why_not(frame, inside, shared, self.preview_query());
        if let Some(Answer::Text { text }) = answer {
            let records: Vec<_> = text.lines().map(plain).collect();
            lines(frame, inside, shared.theme, &records);
        }
    }

    fn answer_or_draw_why_not(
        &self,
        frame: &mut Frame,
        area: Rect,
        shared: &Shared,
        query: Option<NodeQuery>,
    ) -> Option<&Answer> {
        match self.cache.get(&query?) {
            Lookup::Answer(answer) => Some(answer),
            other => {
                draw_no_answer(frame, area, shared, other);
                None
            }
        }
    }

    fn answer(&self, query: Option<NodeQuery>) -> Option<&Answer> {
        match self.cache.get(&query?) {
            Lookup::Answer(answer) => Some(answer),
            _ => None,
        }
    }

    fn datasets(&self) -> &[Listed] {
        match self.answer(self.datasets_query()) {
            Some(Answer::Datasets { datasets, .. }) => datasets,
            _ => &[],
        }
    }

    fn info(&self) -> Option<&Info> {
        match self.answer(self.info_query())? {
            Answer::Info(info) => Some(info),
            _ => None,
        }
    }

    fn files(&self) -> &[FileInfo] {
        self.info().map_or(&[], |info| &info.files)
    }

    fn datasets_query(&self) -> Option<NodeQuery> {
        self.on_node(Query::Datasets)
    }

    fn info_query(&self) -> Option<NodeQuery> {
        self.on_node(Query::Info {
            folder: self.dataset.as_ref()?.into(),
            world_size: None,
        })
    }

    fn preview_query(&self) -> Option<NodeQuery> {
        self.on_node(Query::Records(RecordQuery {
            folder: self.dataset.as_ref()?.into(),
            limit: Some(PREVIEW_RECORDS),
            serializer: None,
            for_terminal: true,
            width: Some(PREVIEW_WIDTH),
        }))
    }

    fn on_node(&self, query: Query) -> Option<NodeQuery> {
        let node = self.node.clone()?;
        Some(NodeQuery { node, query })
    }
}

fn draw_no_answer(frame: &mut Frame, area: Rect, shared: &Shared, lookup: Lookup) {
    let reason = match lookup {
        Lookup::Failed(cause) => (cause.to_owned(), Tone::Bad),
        Lookup::Slow(path) => (format!("Waiting for {path}."), Tone::Warning),
        _ if shared.playback.is_some() => ("A recording has no datasets.".to_owned(), Tone::Faint),
        _ => ("Asking.".to_owned(), Tone::Faint),
    };
    prose(frame, area, shared.theme, &[reason]);
}

fn dataset_row(dataset: &Listed) -> [Text; 3] {
    let path = plain(&dataset.path);
    match dataset.trouble {
        None => [
            path,
            plain(dataset.records),
            plain(show::size(dataset.payload_bytes)),
        ],
        Some(_) => [path, plain("-"), ("unreadable".to_owned(), Tone::Bad)],
    }
}

fn file_row(file: &FileInfo) -> [Text; 3] {
    let tone = match (file.masked, &file.trouble) {
        (true, _) => Tone::Warning,
        (_, Some(_)) => Tone::Bad,
        _ => Tone::Plain,
    };
    let state = show::file_state(file).to_owned();
    [plain(&file.name), plain(file.records), (state, tone)]
}
