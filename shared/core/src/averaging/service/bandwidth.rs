//! Has this node's bandwidth measured, at a time when that disturbs none of its members.
//!
//! The result decides the size of their slices. The driver measures when it gets
//! [`crate::averaging::Output::MeasureLink`], and answers with [`Averaging::link_measured`].

use std::collections::BTreeSet;

use super::Averaging;
use super::members::Attached;
use crate::averaging::step::Step;
use crate::cluster::Moment;

impl Averaging {
    /// Takes the result of a measurement in bytes a second, or `None` if it failed.
    pub fn link_measured(&mut self, now: Moment, rate: Option<u64>) {
        self.set_time(now);
        match rate {
            Some(rate) => self.cx.link_estimator.record_rate(now, rate),
            None => self.cx.link_estimator.record_failure(now),
        }
        self.resend_group_requests();
        self.settle();
    }

    /// Starts a measurement if a member needs one, and no step is urgent.
    pub(super) fn measure_link_if_due(&mut self) {
        let is_urgent = |attached: &Attached| attached.step.as_ref().is_some_and(Step::is_urgent);
        if self.members.values().any(is_urgent) {
            return;
        }
        // A training member may first have a state to load, which would distort the measurement.
        let is_ready = |Attached { member, step }: &&Attached| {
            let has_stepped = step.is_some() || member.grouped.is_some();
            let has_its_state = has_stepped && !member.follows();
            !member.trains() || has_its_state
        };
        let ready = self.members.values().filter(is_ready);
        let specs = ready.map(|attached| &attached.member.spec);
        let unmeasured = specs.filter(|spec| spec.needs_measurement());
        for run in unmeasured.map(|spec| &spec.run).collect::<BTreeSet<_>>() {
            self.cx.measure_if_due(run);
        }
    }
}
