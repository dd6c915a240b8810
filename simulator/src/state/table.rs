//! A map of objects by id, whose errors are the API's 404 and 409.

use std::collections::HashMap;

use crate::error::{ApiError, Result};

pub struct Table<T> {
    /// The name of the object type in error messages.
    type_name: &'static str,
    rows: HashMap<String, T>,
}

impl<T> Table<T> {
    pub fn new(type_name: &'static str) -> Self {
        Self { type_name, rows: HashMap::new() }
    }

    pub fn get(&self, id: &str) -> Result<&T> {
        self.rows.get(id).ok_or_else(|| ApiError::not_found(self.type_name, id))
    }

    pub fn get_mut(&mut self, id: &str) -> Result<&mut T> {
        self.rows.get_mut(id).ok_or_else(|| ApiError::not_found(self.type_name, id))
    }

    pub fn insert(&mut self, id: &str, row: T) -> Result<&mut T> {
        if self.rows.contains_key(id) {
            return Err(ApiError::conflict(format!("{} exists: {id}", self.type_name)));
        }
        Ok(self.rows.entry(id.to_owned()).or_insert(row))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.rows.values()
    }
}
