//! Durations in the notation of Go and Kubernetes, such as `90s` or `1h30m`, with `d` for 24 hours in addition.

use std::{borrow::Cow, fmt, time::Duration};

use jiff::SignedDuration;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::validation::ValidationError;

/// The durations that the CRD accepts. Their limit of 1,095 years is below [`MAX_DURATION`].
const PATTERN: &str = "^([0-9]{1,5}([.][0-9]{1,3})?d|[0-9]{1,6}([.][0-9]{1,3})?(ms|s|m|h)){1,4}$";
/// About 1,100 years. Timestamps end in the year 9999, so a sum with the current time cannot overflow.
const MAX_DURATION: Duration = Duration::from_hours(402_000 * 24);

/// The text is not a duration, or the duration is negative or too long.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration such as 30s, 500ms, 10m, 1h30m or 7d")]
pub struct DurationError(String);

/// Parses a non-negative duration such as `0`, `500ms`, `1.5h`, `1h30m` or `7d`.
///
/// The maximum is about 1,100 years, so adding the result to the current time cannot overflow.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    text.parse::<SignedDuration>()
        .ok()
        .or_else(|| sum_terms(text))
        .and_then(|signed| Duration::try_from(signed).ok())
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or_else(|| DurationError(text.to_owned()))
}

/// Parses each number with its unit separately. Go and the CRD accept units in any order and a fraction in any term,
/// as in `30s1m` or `1.5h30m`, and jiff does not. It also has no days of a fixed length.
fn sum_terms(text: &str) -> Option<SignedDuration> {
    let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
    let (mut total, mut remaining) = (SignedDuration::ZERO, text);
    loop {
        let unit_start = remaining.find(|character| !is_numeric(character)).filter(|&index| index > 0)?;
        let term_end = remaining[unit_start..].find(is_numeric).map_or(remaining.len(), |index| unit_start + index);
        total = total.checked_add(parse_term(&remaining[..term_end])?)?;
        remaining = &remaining[term_end..];
        if remaining.is_empty() {
            return Some(total);
        }
    }
}

fn parse_term(term: &str) -> Option<SignedDuration> {
    match term.strip_suffix('d') {
        Some(days) => format!("{days}h").parse::<SignedDuration>().ok()?.checked_mul(24),
        None => term.parse().ok(),
    }
}

/// A [`Duration`] that is serialized as a string which [`parse_duration`] accepts.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct GoDuration(Duration);

impl GoDuration {
    /// Creates a duration of whole seconds.
    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// Returns the wrapped duration.
    pub const fn get(self) -> Duration {
        self.0
    }
}

impl fmt::Display for GoDuration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The `Debug` form of a `Duration`, such as `90s` or `1.5ms`, is also Go's notation.
        write!(formatter, "{:?}", self.0)
    }
}

impl From<Duration> for GoDuration {
    fn from(duration: Duration) -> Self {
        Self(duration)
    }
}

impl TryFrom<String> for GoDuration {
    type Error = DurationError;

    fn try_from(text: String) -> Result<Self, DurationError> {
        parse_duration(&text).map(Self)
    }
}

impl From<GoDuration> for String {
    fn from(duration: GoDuration) -> Self {
        duration.to_string()
    }
}

impl JsonSchema for GoDuration {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "GoDuration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        // A rule and not a `pattern`, for which the API server would print the regular expression. The chart evaluates
        // rules of this form too.
        json_schema!({
            "type": "string",
            "maxLength": 32,
            "x-kubernetes-validations": [{
                "rule": format!("self.matches('{PATTERN}')"),
                "message": "must be a duration such as 500ms, 90s, 10m, 1h30m or 7d, in which each number has a unit \
                            and is below 1000000, or below 100000 for days",
            }],
        })
    }
}

/// The lower limit of a duration field, which both the CRD's schema and the operator enforce.
#[derive(Clone, Copy, Debug)]
pub struct MinDuration {
    /// The field's name.
    pub field: &'static str,
    /// The limit, which must be below one minute.
    pub seconds: u64,
}

impl MinDuration {
    /// Fails if the field is set to less than the limit.
    pub fn validate(self, duration: Option<GoDuration>) -> Result<(), ValidationError> {
        if duration.is_some_and(|duration| duration.get().as_secs() < self.seconds) {
            return Err(ValidationError::new(self.field, self.format_message()));
        }
        Ok(())
    }

    /// Returns the `schemars` transform that adds the limit to the field's schema.
    pub fn to_transform(self) -> impl FnMut(&mut Schema) {
        let condition = format!("{CEL_HAS_DAYS} || {CEL_DURATION} >= duration('{}s')", self.seconds);
        move |schema| add_duration_rule(schema, &condition, &self.format_message())
    }

    fn format_message(self) -> String {
        format!("{} must be at least {}s", self.field, self.seconds)
    }
}

/// A CEL condition: a term in days is not zero, so the duration is at least 0.001d, which is 86.4 s.
pub(crate) const CEL_HAS_DAYS: &str = "self.matches('[1-9][0-9.]*d')";
/// The field's value in CEL, whose `duration()` has no unit `d`. It is exact unless [`CEL_HAS_DAYS`] holds.
pub(crate) const CEL_DURATION: &str = "duration(self.replace('d', 'h'))";

/// Adds a CEL rule to the schema of a [`GoDuration`]. It skips text that is not a duration, which another rule reports.
pub(crate) fn add_duration_rule(schema: &mut Schema, condition: &str, message: &str) {
    let rules = schema.get_mut("x-kubernetes-validations").and_then(serde_json::Value::as_array_mut);
    let rule = serde_json::json!({"rule": format!("!self.matches('{PATTERN}') || {condition}"), "message": message});
    rules.expect("the schema of a GoDuration is inlined and has a rule").push(rule);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_go_notation() {
        for (text, expected_millis) in [
            ("0", 0),
            ("0s", 0),
            ("500ms", 500),
            ("0.25s", 250),
            ("1h30m", 5_400_000),
            ("1.5h", 5_400_000),
            ("10m0s", 600_000),
            ("30s1m", 90_000),
            ("1s1s", 2_000),
            ("1.5h30m", 7_200_000),
            ("7d", 604_800_000),
            ("0.5d", 43_200_000),
            ("1d12h", 129_600_000),
            ("12h1d", 129_600_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(expected_millis)), "{text}");
        }
    }

    #[test]
    fn rejects_other_text() {
        for text in [
            "",
            "60",
            "-1s",
            "soon",
            "d",
            "-1d",
            "7days",
            "1w",
            "402001d",
            "9999999999999999d",
            "9999999999h",
            "1m30",
            "1m-30s",
            "s",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_serialized_duration_parses_to_the_same_value() {
        for text in [
            "0s",
            "0.001ms",
            "1.5ms",
            "90s",
            "1.25s",
            "999999h",
            "999999h999999h999999h",
            "99999d99999d99999d99999.999d",
        ] {
            let duration = GoDuration::try_from(text.to_owned()).unwrap();
            assert_eq!(GoDuration::try_from(duration.to_string()), Ok(duration), "{text}");
        }
    }
}
