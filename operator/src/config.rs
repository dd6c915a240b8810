//! The operator's own configuration, which only the cluster's administrator can change.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use ipnet::IpNet;
use serde::Deserialize;

use crate::crd::EnvironmentDefaults;

/// The certificates are stored in a Pod annotation, and all annotations of an object together may take 256 KiB.
const MAX_EXTRA_CA_BYTES: usize = 128 << 10;

/// The contents of `config.yaml`, which the Helm chart renders into a ConfigMap.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    /// The image of the `runner` container. It must have the same version as the operator.
    pub runner_image: String,
    /// The default image of the `sandbox` and `hooks` containers.
    pub sandbox_image: String,
    /// The pull policy for `runner_image` and `sandbox_image`.
    pub image_pull_policy: Option<String>,
    /// The names of image pull Secrets that every Pod gets.
    pub image_pull_secrets: Vec<String>,
    /// The namespaces to watch. An empty list means all namespaces.
    pub watch_namespaces: Vec<String>,
    /// The only base URLs that a credential may be sent to.
    pub allowed_base_urls: Vec<String>,
    /// The rate limit, over all environments, for empty polls and other API reads that can wait.
    pub polls_per_minute: u32,
    /// The `host:port` of the Service in front of the network canary's control port.
    pub network_canary: String,
    /// The operator's own Pods, whose control port every NetworkPolicy allows.
    pub operator_pods: OperatorPods,
    /// The cluster's IP address ranges that are outside the private ranges. NetworkPolicies exclude them.
    pub cluster_cidrs: Vec<IpNet>,
    pub proxy: ProxyConfig,
    /// The spec fields that every environment inherits.
    pub environment_defaults: EnvironmentDefaults,
    /// A PEM file with certificate authorities that Pods trust in addition to the system's.
    pub extra_ca_file: Option<PathBuf>,
    /// The contents of `extra_ca_file`, which [`Config::load`] reads.
    #[serde(skip)]
    pub extra_ca_pem: Option<String>,
    /// Whether the operator's Pod has an IPv6 address, which shows that the cluster has IPv6. It is set at startup.
    #[serde(skip)]
    pub has_ipv6: bool,
}

/// Selects Pods by their namespace and labels.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OperatorPods {
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
}

/// The values of the proxy environment variables in every Pod. An empty string leaves a variable unset.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ProxyConfig {
    pub http: String,
    pub https: String,
    pub no_proxy: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            runner_image: String::new(),
            sandbox_image: String::new(),
            image_pull_policy: None,
            image_pull_secrets: Vec::new(),
            watch_namespaces: Vec::new(),
            allowed_base_urls: vec![agents_api::DEFAULT_BASE_URL.into()],
            polls_per_minute: 600,
            network_canary: String::new(),
            operator_pods: OperatorPods::default(),
            cluster_cidrs: Vec::new(),
            proxy: ProxyConfig::default(),
            environment_defaults: EnvironmentDefaults::default(),
            extra_ca_file: None,
            extra_ca_pem: None,
            has_ipv6: false,
        }
    }
}

impl Config {
    /// Reads and validates the configuration file at `path`, and the file that its `extraCaFile` names.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut config: Self = serde_yaml::from_str(&read_file(path)?)
            .with_context(|| format!("the configuration file {} is not valid", path.display()))?;
        ensure!(
            !config.runner_image.is_empty() && !config.sandbox_image.is_empty(),
            "runnerImage and sandboxImage are required"
        );
        ensure!(config.polls_per_minute > 0, "pollsPerMinute must be at least 1");
        config.extra_ca_pem = config.extra_ca_file.as_deref().map(read_file).transpose()?;
        let byte_count = config.extra_ca_pem.as_ref().map_or(0, String::len);
        ensure!(byte_count <= MAX_EXTRA_CA_BYTES, "extraCaFile has {byte_count} bytes; the extra CAs must fit 128 KiB");
        Ok(config)
    }

    /// Whether `image` is the default image and this project's own: its repository is the runner's plus `-sandbox`.
    pub fn is_own_sandbox_image(&self, image: &str) -> bool {
        image == self.sandbox_image
            && get_repository(image).strip_suffix("-sandbox") == Some(get_repository(&self.runner_image))
    }

    /// Whether `allowedBaseUrls` lists `base_url`, which must have no trailing slash.
    pub fn allows_base_url(&self, base_url: &str) -> bool {
        self.allowed_base_urls.iter().any(|allowed| allowed.trim_end_matches('/') == base_url)
    }
}

/// Removes the digest and the tag. A colon before a slash precedes a registry's port.
fn get_repository(image: &str) -> &str {
    let name = image.split_once('@').map_or(image, |(name, _)| name);
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(repository, _)| repository)
}

fn read_file(path: &Path) -> anyhow::Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
