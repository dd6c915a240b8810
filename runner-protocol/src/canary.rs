//! The network canary, with which a Pod verifies that its NetworkPolicy is enforced.
//!
//! Each operator Pod listens on two ports. The policy allows the *control port* and forbids the *canary port*. A
//! connection to the control port shows that the network is up and that the process is listening, so only the policy can
//! then block a connection to the canary port at the same address.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::report::Outcome;

/// How long a runner repeats a failed check. Some network plugins enforce a NetworkPolicy only some time after the Pod
/// has started.
pub const CANARY_TIMEOUT: Duration = Duration::from_secs(30);
/// The operator's port that every NetworkPolicy forbids.
pub const CANARY_PORT: u16 = 8081;
/// The operator's port that every NetworkPolicy allows.
pub const CANARY_CONTROL_PORT: u16 = 8083;

/// What the control port sends, as JSON, before it closes a connection.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CanaryTargets {
    /// The addresses of the operator Pod that answered, one for each of its IP families.
    pub addresses: Vec<IpAddr>,
    /// The port that the policy allows.
    pub control_port: u16,
    /// The port that the policy forbids.
    pub canary_port: u16,
}

/// A version of the Internet Protocol.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum IpFamily {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl From<IpAddr> for IpFamily {
    fn from(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for IpFamily {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// Why a Pod could not verify its NetworkPolicy.
#[derive(Clone, Debug, Deserialize, thiserror::Error, PartialEq, Eq, Serialize)]
pub enum CanaryFailure {
    /// The Pod connected to the canary port.
    #[error("a Pod reached the operator's canary port at {0}, so its NetworkPolicy is not enforced")]
    Reachable(SocketAddr),
    /// The Pod can use an IP family in which the operator has no address.
    #[error("a Pod can use {0}, but the operator has no {0} address, so the policy cannot be verified for {0}")]
    NoTarget(IpFamily),
    /// The check could not be made.
    #[error("a Pod cannot verify its NetworkPolicy with the operator at {address}: {cause}")]
    Inconclusive {
        /// The destination of the connection that failed.
        address: SocketAddr,
        /// The connection's error.
        cause: String,
    },
}

impl CanaryFailure {
    /// The outcome of a run that ends with this failure.
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Reachable(_) | Self::NoTarget(_) => Outcome::NetworkOpen,
            Self::Inconclusive { .. } => Outcome::NetworkUnverified,
        }
    }

    /// Returns what an administrator can do about this failure.
    pub fn suggest_fix(&self) -> String {
        let remedy = match self {
            Self::Reachable(_) => {
                "install a CNI that enforces NetworkPolicy, add the Pod range to the chart's clusterCidrs if it is public"
            }
            Self::NoTarget(IpFamily::V4) => {
                "on EKS, whose IPv4 egress bypasses NetworkPolicy, set ENABLE_V4_EGRESS=false in the VPC CNI"
            }
            Self::NoTarget(IpFamily::V6) => {
                "restart the operator if the cluster has become dual-stack, on EKS set ENABLE_V6_EGRESS=false in the VPC CNI"
            }
            Self::Inconclusive { .. } => "run the operator and allow ingress to its ports 8081 and 8083",
        };
        format!("{remedy}, or opt out with spec.network.enforcement: Unchecked")
    }
}
