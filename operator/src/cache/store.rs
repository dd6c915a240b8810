//! One environment's objects of one kind, in memory.
//!
//! Watch events and responses to the operator's own requests arrive in any order. The store keeps the state with
//! the highest resource version, and keeps a tombstone for each deleted object so that a late event cannot revive it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::view::View;

/// How long a deleted object's last state is kept.
pub const TOMBSTONE_TTL: Duration = Duration::from_secs(120);

/// Identifies one state of one object.
#[derive(Clone, Debug)]
pub struct ObjectVersion {
    pub uid: String,
    /// Kubernetes defines the resource versions of one kind as ordered integers.
    pub resource_version: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Presence {
    Present,
    Deleted,
}

#[derive(Clone)]
struct Entry<V> {
    view: Arc<V>,
    version: ObjectVersion,
    presence: Presence,
    /// When an event or a response last mentioned the object.
    observed_at: Instant,
}

/// Objects by name.
#[derive(Clone)]
pub struct Store<V> {
    entries: BTreeMap<String, Entry<V>>,
    /// [`View::get_indexed_session`] and the name of each entry that has one.
    session_index: BTreeSet<(String, String)>,
}

impl<V> Default for Store<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), session_index: BTreeSet::new() }
    }
}

impl<V: View> Store<V> {
    pub fn get(&self, name: &str) -> Option<&Arc<V>> {
        self.get_present_entry(name).map(|entry| &entry.view)
    }

    /// Returns the object, or its last state if it was deleted recently.
    pub fn get_including_deleted(&self, name: &str) -> Option<&Arc<V>> {
        self.entries.get(name).map(|entry| &entry.view)
    }

    pub fn get_version(&self, name: &str) -> Option<&ObjectVersion> {
        self.get_present_entry(name).map(|entry| &entry.version)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<V>> + Clone {
        self.entries.values().filter(|entry| entry.presence == Presence::Present).map(|entry| &entry.view)
    }

    pub fn iter_including_deleted(&self) -> impl Iterator<Item = &Arc<V>> + Clone {
        self.entries.values().map(|entry| &entry.view)
    }

    /// Returns the objects whose [`View::get_indexed_session`] is `session_name`.
    pub fn iter_by_session(&self, session_name: &str) -> impl Iterator<Item = &Arc<V>> {
        let later_entries = self.session_index.range((session_name.to_owned(), String::new())..);
        later_entries.take_while(move |(session, _)| session == session_name).filter_map(|(_, name)| self.get(name))
    }

    /// Whether the store has no object. It may still have tombstones.
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// Stores `view`, unless the store has the same or a later state. Returns the stored view if it changed.
    pub fn insert(
        &mut self,
        name: &str,
        version: ObjectVersion,
        view: impl Into<Arc<V>>,
        mut presence: Presence,
        now: Instant,
    ) -> Option<Arc<V>> {
        if let Some(cached) = self.entries.get_mut(name) {
            if (version.resource_version, presence) <= (cached.version.resource_version, cached.presence) {
                cached.observed_at = now;
                return None;
            }
            // A 404 or a delete response has no resource version, so a later event can still predate the deletion.
            if cached.version.uid == version.uid && cached.presence == Presence::Deleted {
                presence = Presence::Deleted;
            }
        }
        let mut view = view.into();
        if presence == Presence::Deleted {
            Arc::make_mut(&mut view).mark_deleted();
        }
        let entry = Entry { view: view.clone(), version, presence, observed_at: now };
        if let Some(previous) = self.entries.insert(name.into(), entry) {
            previous.get_index_key(name).map(|key| self.session_index.remove(&key));
        }
        self.session_index.extend(self.entries[name].get_index_key(name));
        Some(view)
    }

    /// Records that a request sent at `requested_at` did not find the object. Returns its last state,
    /// unless it was already marked as deleted.
    pub fn mark_missing(&mut self, name: &str, requested_at: Instant, now: Instant) -> Option<Arc<V>> {
        self.entries.get_mut(name).filter(|entry| entry.observed_at <= requested_at)?.mark_deleted(now)
    }

    /// Returns the name of every object that a list started at `list_started_at` did not include.
    pub fn find_unlisted(&self, list_started_at: Instant) -> Vec<String> {
        let is_unlisted = |entry: &Entry<V>| entry.presence == Presence::Present && entry.observed_at < list_started_at;
        self.entries.iter().filter(|(_, entry)| is_unlisted(entry)).map(|(name, _)| name.clone()).collect()
    }

    pub fn remove_expired_tombstones(&mut self, now: Instant) {
        let is_expired = |_: &String, entry: &mut Entry<V>| {
            entry.presence == Presence::Deleted && now >= entry.observed_at + TOMBSTONE_TTL
        };
        for (name, entry) in self.entries.extract_if(.., is_expired) {
            entry.get_index_key(&name).map(|key| self.session_index.remove(&key));
        }
    }

    fn get_present_entry(&self, name: &str) -> Option<&Entry<V>> {
        self.entries.get(name).filter(|entry| entry.presence == Presence::Present)
    }
}

impl<V: View> Entry<V> {
    fn get_index_key(&self, name: &str) -> Option<(String, String)> {
        Some((self.view.get_indexed_session()?.into(), name.into()))
    }

