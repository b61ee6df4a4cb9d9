//! All that the screen shows.

use std::collections::VecDeque;

use jiff::tz::TimeZone;
use zwerm_core::cluster::{
    Event, MemberId, ModelName, NodeName, RunName, ServerId, Span, StoreName,
};
use zwerm_core::diagnosis::{Finding, Picture, Run, RunGraph, RunMember};
use zwerm_core::sharing::{Graph, Vertex};
use zwerm_proto::{Failure, FailureKind};

use super::desk::Desk;
use super::talk::Talk;
use super::theme::{Theme, Tone};
use crate::graph_facts::Facts;
use crate::orders::{Operation, Order, Reach};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tab {
    Overview,
    Steps,
    Nodes,
    Log,
    Training,
    Graph,
    Serving,
    Jobs,
    Stores,
}

impl Tab {
    pub const ALL: [Self; 9] = [
        Self::Overview,
        Self::Steps,
        Self::Nodes,
        Self::Log,
        Self::Training,
        Self::Graph,
        Self::Serving,
        Self::Jobs,
        Self::Stores,
    ];
}

pub enum Overlay {
    Help,
    /// Its orders were fixed when it opened, so a yes hits what it names and nothing newer.
    Confirm {
        question: String,
        operation: Box<Operation>,
        orders: Vec<Order>,
    },
}

pub struct Notice {
    pub text: String,
    pub tone: Tone,
    pub at: Span,
}

/// The graph on screen. Its facts take too long to work out for every frame.
pub struct Drawn {
    pub graph: Graph,
    /// The part of it that has members.
    pub working: Graph,
    pub facts: Facts,
}

pub struct Model {
    pub reach: Reach,
    pub theme: Theme,
    pub zone: TimeZone,
    /// Since the console started.
    pub now: Span,
    pub clock: String,
    pub picture: Option<Picture>,
    pub picture_at: Span,
    pub findings: Vec<Finding>,
    /// Why there is no agent at the moment.
    pub lost: Option<String>,
    /// Oldest first.
    pub events: VecDeque<Event>,
    pub tab: Tab,
    /// Selections are by id, so they stay put when rows come and go.
    pub run: Option<RunName>,
    pub training_run: Option<RunName>,
    pub graph_run: Option<RunName>,
    pub vertex: Option<Vertex>,
    pub drawn: Option<Drawn>,
    /// The matrix where the graph would be drawn, and the other way round.
    pub flipped: bool,
    /// Why nothing trains, if the console was started in order to show that.
    pub no_training: Option<String>,
    pub served: Option<ModelName>,
    pub server: Option<ServerId>,
    pub talk: Talk,
    pub desk: Desk,
    pub store: Option<StoreName>,
    pub member: Option<MemberId>,
    pub node: Option<NodeName>,
    /// How many events lie below the bottom of the log.
    pub log_back: usize,
    pub overlay: Option<Overlay>,
    pub notice: Option<Notice>,
    /// Numbers the jobs that this console starts.
    pub nonce: u32,
}

impl Model {
    pub fn new(reach: Reach, theme: Theme, zone: TimeZone, nonce: u32) -> Self {
        Self {
            reach,
            theme,
            zone,
            now: Span::ZERO,
            clock: String::new(),
            picture: None,
            picture_at: Span::ZERO,
            findings: Vec::new(),
            lost: None,
            events: VecDeque::new(),
            tab: Tab::Overview,
            run: None,
            training_run: None,
            graph_run: None,
            vertex: None,
            drawn: None,
            flipped: false,
            no_training: None,
            served: None,
            server: None,
            talk: Talk::default(),
            desk: Desk::default(),
            store: None,
            member: None,
            node: None,
            log_back: 0,
            overlay: None,
            notice: None,
            nonce,
        }
    }

    /// The picture, if there is an agent to send orders to.
    pub fn live_picture(&self) -> Result<&Picture, Failure> {
        let picture = self.picture.as_ref().filter(|_| self.lost.is_none());
        picture.ok_or_else(|| FailureKind::Failed.because("there is no agent to send that to"))
    }

    pub fn next_nonce(&mut self) -> u32 {
        self.nonce = self.nonce.wrapping_add(1);
        self.nonce
    }

    /// The rows of the Steps view.
    pub fn members(&self) -> Vec<RunMember<'_>> {
        self.picture
            .iter()
            .flat_map(Picture::runs)
            .flat_map(|run| run.members)
            .collect()
    }

    pub fn training_runs(&self) -> Vec<Run<'_>> {
        let runs = self.picture.iter().flat_map(Picture::runs);
        runs.filter(Run::trains).collect()
    }

    pub fn selected_graph(&self) -> Option<RunGraph<'_>> {
        Some(self.picture.as_ref()?.run_graph(self.graph_run.as_ref()?))
    }

    pub fn selected_member(&self) -> Option<RunMember<'_>> {
        self.members()
            .into_iter()
            .find(|member| Some(&member.status.id) == self.member.as_ref())
    }

    /// The run that a key is about.
    pub fn selected_run(&self) -> Option<RunName> {
        match self.tab {
            Tab::Steps => self
                .selected_member()
                .map(|member| member.status.run.clone()),
            Tab::Training => self.training_run.clone(),
            Tab::Graph => self.graph_run.clone(),
            _ => self.run.clone(),
        }
    }

    /// The run that `t` would trigger: the selected one if it is waiting, or the only one that is.
    pub fn run_to_trigger(&self) -> Option<RunName> {
        let steps = self.picture.iter().flat_map(Picture::steps);
        let waiting: Vec<_> = steps
            .filter(|step| !step.triggered && !step.is_ahead_of_time())
            .map(|step| &step.run)
            .collect();
        let only = waiting
            .first()
            .filter(|&first| waiting.iter().all(|run| run == first));
        self.selected_run()
            .filter(|run| waiting.contains(&run))
            .or(only.map(|&run| run.clone()))
    }
}
