//! What backup tools, GitOps controllers and administrators do to the operator's objects.

use sandbox_operator::crd::{Phase, SandboxSession, SessionStatus};

use crate::{api_session::SESSION_NAMES, fault_schedule::trace, request::build_session, world::World};

pub fn inject_edits(world: &mut World) {
    for name in SESSION_NAMES {
        let faults = &world.faults;
        let is_restore = faults.occurs_in_step(faults.rates.session_restore);
        if !(is_restore || faults.occurs_in_step(faults.rates.label_removal)) || !faults.is_kubernetes_available() {
            continue;
        }
        match world.kubernetes.sessions.get(name).and_then(|session| session.view.status.clone()) {
            Some(status) if is_restore => lose_status(name, &status, world),
            Some(status) => remove_label(&status, world),
            None => {}
        }
    }
}

fn lose_status(name: &str, status: &SessionStatus, world: &mut World) {
    let World { kubernetes, faults, .. } = world;
    // The checks need what only the status knows: a reported failure, or that the agent's files have expired.
    let pvc = status.volume_claim.as_ref().and_then(|pvc_name| kubernetes.pvcs.get(pvc_name));
    if pvc.is_none_or(|pvc| pvc.unlabelled_until.is_some()) || status.files_expired || status.reason.is_some() {
        return;
    }
    if status.run.is_none() {
        let is_recreated = fastrand::bool();
        trace!(faults, "{name}: SandboxSession deleted, recreated: {is_recreated}");
        kubernetes.sessions.delete_where(|session| *session.name == *name);
        if is_recreated {
            kubernetes.sessions.create(name, |uid| build_session(name, uid, None)).expect("the name must be free");
        }
    } else if status.phase == Phase::Running
        && kubernetes.secrets.stored.iter().all(|secret| secret.unlabelled_until.is_none())
    {
        trace!(faults, "{name}: status removed");
        let remove_status = |session: &mut SandboxSession, resource_version: u64| {
            session.status = None;
            session.metadata.resource_version = Some(resource_version.to_string());
        };
        kubernetes.sessions.update(name, |_| true, remove_status).expect("the SandboxSession must exist");
    }
}

fn remove_label(status: &SessionStatus, world: &mut World) {
    let World { kubernetes, faults, .. } = world;
    let until = faults.draw_time_after(1_000..20_000);
    match (fastrand::u8(..3), status) {
        (0, SessionStatus { pod: Some(name), .. }) => kubernetes.pods.remove_label(name, until),
        (1, SessionStatus { secret: Some(name), .. }) => kubernetes.secrets.remove_label(name, until),
        (2, SessionStatus { volume_claim: Some(name), .. }) => kubernetes.pvcs.remove_label(name, until),
        _ => return,
    }
    trace!(faults, "a label is removed until {until}");
}
