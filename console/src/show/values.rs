//! Numbers, rates and times as text.

use jiff::Timestamp;
use jiff::tz::TimeZone;

pub use zwerm_core::cluster::show_size as size;

/// The value as text, or `-` if it is unknown.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

pub fn rate(bytes_a_second: u64) -> String {
    format!("{}/s", size(bytes_a_second))
}

/// An averaging weight, in about six characters.
pub fn weight(weight: f64) -> String {
    let plain = weight.to_string();
    match plain.len() {
        0..=6 => plain,
        _ if (0.001..1_000.0).contains(&weight) => format!("{weight:.3}").chars().take(6).collect(),
        _ => format!("{weight:.1e}"),
    }
}

/// A number to three significant digits: `0.0412`, `2.41`, `318`, `12.7k`.
pub fn figure(value: f64) -> String {
    // Rounded first, since that may carry it into the next power of ten.
    let value: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    match value.abs() {
        0.0 => "0".to_owned(),
        ..0.001 | 1e9.. => format!("{value:.1e}"),
        magnitude @ ..1e3 => {
            let decimals = (2.0 - magnitude.log10().floor()) as usize;
            format!("{value:.decimals$}")
        }
        ..1e6 => figure(value / 1e3) + "k",
        1e6.. => figure(value / 1e6) + "M",
        _ => value.to_string(),
    }
}

/// A Unix time as text in that zone. `format` is as for `strftime`.
pub fn time(unix_ms: i64, zone: &TimeZone, format: &str) -> String {
    let time = Timestamp::from_millisecond(unix_ms).unwrap_or_default();
    time.to_zoned_datetime(zone.clone())
        .strftime(format)
        .to_string()
}

/// Such as `2025-03-01 14:02:11`.
pub fn date_and_time(unix_ms: i64, zone: &TimeZone) -> String {
    time(unix_ms, zone, "%F %T")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_figure_has_three_digits_even_where_rounding_carries() {
        let shown = [0.041_23, 0.999_99, 99.96, 999.7, 12_740.0, f64::NAN].map(super::figure);
        assert_eq!(shown, ["0.0412", "1.00", "100", "1.00k", "12.7k", "NaN"]);
    }
}
