//! Tests of the planner through its one entry point, on snapshots that are built by hand.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, from_value, json};
use tokio::time::Instant;

use super::{
    planner::{Plan, PlannedAction, plan},
    poll_decision::{PollDecision, decide_poll, get_reclaim_window},
    snapshot::{Environment, Snapshot},
    state::{Admission, KeyState, StateEvent, ValidatedProfile, Validation},
    usage::ReservedSlot,
};
use crate::{
    builders::Template,
    cache::{CacheKey, NodeState, ObjectVersion, PodView, Presence, Role, SecretView, StartProblem},
    clock::Now,
    config::Config,
    crd::{DEFAULT_PROFILE, EnvironmentStatus, Reason, SelfHostedEnvironment, StatusReason},
};

/// An environment whose planned validations succeed and whose planned statuses are stored.
struct Fixture(Snapshot);

impl Fixture {
    fn new(mut spec: Value) -> Self {
        spec["environmentId"] = "env_1".into();
        spec["environmentKeySecretRef"] = json!({"name": "key"});
        let metadata = json!({"name": "coding", "namespace": "agents", "uid": "1", "generation": 1});
        let resource: SelfHostedEnvironment = from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let key = CacheKey { namespace: "agents".into(), id: "env_1".into() };
        Self(Snapshot {
            now: Now { wall: Timestamp::from_second(1_800_000_000).unwrap(), monotonic: Instant::now() },
            environment: Environment::new(key, Arc::new(resource), Arc::default()),
            objects: Default::default(),
            network_policy: None,
            peers: Vec::new(),
            is_rate_limited: false,
            quotas: None,
        })
    }

    fn new_ready(spec: Value) -> Self {
        let mut fixture = Self::new(spec);
        fixture.record(StateEvent::KeyChecked(KeyState::Accepted));
        fixture.reconcile();
        fixture.advance_clock(Duration::from_secs(1));
        fixture
    }

    fn record(&mut self, event: StateEvent) {
        Arc::make_mut(&mut self.0.environment.state).apply_event(event, self.0.now.monotonic);
    }

    fn advance_clock(&mut self, duration: Duration) {
        self.0.now = Now { wall: self.0.now.wall + duration, monotonic: self.0.now.monotonic + duration };
    }

    fn reconcile(&mut self) -> Plan {
        let plan = plan(&self.0);
        self.record(StateEvent::WarmPoolPlanned(plan.warm_pool.clone()));
        for action in &plan.actions {
            match action {
                PlannedAction::Validate(inputs) => {
                    let spec = &self.0.environment.resource.spec;
                    let profiles =
                        spec.profiles.iter().map(|profile| (profile.name.clone(), spec.with_profile(profile)));
                    let profiles = profiles.chain([(DEFAULT_PROFILE.into(), spec.clone())]).map(|(name, spec)| {
                        let template = Arc::new(Template::new(&spec, &Config::default(), None).unwrap());
                        (
                            name,
                            ValidatedProfile { template, quota_usage: Arc::default(), admission: Admission::Admitted },
                        )
                    });
                    let validation =
                        Validation { inputs: (**inputs).clone(), problem: None, profiles: profiles.collect() };
                    self.record(StateEvent::Validated(Box::new(validation)));
                }
                PlannedAction::WriteStatus(update) => {
                    Arc::make_mut(&mut self.0.environment.resource).status = Some(update.status.clone());
                    self.record(StateEvent::StatusWritten);
                }
                PlannedAction::CreateWarmPod(_)
                | PlannedAction::DeleteWarmPod(_)
                | PlannedAction::ExplainStuckPods(_) => {}
            }
        }
        plan
    }

    fn get_template_hash(&self, profile: &str) -> String {
        self.0.environment.state.get_profile(profile).unwrap().template.hash.clone()
    }

    fn build_warm_pod(&self, name: &str, profile: &str) -> PodView {
        PodView {
            name: name.into(),
            uid: name.into(),
            created_at: self.0.now.wall,
            role: Role::Warm,
            template_hash: self.get_template_hash(profile),
            node: NodeState::Reachable,
            serving_since: Some(self.0.now.wall),
            ..Default::default()
        }
    }

