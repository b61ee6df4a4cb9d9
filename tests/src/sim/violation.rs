//! How a simulator reports a broken invariant.

/// A description of the invariant that broke.
pub type Violation = String;

// Like `assert!`, but returns the message as a `Violation`.
macro_rules! require {
    ($holds:expr, $($otherwise:tt)*) => {
        if !$holds {
            return Err(format!($($otherwise)*));
        }
    };
}
pub(super) use require;
