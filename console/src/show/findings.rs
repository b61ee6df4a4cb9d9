//! The details of a finding as lines of text.

use zwerm_core::diagnosis::Finding;

#[derive(Clone, Copy, PartialEq)]
pub enum FindingPart {
    /// Another finding that this one causes.
    Effect,
    Evidence,
    /// What to do, in words.
    Remedy,
    /// A command that carries out a remedy.
    Action,
}

/// All that is shown after the finding's own text, in order.
pub fn finding_parts(finding: &Finding) -> Vec<(FindingPart, String)> {
    let mut parts = Vec::new();
    for effect in &finding.effects {
        if !finding.text.ends_with(&effect.text) {
            parts.push((FindingPart::Effect, format!("so {}", effect.text)));
        }
    }
    for fact in &finding.evidence {
        parts.push((FindingPart::Evidence, fact.clone()));
    }
    for related in [finding].into_iter().chain(&finding.effects) {
        parts.push((FindingPart::Remedy, related.remedy.clone()));
    }
    for action in &finding.actions {
        let line = format!("zwerm {}   # {}", action.line(), action.label());
        parts.push((FindingPart::Action, line));
    }
    parts.dedup();
    parts
}
