//! The labels and annotations that the operator reads and writes.

pub mod label {
    pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
    pub const MANAGED_BY_OPERATOR: &str = "sandbox-operator";
    /// The environment's ID. The caches watch only objects that have this label.
    pub const ENVIRONMENT_ID: &str = "sandbox-operator.dev/environment-id";
    /// The name of the `SandboxSession` that the object belongs to.
    pub const SESSION: &str = "sandbox-operator.dev/session";
    /// The profile that a Pod or PVC was built for. It is absent for the default profile.
    pub const PROFILE: &str = "sandbox-operator.dev/profile";

    /// What the object is used for: [`ROLE_SESSION`], [`ROLE_WARM`] or [`ROLE_HELPER`].
    pub const ROLE: &str = "sandbox-operator.dev/role";
    /// The object belongs to a session.
    pub const ROLE_SESSION: &str = "session";
    /// The object is in the warm pool.
    pub const ROLE_WARM: &str = "warm";
    /// The object is a short-lived Pod of `kubectl sandbox`.
    pub const ROLE_HELPER: &str = "helper";
}

pub mod annotation {
    /// On a Pod: the hash of the template that it was built from.
    pub const TEMPLATE_HASH: &str = "sandbox-operator.dev/template";
    /// On a Pod: a timestamp that the operator changes to make the kubelet refresh the Pod's Secret volume.
    pub const TOUCHED: &str = "sandbox-operator.dev/touched";
    /// On a Pod that is slow to start: the kubelet's latest warning about it.
    pub const START_PROBLEM: &str = "sandbox-operator.dev/start-problem";
    /// On a Pod: the extra CA certificates, which a downward API volume projects into a file.
    pub const EXTRA_CAS: &str = "sandbox-operator.dev/extra-cas";
    /// On a Secret: the UID of the warm Pod that the operator created it for.
    pub const POD_UID: &str = "sandbox-operator.dev/pod-uid";
    /// On a Secret: the base URL of the API that issued its work secret.
    pub const BASE_URL: &str = "sandbox-operator.dev/base-url";
    /// On a session's PVC: the environment's ID, from which the label with the same key is restored.
    pub const ENVIRONMENT_ID: &str = super::label::ENVIRONMENT_ID;
    /// On a session's PVC: the session's ID in the API, from which a missing `SandboxSession` is rebuilt.
    pub const SESSION_ID: &str = "sandbox-operator.dev/session-id";
    /// On a session's PVC: the UID of its `SandboxSession`. One with another UID was restored or rebuilt.
    pub const SESSION_UID: &str = "sandbox-operator.dev/session-uid";
    /// On an object in memory, never in Kubernetes: the field of its spec that could not be read, and why.
    pub const PARSE_ERROR: &str = "sandbox-operator.dev/parse-error";
    /// On a `SandboxSession`: the number of the run that an administrator has requested to stop.
    pub const STOP: &str = "sandbox-operator.dev/stop";
}
