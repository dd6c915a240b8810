//! The connection to the cluster, and lookups of the objects that a command names.

use std::{fmt::Debug, path::PathBuf};

use anyhow::{Context, Result, bail};
use k8s_openapi::{NamespaceResourceScope, api::core::v1::ConfigMap};
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, ObjectMeta},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;

use super::output::print_warning;
use crate::{
    cache::Decoded,
    config::Config,
    crd::{SandboxSession, SelfHostedEnvironment},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster options of the admin commands")]
pub struct ClusterOptions {
    /// The namespace of the environments and sessions [default: the context's namespace]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The kubeconfig context [default: the current context]
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig file [default: as for kubectl]
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
    /// The namespace of the operator, whose configuration `doctor` and `cp` read
    #[arg(long, global = true, env = "SANDBOX_OPERATOR_NAMESPACE", default_value = "sandbox-operator")]
    operator_namespace: String,
}

pub struct Connection {
    pub kube: kube::Client,
    /// The namespace of the environments and sessions.
    pub namespace: String,
    pub operator_namespace: String,
}

/// The namespaces that a list request covers.
#[derive(Clone, Copy)]
pub enum ListScope {
    CurrentNamespace,
    AllNamespaces,
}

impl ListScope {
    /// Converts the value of the `--all-namespaces` flag.
    pub fn from_flag(all_namespaces: bool) -> Self {
        if all_namespaces { Self::AllNamespaces } else { Self::CurrentNamespace }
    }
}

/// The installed release of the operator's Helm chart.
pub struct Release {
    /// The name of the release's ConfigMap, Deployment and Service.
    pub name: String,
    pub config: Config,
}

/// The bounds that [`Api`] requires of a namespaced kind.
pub trait NamespacedObject:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

impl<K> NamespacedObject for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

impl Connection {
    pub async fn open(options: ClusterOptions) -> Result<Self> {
        let selection = KubeConfigOptions { context: options.context, ..Default::default() };
        let config = match options.kubeconfig {
            Some(path) => kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &selection).await?,
            None if selection.context.is_some() => kube::Config::from_kubeconfig(&selection).await?,
            None => kube::Config::infer().await.context("cannot find a cluster to connect to")?,
        };
        Ok(Self {
            namespace: options.namespace.unwrap_or_else(|| config.default_namespace.clone()),
            operator_namespace: options.operator_namespace,
            kube: config.try_into()?,
        })
    }

    /// The API of kind `K` in the namespace of the environments and sessions.
    pub fn api<K: NamespacedObject>(&self) -> Api<K> {
        Api::namespaced(self.kube.clone(), &self.namespace)
    }

    /// The API of kind `K` in the operator's namespace.
    pub fn operator_api<K: NamespacedObject>(&self) -> Api<K> {
        Api::namespaced(self.kube.clone(), &self.operator_namespace)
    }

    pub async fn list_objects<K: NamespacedObject>(&self, scope: ListScope) -> Result<Vec<K>> {
        self.list_matching_objects(scope, &ListParams::default()).await?.with_context(|| {
            format!("this cluster has no {}: install the chart, or check the kubeconfig's context", K::plural(&()))
        })
    }

    /// Returns `None` if the cluster does not have the kind. An object with an unreadable field lacks that field.
    pub async fn list_matching_objects<K: NamespacedObject>(
        &self,
        scope: ListScope,
        params: &ListParams,
    ) -> Result<Option<Vec<K>>> {
        let api: Api<Decoded<K>> = match scope {
            ListScope::CurrentNamespace => self.api(),
            ListScope::AllNamespaces => Api::all(self.kube.clone()),
        };
        let list = match api.list(params).await {
            // The code is compared and not the reason, because the response for an unknown kind is not a `Status`.
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
            result => result.with_context(|| format!("cannot list {}", K::plural(&())))?,
        };
        let warn = |metadata: &ObjectMeta| {
            print_warning(format!("cannot read {} {}", K::kind(&()), metadata.name.as_deref().unwrap_or_default()));
        };
        Ok(Some(list.into_iter().filter_map(|decoded| decoded.0.inspect_err(|metadata| warn(metadata)).ok()).collect()))
    }

    /// Finds an environment by its name or ID. Without `name_or_id`, the namespace must have exactly one.
    pub async fn find_environment(&self, name_or_id: Option<&str>) -> Result<SelfHostedEnvironment> {
        self.find_unique_object(name_or_id, |environment: &SelfHostedEnvironment| &environment.spec.environment_id)
            .await
    }

    /// Finds a `SandboxSession` by its name or by the session's ID.
    pub async fn find_session(&self, name_or_id: &str) -> Result<SandboxSession> {
        self.find_unique_object(Some(name_or_id), |session: &SandboxSession| &session.spec.session_id).await
    }

    async fn find_unique_object<K: NamespacedObject>(
        &self,
        name_or_id: Option<&str>,
        get_id: impl Fn(&K) -> &str,
    ) -> Result<K> {
        let mut matches: Vec<K> = self.list_objects(ListScope::CurrentNamespace).await?;
        matches.retain(|object| name_or_id.is_none_or(|text| object.name_any() == text || get_id(object) == text));
        let kind = K::kind(&());
        if matches.len() > 1 {
            let names: Vec<_> = matches.iter().map(ResourceExt::name_any).collect();
            bail!("name one {kind} of these: {}", names.join(", "));
        }
        matches.pop().with_context(|| {
            format!(
                "namespace {} has no {kind}{}; `kubectl sandbox status --all-namespaces` lists those that exist",
                self.namespace,
                name_or_id.map(|text| format!(" {text}")).unwrap_or_default()
            )
        })
    }

    /// Reads the operator's ConfigMap. Only `--operator-namespace` is searched: in another namespace, anyone could
    /// create a ConfigMap that names their own image for the helper Pods.
    pub async fn find_release(&self) -> Result<Release> {
        let namespace = &self.operator_namespace;
        let params = ListParams::default().labels("app.kubernetes.io/name=sandbox-operator");
        let config_maps = self
            .operator_api::<ConfigMap>()
            .list(&params)
            .await
            .with_context(|| format!("cannot list the operator's ConfigMaps in namespace {namespace}"))?;
        let (name, yaml) = config_maps
            .iter()
            .find_map(|config_map| Some((config_map.name_any(), config_map.data.as_ref()?.get("config.yaml")?)))
            .with_context(|| {
                format!("the operator is not installed in namespace {namespace}; set --operator-namespace")
            })?;
        let config = serde_yaml::from_str(yaml).with_context(|| {
            format!("cannot parse config.yaml in ConfigMap {name}; this program may be older than the operator")
        })?;
        Ok(Release { name, config })
    }
}