    /// Returns the view if the object was not marked as deleted before.
    fn mark_deleted(&mut self, now: Instant) -> Option<Arc<V>> {
        if self.presence == Presence::Deleted {
            return None;
        }
        (self.presence, self.observed_at) = (Presence::Deleted, now);
        Arc::make_mut(&mut self.view).mark_deleted();
        Some(self.view.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{pod::PodView, views::PvcView};

    fn insert_pod(store: &mut Store<PodView>, uid: &str, resource_version: u64, presence: Presence, now: Instant) {
        let view = PodView { uid: uid.into(), template_hash: resource_version.to_string(), ..Default::default() };
        store.insert("pod", ObjectVersion { uid: uid.into(), resource_version }, view, presence, now);
    }

    #[test]
    fn an_older_state_does_not_replace_a_newer_one() {
        let (mut store, now) = (Store::default(), Instant::now());
        insert_pod(&mut store, "a", 5, Presence::Present, now);
        insert_pod(&mut store, "a", 4, Presence::Present, now);
        assert_eq!(store.get("pod").unwrap().template_hash, "5");
    }

    #[test]
    fn a_late_event_does_not_revive_a_deleted_object_but_a_new_uid_replaces_it() {
        let (mut store, now) = (Store::default(), Instant::now());
        insert_pod(&mut store, "a", 5, Presence::Present, now);
        store.mark_missing("pod", now, now);
        insert_pod(&mut store, "a", 6, Presence::Present, now);
        assert!(store.get("pod").is_none());
        assert!(store.get_including_deleted("pod").unwrap().is_deleted());

        insert_pod(&mut store, "b", 7, Presence::Present, now);
        assert_eq!(store.get("pod").unwrap().uid, "b");
    }

    #[test]
    fn a_404_does_not_delete_an_object_that_was_observed_after_the_request_was_sent() {
        let (mut store, requested_at) = (Store::default(), Instant::now());
        let now = requested_at + Duration::from_secs(1);
        insert_pod(&mut store, "a", 5, Presence::Present, now);
        assert!(store.mark_missing("pod", requested_at, now).is_none());
        assert!(store.get("pod").is_some());
    }

    #[test]
    fn the_session_index_follows_each_change() {
        let (mut store, now) = (Store::default(), Instant::now());
        let changes = [("a", "first"), ("b", "first"), ("c", "first"), ("b", "first-other")];
        for (resource_version, (name, session)) in (1..).zip(changes) {
            let pvc = PvcView { name: name.into(), session: Some(session.into()), ..Default::default() };
            store.insert(name, ObjectVersion { uid: name.into(), resource_version }, pvc, Presence::Present, now);
        }
        store.mark_missing("c", now, now);
        let list_names =
            |session| store.iter_by_session(session).map(|pvc: &Arc<PvcView>| &pvc.name).collect::<Vec<_>>();
        assert_eq!((list_names("first"), list_names("first-other")), (vec![&"a".into()], vec![&"b".into()]));
        store.remove_expired_tombstones(now + TOMBSTONE_TTL);
        assert_eq!(store.session_index.len(), 2);
    }

    #[test]
    fn a_tombstone_expires() {
        let (mut store, now) = (Store::default(), Instant::now());
        insert_pod(&mut store, "a", 5, Presence::Deleted, now);
        store.remove_expired_tombstones(now + TOMBSTONE_TTL / 2);
        assert!(store.get_including_deleted("pod").is_some());
        store.remove_expired_tombstones(now + TOMBSTONE_TTL);
        assert!(store.get_including_deleted("pod").is_none());
    }
}
