//! What the Jobs view has selected, and its keys.

mod answers;
mod form;

use crossterm::event::KeyCode;
use zwerm_core::cluster::{JobId, NodeName};
use zwerm_proto::data::{Answer, Info, Listed, Printing, Query, Task};
use zwerm_proto::{Failure, FailureKind};

use self::answers::Answers;
pub use self::answers::{Known, hear, next_question};
pub use self::form::{Form, edit};
use super::model::Model;
use super::selection::moved;
use super::update::Effect;
use super::{deeds, views};
use crate::orders::Operation;

const PREVIEW_RECORDS: u64 = 24;
const PREVIEW_WIDTH: usize = 1_000;

/// The list that the arrows move in.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pane {
    #[default]
    Jobs,
    Datasets,
    Files,
}

#[derive(Default)]
pub struct Desk {
    pub pane: Pane,
    pub share: Option<(JobId, NodeName)>,
    /// Whose datasets are shown.
    pub node: Option<NodeName>,
    pub dataset: Option<String>,
    pub file: Option<String>,
    pub form: Form,
    answers: Answers,
    /// By the form. It is selected when it appears.
    started: Option<JobId>,
}

impl Desk {
    pub fn info_query(&self) -> Option<Query> {
        let (folder, world_size) = (self.dataset.clone()?.into(), None);
        Some(Query::Info { folder, world_size })
    }

    pub fn preview_query(&self) -> Option<Query> {
        Some(Query::Records(Printing {
            folder: self.dataset.clone()?.into(),
            limit: Some(PREVIEW_RECORDS),
            serializer: None,
            for_terminal: true,
            width: Some(PREVIEW_WIDTH),
        }))
    }

    pub fn datasets(&self) -> &[Listed] {
        match self.known(Some(Query::Datasets)) {
            Known::Answer(Answer::Datasets { datasets, .. }) => datasets,
            _ => &[],
        }
    }

    pub fn info(&self) -> Option<&Info> {
        match self.known(self.info_query()) {
            Known::Answer(Answer::Info(info)) => Some(info),
            _ => None,
        }
    }
}

/// Moves in the present list, and keeps every selection on a row that exists.
pub fn select(model: &mut Model, by: isize) {
    let Some(cluster_state) = &model.cluster_state else {
        return;
    };
    let (present, shares) = (model.desk.pane, views::shares(model, cluster_state));
    let desk = &mut model.desk;
    let by = |pane| if pane == present { by } else { 0 };
    let shares: Vec<_> = shares
        .iter()
        .map(|(job, _)| (job.id.clone(), job.node.clone()))
        .collect();
    if let Some(new) = shares
        .iter()
        .find(|(id, _)| Some(id) == desk.started.as_ref())
    {
        (desk.share, desk.started) = (Some(new.clone()), None);
    }
    desk.share = moved(shares.iter().collect(), desk.share.as_ref(), by(Pane::Jobs));
    desk.node = moved(
        cluster_state.nodes.iter().map(|node| &node.name).collect(),
        desk.node.as_ref(),
        0,
    );
    let datasets = desk.datasets().iter().map(|dataset| &dataset.path);
    desk.dataset = moved(
        datasets.collect(),
        desk.dataset.as_ref(),
        by(Pane::Datasets),
    );
    let files = desk
        .info()
        .into_iter()
        .flat_map(|info| &info.files)
        .map(|file| &file.name);
    desk.file = moved(files.collect(), desk.file.as_ref(), by(Pane::Files));
}

pub fn press(model: &mut Model, key: KeyCode) -> Result<Effect, Failure> {
    let desk = &mut model.desk;
    match key {
        KeyCode::Char('s') => desk.form.open(desk.node.as_ref(), desk.dataset.as_deref()),
        KeyCode::Char('r') => desk.answers.outdate(),
        KeyCode::Char('n') => {
            let nodes = model
                .cluster_state
                .iter()
                .flat_map(|cluster_state| &cluster_state.nodes);
            let mut later = nodes
                .map(|node| &node.name)
                .skip_while(|name| Some(*name) != desk.node.as_ref());
            desk.node = later.nth(1).cloned();
            select(model, 0);
        }
        KeyCode::Char('c') => return cancel(model),
        KeyCode::Char(key) => return mask(model, key == 'm'),
        _ => {
            desk.pane = match desk.pane {
                Pane::Jobs => Pane::Datasets,
                Pane::Datasets => Pane::Files,
                Pane::Files => Pane::Jobs,
            }
        }
    }
    Ok(Effect::None)
}

fn cancel(model: &mut Model) -> Result<Effect, Failure> {
    let chosen = model
        .desk
        .share
        .clone()
        .filter(|_| model.desk.pane == Pane::Jobs);
    let (id, _) =
        chosen.ok_or(FailureKind::Failed.because("select a job: Enter changes the list"))?;
    deeds::ask(model, Operation::CancelJob(id.clone()), |orders| {
        vec![format!("Cancel job {id}, on {}?", deeds::targets(orders))]
    })
}

fn mask(model: &mut Model, masked: bool) -> Result<Effect, Failure> {
    let Desk {
        pane: Pane::Files,
        node: Some(node),
        dataset: Some(folder),
        file: Some(file),
        ..
    } = &model.desk
    else {
        return Err(FailureKind::Failed.because("select a file: Enter changes the list"));
    };
    let task = Task::Mask {
        folder: folder.into(),
        file: file.clone(),
        masked,
    };
    let (_, operation) = Operation::data(task, vec![node.clone()], model.next_nonce());
    deeds::send(model, operation)
}
