//! TODO

pub fn is_quorum(votes: usize, voters: usize, has_first: bool) -> bool {
    2 * votes > voters || (2 * votes == voters && has_first)
}
