//! The NetworkPolicy that isolates an environment's Pods.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::{
    api::networking::v1::{
        IPBlock, NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
    },
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, ObjectMeta},
        util::intstr::IntOrString,
    },
};
use runner_protocol::CANARY_CONTROL_PORT;

use super::{
    metadata::{build_environment_labels, to_string_map},
    names::get_network_policy_name,
};
use crate::{
    config::{Config, OperatorPods},
    crd::{Egress, EnvironmentSpec, Peer, Port, Protocol, label},
};

const ALL_IPV4: &str = "0.0.0.0/0";
/// The ranges that IANA's special-purpose registry does not list as globally reachable, plus multicast, plus the public
/// address at which Azure serves its host agent.
const NON_PUBLIC_IPV4: [&str; 16] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/4",
    "240.0.0.0/4",
];
/// This range excludes unique-local, link-local, IPv4-mapped and NAT64 addresses.
const GLOBAL_UNICAST_IPV6: &str = "2000::/3";
/// Teredo and 6to4, whose addresses embed IPv4 addresses, and the documentation ranges.
const NON_PUBLIC_IPV6: [&str; 4] = ["2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20"];

const DNS_PORT: u16 = 53;
const OPENSHIFT_DNS_PORT: u16 = 5353;

/// Builds a policy that denies all ingress, and all egress except to DNS, to the network canary's control port and to
/// what `spec.network` allows.
///
/// `name_servers` are allowed for clusters whose DNS is not served by the `kube-dns` Pods directly.
pub fn build_network_policy(spec: &EnvironmentSpec, config: &Config, name_servers: &[IpAddr]) -> NetworkPolicy {
    let cluster_cidrs = &config.cluster_cidrs;
    let mut egress: Vec<_> = match &spec.network.dns_peers {
        Some(peers) => peers.iter().filter_map(build_allow_rule).collect(),
        None => build_default_dns_rules(name_servers.iter().copied().chain(list_own_name_servers(spec))).into(),
    };
    egress.extend(build_control_port_rule(&config.operator_pods));
    if spec.network.egress() == Egress::Public {
        let peers = vec![
            build_public_peer(ALL_IPV4, &NON_PUBLIC_IPV4, cluster_cidrs),
            build_public_peer(GLOBAL_UNICAST_IPV6, &NON_PUBLIC_IPV6, cluster_cidrs),
        ];
        egress.push(NetworkPolicyEgressRule { to: Some(peers), ports: None });
    }
    egress.extend(spec.network.allow.iter().filter_map(build_allow_rule));
    if !config.has_ipv6 {
        remove_ipv6_blocks(&mut egress);
    }

    let environment_id = &spec.environment_id;
    NetworkPolicy {
        // The policy has no owner, because it must outlive a deleted environment for as long as any of its Pods does.
        metadata: ObjectMeta {
            name: Some(get_network_policy_name(environment_id)),
            labels: Some(build_environment_labels(environment_id)),
            ..Default::default()
        },
        spec: Some(NetworkPolicySpec {
            pod_selector: Some(build_selector(label::ENVIRONMENT_ID, environment_id)),
            policy_types: Some(vec!["Ingress".into(), "Egress".into()]),
            egress: Some(egress),
            ingress: None,
        }),
    }
}

/// Azure NPM ignores a whole policy that has an IPv6 block. A rule that is left without peers would match everything.
fn remove_ipv6_blocks(rules: &mut Vec<NetworkPolicyEgressRule>) {
    rules.retain_mut(|rule| {
        let peers = rule.to.get_or_insert_default();
        peers.retain(|peer| peer.ip_block.as_ref().is_none_or(|block| !block.cidr.contains(':')));
        !peers.is_empty()
    });
}

fn list_own_name_servers(spec: &EnvironmentSpec) -> impl Iterator<Item = IpAddr> {
    let dns_config = spec.pod_template.as_ref().and_then(|template| template.dns_config.as_ref());
    let name_servers = dns_config.and_then(|dns_config| dns_config.nameservers.as_ref());
    name_servers.into_iter().flatten().filter_map(|address| address.parse().ok())
}

