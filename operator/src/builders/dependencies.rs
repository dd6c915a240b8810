//! The Secrets and ConfigMaps that a Pod reads.

use std::{collections::BTreeSet, fmt};

use k8s_openapi::api::core::v1::{Container, KeyToPath, PodSpec, Volume};

use super::pod::WORK_SECRET_VOLUME;

/// A Secret or ConfigMap in the Pod's namespace, or one of its keys.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Dependency {
    pub kind: DependencyKind,
    pub name: String,
    /// `None` if the Pod reads whichever keys the object has.
    pub key: Option<String>,
    /// The Pod starts even if the object or the key does not exist.
    pub is_optional: bool,
    /// The part of the Pod that has the reference, such as `container hooks` or `volume data`.
    pub consumer: String,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum DependencyKind {
    Secret,
    ConfigMap,
}

impl fmt::Display for DependencyKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// Lists what `pod` reads, except for the work Secret, which the operator creates.
pub(super) fn list_dependencies(pod: &PodSpec) -> BTreeSet<Dependency> {
    let mut collector = Collector::default();
    for container in pod.init_containers.iter().flatten().chain(&pod.containers) {
        collector.add_container(container);
    }
    for volume in pod.volumes.iter().flatten().filter(|volume| volume.name != WORK_SECRET_VOLUME) {
        collector.add_volume(volume);
    }
    // The kubelet ignores a missing pull Secret, and the pull may succeed without it.
    collector.consumer = "imagePullSecrets".into();
    for secret in pod.image_pull_secrets.iter().flatten() {
        collector.add_reference(DependencyKind::Secret, &secret.name, None, Some(true));
    }
    collector.dependencies
}

#[derive(Default)]
struct Collector {
    dependencies: BTreeSet<Dependency>,
    /// The [`Dependency::consumer`] of the references that are added next.
    consumer: String,
}

impl Collector {
    fn add_container(&mut self, container: &Container) {
        self.consumer = format!("container {}", container.name);
        for source in container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref()) {
            if let Some(secret) = &source.secret_key_ref {
                self.add_reference(DependencyKind::Secret, &secret.name, Some(&secret.key), secret.optional);
            }
            if let Some(map) = &source.config_map_key_ref {
                self.add_reference(DependencyKind::ConfigMap, &map.name, Some(&map.key), map.optional);
            }
        }
        for source in container.env_from.iter().flatten() {
            if let Some(secret) = &source.secret_ref {
                self.add_reference(DependencyKind::Secret, &secret.name, None, secret.optional);
            }
            if let Some(map) = &source.config_map_ref {
                self.add_reference(DependencyKind::ConfigMap, &map.name, None, map.optional);
            }
        }
    }

    fn add_volume(&mut self, volume: &Volume) {
        self.consumer = format!("volume {}", volume.name);
        if let Some(secret) = &volume.secret
            && let Some(name) = &secret.secret_name
        {
            self.add_items(DependencyKind::Secret, name, secret.items.as_deref(), secret.optional);
        }
        if let Some(map) = &volume.config_map {
            self.add_items(DependencyKind::ConfigMap, &map.name, map.items.as_deref(), map.optional);
        }
        for source in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            if let Some(secret) = &source.secret {
                self.add_items(DependencyKind::Secret, &secret.name, secret.items.as_deref(), secret.optional);
            }
            if let Some(map) = &source.config_map {
                self.add_items(DependencyKind::ConfigMap, &map.name, map.items.as_deref(), map.optional);
            }
        }
        if let Some(secret) = volume.csi.as_ref().and_then(|csi| csi.node_publish_secret_ref.as_ref()) {
            self.add_reference(DependencyKind::Secret, &secret.name, None, None);
        }
    }

    /// A volume without `items` projects every key.
    fn add_items(&mut self, kind: DependencyKind, name: &str, items: Option<&[KeyToPath]>, optional: Option<bool>) {
        match items.unwrap_or_default() {
            [] => self.add_reference(kind, name, None, optional),
            items => items.iter().for_each(|item| self.add_reference(kind, name, Some(&item.key), optional)),
        }
    }

    fn add_reference(&mut self, kind: DependencyKind, name: &str, key: Option<&str>, optional: Option<bool>) {
        self.dependencies.insert(Dependency {
            kind,
            name: name.into(),
            key: key.map(String::from),
            is_optional: optional == Some(true),
            consumer: self.consumer.clone(),
        });
    }
}
