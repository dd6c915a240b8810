//! Selects the certificate authorities that an HTTP client trusts.

use reqwest::{Certificate, ClientBuilder, Url};

use crate::error::{Error, Result};

/// The environment variable that names a PEM file of certificate authorities to trust in addition to the system's.
pub const EXTRA_CA_VARIABLE: &str = "SANDBOX_EXTRA_CA_FILE";

/// Builds an HTTP client for `url` that trusts the certificates in [`EXTRA_CA_VARIABLE`] and the system's roots, or
/// bundled roots if the system has none. `new_builder` may be called twice.
pub fn build_http_client(url: &Url, new_builder: impl Fn() -> ClientBuilder) -> Result<reqwest::Client> {
    let extra_roots = load_extra_roots()?;
    if url.scheme() == "http" {
        // Plain HTTP does not need the system's roots, and loading them takes a quarter of the runner's start time.
        return Ok(new_builder().tls_certs_only(extra_roots).build()?);
    }
    // reqwest reports that the system has no roots only by failing to build a client that has no extra roots.
    match new_builder().build() {
        Ok(client) if extra_roots.is_empty() => Ok(client),
        Ok(_) => Ok(new_builder().tls_certs_merge(extra_roots).build()?),
        Err(_) => {
            let mut roots = extra_roots;
            for bundled_root in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
                roots.push(Certificate::from_der(bundled_root)?);
            }
            Ok(new_builder().tls_certs_only(roots).build()?)
        }
    }
}

fn load_extra_roots() -> Result<Vec<Certificate>> {
    let Some(path) = std::env::var_os(EXTRA_CA_VARIABLE).filter(|path| !path.is_empty()) else {
        return Ok(Vec::new());
    };
    let build_error = |cause: &str| Error::InvalidInput(format!("cannot load {EXTRA_CA_VARIABLE} {path:?}: {cause}"));
    let pem = std::fs::read(&path).map_err(|error| build_error(&error.to_string()))?;
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
    Certificate::from_pem_bundle(pem)
        .ok()
        .filter(|roots| !roots.is_empty())
        .ok_or_else(|| build_error("not a file of PEM certificates"))
}
