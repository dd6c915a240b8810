//! A model of one leader's loops: the poller, the session tasks, retention, garbage collection and the warm pool.

use agents_api::WorkState;
use sandbox_operator::{
    cache::{PodView, PvcView, Role, SecretView},
    controllers::{
        environment::{
            usage::{ReservedSlot, SessionUsage},
            warm_pool::{find_obsolete_warm_names, list_unassigned_pods, select_warm_pod},
        },
        garbage_collector::leftovers::{is_leftover_pod, is_leftover_secret},
        session::{StrandedWorkItem, WorkOffer, retention},
    },
    crd::{DEFAULT_PROFILE, Phase, Reason, SessionStatus, WorkspaceKind},
};

use crate::{
    api_session::{Authorization, SESSION_COUNT, SESSION_NAMES},
    fault_schedule::{Millis, draw_bool, trace},
    invariants::InvariantViolation,
    kubernetes::{Conflict, DeletionKind},
    mutation::Mutation,
    node::Pod,
    request::{DelayedRequest, Request},
    session_task::{PolledItem, SessionTask, TaskState},
    world::World,
};

pub const WARM_POD_PREFIX: &str = "warm";
/// A task that makes more decisions than this without time passing is in a busy loop.
const MAX_DECISIONS_PER_STEP: usize = 60;
/// How often retention, garbage collection and the warm pool are reconciled.
const MAINTENANCE_INTERVAL: Millis = 10_000;
const FIRST_HEARTBEAT_TIMEOUT: Millis = 60_000;

#[derive(Default)]
pub struct Operator {
    tasks: [Option<SessionTask>; SESSION_COUNT],
    next_maintenance_at: Millis,
}

impl Operator {
    pub fn into_in_flight_requests(self) -> impl Iterator<Item = Request> {
        self.tasks.into_iter().flatten().filter_map(SessionTask::into_in_flight_request)
    }

    pub fn run_step(&mut self, world: &mut World, delayed: &mut Vec<DelayedRequest>) -> Result<(), InvariantViolation> {
        if world.faults.is_kubernetes_available() {
            world.kubernetes.deliver_watch_events(&world.faults);
            let session_index = fastrand::usize(..SESSION_COUNT);
            self.poll_queue(session_index, world);
            self.request_release(session_index, world);
            if world.faults.now >= self.next_maintenance_at {
                self.next_maintenance_at = world.faults.now + MAINTENANCE_INTERVAL;
                self.reconcile_retention(world);
                self.recover_stranded_items(world);
                collect_garbage(world);
                self.reconcile_warm_pool(world);
            }
        }
        for session_index in 0..SESSION_COUNT {
            self.run_task(session_index, world, delayed)?;
        }
        Ok(())
    }

    /// Runs a session's task until it has to wait.
    fn run_task(
        &mut self,
        session_index: usize,
        world: &mut World,
        delayed: &mut Vec<DelayedRequest>,
    ) -> Result<(), InvariantViolation> {
        let status = get_cached_status(world, session_index);
        if status.is_some_and(|status| status.run.is_some()) {
            self.get_or_start_task(session_index, world);
        }
        let has_slot = status.is_some_and(|status| status.has_reason(&Reason::WaitingForSlot))
            && self.with_usage(world, |usage| {
                usage.has_slot_for(SESSION_NAMES[session_index], world.environment.policy.max_sessions)
            });
        let Some(task) = &mut self.tasks[session_index] else { return Ok(()) };
        for _ in 0..MAX_DECISIONS_PER_STEP {
            match task.reconcile(has_slot, world, delayed) {
                TaskState::Runnable => continue,
                TaskState::Waiting => {}
                TaskState::Finished => self.tasks[session_index] = None,
            }
            return Ok(());
        }
        Err(InvariantViolation::BusyLoop)
    }

    fn get_or_start_task(&mut self, session_index: usize, world: &World) -> &mut SessionTask {
        self.tasks[session_index].get_or_insert_with(|| SessionTask::new(session_index, world.faults.clock.monotonic))
    }

