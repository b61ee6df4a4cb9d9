//! The majority rule that voting and the commit protocol share.

/// Whether `votes` are more than half of `voters`, or exactly half including the first voter.
pub fn is_quorum(votes: usize, voters: usize, has_first: bool) -> bool {
    2 * votes > voters || (2 * votes == voters && has_first)
}
