//! The network destinations that an environment's Pods may connect to.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    /// `Public` allows DNS, public IP addresses and the peers in `allow`. `Restricted` allows only DNS and `allow`, which must then include a route to the API. Default: `Public`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress: Option<Egress>,

    /// With `Required`, no tool runs until the Pod has verified that its NetworkPolicy is enforced. Use `Unchecked` on a cluster that does not enforce NetworkPolicies.
    pub enforcement: Enforcement,

    /// Additional destinations, such as a private base URL, a proxy or a database.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub allow: Vec<Peer>,

    /// The DNS servers that Pods may reach. It replaces the default: the `kube-dns`, `node-local-dns` and OpenShift DNS Pods, the operator's name servers, and those in `podTemplate.dnsConfig`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16))]
    pub dns_peers: Option<Vec<Peer>>,
}

impl Network {
    /// `egress`, with its default applied.
    pub fn egress(&self) -> Egress {
        self.egress.unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Egress {
    #[default]
    Public,
    Restricted,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Enforcement {
    #[default]
    Required,
    Unchecked,
}

#[derive(Clone, Debug, Deserialize, KubeSchema, Serialize)]
#[x_kube(validation = Rule::new("has(self.cidr) != (has(self.namespaceSelector) || has(self.podSelector))").message("set either cidr or a selector (namespaceSelector, podSelector)"))]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    /// An IP address range, such as `10.1.2.3/32`. Most CNI plugins apply it only to addresses outside the cluster.
    #[schemars(length(max = 43))]
    #[x_kube(validation = Rule::new("isCIDR(self)").message("must be a CIDR range, such as 10.1.2.3/32"))]
    pub cidr: Option<String>,

    /// Selects the namespaces of the destination Pods. Default: the environment's namespace.
    pub namespace_selector: Option<LabelSelector>,

    /// Selects the destination Pods. Default: all Pods in the selected namespaces.
    pub pod_selector: Option<LabelSelector>,

    /// The destination ports that are allowed.
    #[schemars(length(min = 1, max = 64))]
    pub ports: Vec<Port>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, Serialize)]
pub struct Port {
    /// The port that the destination listens on. For a Service, this is the target port.
    #[schemars(range(min = 1))]
    pub port: u16,

    /// The transport protocol.
    #[serde(default)]
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
}
