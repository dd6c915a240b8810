//! Skill versions and their archives.

use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};
use reqwest::{Method, Response};
use serde::Deserialize;

use super::session::SkillRef;
use crate::client::Client;
use crate::error::{Error, Result};

/// One version of a skill.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
pub struct SkillVersion {
    /// The id of the version.
    pub id: String,
    /// The name of the skill's directory. Not validated.
    pub name: String,
}

/// A response body that is read in chunks.
#[derive(Debug)]
pub struct Download {
    response: Response,
    read_timeout: Duration,
}

impl Download {
    /// The response's `Content-Length`.
    pub fn content_length(&self) -> Option<u64> {
        self.response.content_length()
    }

    /// Returns the next chunk, or `None` at the end. Fails with [`Error::Timeout`] if no data arrives within the
    /// client's request timeout.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        match tokio::time::timeout(self.read_timeout, self.response.chunk()).await {
            Ok(chunk) => Ok(chunk?),
            Err(_) => Err(Error::Timeout),
        }
    }
}

impl Client {
    /// Resolves the version that `skill` refers to, which may be `latest`.
    pub async fn get_skill_version(&self, skill: &SkillRef) -> Result<SkillVersion> {
        let version = skill.version.as_deref().unwrap_or("latest");
        let path = ["skills", &skill.skill_id, "versions", version];
        self.fetch_json(self.build_request(Method::GET, &path)?).await
    }

    /// Starts downloading a skill's zip archive. `version_id` is a [`SkillVersion::id`].
    pub async fn download_skill(&self, skill_id: &str, version_id: &str) -> Result<Download> {
        let accept = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static("application/binary"))]);
        let path = ["skills", skill_id, "versions", version_id, "content"];
        let response = self.send_request(self.build_request(Method::GET, &path)?.headers(accept)).await?;
        Ok(Download { response, read_timeout: self.request_timeout })
    }
}
