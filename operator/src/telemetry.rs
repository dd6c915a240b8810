//! Logs on stderr, and traces over OTLP when an endpoint is set.

use std::time::Duration;

use anyhow::Context;
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tokio::runtime::Handle;
use tracing::Level;
use tracing_subscriber::{EnvFilter, Layer, filter::filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

const SERVICE_NAME: &str = "sandbox-operator";
const ENDPOINT_VARIABLES: [&str; 2] = ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"];
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// A collector that is down must not delay a restart.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Json,
    Text,
}

pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    pub fn start(format: LogFormat) -> anyhow::Result<Self> {
        // kube logs the body of a response that it cannot parse, and that body may be a Secret.
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
        let filter = filter.add_directive("kube_client=off".parse().expect("a valid directive"));
        let logs = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let logs = match format {
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
            LogFormat::Text => logs.boxed(),
        };

        let endpoint =
            ENDPOINT_VARIABLES.iter().find_map(|name| std::env::var(name).ok().filter(|url| !url.is_empty()));
        let provider = endpoint.map(|url| build_tracer_provider(&url)).transpose().context("cannot export traces")?;
        let traces = provider.as_ref().map(|provider| {
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer(SERVICE_NAME));
            layer.with_threads(false).with_location(false).with_filter(filter_fn(is_traced))
        });
        tracing_subscriber::registry().with(logs.with_filter(filter)).with(traces).init();
        Ok(Self(provider))
    }

    pub async fn flush(self) {
        let Some(provider) = self.0 else { return };
        // The last export runs on this single-threaded runtime, so the blocking wait for it needs another thread.
        tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_TIMEOUT)).await.ok();
    }
}

/// Libraries' spans may quote requests. The span of an environment's tasks never ends, so it would only
/// accumulate events.
fn is_traced(metadata: &tracing::Metadata) -> bool {
    let max_verbosity = if metadata.is_span() { Level::DEBUG } else { Level::INFO };
    metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
        && metadata.name() != "environment"
        && *metadata.level() <= max_verbosity
}

fn build_tracer_provider(endpoint: &str) -> anyhow::Result<SdkTracerProvider> {
    let url = reqwest::Url::parse(endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("the OTLP endpoint must be an http:// or https:// URL")?;
    let http = agents_api::build_http_client(&url, || reqwest::Client::builder().timeout(EXPORT_TIMEOUT))?;
    let transport = Transport { http, runtime: Handle::current() };
    let exporter = SpanExporter::builder().with_http().with_http_client(transport).build()?;
    let mut resource = Resource::builder();
    if std::env::var_os("OTEL_SERVICE_NAME").is_none() {
        resource = resource.with_service_name(SERVICE_NAME);
    }
    Ok(SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build())
}

/// Sends the exporter thread's requests on the operator's runtime, with the operator's proxy and CA settings.
#[derive(Debug)]
struct Transport {
    http: reqwest::Client,
    runtime: Handle,
}

#[async_trait::async_trait]
impl HttpClient for Transport {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let http = self.http.clone();
        let exchange = async move {
            let response = http.execute(request.try_into()?).await?;
            let mut converted = Response::new(Bytes::new());
            (*converted.status_mut(), *converted.headers_mut()) = (response.status(), response.headers().clone());
            *converted.body_mut() = response.bytes().await?;
            Ok::<_, reqwest::Error>(converted)
        };
        Ok(self.runtime.spawn(exchange).await?.map_err(reqwest::Error::without_url)?)
    }
}
