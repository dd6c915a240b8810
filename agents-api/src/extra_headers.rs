//! The headers that a user adds to every request, with the variables that Anthropic's SDKs and `ant` read.

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use secrecy::SecretString;

use crate::error::{Error, Result};

/// The environment variable that holds additional request headers, one `Name: value` on each line.
pub const CUSTOM_HEADERS_VARIABLE: &str = "ANTHROPIC_CUSTOM_HEADERS";
/// The environment variable that holds the value of the `anthropic-workspace-id` header.
pub const WORKSPACE_ID_VARIABLE: &str = "ANTHROPIC_WORKSPACE_ID";

/// These would replace the client's credential. The official workers drop them too.
const CREDENTIAL_HEADERS: [&str; 2] = ["authorization", "x-api-key"];
/// A shorter value is unlikely to be a secret, and redacting it would garble an error message.
const MIN_SECRET_BYTES: usize = 12;

/// The argument of [`Client::with_extra_headers`](crate::Client::with_extra_headers). `Debug` omits the values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExtraHeaders(pub(crate) HeaderMap);

impl ExtraHeaders {
    /// Reads [`CUSTOM_HEADERS_VARIABLE`] and [`WORKSPACE_ID_VARIABLE`].
    pub fn from_env() -> Result<Self> {
        let read_variable = |name| std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
        Self::parse(&read_variable(CUSTOM_HEADERS_VARIABLE), &read_variable(WORKSPACE_ID_VARIABLE))
    }

    /// Parses the values of [`CUSTOM_HEADERS_VARIABLE`] and [`WORKSPACE_ID_VARIABLE`]. Either may be empty.
    ///
    /// As in the SDKs, the last line with a given name applies, and a line without a colon is skipped. No error quotes
    /// the input, which may contain a credential.
    pub fn parse(custom_headers: &str, workspace_id: &str) -> Result<Self> {
        let mut headers = HeaderMap::new();
        let lines = (1..).zip(custom_headers.trim_start_matches('\u{feff}').lines());
        for (line_number, line) in lines.filter(|(_, line)| !line.trim().is_empty()) {
            let Some((name, value)) = line.split_once(':') else {
                tracing::warn!("ignoring line {line_number} of {CUSTOM_HEADERS_VARIABLE}: it has no colon");
                continue;
            };
            let build_error = |part| {
                Error::InvalidInput(format!("line {line_number} of {CUSTOM_HEADERS_VARIABLE} has an invalid {part}"))
            };
            let name = HeaderName::try_from(name.trim()).map_err(|_| build_error("header name"))?;
            let mut value = HeaderValue::try_from(value.trim()).map_err(|_| build_error("header value"))?;
            if CREDENTIAL_HEADERS.contains(&name.as_str()) {
                tracing::warn!("ignoring {name} in {CUSTOM_HEADERS_VARIABLE}: requests carry their own credential");
                continue;
            }
            value.set_sensitive(true);
            headers.try_insert(name, value).map_err(|_| build_error("header count"))?;
        }
        let workspace_id = workspace_id.trim_start_matches('\u{feff}').trim();
        if !workspace_id.is_empty() {
            let value = HeaderValue::try_from(workspace_id)
                .map_err(|_| Error::InvalidInput(format!("{WORKSPACE_ID_VARIABLE} is not a valid header value")))?;
            headers.insert("anthropic-workspace-id", value);
        }
        Ok(Self(headers))
    }

    /// Returns the text that [`Self::parse`] turns into these headers, or `None` if there are none.
    pub fn to_custom_headers(&self) -> Option<SecretString> {
        let lines =
            self.0.iter().map(|(name, value)| format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes())));
        (!self.0.is_empty()).then(|| lines.collect::<String>().into())
    }

    /// The values that an error message must not quote.
    pub(crate) fn secret_values(&self) -> impl Iterator<Item = &[u8]> {
        let values =
            self.0.iter().filter(|(name, value)| value.is_sensitive() && !name.as_str().starts_with("anthropic-"));
        values.map(|(_, value)| value.as_bytes()).filter(|value| value.len() >= MIN_SECRET_BYTES)
    }
}
