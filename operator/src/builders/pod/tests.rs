use std::collections::BTreeMap;

use runner_protocol::{HooksConfig, RunnerConfig, ValidationError, paths};
use serde_json::{Value, json};

use super::{
    containers::{HOOKS_CONTAINER, RUNNER_CONTAINER, SANDBOX_CONTAINER, SEED_CONTAINER},
    spec::{BASE_GRACE_PERIOD_SECONDS, build_unnamed_pod},
    volumes::{HOOKS_SOCKET_VOLUME, TOOLS_SOCKET_VOLUME},
};
use crate::config::{Config, ProxyConfig};

const DEFAULT_IMAGE: &str = "example.com:5000/operator-sandbox:1@sha256:0123";

fn try_build_pod(spec: Value) -> Result<Value, ValidationError> {
    try_build_pod_with_default_image(spec, DEFAULT_IMAGE)
}

fn try_build_pod_with_default_image(mut spec: Value, default_image: &str) -> Result<Value, ValidationError> {
    spec["environmentId"] = json!("env_1");
    spec["environmentKeySecretRef"] = json!({"name": "key"});
    let config = Config {
        runner_image: "example.com:5000/operator".into(),
        sandbox_image: default_image.into(),
        extra_ca_pem: Some("PEM".into()),
        proxy: ProxyConfig { https: "http://proxy:3128".into(), ..ProxyConfig::default() },
        ..Config::default()
    };
    build_unnamed_pod(&serde_json::from_value(spec).unwrap(), &config, None).map(|pod| json!(pod))
}

fn build_pod(spec: Value) -> Value {
    try_build_pod(spec).unwrap()
}

fn build_pod_with_hooks(template: Value) -> Value {
    let hooks = json!({"afterRun": {"command": ["sh", "-c", "echo $(HOME)"], "timeout": "1m"}});
    build_pod(json!({"hooks": hooks, "podTemplate": template}))
}

fn find_by_name<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

fn get_container<'a>(pod: &'a Value, name: &str) -> &'a Value {
    find_by_name(&pod["spec"]["containers"], name)
}

fn get_variable<'a>(pod: &'a Value, container_name: &str, name: &str) -> &'a str {
    find_by_name(&get_container(pod, container_name)["env"], name)["value"].as_str().unwrap()
}

#[test]
fn each_directory_is_mounted_only_by_the_containers_that_need_it() {
    let pod = build_pod_with_hooks(json!({}));
    let mut accesses = BTreeMap::<&str, Vec<String>>::new();
    for container in pod["spec"]["containers"].as_array().unwrap() {
        for mount in container["volumeMounts"].as_array().unwrap() {
            let volume = mount["name"].as_str().unwrap();
            assert!(!find_by_name(&pod["spec"]["volumes"], volume).is_null(), "{volume}");
            let directory = mount["subPath"].as_str().unwrap_or(volume);
            let access = if mount["readOnly"] == true { "reads" } else { "writes" };
            accesses.entry(directory).or_default().push(format!("{} {access}", container["name"].as_str().unwrap()));
        }
    }
    let expected = json!({
        "sandbox-work": ["runner reads"],
        "state": ["runner writes"],
        "sandbox-shared": ["runner writes", "sandbox reads", "hooks reads"],
        "sandbox-cas": ["runner reads", "sandbox reads", "hooks reads"],
        "sandbox-tools": ["runner writes", "sandbox reads"],
        "sandbox-hooks": ["runner writes", "hooks writes"],
        "workspace": ["runner writes", "sandbox writes", "hooks writes"],
        "memory": ["runner writes", "sandbox writes"],
        "home": ["sandbox writes"],
        "sandbox-shm": ["sandbox writes"],
        "sandbox-var-tmp": ["sandbox writes"],
        "sandbox-tmp-runner": ["runner writes"],
        "sandbox-tmp-sandbox": ["sandbox writes"],
        "sandbox-tmp-hooks": ["hooks writes"],
    });
    assert_eq!(json!(accesses), expected);
}

