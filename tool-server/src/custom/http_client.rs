//! The HTTP client for an MCP server.

use std::error::Error;
use std::net::IpAddr;

use reqwest::redirect::{Action, Attempt, Policy};
use reqwest::{Client, ClientBuilder, StatusCode, Url};

const MAX_REDIRECT_COUNT: usize = 3;

/// Builds a client for a URL, by adding the trusted certificate authorities to a builder from the given function.
///
/// The binary supplies it, so that MCP servers are verified against the same authorities as the API although this
/// crate does not depend on the API client.
pub type HttpClientFactory = fn(&Url, &dyn Fn() -> ClientBuilder) -> Result<Client, Box<dyn Error + Send + Sync>>;

/// Returns a builder with every setting for the MCP server at `url`, except the certificate authorities.
pub fn create_client_builder(url: &Url) -> ClientBuilder {
    // Connections are not pooled, because one that the server has just closed would fail a call.
    let builder = Client::builder().pool_max_idle_per_host(0).redirect(Policy::custom(decide_redirect));
    if is_loopback(url) { builder.no_proxy() } else { builder }
}

/// Follows a redirect such as `/mcp` to `/mcp/`. Other statuses would turn the POST into a GET, and another origin must
/// not receive the call's input.
fn decide_redirect(attempt: Attempt) -> Action {
    let preserves_method = matches!(attempt.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    let is_same_origin = attempt.previous().iter().all(|url| url.origin() == attempt.url().origin());
    if preserves_method && is_same_origin && attempt.previous().len() <= MAX_REDIRECT_COUNT {
        attempt.follow()
    } else {
        attempt.stop()
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
