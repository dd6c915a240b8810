//! Seeded property tests from the CRD's schema, through the builders, to the runner's configuration.

mod generator;
mod planner_input;

use std::{collections::BTreeMap, process::Command};

use generator::{Conformance, SpecGenerator, load_spec_schema};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Container;
use runner_protocol::{HooksConfig, RunnerConfig};
use sandbox_operator::{
    builders::{HOOKS_CONTAINER, Owner, RUNNER_CONTAINER, Template, build_network_policy},
    config::Config,
    crd::{EnvironmentDefaults, EnvironmentSpec, SelfHostedEnvironment},
};
use serde::Deserialize;
use serde_json::{Value, json};

const SEED_COUNT: u64 = 600;

/// Generates a spec without the fields that cannot be inherited. It is empty for even seeds.
fn generate_defaults(generator: &mut SpecGenerator, schema: &Value, seed: u64) -> Value {
    let mut defaults = if seed.is_multiple_of(2) { json!({}) } else { generator.generate_spec(schema, !seed) };
    for (parent, name) in
        [("", "environmentId"), ("", "maxSessions"), ("/environmentKeySecretRef", "name"), ("/network", "enforcement")]
    {
        if let Some(Value::Object(fields)) = defaults.pointer_mut(parent) {
            fields.remove(name);
        }
    }
    defaults
}

/// Runs everything that the operator derives from a spec, and returns the containers of each valid profile.
fn build_containers(spec: &EnvironmentSpec, defaults: &EnvironmentDefaults) -> Vec<Container> {
    let environment = SelfHostedEnvironment::new("coding", defaults.apply_to(spec));
    let spec = &environment.spec;
    build_network_policy(spec, &Config::default(), &[]);
    let optional_durations = [spec.max_run_duration, spec.max_wait, spec.workspace.idle_retention];
    let durations = optional_durations.into_iter().flatten().map(|duration| duration.get());
    for duration in durations.chain([spec.start_deadline(), spec.max_idle(), spec.workspace.retention()]) {
        Timestamp::now().checked_add(duration).unwrap();
    }
    let profile_specs = spec.profiles.iter().map(|profile| spec.with_profile(profile)).chain([spec.clone()]);
    let templates = profile_specs.filter_map(|spec| Template::new(&spec, &Config::default(), None).ok());
    let list_containers = |template: Template| {
        template.list_dependencies();
        template.build_pvc(Owner::Environment(&environment), "trial");
        let pod = template.build_trial_pod(Owner::Environment(&environment), "trial").spec.unwrap();
        pod.init_containers.into_iter().flatten().chain(pod.containers)
    };
    templates.flat_map(list_containers).collect()
}

/// The container's literal variables, as the kubelet passes them.
fn expand_variables(container: &Container) -> BTreeMap<&str, String> {
    let variables = container.env.iter().flatten();
    variables.map(|variable| (&*variable.name, variable.value.as_deref().unwrap_or("").replace("$$", "$"))).collect()
}

/// Lets the kernel decide whether a process can have these variables.
fn start_process(variables: &BTreeMap<&str, String>) -> std::io::Result<()> {
    Command::new("/bin/sh").args(["-c", ":"]).env_clear().envs(variables).status().map(drop)
}