    fn insert_warm_pod(&mut self, pod: PodView) {
        let (name, now) = (pod.name.clone(), self.0.now);
        let version = ObjectVersion { uid: name.clone(), resource_version: 1 };
        let secret = SecretView {
            name: name.clone(),
            resource_version: None,
            created_at: now.wall,
            session: None,
            pod_uid: Some(pod.uid.clone()),
            base_url: None,
            assignment: None,
        };
        let objects = &mut self.0.objects;
        Arc::make_mut(&mut objects.pods).insert(&name, version.clone(), pod, Presence::Present, now.monotonic);
        Arc::make_mut(&mut objects.secrets).insert(&name, version, secret, Presence::Present, now.monotonic);
    }

    fn get_status(&self) -> &EnvironmentStatus {
        self.0.environment.resource.status.as_ref().unwrap()
    }

    fn decide_poll(&self) -> PollDecision {
        decide_poll(&self.0, &self.0.compute_usage())
    }
}

fn count_creations(plan: &Plan) -> usize {
    plan.actions.iter().filter(|action| matches!(action, PlannedAction::CreateWarmPod(_))).count()
}

fn list_deletions(plan: &Plan) -> Vec<&str> {
    let names = plan.actions.iter().filter_map(|action| match action {
        PlannedAction::DeleteWarmPod(name) => Some(name.as_str()),
        _ => None,
    });
    names.collect()
}

fn reserve_slot(session_name: &str, warm_pod: Option<&str>) -> StateEvent {
    let warm_pod = warm_pod.map(String::from);
    StateEvent::SlotReserved(ReservedSlot { session_name: session_name.into(), profile: String::new(), warm_pod })
}

#[test]
fn a_settled_environment_plans_no_action() {
    let mut fixture = Fixture::new_ready(json!({}));
    fixture.reconcile();
    assert!(fixture.get_status().is_ready());
    fixture.advance_clock(Duration::from_secs(60));
    assert!(fixture.reconcile().actions.is_empty());
}

#[test]
fn a_new_leader_keeps_the_status_and_the_warm_pods_until_it_has_validated() {
    let mut fixture = Fixture::new_ready(json!({"warmPool": {"size": 1}}));
    fixture.insert_warm_pod(fixture.build_warm_pod("warm", DEFAULT_PROFILE));
    fixture.reconcile();

    fixture.0.environment.state = Arc::default();

    std::assert_matches!(fixture.reconcile().actions[..], [PlannedAction::Validate(_)]);
}

#[test]
fn an_edit_of_the_spec_does_not_interrupt_ready() {
    let mut fixture = Fixture::new_ready(json!({}));
    fixture.reconcile();
    Arc::make_mut(&mut fixture.0.environment.resource).metadata.generation = Some(2);
    let observed_generations = [(); 2].map(|()| {
        fixture.advance_clock(Duration::from_secs(1));
        fixture.reconcile();
        assert!(fixture.get_status().is_ready());
        fixture.get_status().observed_generation
    });
    assert_eq!(observed_generations, [1, 2]);
}

#[test]
fn a_storage_quota_does_not_close_the_breaker_while_a_pod_is_stuck() {
    let mut fixture = Fixture::new_ready(json!({}));
    let problem = StartProblem { reason: StatusReason::new(Reason::ImagePullFailed, ""), is_transient: false };
    let pod = fixture.build_warm_pod("stuck", DEFAULT_PROFILE);
    fixture.insert_warm_pod(PodView { serving_since: None, start_problem: Some(problem), ..pod });
    fixture.reconcile();

    fixture.record(StateEvent::WarmPvcOverQuota { template_hash: fixture.get_template_hash(DEFAULT_PROFILE) });

    std::assert_matches!(fixture.decide_poll(), PollDecision::NotReady(_));
    fixture.reconcile();
    std::assert_matches!(fixture.decide_poll(), PollDecision::NotReady(_));
}