#[test]
fn every_container_is_restricted_and_has_limits_and_run_as_root_relaxes_only_the_sandbox() {
    let restricted =
        json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
    for run_as_root in [false, true] {
        let pod = build_pod_with_hooks(json!({"runAsRoot": run_as_root, "hostUsers": !run_as_root}));
        assert_eq!(pod["spec"]["securityContext"]["runAsNonRoot"], !run_as_root);
        for name in [RUNNER_CONTAINER, SANDBOX_CONTAINER, HOOKS_CONTAINER] {
            let container = get_container(&pod, name);
            let is_relaxed = run_as_root && name == SANDBOX_CONTAINER;
            assert_eq!(container["securityContext"] == restricted, !is_relaxed, "{name}");
            assert_eq!(get_variable(&pod, name, "HTTPS_PROXY"), "http://proxy:3128");
            for field in ["requests", "limits"] {
                let resource_names: Vec<_> = container["resources"][field].as_object().unwrap().keys().collect();
                assert_eq!(resource_names, ["cpu", "ephemeral-storage", "memory"]);
            }
        }
    }
}

#[test]
fn a_default_never_makes_a_request_exceed_its_limit() {
    let resources = json!({"requests": {"memory": "8Gi"}, "limits": {"cpu": "50m"}});
    let pod = build_pod(json!({"workspace": {"type": "Ephemeral"}, "podTemplate": {"resources": resources}}));
    let expected = json!({
        "requests": {"cpu": "50m", "memory": "8Gi", "ephemeral-storage": "256Mi"},
        "limits": {"cpu": "50m", "memory": "8Gi", "ephemeral-storage": (14_u64 << 30).to_string()},
    });
    assert_eq!(get_container(&pod, SANDBOX_CONTAINER)["resources"], expected);
}

#[test]
fn the_runner_can_parse_its_configuration() {
    let pod = build_pod(json!({
        "maxIdle": "1h30m",
        "memory": {"syncDeletions": "log_only"},
        "tools": {"allowedRoots": ["/data"], "logInputs": true, "maxBashTimeout": "2h"},
        "customTools": {"tools": [{"name": "count", "command": ["wc"]}]},
        "hooks": {"setup": {"command": ["true"]}},
    }));
    let config = RunnerConfig::parse(get_variable(&pod, RUNNER_CONTAINER, RunnerConfig::VARIABLE)).unwrap();
    assert_eq!(config.max_idle.unwrap().get().as_secs(), 5400);
    assert_eq!(config.start_deadline.unwrap().get().as_secs(), 900);
    assert_eq!(json!(config.memory), json!({"syncDeletions": "log_only"}));
    assert_eq!(config.tools.allowed_roots, ["/data", "/"]);
    assert!(config.tools.log_inputs && config.tools.read_only_roots.is_empty());
    assert_eq!(config.tools.max_bash_timeout.unwrap().get().as_secs(), 7200);
    assert!(config.custom_tools.declared_names().eq(["count"]));
    assert_eq!(config.paths.hooks_socket, Some(paths::HOOKS_SOCKET.into()));
}

#[test]
fn the_runner_gets_the_limits_of_the_sandbox_and_an_ephemeral_workspace_does_not_count_as_tmp() {
    for kind in ["Persistent", "Ephemeral"] {
        let pod = build_pod(json!({"workspace": {"type": kind}}));
        let config = RunnerConfig::parse(get_variable(&pod, RUNNER_CONTAINER, RunnerConfig::VARIABLE)).unwrap();
        let expected = json!({"memoryBytes": 2_u64 << 30, "tmpBytes": 4_u64 << 30, "workspaceBytes": 10_u64 << 30});
        assert_eq!(json!(config.limits), expected, "{kind}");
    }
}

