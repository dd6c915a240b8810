//! The log on stderr. Each event is exactly one line, whatever text it contains.

use std::fmt::Write as _;
use std::io::{self, Write};

use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::session::AUDIT_TARGET;

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Installs the global subscriber. `RUST_LOG` takes levels and `target=level` pairs, but cannot disable the audit log.
pub fn init_logging(format: LogFormat, default_level: Level) {
    let directives = std::env::var("RUST_LOG").ok().filter(|directives| !directives.is_empty());
    let mut filter: Targets = directives.and_then(|directives| directives.parse().ok()).unwrap_or_default();
    if filter.default_level().is_none() {
        filter = filter.with_default(default_level);
    }
    let subscriber = tracing_subscriber::registry().with(filter.with_target(AUDIT_TARGET, Level::INFO));
    let layer = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .log_internal_errors(false)
        .with_writer(|| SingleLineWriter(io::stderr()));
    match format {
        LogFormat::Text => subscriber.with(layer).init(),
        LogFormat::Json => subscriber.with(layer.json().flatten_event(true).with_span_list(false)).init(),
    }
}

/// Escapes every character that could start or redraw a line. It relies on receiving each event in one `write` call.
struct SingleLineWriter<W>(W);

impl<W: Write> Write for SingleLineWriter<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let mut line = String::with_capacity(event.len());
        for character in text.trim_suffix('\n').chars() {
            let is_unicode_line_break = matches!(character, '\u{2028}' | '\u{2029}');
            if character.is_control() || is_unicode_line_break {
                // JSON's escape syntax keeps a JSON line valid.
                let _ = write!(line, "\\u{:04x}", u32::from(character));
            } else {
                line.push(character);
            }
        }
        line.push('\n');
        self.0.write_all(line.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