#[test]
fn the_conditions_follow_the_poll_decision() {
    let refused = KeyState::Failing(StatusReason::new(Reason::KeyRefused, ""));
    for (spec, event, expected_ready, expected_claiming_reason) in [
        (json!({}), None, true, "Polling"),
        (json!({"suspend": true}), None, true, "Suspended"),
        (json!({"maxSessions": 1}), Some(reserve_slot("a", None)), true, "AtMaxSessions"),
        (json!({}), Some(StateEvent::KeyChecked(refused)), false, "KeyRefused"),
    ] {
        let mut fixture = Fixture::new_ready(spec);
        event.into_iter().for_each(|event| fixture.record(event));
        fixture.reconcile();
        let claiming = &fixture.get_status().conditions[1];
        assert_eq!((fixture.get_status().is_ready(), &*claiming.reason), (expected_ready, expected_claiming_reason));
        assert_eq!(claiming.status == "True", fixture.decide_poll() == PollDecision::Poll);
    }
}

#[test]
fn a_repeated_api_failure_writes_the_status_once() {
    let mut fixture = Fixture::new_ready(json!({}));
    let action_counts = ["request-id: 1", "request-id: 2"].map(|message| {
        fixture.record(StateEvent::KeyChecked(KeyState::Failing(StatusReason::new(Reason::KeyRefused, message))));
        fixture.advance_clock(Duration::from_secs(1));
        fixture.reconcile().actions.len()
    });
    assert_eq!(action_counts, [1, 0]);
}

#[test]
fn status_writes_are_spaced_and_the_last_change_is_not_lost() {
    let mut fixture = Fixture::new_ready(json!({}));
    fixture.reconcile();
    fixture.record(reserve_slot("a", None));

    let plan = fixture.reconcile();
    assert!(plan.actions.is_empty());
    fixture.advance_clock(plan.requeue_at - fixture.0.now.monotonic);
    fixture.reconcile();

    assert_eq!(fixture.get_status().sessions.active, 1);
}

#[test]
fn the_pool_grows_in_batches_and_deletes_surplus_and_outdated_pods() {
    assert_eq!(count_creations(&Fixture::new_ready(json!({"warmPool": {"size": 20}})).reconcile()), 8);

    let mut fixture = Fixture::new_ready(json!({"warmPool": {"size": 1}}));
    fixture.insert_warm_pod(fixture.build_warm_pod("kept", DEFAULT_PROFILE));
    fixture.advance_clock(Duration::from_secs(1));
    fixture.insert_warm_pod(fixture.build_warm_pod("surplus", DEFAULT_PROFILE));
    fixture.insert_warm_pod(PodView {
        template_hash: "old".into(),
        ..fixture.build_warm_pod("outdated", DEFAULT_PROFILE)
    });
    assert_eq!(list_deletions(&fixture.reconcile()), ["outdated", "surplus"]);
}

#[test]
fn a_stream_of_sessions_delays_a_refill_only_once() {
    let mut fixture = Fixture::new_ready(json!({"warmPool": {"size": 1}}));
    fixture.insert_warm_pod(fixture.build_warm_pod("warm", DEFAULT_PROFILE));
    fixture.record(reserve_slot("a", Some("warm")));
    let creation_counts = [(); 3].map(|()| {
        fixture.record(StateEvent::WorkItemDispatched { warm_profile: Some(DEFAULT_PROFILE.into()) });
        let plan = fixture.reconcile();
        fixture.advance_clock(Duration::from_millis(200));
        count_creations(&plan)
    });
    assert_eq!(creation_counts, [0, 0, 1]);
}

