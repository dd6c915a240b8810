//! Feeds the environment's planner extreme specs, stored statuses, quotas and API responses.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use sandbox_operator::{
    builders::{Owner, Template},
    cache::{
        CacheKey, EnvironmentObjects, ObjectVersion, PodQuotaUsage, PodView, Presence, PvcView, QuotaView, Store, View,
    },
    clock::Now,
    config::Config,
    controllers::environment::{
        planner::{PlannedAction, plan},
        poll_decision::{decide_poll, update_quota_wait},
        snapshot::{Environment, NamespaceQuotas, Snapshot},
        state::{Admission, KeyState, QueueState, StateEvent, ValidatedProfile, Validation},
    },
    crd::{DEFAULT_PROFILE, EnvironmentSpec, Reason, SandboxSession, SelfHostedEnvironment},
};
use serde::Deserialize;
use serde_json::{from_value, json};
use tokio::time::Instant;

use crate::generator::{Conformance, SpecGenerator, load_spec_schema};

const SEED_COUNT: u64 = 300;
const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn choose<T, const N: usize>(choices: [T; N]) -> T {
    fastrand::choice(choices).unwrap()
}

fn draw_time() -> Timestamp {
    choose([Timestamp::MIN, Timestamp::UNIX_EPOCH, NOW, Timestamp::MAX])
}

fn insert_view<V: View>(store: &mut Arc<Store<V>>, name: &str, view: V) {
    let version = ObjectVersion { uid: name.into(), resource_version: 1 };
    Arc::make_mut(store).insert(name, version, view, Presence::Present, Instant::now());
}

fn draw_session(name: &str) -> SandboxSession {
    let time = || Time(choose([Timestamp::UNIX_EPOCH, NOW, Timestamp::MAX]));
    let run = json!({"workId": "", "baseUrl": "", "profile": choose(["", "unknown"]), "claimedAt": time(), "waitingSince": time()});
    let status = json!({
        "phase": choose(["Pending", "Starting", "Running", "Stopping", "Failing", "Sleeping", "Ended"]),
        "since": time(),
        "reason": choose([Reason::WaitingForSlot, Reason::WaitingForQuota, Reason::WaitingForStorage, Reason::PodRefused]),
        "runs": u32::MAX,
        "run": fastrand::bool().then_some(run),
        "pod": name,
        "retiring": fastrand::bool().then(|| json!({"pod": name})),
        "volumeClaim": name,
    });
    let spec = json!({"environmentId": "env_1", "sessionId": name});
    from_value(json!({"metadata": {"name": name}, "spec": spec, "status": status})).unwrap()
}

fn draw_quotas() -> NamespaceQuotas {
    let draw_amounts = || {
        let amount = || choose(["0", "1n", "4", "-1", "8Ei", "1e999999999", "9999999999999999999999999999Ei"]);
        json!({"pods": amount(), "requests.cpu": amount(), "limits.memory": amount()})
    };
    let quota =
        json!({"metadata": {"name": "quota"}, "spec": {"hard": draw_amounts()}, "status": {"used": draw_amounts()}});
    let mut quotas = Arc::default();
    insert_view(&mut quotas, "quota", QuotaView::from_object(from_value(quota).unwrap()));
    NamespaceQuotas { quotas, competitors: Vec::new() }
}

fn draw_snapshot(resource: SelfHostedEnvironment, profile: &ValidatedProfile) -> Snapshot {
    let mut objects = EnvironmentObjects::default();
    for name in ["a", "b", "c"] {
        let pod = PodView {
            name: name.into(),
            created_at: choose([Timestamp::UNIX_EPOCH, NOW]),
            serving_since: fastrand::bool().then(draw_time),
            template_hash: profile.template.hash.clone(),
            quota_usage: profile.quota_usage.clone(),
            ..Default::default()
        };
        insert_view(&mut objects.pods, name, pod);
        insert_view(&mut objects.pvcs, name, PvcView { requested_bytes: u64::MAX, ..Default::default() });
        insert_view(&mut objects.sessions, name, draw_session(name));
    }
    let key = CacheKey { namespace: "agents".into(), id: "env_1".into() };
    Snapshot {
        now: Now { wall: NOW, monotonic: Instant::now() },
        environment: Environment::new(key, Arc::new(resource), Arc::default()),
        objects,
        network_policy: None,
        peers: Vec::new(),
        is_rate_limited: choose([false, false, false, true]),
        quotas: fastrand::bool().then(draw_quotas),
    }
}

/// After an edit, the planner sees the new spec beside the template of the previous one, until it is validated.
fn build_last_valid_profile(resource: &SelfHostedEnvironment) -> ValidatedProfile {
    let previous_spec = crate::parse_spec(json!({}));
    let specs = [&resource.spec, &previous_spec];
    let template = specs.into_iter().find_map(|spec| Template::new(spec, &Config::default(), None).ok()).unwrap();
    let pod = template.build_trial_pod(Owner::Environment(resource), "trial").spec.unwrap();
    let quota_usage = Arc::new(PodQuotaUsage::from_spec(&pod));
    ValidatedProfile { template: Arc::new(template), quota_usage, admission: Admission::Admitted }
}

#[test]
fn no_spec_status_quota_or_response_makes_the_planner_panic() {
    let schema = load_spec_schema();
    let mut generators = [Conformance::Schema, Conformance::Malformed].map(SpecGenerator::new);
    let mut status_count = 0;
    for seed in 0..SEED_COUNT {
        // The test harness prints this only if the test fails.
        println!("seed {seed}");
        fastrand::seed(seed);
        let Ok(spec) = EnvironmentSpec::deserialize(generators[seed as usize % 2].generate_spec(&schema, seed)) else {
            continue;
        };
        let resource = SelfHostedEnvironment::new("coding", spec);
        let profile = build_last_valid_profile(&resource);
        let mut snapshot = draw_snapshot(resource, &profile);
        let queue = QueueState { depth: choose([0, u32::MAX]), oldest_queued_at: Some(draw_time()) };
        let mut events = vec![StateEvent::KeyChecked(KeyState::Accepted), StateEvent::QueueMeasured(queue)];
        for _ in 0..3 {
            for event in events.drain(..) {
                Arc::make_mut(&mut snapshot.environment.state).apply_event(event, snapshot.now.monotonic);
            }
            let usage = snapshot.compute_usage();
            usage.has_slot_for("a", snapshot.environment.resource.spec.max_sessions);
            update_quota_wait(&snapshot, &decide_poll(&snapshot, &usage));
            let plan = plan(&snapshot);
            assert!(plan.requeue_at > snapshot.now.monotonic, "the environment would be reconciled without a pause");
            events.push(StateEvent::WarmPoolPlanned(plan.warm_pool));
            for action in plan.actions {
                if let PlannedAction::Validate(inputs) = action {
                    let profiles = [(DEFAULT_PROFILE.into(), profile.clone())].into();
                    events.push(StateEvent::Validated(Box::new(Validation {
                        inputs: *inputs,
                        problem: None,
                        profiles,
                    })));
                } else {
                    status_count += u64::from(matches!(action, PlannedAction::WriteStatus(_)));
                }
            }
            snapshot.now.monotonic += Duration::from_secs(1);
        }
    }
    assert!(status_count > SEED_COUNT, "only {status_count} plans wrote a status");
}
