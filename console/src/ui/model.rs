//! All that the screen shows.

use std::cell::Cell;
use std::collections::BTreeSet;

use jiff::tz::TimeZone;
use zwerm_core::cluster::{Duration, MemberId, ModelName, NodeName, RunName, ServerId};
use zwerm_core::diagnosis::{ClusterState, Finding, Run, RunGraph, RunMember, Severity};
use zwerm_core::sharing::{Graph, Vertex};
use zwerm_proto::{Failure, FailureKind};

use super::arrangement::Arrangement;
use super::desk::Desk;
use super::lens::Lens;
use super::playback::Playback;
use super::prompt::{Output, Prompt};
use super::shelf::Shelf;
use super::tail::Tail;
use super::talk::Talk;
use super::theme::{Theme, Tone};
use super::timeline::Timeline;
use crate::graph_facts::Facts;
use crate::orders::{Operation, Order, Reach};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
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
    Heat,
}

impl Tab {
    pub const ALL: [Self; 10] = [
        Self::Overview,
        Self::Steps,
        Self::Nodes,
        Self::Log,
        Self::Training,
        Self::Graph,
        Self::Serving,
        Self::Jobs,
        Self::Stores,
        Self::Heat,
    ];
}

pub enum Overlay {
    Help,
    /// As it was when it was opened.
    Finding(Box<Finding>),
    Output(Output),
    /// Its orders were fixed when it opened, so a yes hits what it names and nothing newer.
    Confirm {
        question: Vec<String>,
        operation: Box<Operation>,
        orders: Vec<Order>,
    },
}

pub struct Notice {
    pub text: String,
    pub tone: Tone,
    pub at: Duration,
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
    pub now: Duration,
    pub clock: String,
    pub cluster_state: Option<ClusterState>,
    pub cluster_state_at: Duration,
    pub findings: Vec<Finding>,
    /// Why there is no agent at the moment.
    pub lost: Option<String>,
    pub timeline: Timeline,
    pub tab: Tab,
    /// The views that Enter has led from.
    trail: Vec<Tab>,
    arrangements: [Arrangement; Tab::ALL.len()],
    pub is_filtering: bool,
    /// The Overview has either this or a run selected.
    pub finding: Option<String>,
    /// The Overview's selection has been moved.
    pub has_chosen: bool,
    pub run: Option<RunName>,
    pub training_run: Option<RunName>,
    pub graph_run: Option<RunName>,
    pub vertex: Option<Vertex>,
    pub drawn: Option<Drawn>,
    /// The matrix where the graph would be drawn, and the other way round.
    pub is_graph_flipped: bool,
    /// Why nothing trains, if the console was started in order to show that.
    pub no_training: Option<String>,
    /// In the demo: how long a node that is killed stays dead.
    pub absence: Option<Duration>,
    pub served: Option<ModelName>,
    pub server: Option<ServerId>,
    pub talk: Talk,
    pub desk: Desk,
    pub shelf: Shelf,
    pub member: Option<MemberId>,
    pub node: Option<NodeName>,
    /// How many entries lie below the bottom of the log.
    pub log_back: usize,
    pub tail: Tail,
    pub lens: Lens,
    pub prompt: Prompt,
    pub playback: Option<Playback>,
    pub overlay: Option<Overlay>,
    /// The overlay's first line, once it has been scrolled.
    pub scroll: Option<usize>,
    /// As of the last frame: its first line, and the furthest that can be.
    pub scrolled: Cell<(usize, usize)>,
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
            now: Duration::ZERO,
            clock: String::new(),
            cluster_state: None,
            cluster_state_at: Duration::ZERO,
            findings: Vec::new(),
            lost: None,
            timeline: Timeline::default(),
            tab: Tab::Overview,
            trail: Vec::new(),
            arrangements: Default::default(),
            is_filtering: false,
            finding: None,
            has_chosen: false,
            run: None,
            training_run: None,
            graph_run: None,
            vertex: None,
            drawn: None,
            is_graph_flipped: false,
            no_training: None,
            absence: None,
            served: None,
            server: None,
            talk: Talk::default(),
            desk: Desk::default(),
            shelf: Shelf::default(),
            member: None,
            node: None,
            log_back: 0,
            tail: Tail::default(),
            lens: Lens::default(),
            prompt: Prompt::default(),
            playback: None,
            overlay: None,
            scroll: None,
            scrolled: Cell::default(),
            notice: None,
            nonce,
        }
    }

    /// The cluster state, if there is an agent to send orders to.
    pub fn live_cluster_state(&self) -> Result<&ClusterState, Failure> {
        if self.playback.is_some() {
            return Err(FailureKind::Failed.because("this is a recording, and has no agent to ask"));
        }
        let cluster_state = self.cluster_state.as_ref().filter(|_| self.lost.is_none());
        cluster_state
            .ok_or_else(|| FailureKind::Failed.because("there is no agent to send that to"))
    }

    pub fn switch(&mut self, tab: Tab) {
        self.tab = tab;
        self.trail.clear();
    }

    pub fn descend(&mut self, tab: Tab) {
        self.trail.retain(|earlier| *earlier != self.tab);
        self.trail.push(std::mem::replace(&mut self.tab, tab));
    }

    pub fn ascend(&mut self) {
        self.tail.node.take_if(|_| self.tab == Tab::Log);
        self.tab = self.trail.pop().unwrap_or(Tab::Overview);
    }

    pub fn open(&mut self, overlay: Overlay) {
        (self.overlay, self.scroll) = (Some(overlay), None);
    }

    pub fn is_typing(&self) -> bool {
        let is_in_view = self.talk.is_typing || self.desk.form.is_open;
        is_in_view || self.is_filtering || self.prompt.input.is_some()
    }

    /// Of the present view.
    pub fn arrangement(&self) -> &Arrangement {
        self.arrangement_of(self.tab)
    }

    pub fn arrangement_of(&self, tab: Tab) -> &Arrangement {
        &self.arrangements[tab as usize]
    }

    pub fn arrangement_mut(&mut self) -> &mut Arrangement {
        &mut self.arrangements[self.tab as usize]
    }

    /// The nodes that a finding above a note names.
    pub fn blamed(&self) -> BTreeSet<&NodeName> {
        let serious = self
            .findings
            .iter()
            .filter(|f| f.severity != Severity::Note);
        serious.flat_map(|finding| &finding.nodes).collect()
    }

    pub fn selected_finding(&self) -> Option<&Finding> {
        (self.findings.iter()).find(|finding| Some(&finding.id) == self.finding.as_ref())
    }

    pub fn next_nonce(&mut self) -> u32 {
        self.nonce = self.nonce.wrapping_add(1);
        self.nonce
    }

    pub fn members(&self) -> Vec<RunMember<'_>> {
        self.cluster_state
            .iter()
            .flat_map(ClusterState::runs)
            .flat_map(|run| run.members)
            .collect()
    }

    pub fn training_runs(&self) -> Vec<Run<'_>> {
        let runs = self.cluster_state.iter().flat_map(ClusterState::runs);
        runs.filter(Run::trains).collect()
    }

    pub fn selected_graph(&self) -> Option<RunGraph<'_>> {
        Some(
            self.cluster_state
                .as_ref()?
                .run_graph(self.graph_run.as_ref()?),
        )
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
            _ => (self.run.clone()).or_else(|| self.selected_finding()?.run.clone()),
        }
    }

    /// The run that `t` would trigger: the selected one if it is waiting, or the only one that is.
    pub fn run_to_trigger(&self) -> Option<RunName> {
        let steps = self.cluster_state.iter().flat_map(ClusterState::steps);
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