#[test]
fn a_value_that_no_pod_could_use_is_rejected_with_its_field() {
    let long_text = "x".repeat(151_000);
    let tool = json!({"name": "a", "command": ["x"]});
    let hook = json!({"command": ["x"]});
    let ports = json!([{"port": 80}]);
    for (spec, expected_field) in [
        (
            json!({"customTools": {"tools": [{"name": "a", "command": ["x"], "timeout": "10m"}]}}),
            "customTools.tools[0].timeout",
        ),
        (
            json!({"customTools": {"mcpServers": [{"name": "a", "command": ["x"], "tools": []}]}}),
            "customTools.mcpServers[0].tools",
        ),
        (json!({"hooks": {"setup": {"command": [""]}}}), "hooks.setup.command"),
        (json!({"podTemplate": {"resources": {"limits": {"cpu": "two"}}}}), "podTemplate.resources.limits.cpu"),
        (json!({"workspace": {"type": "Ephemeral", "size": "10GB"}}), "workspace.size"),
        (json!({"workspace": {"size": 10}}), "workspace.size"),
        (json!({"podTemplate": {"env": [{"name": &long_text[..130_000]}]}}), "podTemplate.env"),
        (json!({"customTools": {"tools": [{"name": "a", "command": ["x", long_text]}]}}), "customTools"),
        (
            json!({"customTools": {"tools": [tool], "mcpServers": [{"name": "s", "command": ["x"], "tools": ["a"]}]}}),
            "customTools.mcpServers[0].tools[0]",
        ),
        (json!({"tools": {"allowedRoots": [long_text]}}), "tools"),
        (json!({"hooks": {"setup": hook, "afterRun": {"command": ["x", long_text]}}}), "hooks.afterRun.command"),
        (json!({"hooks": {"setup": {"command": ["x"], "timeout": "0s"}}}), "hooks.setup.timeout"),
        (json!({"hooks": {"setup": hook, "env": [{"name": HooksConfig::VARIABLE}]}}), "hooks.env[0].name"),
        (json!({"podTemplate": {"env": [{"name": "A", "value": long_text}]}}), "podTemplate.env[0]"),
        (
            json!({"podTemplate": {"sidecars": [{"name": "a", "env": [{"name": "A", "value": "\0"}]}]}}),
            "podTemplate.sidecars[0].env[0]",
        ),
        (json!({"podTemplate": {"runAsRoot": true, "hostUsers": true}}), "podTemplate.runAsRoot"),
        (json!({"startDeadline": "1s"}), "startDeadline"),
        (json!({"tools": {"maxBashTimeout": "0s"}}), "tools.maxBashTimeout"),
        (json!({"maxRunDuration": "0d"}), "maxRunDuration"),
        (json!({"memory": {"syncInterval": "1ms"}}), "memory.syncInterval"),
        (json!({"network": {"allow": [{"cidr": "10.0.0.1", "ports": ports}]}}), "network.allow[0].cidr"),
        (json!({"network": {"allow": [{"ports": ports}]}}), "network.allow[0].cidr"),
        (json!({"profiles": [{"name": "a"}, {"name": "a"}]}), "profiles"),
    ] {
        assert_eq!(try_build_pod(spec).unwrap_err().field, expected_field);
    }
}

#[test]
fn a_hook_command_is_not_expanded_and_its_timeout_extends_the_grace_period() {
    let pod = build_pod_with_hooks(json!({}));
    let config: Value = serde_json::from_str(get_variable(&pod, HOOKS_CONTAINER, HooksConfig::VARIABLE)).unwrap();
    assert_eq!(config, json!({"afterRun": {"command": ["sh", "-c", "echo $$(HOME)"], "timeout": "60s"}}));
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], BASE_GRACE_PERIOD_SECONDS + 60);
}

#[test]
fn the_start_scripts_use_the_paths_of_the_runner_protocol() {
    let pod = build_pod_with_hooks(json!({}));
    for (name, socket) in [(SANDBOX_CONTAINER, paths::TOOLS_SOCKET), (HOOKS_CONTAINER, paths::HOOKS_SOCKET)] {
        let command = get_container(&pod, name)["command"].to_string();
        for path in [paths::PUBLISHED_BINARY, paths::EXTRA_CA_FILE, socket] {
            assert!(command.contains(path), "{name}: {path}");
        }
    }
}

#[test]
fn a_pod_without_hooks_has_no_hook_container_volume_or_setting() {
    assert!(!build_pod(json!({})).to_string().contains("hooks"));
}

#[test]
fn with_a_runtime_class_the_socket_volumes_are_in_the_guest_kernel() {
    let pod = build_pod_with_hooks(json!({"runtimeClassName": "gvisor"}));
    for volume in [TOOLS_SOCKET_VOLUME, HOOKS_SOCKET_VOLUME] {
        assert_eq!(find_by_name(&pod["spec"]["volumes"], volume)["emptyDir"]["medium"], "Memory");
        assert_eq!(pod["metadata"]["annotations"][format!("dev.gvisor.spec.mount.{volume}.share")], "pod");
    }
}

fn find_sandbox_mounts<'a>(pod: &'a Value, mount_path: &str) -> Vec<&'a Value> {
    let mounts = get_container(pod, SANDBOX_CONTAINER)["volumeMounts"].as_array().unwrap();
    mounts.iter().filter(|mount| mount["mountPath"] == mount_path).collect()
}

