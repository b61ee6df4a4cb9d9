//! Reads `--env` and `--env-file`. No error quotes a value, or a text that may be one.

use std::path::PathBuf;

use zwerm_local::files;
use zwerm_proto::Failure;
use zwerm_proto::task::Environment;

const NAME_RULE: &str = "write NAME=VALUE, with a name of ASCII letters, digits and '_'";

/// The variables of the files, in order, and then those of the flags. A later one wins.
pub fn collect(paths: &[PathBuf], flags: &[String]) -> Result<Environment, Failure> {
    let mut environment = Environment::default();
    for path in paths {
        let wrong =
            |cause: &dyn std::fmt::Display| Failure::usage(format!("{}: {cause}", path.display()));
        let text = files::read_text(path).map_err(|error| wrong(&error))?;
        environment
            .0
            .extend(parse_file(&text).map_err(|cause| wrong(&cause))?);
    }
    for (flag, number) in flags.iter().zip(1..) {
        let wrong = |cause: &str| Failure::usage(format!("--env number {number}: {cause}"));
        let (name, value) = match flag.split_once('=') {
            Some((name, value)) => (name, value.to_owned()),
            None if is_name(flag) => {
                let unset = |_| wrong("it has no '=', and no variable of that name is set here");
                (flag.as_str(), std::env::var(flag).map_err(unset)?)
            }
            None => return Err(wrong(NAME_RULE)),
        };
        if !is_name(name) {
            return Err(wrong(NAME_RULE));
        }
        environment.0.insert(name.to_owned(), value);
    }
    Ok(environment)
}

fn is_name(text: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_alphabetic() || c == '_';
    text.starts_with(is_letter) && text.chars().all(|c| is_letter(c) || c.is_ascii_digit())
}

/// Reads a `.env` file. Values are literal, since a secret may hold `$` or `\`.
fn parse_file(text: &str) -> Result<Vec<(String, String)>, String> {
    let mut variables = Vec::new();
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let exported = line
            .strip_prefix("export")
            .filter(|rest| rest.starts_with(char::is_whitespace));
        let assignment = exported.unwrap_or(line).split_once('=');
        let (name, value) = assignment
            .filter(|(name, _)| is_name(name.trim()))
            .ok_or_else(|| format!("line {number}: {NAME_RULE}"))?;
        let value = parse_value(value).map_err(|cause| format!("line {number}: {cause}"))?;
        variables.push((name.trim().to_owned(), value.to_owned()));
    }
    Ok(variables)
}

/// A value without its quotes, and without a comment after it.
fn parse_value(text: &str) -> Result<&str, &'static str> {
    let trimmed = text.trim_start();
    match trimmed.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (value, rest) = trimmed[1..]
                .split_once(quote)
                .ok_or("its quote is not closed on that line")?;
            match rest.trim_start().chars().next() {
                None | Some('#') => Ok(value),
                Some(_) => {
                    Err("text follows the closing quote: put the value in the other kind of quotes")
                }
            }
        }
        Some('“' | '‘') => Err("its value has typographic quotes: write plain ones"),
        _ => {
            let is_comment = |(at, _): &(usize, &str)| text[..*at].ends_with(char::is_whitespace);
            let comment = text.match_indices('#').find(is_comment);
            Ok(text[..comment.map_or(text.len(), |(at, _)| at)].trim())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_they_are_written() {
        let text = "# tokens\n\nexport A = a b # note\nB=\"x # y\" # note\nC='$HOME\\n'\nD=a#b=c\nE= # none";
        let read = parse_file(text).unwrap();
        let values: Vec<_> = read.iter().map(|(_, value)| value.as_str()).collect();
        assert_eq!(values, ["a b", "x # y", "$HOME\\n", "a#b=c", ""]);
        assert_eq!(read[0].0, "A");
    }

    #[test]
    fn an_error_gives_the_line_and_never_its_text() {
        for line in [
            "secret",
            "A B=secret",
            "A=\"secret",
            "A='a'secret",
            "A=“secret”",
        ] {
            let error = parse_file(&format!("OK=1\n{line}")).unwrap_err();
            assert!(
                error.starts_with("line 2: ") && !error.contains("secret"),
                "{error}"
            );
        }
    }
}