#[test]
fn a_stuck_pod_opens_only_the_breaker_of_its_own_template() {
    let mut fixture = Fixture::new_ready(json!({"profiles": [{"name": "gpu", "image": "misspelt"}]}));
    let problem = StartProblem { reason: StatusReason::new(Reason::ImagePullFailed, ""), is_transient: false };
    let stuck_pod =
        PodView { serving_since: None, start_problem: Some(problem), ..fixture.build_warm_pod("stuck", "gpu") };
    fixture.insert_warm_pod(stuck_pod);

    let plan = fixture.reconcile();

    let is_open =
        |profile| plan.warm_pool.templates[&fixture.get_template_hash(profile)].breaker.get_open_reason().is_some();
    assert_eq!([is_open("gpu"), is_open(DEFAULT_PROFILE)], [true, false]);
    assert_eq!(fixture.decide_poll(), PollDecision::Poll);
    let status = fixture.get_status();
    let readiness: Vec<_> =
        status.list_profiles().iter().map(|profile| (&*profile.name, profile.reason.clone())).collect();
    assert_eq!(readiness, [("", None), ("gpu", Some(Reason::ImagePullFailed))]);
    assert!(status.get_ready_condition().unwrap().message.ends_with("; profile gpu is not ready"));

    for index in 0..50 {
        fixture.record(StateEvent::WorkItemDeferred { work_id: index.to_string(), profile: "gpu".into() });
    }
    assert_eq!(get_reclaim_window(&fixture.0.environment.state), Some(Duration::from_secs(50)));
}

#[test]
fn a_stuck_warm_pod_beside_a_ready_one_is_replaced_and_polls_continue() {
    let mut fixture = Fixture::new_ready(json!({"warmPool": {"size": 2}}));
    fixture.insert_warm_pod(fixture.build_warm_pod("ready", DEFAULT_PROFILE));
    fixture.advance_clock(Duration::from_secs(1));
    fixture.insert_warm_pod(PodView { serving_since: None, ..fixture.build_warm_pod("stuck", DEFAULT_PROFILE) });
    fixture.advance_clock(Duration::from_mins(5));

    assert_eq!(list_deletions(&fixture.reconcile()), ["stuck"]);
    assert_eq!(fixture.decide_poll(), PollDecision::Poll);

    let now = fixture.0.now.monotonic;
    Arc::make_mut(&mut fixture.0.objects.pods).mark_missing("stuck", now, now);
    fixture.advance_clock(Duration::from_secs(1));
    assert_eq!(count_creations(&fixture.reconcile()), 1);
}

#[test]
fn an_open_breaker_replaces_its_stuck_trial_pod() {
    let mut fixture = Fixture::new_ready(json!({}));
    let problem = StartProblem { reason: StatusReason::new(Reason::ImagePullFailed, ""), is_transient: false };
    let trial_pod = fixture.build_warm_pod("trial", DEFAULT_PROFILE);
    fixture.insert_warm_pod(PodView { serving_since: None, start_problem: Some(problem), ..trial_pod });
    assert!(list_deletions(&fixture.reconcile()).is_empty());
    assert!(!fixture.get_status().is_ready());

    fixture.advance_clock(Duration::from_mins(5));

    assert_eq!(list_deletions(&fixture.reconcile()), ["trial"]);
}

#[test]
fn an_unreachable_canary_costs_no_warm_pod_even_on_a_new_leader() {
    let mut fixture = Fixture::new_ready(json!({"warmPool": {"size": 1}}));
    fixture.insert_warm_pod(fixture.build_warm_pod("warm", DEFAULT_PROFILE));
    let inputs = fixture.0.environment.state.validation.as_ref().unwrap().result.inputs.clone();
    for (state, expected_template_count) in [(fixture.0.environment.state.clone(), 1), (Arc::default(), 0)] {
        fixture.0.environment.state = state;
        let problem = Some(StatusReason::new(Reason::CanaryUnreachable, ""));
        let validation = Validation { inputs: inputs.clone(), problem, profiles: Default::default() };
        fixture.record(StateEvent::Validated(Box::new(validation)));

        assert!(list_deletions(&fixture.reconcile()).is_empty());
        assert_eq!(fixture.0.environment.state.list_profiles().count(), expected_template_count);
    }
}