    /// Calls `query` with the production count of slots and assigned Pods.
    fn with_usage<T>(&self, world: &World, query: impl FnOnce(&SessionUsage) -> T) -> T {
        let reserved_slots: Vec<_> = (self.tasks.iter().zip(SESSION_NAMES))
            .filter_map(|(task, session_name)| {
                let warm_pod = task.as_ref()?.get_unacked_offer()?.warm_pod.clone();
                Some(ReservedSlot { session_name: session_name.into(), profile: DEFAULT_PROFILE.into(), warm_pod })
            })
            .collect();
        query(&SessionUsage::compute(&world.kubernetes.snapshot_cache(), &reserved_slots, world.faults.clock.wall))
    }

    fn has_free_slot(&self, world: &World) -> bool {
        self.with_usage(world, |usage| usage.has_free_slot(world.environment.policy.max_sessions))
    }

    fn poll_queue(&mut self, session_index: usize, world: &mut World) {
        // An empty poll has no effect, so the slots are only counted if there is work. That keeps the simulation fast.
        if !world.sessions[session_index].has_pollable_work() || !self.has_free_slot(world) {
            return;
        }
        let has_ended = get_cached_status(world, session_index).is_some_and(|status| status.phase == Phase::Ended);
        let (faults, session) = (&world.faults, &mut world.sessions[session_index]);
        let Ok(Some(work_item)) = faults.send_api_request(|| Ok(session.poll_work())) else { return };
        if has_ended {
            faults.send_api_request(|| session.ack_work()).ok();
            faults.send_api_request(|| session.stop_work(Authorization::EnvironmentKey)).ok();
            return;
        }
        let session_name = SESSION_NAMES[session_index];
        let offer = WorkOffer {
            work_id: String::new(),
            base_url: String::new(),
            has_work_secret: work_item.token.is_some(),
            object_name: format!("{session_name}-{}", faults.now),
            profile: Ok(DEFAULT_PROFILE.into()),
            warm_pod: self.find_warm_pod(world),
        };
        trace!(faults, "{session_name}: polled, token {:?}, warm Pod {:?}", work_item.token, offer.warm_pod);
        let item = PolledItem { offer, token: work_item.token, polled_at: faults.clock.monotonic };
        self.get_or_start_task(session_index, world).inbox = Some(item);
    }

    fn find_warm_pod(&self, world: &World) -> Option<String> {
        let (objects, policy) = (world.kubernetes.snapshot_cache(), &world.environment.policy);
        let template_hash = policy.template_hash.as_ref()?;
        let workspace_kind =
            if policy.has_persistent_workspace { WorkspaceKind::Persistent } else { WorkspaceKind::Ephemeral };
        self.with_usage(world, |usage| {
            Some(select_warm_pod(&objects, usage, template_hash, workspace_kind)?.name.clone())
        })
    }

    /// While every slot is in use, occasionally asks a running session to exit when it is idle.
    fn request_release(&mut self, session_index: usize, world: &World) {
        if draw_bool(0.05)
            && !self.has_free_slot(world)
            && let Some(task) = &mut self.tasks[session_index]
        {
            task.release_requested =
                get_cached_status(world, session_index).is_some_and(|status| status.phase == Phase::Running);
        }
    }

    /// Starts the task of each session that has an action due, or that was archived while it was sleeping.
    fn reconcile_retention(&mut self, world: &World) {
        let (objects, now) = (world.kubernetes.snapshot_cache(), world.faults.clock);
        for (session_index, session_name) in SESSION_NAMES.into_iter().enumerate() {
            let due_at = retention::get_next_action_time(&objects, session_name, Some(&world.environment.policy));
            if due_at.is_some_and(|due_at| now.wall >= due_at) {
                self.get_or_start_task(session_index, world);
            }
            let is_sleeping =
                get_cached_status(world, session_index).is_some_and(|status| status.phase == Phase::Sleeping);
            if is_sleeping && world.sessions[session_index].is_archived {
                self.get_or_start_task(session_index, world).machine.mark_session_ended(now.monotonic);
            }
        }
    }

    /// Reports each work item that has had no heartbeat since its ack, and whose session has no run.
    fn recover_stranded_items(&mut self, world: &World) {
        for (session_index, session) in world.sessions.iter().enumerate() {
            if world.mutation != Some(Mutation::IgnoreStrandedItem)
                && session.work_state == WorkState::Starting
                && world.faults.now >= session.acked_at + FIRST_HEARTBEAT_TIMEOUT
                && get_cached_status(world, session_index).is_some_and(|status| status.run.is_none())
            {
                let item =
                    StrandedWorkItem { state: session.work_state, work_id: String::new(), base_url: String::new() };
                self.get_or_start_task(session_index, world).machine.receive_stranded_item(item);
            }
        }
    }

