//! Standard Webhooks signatures.

use std::time::Duration;

use anyhow::{Context, ensure};
use axum::http::HeaderMap;
use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use sha2::Sha256;

pub const SIGNATURE_HEADERS: [&str; 3] = ["webhook-id", "webhook-timestamp", "webhook-signature"];
/// How far a delivery's timestamp may be from our clock, either way.
const TIMESTAMP_TOLERANCE: Duration = Duration::from_secs(300);
/// The minimum in the Standard Webhooks specification. A shorter key was probably truncated when it was pasted.
const MIN_KEY_BYTES: usize = 24;

/// Several keys are accepted at once, so that a rotation drops no delivery.
pub struct SigningKeys(Vec<Hmac<Sha256>>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SignatureError {
    /// A header is missing, or no signature matches a key.
    Invalid,
    /// The signature matches, but its timestamp is outside the tolerance.
    Expired,
}

impl SigningKeys {
    /// Parses `whsec_...` keys, separated by white space.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let parse_key = |(index, word): (usize, &str)| {
            let bytes =
                word.strip_prefix("whsec_").and_then(decode_base64).filter(|bytes| bytes.len() >= MIN_KEY_BYTES);
            let bytes = bytes
                .with_context(|| format!("key {} is not whsec_ followed by at least 24 bytes in base64", index + 1))?;
            Ok(Hmac::new_from_slice(&bytes).expect("HMAC takes a key of any length"))
        };
        let words = text.trim_start_matches('\u{feff}').split_whitespace();
        let keys = words.enumerate().map(parse_key).collect::<anyhow::Result<Vec<_>>>()?;
        ensure!(!keys.is_empty(), "the file contains no key");
        Ok(Self(keys))
    }

    /// Returns the delivery's id if one of its signatures matches one of the keys.
    pub fn verify<'a>(&self, headers: &'a HeaderMap, body: &[u8], now: Timestamp) -> Result<&'a str, SignatureError> {
        let [Some(id), Some(timestamp), Some(signatures)] =
            SIGNATURE_HEADERS.map(|name| headers.get(name)?.to_str().ok())
        else {
            return Err(SignatureError::Invalid);
        };
        let signatures: Vec<_> =
            signatures.split(' ').filter_map(|entry| decode_base64(entry.strip_prefix("v1,")?)).collect();
        let is_signed = self.0.iter().any(|key| {
            let expected = key.clone().chain_update(format!("{id}.{timestamp}.")).chain_update(body);
            signatures.iter().any(|signature| expected.clone().verify_slice(signature).is_ok())
        });
        match timestamp.parse::<i64>() {
            Ok(sent_at) if is_signed && sent_at.abs_diff(now.as_second()) <= TIMESTAMP_TOLERANCE.as_secs() => Ok(id),
            Ok(_) if is_signed => Err(SignatureError::Expired),
            _ => Err(SignatureError::Invalid),
        }
    }
}

fn decode_base64(text: &str) -> Option<Vec<u8>> {
    STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes 0 to 31.
    const KEY: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
    const OTHER_KEY: &str = "whsec_AQECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
    const SIGNATURE: &str = "v1,DH20icBHoeW4zQU3dJyX60e/Jag+NIKxCuiQHAyKCME=";
    const BODY: &str = r#"{"type":"event"}"#;
    const SENT_AT: i64 = 1_700_000_000;

    fn verify(keys: &str, signatures: &str, body: &str, delay_seconds: i64) -> Result<String, SignatureError> {
        let values = ["whe_1", &SENT_AT.to_string(), signatures].map(|value| value.parse().unwrap());
        let headers = SIGNATURE_HEADERS.map(|name| name.parse().unwrap()).into_iter().zip(values).collect();
        let now = Timestamp::from_second(SENT_AT + delay_seconds).unwrap();
        SigningKeys::parse(keys).unwrap().verify(&headers, body.as_bytes(), now).map(String::from)
    }

    #[test]
    fn any_listed_signature_by_any_key_is_accepted() {
        let saved_on_windows = format!("\u{feff}{OTHER_KEY}\r\n{KEY}\r\n");
        assert_eq!(verify(KEY, SIGNATURE, BODY, 0).unwrap(), "whe_1");
        assert_eq!(verify(&saved_on_windows, &format!("v1,AAAA v2,x {SIGNATURE}"), BODY, 0).unwrap(), "whe_1");
    }

    #[test]
    fn another_key_body_or_scheme_is_invalid() {
        assert_eq!(verify(OTHER_KEY, SIGNATURE, BODY, 0), Err(SignatureError::Invalid));
        assert_eq!(verify(KEY, SIGNATURE, &format!("{BODY} "), 0), Err(SignatureError::Invalid));
        for signature in ["", "v1,", "v1,DH20", &SIGNATURE.replace("v1", "v2")] {
            assert_eq!(verify(KEY, signature, BODY, 0), Err(SignatureError::Invalid), "{signature}");
        }
    }

    #[test]
    fn the_timestamp_may_be_five_minutes_early_or_late() {
        let errors = [-301, -300, 300, 301].map(|delay| verify(KEY, SIGNATURE, BODY, delay).err());
        assert_eq!(errors, [Some(SignatureError::Expired), None, None, Some(SignatureError::Expired)]);
    }

    #[test]
    fn a_malformed_key_is_rejected_and_not_quoted() {
        for text in ["", "whsec_", &KEY[..26], &KEY[6..], &format!("\"{KEY}\"")] {
            assert!(!SigningKeys::parse(text).err().unwrap().to_string().contains("AAEC"), "{text}");
        }
    }
}
