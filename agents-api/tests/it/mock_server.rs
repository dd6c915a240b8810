//! A loopback server that builds each response with a closure and records the requests.

use std::sync::{Arc, Mutex};

use agents_api::Client;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

pub const CREDENTIAL: &str = "dummy-credential";

pub struct MockServer {
    pub client: Client,
    requests: Arc<Mutex<Vec<(Parts, String)>>>,
}

impl MockServer {
    pub async fn start<R: IntoResponse>(build_response: impl Fn(&Parts) -> R + Clone + Send + Sync + 'static) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let recorded_requests = requests.clone();
        let handler = move |request: Request| async move {
            let (parts, body) = request.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            let response: Response = build_response(&parts).into_response();
            recorded_requests.lock().unwrap().push((parts, String::from_utf8(body.into()).unwrap()));
            response
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/prefix/", listener.local_addr().unwrap());
        tokio::spawn(async { axum::serve(listener, axum::Router::new().fallback(handler)).await });
        // The client must ignore a byte order mark and a line ending around the credential.
        let client = Client::new(&url, &format!("\u{feff}{CREDENTIAL}\r\n").into()).unwrap();
        Self { client, requests }
    }

    /// Returns the requests that arrived since the last call, each with its body.
    pub fn take_requests(&self) -> Vec<(Parts, String)> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}
