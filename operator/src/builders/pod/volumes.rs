//! The Pod's volumes, and the mounts of each container. A container mounts only what it needs.

use k8s_openapi::{
    api::core::v1::{
        Container, DownwardAPIVolumeFile, DownwardAPIVolumeSource, EmptyDirVolumeSource, ObjectFieldSelector,
        SecretVolumeSource, Volume, VolumeMount,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use runner_protocol::{ResourceLimits, paths};

use crate::{
    config::Config,
    crd::{EnvironmentSpec, Hooks, PodTemplate, annotation},
};

/// The work Secret.
pub const WORK_SECRET_VOLUME: &str = "sandbox-work";
/// The workspace, the home directory, the memory stores and the runner's state: a PVC or an `emptyDir`.
pub const SESSION_VOLUME: &str = "sandbox-session";
/// The files that the runner publishes and only it may change: its binary, and the read-only memory stores.
const SHARED_VOLUME: &str = "sandbox-shared";
pub const TOOLS_SOCKET_VOLUME: &str = "sandbox-tools";
pub const HOOKS_SOCKET_VOLUME: &str = "sandbox-hooks";
const EXTRA_CA_VOLUME: &str = "sandbox-cas";
const VAR_TMP_VOLUME: &str = "sandbox-var-tmp";
const SHARED_MEMORY_VOLUME: &str = "sandbox-shm";

/// The parent of the seed container's mounts.
pub const SEED_MOUNT_DIRECTORY: &str = "/run/sandbox-seed";
/// The size that container runtimes give `/dev/shm`.
const MIN_SHARED_MEMORY_MEBIBYTES: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
enum Access {
    ReadOnly,
    ReadWrite,
}

/// Builds the operator's volumes, with one `/tmp` for each of `containers`, followed by the user's volumes.
pub fn build_volumes(
    spec: &EnvironmentSpec,
    template: &PodTemplate,
    config: &Config,
    containers: &[Container],
    limits: &ResourceLimits,
) -> Vec<Volume> {
    let work_secret = SecretVolumeSource { default_mode: Some(0o400), ..Default::default() };
    let session_source = EmptyDirVolumeSource { size_limit: Some(spec.workspace.size()), medium: None };
    let mut volumes = vec![
        Volume { name: WORK_SECRET_VOLUME.into(), secret: Some(work_secret), ..Default::default() },
        build_empty_dir(SESSION_VOLUME, session_source),
        build_empty_dir(SHARED_VOLUME, EmptyDirVolumeSource::default()),
        build_empty_dir(VAR_TMP_VOLUME, EmptyDirVolumeSource::default()),
        build_shared_memory_volume(limits),
    ];
    for container in containers {
        volumes.push(build_empty_dir(&get_tmp_volume_name(&container.name), EmptyDirVolumeSource::default()));
    }
    // A Unix socket connects two containers only if it is on a file system of the kernel that both run on. Kata's guest
    // kernel provides a volume that is backed by memory. For gVisor, see `build_volume_annotations`.
    let socket_source = match template.runtime_class_name {
        Some(_) => EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: Some(Quantity("1Mi".into())) },
        None => EmptyDirVolumeSource::default(),
    };
    volumes.extend(get_socket_volume_names(spec).map(|name| build_empty_dir(name, socket_source.clone())));
    volumes.extend(config.extra_ca_pem.is_some().then(build_extra_ca_volume));
    volumes.extend(template.volumes.iter().flatten().cloned());
    volumes
}

/// Builds the mount hints that make gVisor's kernel provide the socket volumes. Other runtimes ignore them.
pub fn build_volume_annotations(spec: &EnvironmentSpec, template: &PodTemplate) -> Vec<(String, String)> {
    if template.runtime_class_name.is_none() {
        return Vec::new();
    }
    let hints = [("share", "pod"), ("type", "tmpfs"), ("options", "rw,rprivate")];
    get_socket_volume_names(spec)
        .flat_map(|volume| hints.map(|(hint, value)| (format!("dev.gvisor.spec.mount.{volume}.{hint}"), value.into())))
        .collect()
}

pub fn build_runner_mounts(container_name: &str, spec: &EnvironmentSpec, config: &Config) -> Vec<VolumeMount> {
    let mut mounts = build_common_mounts(container_name, Access::ReadWrite, config);
    mounts.extend([
        build_mount(WORK_SECRET_VOLUME, paths::WORK_SECRET_DIRECTORY, Access::ReadOnly),
        build_mount(TOOLS_SOCKET_VOLUME, paths::TOOLS_SOCKET_DIRECTORY, Access::ReadWrite),
        build_session_mount("memory", paths::MEMORY_DIRECTORY),
        build_session_mount("state", paths::STATE_DIRECTORY),
    ]);
    if spec.hooks.is_some() {
        mounts.push(build_mount(HOOKS_SOCKET_VOLUME, paths::HOOKS_SOCKET_DIRECTORY, Access::ReadWrite));
    }
    mounts
}

pub fn build_sandbox_mounts(container_name: &str, template: &PodTemplate, config: &Config) -> Vec<VolumeMount> {
    let mut mounts = build_common_mounts(container_name, Access::ReadOnly, config);
    mounts.extend([
        build_mount(TOOLS_SOCKET_VOLUME, paths::TOOLS_SOCKET_DIRECTORY, Access::ReadOnly),
        build_session_mount("memory", paths::MEMORY_DIRECTORY),
        build_session_mount("home", paths::HOME_DIRECTORY),
    ]);
    let optional_mounts = [
        build_mount(VAR_TMP_VOLUME, "/var/tmp", Access::ReadWrite),
        build_mount(SHARED_MEMORY_VOLUME, "/dev/shm", Access::ReadWrite),
    ];
    mounts.extend(optional_mounts.into_iter().filter(|mount| !is_replaced_by_user(mount, template)));
    mounts.extend(template.volume_mounts.iter().flatten().cloned());
    mounts
}

/// Mounts the `passwd` and `group` files that the seed container writes over those of the image.
pub fn build_user_database_mounts(template: &PodTemplate) -> Vec<VolumeMount> {
    let build_file_mount = |name: &str| VolumeMount {
        read_only: Some(true),
        ..build_session_mount(&format!("seed/{name}"), &format!("/etc/{name}"))
    };
    ["passwd", "group"]
        .into_iter()
        .map(build_file_mount)
        .filter(|mount| !is_replaced_by_user(mount, template))
        .collect()
}

pub fn build_seed_mounts() -> Vec<VolumeMount> {
    ["workspace", "home", "seed"]
        .map(|name| build_session_mount(name, &format!("{SEED_MOUNT_DIRECTORY}/{name}")))
        .into()
}

fn is_replaced_by_user(mount: &VolumeMount, template: &PodTemplate) -> bool {
    let mut user_mounts = template.volume_mounts.iter().flatten();
    user_mounts.any(|user_mount| user_mount.mount_path.trim_end_matches('/') == mount.mount_path)
}

pub fn build_hooks_mounts(container_name: &str, hooks: &Hooks, config: &Config) -> Vec<VolumeMount> {
    let mut mounts = build_common_mounts(container_name, Access::ReadOnly, config);
    mounts.push(build_mount(HOOKS_SOCKET_VOLUME, paths::HOOKS_SOCKET_DIRECTORY, Access::ReadWrite));
    mounts.extend(hooks.volume_mounts.iter().flatten().cloned());
    mounts
}

fn build_common_mounts(container_name: &str, shared_volume_access: Access, config: &Config) -> Vec<VolumeMount> {
    let mut mounts = vec![
        build_mount(SHARED_VOLUME, paths::SHARED_DIRECTORY, shared_volume_access),
        VolumeMount { name: get_tmp_volume_name(container_name), mount_path: "/tmp".into(), ..Default::default() },
        build_session_mount("workspace", paths::WORKSPACE_DIRECTORY),
    ];
    if config.extra_ca_pem.is_some() {
        mounts.push(build_mount(EXTRA_CA_VOLUME, paths::EXTRA_CA_DIRECTORY, Access::ReadOnly));
    }
    mounts
}

fn build_mount(volume_name: &str, mount_path: &str, access: Access) -> VolumeMount {
    VolumeMount {
        name: volume_name.into(),
        mount_path: mount_path.into(),
        read_only: Some(access == Access::ReadOnly),
        ..Default::default()
    }
}

/// Each directory of the session volume is a separate mount, so that no link or rename can lead from one to another.
fn build_session_mount(sub_path: &str, mount_path: &str) -> VolumeMount {
    VolumeMount {
        name: SESSION_VOLUME.into(),
        mount_path: mount_path.into(),
        sub_path: Some(sub_path.into()),
        ..Default::default()
    }
}

fn build_empty_dir(name: &str, source: EmptyDirVolumeSource) -> Volume {
    Volume { name: name.into(), empty_dir: Some(source), ..Default::default() }
}

/// Its files count as memory and outlive the container, so the size is half of the limit, as on a workstation. It is
/// in whole mebibytes, because the kubelet evicts a Pod whose volume was rounded up to a page and then filled.
fn build_shared_memory_volume(limits: &ResourceLimits) -> Volume {
    let to_size = |byte_count: u64| Quantity(format!("{}Mi", (byte_count >> 21).max(MIN_SHARED_MEMORY_MEBIBYTES)));
    let source = EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: limits.memory_bytes.map(to_size) };
    build_empty_dir(SHARED_MEMORY_VOLUME, source)
}

/// Projects the Pod's [`annotation::EXTRA_CAS`] into a file.
fn build_extra_ca_volume() -> Volume {
    let field_path = format!("metadata.annotations['{}']", annotation::EXTRA_CAS);
    let file = DownwardAPIVolumeFile {
        path: paths::EXTRA_CA_FILE_NAME.into(),
        field_ref: Some(ObjectFieldSelector { field_path, api_version: None }),
        ..Default::default()
    };
    Volume {
        name: EXTRA_CA_VOLUME.into(),
        downward_api: Some(DownwardAPIVolumeSource { items: Some(vec![file]), default_mode: None }),
        ..Default::default()
    }
}

fn get_socket_volume_names(spec: &EnvironmentSpec) -> impl Iterator<Item = &'static str> {
    [TOOLS_SOCKET_VOLUME].into_iter().chain(spec.hooks.is_some().then_some(HOOKS_SOCKET_VOLUME))
}

fn get_tmp_volume_name(container_name: &str) -> String {
    format!("sandbox-tmp-{container_name}")
}
