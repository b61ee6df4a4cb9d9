//! A finding in words, in the order in which it is read.

use zwerm_core::diagnosis::{Finding, Remedy};

#[derive(Clone, Copy, PartialEq)]
pub enum Clause {
    Effect,
    Evidence,
    Remedy,
    Action,
}

/// All that comes after its own text.
pub fn clauses(finding: &Finding) -> Vec<(Clause, String)> {
    let effects = finding.effects.iter();
    let unsaid = effects.clone().filter(|e| !finding.text.ends_with(&e.text));
    let evidence = finding.evidence.iter().cloned();
    let remedies = [finding].into_iter().chain(effects);
    let action = |action: &Remedy| format!("zwerm {}   # {}", action.line(), action.label());
    let mut clauses: Vec<_> = (unsaid
        .map(|effect| (Clause::Effect, format!("so {}", effect.text))))
    .chain(evidence.map(|fact| (Clause::Evidence, fact)))
    .chain(remedies.map(|own| (Clause::Remedy, own.remedy.clone())))
    .chain(
        finding
            .actions
            .iter()
            .map(|own| (Clause::Action, action(own))),
    )
    .collect();
    clauses.dedup();
    clauses
}
