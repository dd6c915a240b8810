//! Exact arithmetic on Kubernetes quantities, such as `250m` or `1.5Gi`.

use std::{
    iter::Sum,
    ops::{Add, AddAssign, Mul, Sub},
};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube_quantity::ParsedQuantity;

const MILLIS_PER_UNIT: i128 = 1000;

/// The value of a quantity, in thousandths of its base unit. That is the precision of a resource list in Kubernetes.
///
/// `ParsedQuantity` has operators too, but they convert between suffixes with `f32` factors, so `1Gi` would differ from
/// `1073741824`.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Amount {
    millis: i128,
}

#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{0:?} is not a quantity such as 250m, 2 or 1.5Gi")]
pub struct QuantityError(String);

pub fn parse_quantity(quantity: &Quantity) -> Result<Amount, QuantityError> {
    let text = quantity.0.as_str();
    let units = parse_units(text).ok_or_else(|| QuantityError(text.into()))?;
    // The casts saturate, which caps a quantity at `i64::MAX` units, as Kubernetes does.
    let (whole_units, millis) = (units.trunc() as i64, (units.fract() * 1000.0).round() as i64);
    Ok(Amount { millis: i128::from(whole_units) * MILLIS_PER_UNIT + i128::from(millis) })
}

fn parse_units(text: &str) -> Option<f64> {
    // `kube_quantity` reads a suffix without a number as zero.
    if !text.contains(|character: char| character.is_ascii_digit()) {
        return None;
    }
    // It also mistakes the suffixes `E` and `Ei` for an incomplete exponent, so those are parsed as `P` and `Pi`.
    let (text, factor) = match text.split_once('E') {
        Some((number, "")) => (format!("{number}P"), 1000.0),
        Some((number, "i")) => (format!("{number}Pi"), 1024.0),
        _ => (text.to_owned(), 1.0),
    };
    Some(ParsedQuantity::try_from(text).ok()?.to_bytes_f64()? * factor)
}

impl Amount {
    pub const ZERO: Self = Self { millis: 0 };

    /// Creates an amount of whole base units: bytes, CPUs or objects.
    pub const fn from_units(units: u64) -> Self {
        Self { millis: units as i128 * MILLIS_PER_UNIT }
    }

    /// Rounds up to whole base units, and clamps the result to the range of `u64`.
    pub fn ceil_units(self) -> u64 {
        let millis = self.millis.max(0).unsigned_abs();
        millis.div_ceil(MILLIS_PER_UNIT.unsigned_abs()).try_into().unwrap_or(u64::MAX)
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { millis: self.millis + other.millis }
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.millis += other.millis;
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { millis: self.millis - other.millis }
    }
}

impl Mul<u32> for Amount {
    type Output = Self;

    fn mul(self, count: u32) -> Self {
        Self { millis: self.millis * i128::from(count) }
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_text(text: &str) -> Amount {
        parse_quantity(&Quantity(text.into())).unwrap()
    }

    #[test]
    fn quantities_are_parsed_in_every_notation() {
        for (text, expected_millis) in [
            ("2", 2_000),
            ("250m", 250),
            ("+.5", 500),
            ("5.", 5_000),
            ("2000u", 2),
            ("1.5Gi", 1_610_612_736_000),
            ("1G", 1_000_000_000_000),
            ("1e3", 1_000_000),
            ("1e-3", 1),
            ("2E", 2_000_000_000_000_000_000_000),
            ("2Ei", 2_000 << 60),
            ("2E2", 200_000),
            ("100E", i128::from(i64::MAX) * 1000),
        ] {
            assert_eq!(parse_text(text).millis, expected_millis, "{text}");
        }
    }

    #[test]
    fn other_text_is_an_error() {
        for text in ["", "Gi", "E", "ten", "1GB", "1 Gi", "NaN"] {
            assert_eq!(parse_quantity(&Quantity(text.into())), Err(QuantityError(text.into())));
        }
    }

    #[test]
    fn arithmetic_is_exact_across_notations() {
        assert_eq!(parse_text("100m") * 3, parse_text("0.3"));
        assert_eq!(parse_text("0.1") + parse_text("0.2"), parse_text("300m"));
        assert_eq!(parse_text("1Gi"), parse_text("1073741824"));
        assert_eq!(parse_text("1Ti") - parse_text("1T"), Amount::from_units(99_511_627_776));
        assert_eq!(parse_text("1001m").ceil_units(), 2);
    }
}