#[test]
fn whatever_the_schema_accepts_is_readable_and_is_either_invalid_or_starts_a_runner() {
    let (schema, mut generator) = (load_spec_schema(), SpecGenerator::new(Conformance::Schema));
    let (mut invalid_count, mut custom_tools_count, mut hooks_count) = (0, 0, 0);
    for seed in 0..SEED_COUNT {
        let spec = EnvironmentSpec::deserialize(generator.generate_spec(&schema, seed))
            .unwrap_or_else(|error| panic!("seed {seed}: the spec is unreadable: {error}"));
        let defaults = EnvironmentDefaults::try_from(generate_defaults(&mut generator, &schema, seed))
            .unwrap_or_else(|error| panic!("seed {seed}: the operator would not start: {error}"));
        let containers = build_containers(&spec, &defaults);
        invalid_count += usize::from(containers.is_empty());
        for container in &containers {
            let variables = expand_variables(container);
            start_process(&variables).unwrap_or_else(|error| panic!("seed {seed}: {}: {error}", container.name));
            if container.name == RUNNER_CONTAINER {
                let config = RunnerConfig::parse(&variables[RunnerConfig::VARIABLE])
                    .unwrap_or_else(|error| panic!("seed {seed}: the runner would not start: {error}"));
                custom_tools_count += usize::from(config.custom_tools.declared_names().next().is_some());
            } else if container.name == HOOKS_CONTAINER {
                HooksConfig::parse(&variables[HooksConfig::VARIABLE])
                    .unwrap_or_else(|error| panic!("seed {seed}: no hook would run: {error}"));
                hooks_count += 1;
            }
        }
    }
    let counts = [invalid_count, custom_tools_count, hooks_count];
    assert!(counts.iter().all(|&count| count >= 30), "the generator covers too few cases: {counts:?}");
}

#[test]
fn no_malformed_spec_or_default_causes_a_panic() {
    let (schema, mut generator) = (load_spec_schema(), SpecGenerator::new(Conformance::Malformed));
    let mut readable_count = 0;
    for seed in 0..SEED_COUNT {
        // The test harness prints this only if the test fails.
        println!("seed {seed}");
        let defaults = EnvironmentDefaults::try_from(generate_defaults(&mut generator, &schema, seed));
        if let Ok(spec) = EnvironmentSpec::deserialize(generator.generate_spec(&schema, seed)) {
            build_containers(&spec, &defaults.unwrap_or_default());
            readable_count += 1;
        }
    }
    assert!(readable_count >= 100, "only {readable_count} specs reached the builders");
}

fn parse_spec(mut spec: Value) -> EnvironmentSpec {
    spec["environmentId"] = json!("env_1");
    spec["environmentKeySecretRef"] = json!({"name": "key"});
    serde_json::from_value(spec).unwrap()
}

#[test]
fn the_largest_valid_configuration_is_the_largest_that_linux_passes() {
    let find_runner = |padding: String| {
        let spec = parse_spec(json!({"customTools": {"tools": [{"name": "a", "command": ["x", padding]}]}}));
        let containers = build_containers(&spec, &EnvironmentDefaults::default());
        containers.into_iter().find(|container| container.name == RUNNER_CONTAINER)
    };
    let base_length = expand_variables(&find_runner(String::new()).unwrap())[RunnerConfig::VARIABLE].len();
    let max_padding_length = (128 << 10) - RunnerConfig::VARIABLE.len() - "=\0".len() - base_length;
    for character in ["x", "$"] {
        start_process(&expand_variables(&find_runner(character.repeat(max_padding_length)).unwrap())).unwrap();
        assert!(find_runner(character.repeat(max_padding_length + 1)).is_none());
    }
}

/// An earlier CRD accepted these fields, and the year before 0 does not survive a round trip through JSON.
#[test]
fn a_stored_timestamp_in_a_volume_does_not_prevent_a_pod() {
    let metadata = json!({"creationTimestamp": "0000-01-01T00:00:00+23:59", "labels": {"a": "b"}});
    let volume = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"metadata": metadata, "spec": {}}}});
    let spec = parse_spec(json!({"podTemplate": {"volumes": [volume]}}));
    assert!(
        build_containers(&spec, &EnvironmentDefaults::default())
            .iter()
            .any(|container| container.name == RUNNER_CONTAINER)
    );
    let kept_metadata = &json!(spec)["podTemplate"]["volumes"][0]["ephemeral"]["volumeClaimTemplate"]["metadata"];
    assert_eq!(*kept_metadata, json!({"labels": {"a": "b"}}));
}