fn build_default_dns_rules(name_servers: impl Iterator<Item = IpAddr>) -> [NetworkPolicyEgressRule; 2] {
    let build_rule = |peers, port| NetworkPolicyEgressRule {
        to: Some(peers),
        ports: Some([Protocol::Udp, Protocol::Tcp].map(|protocol| build_port(Port { port, protocol })).into()),
    };
    // With NodeLocal DNSCache, Cilium redirects the queries for `kube-dns` to the `node-local-dns` Pod on the same node.
    let mut peers = Vec::from(["kube-dns", "node-local-dns"].map(|app| NetworkPolicyPeer {
        pod_selector: Some(build_selector("k8s-app", app)),
        ..build_namespace_peer("kube-system")
    }));
    peers.extend(name_servers.map(|address| build_cidr_peer(address.into(), None)));
    [build_rule(peers, DNS_PORT), build_rule(vec![build_namespace_peer("openshift-dns")], OPENSHIFT_DNS_PORT)]
}

/// An operator that runs outside the cluster has no Pods, and an empty selector would match all of a namespace's.
fn build_control_port_rule(OperatorPods { namespace, labels }: &OperatorPods) -> Option<NetworkPolicyEgressRule> {
    let peer = NetworkPolicyPeer {
        pod_selector: Some(LabelSelector { match_labels: Some(labels.clone()), match_expressions: None }),
        ..build_namespace_peer(namespace)
    };
    let port = build_port(Port { port: CANARY_CONTROL_PORT, protocol: Protocol::Tcp });
    (!labels.is_empty()).then(|| NetworkPolicyEgressRule { to: Some(vec![peer]), ports: Some(vec![port]) })
}

/// Builds the rule for one entry of `allow` or `dnsPeers`. An entry without a valid destination or without ports gets no
/// rule, because in a NetworkPolicy an empty list matches everything.
fn build_allow_rule(peer: &Peer) -> Option<NetworkPolicyEgressRule> {
    let destination = match &peer.cidr {
        Some(cidr) => build_cidr_peer(cidr.parse().ok()?, None),
        None if peer.namespace_selector.is_none() && peer.pod_selector.is_none() => return None,
        None => NetworkPolicyPeer {
            namespace_selector: peer.namespace_selector.clone(),
            pod_selector: peer.pod_selector.clone(),
            ip_block: None,
        },
    };
    (!peer.ports.is_empty()).then(|| NetworkPolicyEgressRule {
        to: Some(vec![destination]),
        ports: Some(peer.ports.iter().copied().map(build_port).collect()),
    })
}

/// Matches `cidr`, except for `non_public` and for those of `cluster_cidrs` that are strictly inside `cidr`.
fn build_public_peer(cidr: &str, non_public: &[&str], cluster_cidrs: &[IpNet]) -> NetworkPolicyPeer {
    let cidr: IpNet = cidr.parse().expect("the constant is a valid CIDR");
    let cluster_ranges = cluster_cidrs.iter().filter(|&range| cidr.contains(range) && cidr != *range);
    let except =
        non_public.iter().map(ToString::to_string).chain(cluster_ranges.map(|range| range.trunc().to_string()));
    build_cidr_peer(cidr, Some(except.collect()))
}

fn build_namespace_peer(namespace: &str) -> NetworkPolicyPeer {
    let namespace_selector = Some(build_selector("kubernetes.io/metadata.name", namespace));
    NetworkPolicyPeer { namespace_selector, ..Default::default() }
}

fn build_cidr_peer(cidr: IpNet, except: Option<Vec<String>>) -> NetworkPolicyPeer {
    NetworkPolicyPeer { ip_block: Some(IPBlock { cidr: cidr.trunc().to_string(), except }), ..Default::default() }
}

fn build_port(Port { port, protocol }: Port) -> NetworkPolicyPort {
    let protocol = match protocol {
        Protocol::Tcp => "TCP",
        Protocol::Udp => "UDP",
    };
    NetworkPolicyPort { port: Some(IntOrString::Int(port.into())), protocol: Some(protocol.into()), end_port: None }
}

fn build_selector(key: &str, value: &str) -> LabelSelector {
    LabelSelector { match_labels: Some(to_string_map([(key, value)])), match_expressions: None }
}

#[cfg(test)]
mod tests;
