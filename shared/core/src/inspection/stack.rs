//! Python stacks: reading them from a dump of `faulthandler`, and writing them as tracebacks.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Whose code a frame runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The user's own.
    Script,
    /// The package `zwerm`.
    Zwerm,
    /// An installed package, or the standard library.
    Library,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: u32,
}

impl Frame {
    pub fn origin(&self) -> Origin {
        const PUBLIC_MODULES: [&str; 4] =
            ["averager.py", "control.py", "optimizer.py", "sharing.py"];
        let in_package = self.file.rsplit_once("/zwerm/").map(|(_, rest)| rest);
        if in_package.is_some_and(|rest| rest.starts_with('_') || PUBLIC_MODULES.contains(&rest)) {
            return Origin::Zwerm;
        }
        let marks = ["/lib/python3", "/lib64/python3", "-packages/", "<frozen "];
        match marks.iter().any(|mark| self.file.contains(mark)) {
            true => Origin::Library,
            false => Origin::Script,
        }
    }

    /// Whether both are in one function. Only the files' names count, since each node has the code
    /// in a folder of its own.
    pub fn is_same_function(&self, other: &Self) -> bool {
        self.function == other.function && self.file_name() == other.file_name()
    }

    pub fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }

    /// Reads a line such as `  File "train.py", line 12 in main`.
    fn parse(text: &str) -> Option<Self> {
        let (file, rest) = text.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (line, function) = rest.split_once(" in ")?;
        Some(Self {
            function: function.to_owned(),
            file: file.to_owned(),
            line: line.parse().unwrap_or(0),
        })
    }
}

/// Such as `load_batch (train.py:12)`.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}:{})", self.function, self.file_name(), self.line)
    }
}

/// How many of their outermost functions two stacks have in common.
pub fn shared_depth(a: &[Frame], b: &[Frame]) -> usize {
    let pairs = a.iter().zip(b);
    pairs.take_while(|(a, b)| a.is_same_function(b)).count()
}

/// One thread of a Python process.
#[derive(Clone, Debug, PartialEq)]
pub struct Thread {
    /// As `threading.get_ident()` gives it.
    pub id: u64,
    /// The outermost first.
    pub frames: Vec<Frame>,
}

impl Thread {
    /// Reads a dump of `faulthandler`, and returns its threads, the oldest first.
    pub fn parse_dump(dump: &str) -> Vec<Self> {
        let mut threads: Vec<Self> = Vec::new();
        for line in dump.lines() {
            let heading = line.strip_prefix("Thread 0x");
            if let Some(rest) = heading.or_else(|| line.strip_prefix("Current thread 0x")) {
                let digits = rest.split(' ').next().unwrap_or_default();
                threads.push(Self {
                    id: u64::from_str_radix(digits, 16).unwrap_or(0),
                    frames: Vec::new(),
                });
            } else if let (Some(thread), Some(frame)) = (threads.last_mut(), Frame::parse(line)) {
                thread.frames.insert(0, frame);
            }
        }
        threads.reverse();
        threads
    }
}

/// As Python prints a traceback.
impl fmt::Display for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Thread {:#x} (most recent call last):", self.id)?;
        for Frame {
            function,
            file,
            line,
        } in &self.frames
        {
            writeln!(f, "  File \"{file}\", line {line}, in {function}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_is_read_from_the_outside_in() {
        let dump = "\
Current thread 0x00007f02 [zwerm] (most recent call first):
  File \"/env/lib/python3.14/site-packages/zwerm/_inspection.py\", line 9 in _serve

Thread 0x00007f01 (most recent call first):
  File \"/usr/lib/python3.14/queue.py\", line 171 in get
  File \"/home/zwerm/a \"b\", line 1/train.py\", line ??? in <module>
";
        let [main, ours] = &Thread::parse_dump(dump)[..] else {
            panic!("there are two threads");
        };
        let seen = |thread: &Thread| -> Vec<_> {
            let frames = thread.frames.iter();
            frames
                .map(|frame| format!("{frame} {:?}", frame.origin()))
                .collect()
        };
        assert_eq!(main.id, 0x7f01);
        assert_eq!(
            seen(main),
            ["<module> (train.py:0) Script", "get (queue.py:171) Library"]
        );
        assert_eq!(seen(ours), ["_serve (_inspection.py:9) Zwerm"]);
    }
}
