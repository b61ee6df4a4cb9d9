//! The views, one folder each, and the list of them.

mod graph;
mod heat;
mod jobs;
mod log;
mod nodes;
mod overview;
mod serving;
mod steps;
mod stores;
mod tasks;
mod training;

use std::sync::LazyLock;

use super::view::View;

/// In the order of their tabs. The UI starts in the first.
pub fn all() -> Vec<Box<dyn View>> {
    vec![
        Box::<overview::OverviewView>::default(),
        Box::<steps::StepsView>::default(),
        Box::<nodes::NodesView>::default(),
        Box::<log::LogView>::default(),
        Box::<training::TrainingView>::default(),
        Box::<graph::GraphView>::default(),
        Box::<serving::ServingView>::default(),
        Box::<jobs::JobsView>::default(),
        Box::<stores::StoresView>::default(),
        Box::<heat::HeatView>::default(),
        Box::<tasks::TasksView>::default(),
    ]
}

/// The names that `zwerm snapshot` takes, in the same order.
pub fn view_names() -> impl Iterator<Item = &'static str> {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
        let titles = all().into_iter().map(|view| view.title());
        titles.map(str::to_lowercase).collect()
    });
    NAMES.iter().map(String::as_str)
}
