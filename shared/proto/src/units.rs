//! Parses and shows sizes, times and addresses as people write them, for flags and settings alike.
//!
//! A *span* in this file is a duration, and not a range of blocks.

use std::net::Ipv6Addr;

use bytesize::ByteSize;
use zwerm_core::cluster::Duration;
pub use zwerm_core::cluster::show_size;

use crate::DEFAULT_PORT;

/// Parses a duration: `30s`, `1.5h`, `2h30m`, `7d`, or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let worded = || {
        let days_are_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
        let span = text.parse::<jiff::Span>().ok()?;
        Some(span.to_duration(days_are_24_hours).ok()?.as_secs_f64())
    };
    match text.parse::<f64>().ok().or_else(worded) {
        Some(seconds) if seconds.is_finite() && seconds >= 0.0 => Ok(seconds.into()),
        _ => Err(format!(
            "\"{text}\" is not a time: write it like 500ms, 30s, 5m, 2h or 7d"
        )),
    }
}

/// Parses a size: `256MiB`, `1.5GB`, or a bare number of bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    (text.trim().parse::<ByteSize>().map(|size| size.as_u64()))
        .map_err(|_| format!("\"{text}\" is not a size: write it like 1KB, 256MiB or 1.5GB"))
}

/// Parses `200Mbit`, `1 Gbit/s`, `50Mbps` or `25MB/s` into bytes a second. A bare number is
/// refused, since it could mean bits or bytes.
pub fn parse_bandwidth(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let rate = text.strip_suffix("/s").unwrap_or(text);
    let in_bits = ["bits", "bit", "Bit", "bps", "b"]
        .iter()
        .find_map(|unit| rate.strip_suffix(unit));
    let bytes = match in_bits {
        Some(bits) => parse_size(&format!("{bits}B")).map(|bits| bits / 8).ok(),
        None => parse_size(rate).ok().filter(|_| rate.ends_with('B')),
    };
    bytes.filter(|&bytes| bytes > 0).ok_or_else(|| {
        format!("\"{text}\" is not a bandwidth: write it like 200Mbit, 1Gbit/s or 25MB/s")
    })
}

/// Shows bytes a second in the units of links: `940 Mbit/s`, `9.4 Gbit/s`.
pub fn show_bandwidth(bytes: u64) -> String {
    match bytes as f64 * 8e-6 {
        megabits @ 999.5.. => format!("{:.1} Gbit/s", megabits / 1e3),
        megabits @ 9.95.. => format!("{megabits:.0} Mbit/s"),
        megabits => format!("{megabits:.1} Mbit/s"),
    }
}

/// Checks `HOST:PORT`, and adds the default port to a bare host.
pub fn parse_address(text: &str) -> Result<String, String> {
    let text = text.trim();
    if text.parse::<Ipv6Addr>().is_ok() {
        return Ok(format!("[{text}]:{DEFAULT_PORT}"));
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port.parse::<u16>().ok()),
        _ => (text, Some(DEFAULT_PORT)),
    };
    let valid = match host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
    {
        Some(bracketed) => bracketed.parse::<Ipv6Addr>().is_ok(),
        None => {
            (1..=253).contains(&host.len())
                && host
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        }
    };
    match port {
        Some(port) if valid => Ok(format!("{host}:{port}")),
        _ => Err(format!(
            "\"{text}\" is not an address: write it like gpu1:7411 or [::1]:7411"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bandwidth_says_whether_it_is_in_bits() {
        for text in [
            "200Mbit",
            " 200 Mbit/s",
            "200mbps",
            "0.2Gb/s",
            "25MB/s",
            "25 MB",
        ] {
            assert_eq!(parse_bandwidth(text), Ok(25_000_000), "{text}");
        }
        for text in ["200", "200M", "0Mbit", "-1Gbit", "fast"] {
            assert!(parse_bandwidth(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_read_as_people_write_them() {
        let cases = [
            ("30s", 30.0),
            ("1.5h", 5400.0),
            ("2m 30s", 150.0),
            ("7d", 604_800.0),
        ];
        for (text, seconds) in cases
            .into_iter()
            .chain([("250ms", 0.25), (" 4 ", 4.0), ("0s", 0.0)])
        {
            assert_eq!(parse_duration(text), Ok(Duration::from(seconds)), "{text}");
        }
        for bad in ["", "-3s", "nan", "inf", "soon", "1 month"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_tell_decimal_from_binary() {
        assert_eq!(parse_size("256MiB"), Ok(256 << 20));
        assert_eq!(parse_size("1.5GB"), Ok(1_500_000_000));
        assert!(parse_size("lots").is_err());
    }

    #[test]
    fn a_bare_host_gets_the_default_port() {
        for (text, full) in [
            ("gpu1", "gpu1:7411"),
            ("::1", "[::1]:7411"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(parse_address(text).as_deref(), Ok(full));
        }
        for bad in ["", ":1", "a:b", "a:70000", "http://a:1", "a b:1"] {
            assert!(parse_address(bad).is_err(), "{bad}");
        }
    }
}