#[test]
fn every_image_but_our_own_default_gets_the_seed_container_and_its_user_database() {
    for (spec, default_image, is_seeded) in [
        (json!({}), DEFAULT_IMAGE, false),
        (json!({"image": DEFAULT_IMAGE}), DEFAULT_IMAGE, false),
        (json!({"image": "example.com:5000/operator-sandbox:derived"}), DEFAULT_IMAGE, true),
        (json!({"image": "python:3.13"}), DEFAULT_IMAGE, true),
        (json!({}), "example.com:5000/team-sandbox:1", true),
    ] {
        let pod = try_build_pod_with_default_image(spec, default_image).unwrap();
        let seed = find_by_name(&pod["spec"]["initContainers"], SEED_CONTAINER);
        assert_eq!(!seed.is_null(), is_seeded, "{}", get_container(&pod, SANDBOX_CONTAINER)["image"]);
        for mount_path in ["/etc/passwd", "/etc/group"] {
            let access: Vec<_> =
                find_sandbox_mounts(&pod, mount_path).iter().map(|mount| mount["readOnly"] == true).collect();
            assert_eq!(access, Vec::from_iter(is_seeded.then_some(true)));
        }
    }
}

#[test]
fn the_seed_container_runs_first_as_the_sandbox_does_but_without_its_variables_and_mounts() {
    let template = json!({
        "env": [{"name": "TOKEN", "value": "placeholder"}, {"name": "HOME", "value": "/workspace/home"}],
        "envFrom": [{"secretRef": {"name": "tokens"}}],
        "sidecars": [{"name": "proxy", "image": "proxy"}],
    });
    let pod = build_pod(json!({"image": "node", "podTemplate": template, "workspace": {"copyFromImage": false}}));
    let (seed, sandbox) = (&pod["spec"]["initContainers"][0], get_container(&pod, SANDBOX_CONTAINER));
    for field in ["image", "securityContext", "resources"] {
        assert_eq!(seed[field], sandbox[field], "{field}");
    }
    assert_eq!(seed["env"], json!([{"name": "__sandbox_home", "value": "/workspace/home"}]));
    assert!(seed["envFrom"].is_null() && seed["restartPolicy"].is_null());
    assert_eq!(seed["args"][4], "skip");
    let mounts = seed["volumeMounts"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(mounts.iter().map(|mount| mount["subPath"].as_str().unwrap())),
        ["workspace", "home", "seed"]
    );
}

#[test]
fn root_keeps_the_writable_passwd_file_of_its_image() {
    let pod = build_pod(json!({"image": "debian", "podTemplate": {"runAsRoot": true, "hostUsers": false}}));
    assert!(find_sandbox_mounts(&pod, "/etc/passwd").is_empty());
}

#[test]
fn a_mount_of_the_user_replaces_an_optional_one() {
    for mount_path in ["/dev/shm", "/var/tmp", "/etc/passwd", "/etc/group"] {
        let mount = json!({"name": "own", "mountPath": mount_path});
        let pod = build_pod(json!({"image": "debian", "podTemplate": {"volumeMounts": [mount]}}));
        assert_eq!(find_sandbox_mounts(&pod, mount_path), [&mount]);
    }
}

#[test]
fn shared_memory_is_half_of_the_memory_limit_and_at_least_64_mebibytes() {
    for (limit, expected_size) in [("2Gi", "1024Mi"), ("1G", "476Mi"), ("100Mi", "64Mi")] {
        let pod = build_pod(json!({"podTemplate": {"resources": {"limits": {"memory": limit}}}}));
        let source = &find_by_name(&pod["spec"]["volumes"], "sandbox-shm")["emptyDir"];
        assert_eq!(*source, json!({"medium": "Memory", "sizeLimit": expected_size}));
    }
}

#[test]
fn the_dns_settings_reach_the_pod() {
    let dns_config = json!({"nameservers": ["10.0.0.2"], "searches": ["svc.cluster.local"]});
    let pod = build_pod(json!({"podTemplate": {"dnsPolicy": "None", "dnsConfig": dns_config}}));
    assert_eq!((&pod["spec"]["dnsPolicy"], &pod["spec"]["dnsConfig"]), (&json!("None"), &dns_config));
}

#[test]
fn a_platform_user_has_no_fixed_id_and_gets_a_name_from_the_seed_container() {
    let pod = build_pod(json!({"podTemplate": {"runAsPlatformUser": true}}));
    let context = &pod["spec"]["securityContext"];
    assert!(["runAsUser", "runAsGroup", "fsGroup"].iter().all(|field| context.get(field).is_none()));
    assert_eq!(context["runAsNonRoot"], true);
    assert!(!find_by_name(&pod["spec"]["initContainers"], SEED_CONTAINER).is_null());
    assert!(get_container(&pod, SANDBOX_CONTAINER)["volumeMounts"].to_string().contains("/etc/passwd"));
}
