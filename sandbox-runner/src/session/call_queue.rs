//! Orders the calls that wait to start, so that selecting the next one does not scan the others. It does no I/O.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::hash::Hash;

/// One FIFO queue for each concurrency key. At most one call of a key is started until that key is released.
pub(super) struct CallQueue<Key, Call> {
    /// Each call is stored with its index among all queued calls.
    queues: HashMap<Key, VecDeque<(usize, Call)>>,
    /// The keys that are not in use and have a queued call, by the index of their first call.
    available_keys: BTreeMap<usize, Key>,
    keys_in_use: HashSet<Key>,
}

impl<Key: Clone + Eq + Hash, Call> CallQueue<Key, Call> {
    pub fn new() -> Self {
        Self { queues: HashMap::new(), available_keys: BTreeMap::new(), keys_in_use: HashSet::new() }
    }

    /// Replaces the queued calls with `calls`, which are ordered oldest first. The keys in use stay in use.
    pub fn replace_calls(&mut self, calls: impl IntoIterator<Item = (Key, Call)>) {
        self.queues.clear();
        self.available_keys.clear();
        for (index, (key, call)) in calls.into_iter().enumerate() {
            if !self.queues.contains_key(&key) && !self.keys_in_use.contains(&key) {
                self.available_keys.insert(index, key.clone());
            }
            self.queues.entry(key).or_default().push_back((index, call));
        }
    }

    /// Removes the oldest call whose key is not in use, and marks that key as in use.
    pub fn pop_call(&mut self) -> Option<(Key, Call)> {
        let (_, key) = self.available_keys.pop_first()?;
        let (_, call) = self.queues.get_mut(&key)?.pop_front()?;
        self.keys_in_use.insert(key.clone());
        Some((key, call))
    }

    pub fn release_key(&mut self, key: Key) {
        self.keys_in_use.remove(&key);
        if let Some(&(index, _)) = self.queues.get(&key).and_then(VecDeque::front) {
            self.available_keys.insert(index, key);
        }
    }

    pub fn count_keys_in_use(&self) -> usize {
        self.keys_in_use.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_call_whose_key_is_not_in_use_starts_first() {
        let mut queue = CallQueue::new();
        queue.replace_calls([("read", 1), ("read", 2), ("bash", 3), ("glob", 4)]);
        assert_eq!([queue.pop_call(), queue.pop_call()], [Some(("read", 1)), Some(("bash", 3))]);
        queue.release_key("read");
        assert_eq!(queue.pop_call(), Some(("read", 2)));

        queue.replace_calls([("bash", 5), ("glob", 4)]);
        assert_eq!([queue.pop_call(), queue.pop_call()], [Some(("glob", 4)), None]);
        assert_eq!(queue.count_keys_in_use(), 3);
        queue.release_key("read");
        queue.release_key("bash");
        assert_eq!([queue.pop_call(), queue.pop_call()], [Some(("bash", 5)), None]);
    }
}