    /// Deletes obsolete warm Pods, and keeps one usable warm Pod while faults are being injected.
    fn reconcile_warm_pool(&self, world: &mut World) {
        if !world.environment.has_warm_pool {
            return;
        }
        let (obsolete_names, has_usable_pod) = self.with_usage(world, |usage| {
            let objects = world.kubernetes.snapshot_cache();
            let is_current = |hash: &str| world.environment.policy.template_hash.as_deref() == Some(hash);
            let obsolete_names = find_obsolete_warm_names(&objects, usage, is_current, world.faults.clock.wall);
            let has_usable_pod =
                list_unassigned_pods(&objects, usage).iter().any(|pod| !obsolete_names.contains(&pod.name));
            (obsolete_names, has_usable_pod)
        });
        for name in obsolete_names {
            delete_warm_pod(&name, world);
        }
        if !has_usable_pod && world.faults.is_injecting() {
            create_warm_pod(world).expect("a warm Pod's name must be unused");
        }
    }
}

fn get_cached_status(world: &World, session_index: usize) -> Option<&SessionStatus> {
    world.kubernetes.sessions.cache.get(SESSION_NAMES[session_index])?.status.as_ref()
}

/// Deletes at most one leftover Secret and one leftover Pod.
fn collect_garbage(world: &mut World) {
    let World { kubernetes, faults, mutation, .. } = world;
    let objects = kubernetes.snapshot_cache();
    if *mutation != Some(Mutation::SkipSecretDeletion)
        && let Some(secret) =
            objects.secrets.iter().find(|secret| is_leftover_secret(&objects, secret, faults.clock.wall))
    {
        kubernetes.secrets.delete_where(|stored| stored.view.resource_version == secret.resource_version);
    }
    if let Some(pod) = objects.pods.iter().find(|pod| is_leftover_pod(&objects, pod))
        && let Some(uid) = kubernetes.pods.get_cached_uid(&pod.name)
    {
        kubernetes.delete_pod(&pod.name, uid, DeletionKind::Graceful, faults);
    }
}

/// Creates a warm Pod with its PVC and its empty Secret.
fn create_warm_pod(world: &mut World) -> Result<(), Conflict> {
    let World { kubernetes, faults, environment, pods, .. } = world;
    let name = format!("{WARM_POD_PREFIX}-{}", faults.now);
    let pvc_name = environment.policy.has_persistent_workspace.then(|| name.clone());
    if pvc_name.is_some() {
        kubernetes.pvcs.create(&name, |_| PvcView {
            name: name.clone(),
            created_at: faults.clock.wall,
            has_owner: true,
            ..Default::default()
        })?;
    }
    let view = PodView {
        name: name.clone(),
        role: Role::Warm,
        secret_name: name.clone(),
        template_hash: environment.policy.template_hash.clone().unwrap_or_default(),
        ..Default::default()
    };
    let pod = Pod::create(kubernetes, view, pvc_name, faults)?;
    kubernetes.secrets.create(&name, |resource_version| SecretView {
        name: name.clone(),
        resource_version: Some(resource_version.to_string()),
        created_at: faults.clock.wall,
        session: None,
        pod_uid: Some(pod.uid().to_string()),
        base_url: None,
        assignment: None,
    })?;
    kubernetes.secrets.refresh_cache(&name, faults.clock.monotonic);
    pods.push(pod);
    Ok(())
}

/// As in production, nothing is deleted if a session has filled the Secret in the meantime.
fn delete_warm_pod(name: &str, world: &mut World) {
    let World { kubernetes, faults, .. } = world;
    if kubernetes.secrets.get(name).is_some_and(|secret| secret.view.session.is_some()) {
        return;
    }
    trace!(faults, "the warm pool deletes {name}");
    kubernetes.secrets.delete_where(|secret| *secret.name == *name);
    if kubernetes.pods.cache.get(name).is_some_and(|pod| pod.role == Role::Warm)
        && let Some(uid) = kubernetes.pods.get_cached_uid(name)
    {
        kubernetes.delete_pod(name, uid, DeletionKind::Graceful, faults);
    }
    kubernetes.pvcs.delete_where(|pvc| *pvc.name == *name && pvc.view.session.is_none());
}
