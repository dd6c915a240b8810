//! A session's events: the stored history, and the open streams to which each new event is broadcast.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::credentials::CredentialKind;
use super::faults::Effect;
use crate::clock::Time;
use crate::id::generate_id;

/// A message to the task that writes an open event stream.
pub enum StreamMessage {
    Frame(Bytes),
    Fault(Effect),
}

/// An open event stream.
pub struct Subscriber {
    pub credential: CredentialKind,
    pub sender: UnboundedSender<StreamMessage>,
}

struct StoredEvent {
    created_at: Time,
    /// Serialized once, so that building a page only copies bytes.
    json: Bytes,
}

#[derive(Default)]
pub struct History {
    events: Vec<StoredEvent>,
    /// Indices into `events`, so that a query with a type filter does not scan the whole history.
    indices_by_type: HashMap<String, Vec<usize>>,
    subscribers: Vec<Subscriber>,
}

#[derive(Clone, Copy)]
pub enum SortOrder {
    Ascending,
    Descending,
}

/// A query for one page of events.
pub struct PageQuery<'a> {
    pub index_range: Range<usize>,
    /// An empty slice selects all types.
    pub types: &'a [&'a str],
    pub order: SortOrder,
    pub limit: usize,
}

impl PageQuery<'_> {
    /// Takes `limit + 1` of the ascending `indices`, in the query's order. The extra index starts the next page.
    fn take_page_indices(&self, indices: impl DoubleEndedIterator<Item = usize>) -> Vec<usize> {
        match self.order {
            SortOrder::Ascending => indices.take(self.limit + 1).collect(),
            SortOrder::Descending => indices.rev().take(self.limit + 1).collect(),
        }
    }
}

pub struct EventPage {
    /// The JSON of each event.
    pub events: Vec<Bytes>,
    /// The index of the first event of the next page.
    pub next_index: Option<usize>,
}

/// Sets the event's `id` and `processed_at`, unless it already has them.
pub fn add_id_and_timestamp(mut event: Value) -> Value {
    if let Some(fields) = event.as_object_mut() {
        fields.entry("id").or_insert_with(|| generate_id("sevt").into());
        fields.entry("processed_at").or_insert_with(|| Time::now().to_rfc3339().into());
    }
    event
}

/// An encoded server-sent event.
pub struct SseFrame {
    pub bytes: Bytes,
    /// The part of `bytes` that is the event's JSON. It shares their allocation.
    json: Bytes,
}

impl SseFrame {
    pub fn new(event_type: &str, event: &Value) -> Self {
        let mut buffer = format!("event: {event_type}\ndata: ").into_bytes();
        let json_start = buffer.len();
        serde_json::to_writer(&mut buffer, event).expect("serializing a Value to a Vec cannot fail");
        let json_range = json_start..buffer.len();
        buffer.extend_from_slice(b"\n\n");
        let bytes = Bytes::from(buffer);
        Self { json: bytes.slice(json_range), bytes }
    }
}

impl History {
    /// Stores and broadcasts `event`, and returns it with its id and timestamp.
    pub fn emit_event(&mut self, mut event: Value) -> Value {
        let created_at = Time::now();
        if event.get("processed_at").is_none() {
            event["processed_at"] = created_at.to_rfc3339().into();
        }
        let event = add_id_and_timestamp(event);
        let event_type = event["type"].as_str().unwrap_or_default();
        let frame = SseFrame::new(event_type, &event);
        self.broadcast_frame(&frame);
        self.indices_by_type.entry(event_type.to_owned()).or_default().push(self.events.len());
        self.events.push(StoredEvent { created_at, json: frame.json });
        event
    }

    /// Broadcasts `session.deleted`, which is never stored, and closes every stream.
    pub fn close_streams(&mut self) {
        let event_type = "session.deleted";
        self.broadcast_frame(&SseFrame::new(event_type, &add_id_and_timestamp(json!({"type": event_type}))));
        self.subscribers.clear();
    }

    fn broadcast_frame(&mut self, frame: &SseFrame) {
        self.subscribers.retain(|subscriber| subscriber.sender.send(StreamMessage::Frame(frame.bytes.clone())).is_ok());
    }

    pub fn subscribe(&mut self, credential: CredentialKind) -> UnboundedReceiver<StreamMessage> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.subscribers.push(Subscriber { credential, sender });
        receiver
    }

    /// The streams that are still open.
    pub fn subscribers(&self) -> impl Iterator<Item = &Subscriber> {
        self.subscribers.iter().filter(|subscriber| !subscriber.sender.is_closed())
    }

    pub fn len(&self) -> usize {
        self.events.len()
    }

    /// The index of the first event whose creation time does not satisfy `predicate`, as in [`slice::partition_point`].
    pub fn partition_point(&self, predicate: impl Fn(Time) -> bool) -> usize {
        self.events.partition_point(|event| predicate(event.created_at))
    }

    pub fn get_page(&self, query: &PageQuery) -> EventPage {
        let mut candidates = match query.types {
            [] => query.take_page_indices(query.index_range.clone()),
            _ => Vec::new(),
        };
        for indices in query.types.iter().filter_map(|event_type| self.indices_by_type.get(*event_type)) {
            let start = indices.partition_point(|&index| index < query.index_range.start);
            let end = indices.partition_point(|&index| index < query.index_range.end).max(start);
            candidates.extend(query.take_page_indices(indices[start..end].iter().copied()));
        }
        candidates.sort();
        candidates.dedup();
        let indices = query.take_page_indices(candidates.into_iter());
        EventPage {
            events: indices.iter().take(query.limit).map(|&index| self.events[index].json.clone()).collect(),
            next_index: indices.get(query.limit).copied(),
        }
    }
}
