//! Evaluates the built policy by Kubernetes' rules, in memory. No packet is sent to any of these addresses.

use serde_json::{Value, json};

use super::*;

const POLICY_NAMESPACE: &str = "agents";

#[derive(Clone, Copy, Debug)]
enum Destination<'a> {
    Address(&'a str),
    /// A Pod's namespace and its only label.
    Pod(&'a str, (&'a str, &'a str)),
}
use Destination::{Address, Pod};

fn build_policy_spec(network: Value) -> NetworkPolicySpec {
    let spec = json!({"environmentId": "env_1", "environmentKeySecretRef": {"name": "key"}, "network": network});
    build_network_policy(&serde_json::from_value(spec).unwrap(), &build_config(), &["169.254.20.10".parse().unwrap()])
        .spec
        .unwrap()
}

fn build_config() -> Config {
    let cluster_cidrs = ["34.118.224.0/20", "2600:1f14:abc:de00::1/56", "10.0.0.0/16"];
    Config {
        cluster_cidrs: cluster_cidrs.map(|cidr| cidr.parse().unwrap()).into(),
        operator_pods: OperatorPods {
            namespace: "sandbox-operator".into(),
            labels: to_string_map([("app", "operator")]),
        },
        has_ipv6: true,
        ..Config::default()
    }
}

fn is_allowed(policy: &NetworkPolicySpec, destination: Destination, port: i32, protocol: &str) -> bool {
    // An absent or empty list matches everything.
    fn is_empty_or_any<T>(list: &Option<Vec<T>>, predicate: impl Fn(&T) -> bool) -> bool {
        list.as_ref().is_none_or(|list| list.is_empty() || list.iter().any(predicate))
    }
    policy.egress.iter().flatten().any(|rule| {
        is_empty_or_any(&rule.to, |peer| matches_peer(peer, destination))
            && is_empty_or_any(&rule.ports, |allowed| {
                allowed.protocol.as_deref().unwrap_or("TCP") == protocol
                    && allowed.port.as_ref().is_none_or(|number| *number == IntOrString::Int(port))
            })
    })
}

fn matches_peer(peer: &NetworkPolicyPeer, destination: Destination) -> bool {
    let matches_label = |selector: &LabelSelector, label: (&str, &str)| {
        selector.match_labels.iter().flatten().all(|(name, value)| (name.as_str(), value.as_str()) == label)
    };
    match (&peer.ip_block, destination) {
        (Some(block), Address(address)) => {
            let contains_address =
                |cidr: &String| cidr.parse::<IpNet>().unwrap().contains(&address.parse::<IpAddr>().unwrap());
            contains_address(&block.cidr) && !block.except.iter().flatten().any(contains_address)
        }
        (None, Pod(namespace, label)) => {
            let in_namespace = match &peer.namespace_selector {
                Some(selector) => matches_label(selector, ("kubernetes.io/metadata.name", namespace)),
                None => namespace == POLICY_NAMESPACE,
            };
            in_namespace && peer.pod_selector.as_ref().is_none_or(|selector| matches_label(selector, label))
        }
        _ => false,
    }
}

/// Includes the addresses next to the excluded ranges, to show that no range is too wide.
const PUBLIC_ADDRESSES: [&str; 14] = [
    "1.1.1.1",
    "9.255.255.255",
    "11.0.0.0",
    "100.63.255.255",
    "100.128.0.0",
    "169.253.255.255",
    "172.15.255.255",
    "172.32.0.0",
    "192.169.0.0",
    "223.255.255.254",
    "34.118.240.0",
    "2001:4860::1",
    "2600:1f14:abc:df00::1",
    "2a00::1",
];

const NON_PUBLIC_ADDRESSES: [(&str, &str); 28] = [
    ("0.0.0.0", "this host"),
    ("10.96.0.1", "the Kubernetes API"),
    ("10.255.255.255", "private"),
    ("172.16.0.0", "private"),
    ("172.31.255.255", "private"),
    ("192.168.1.1", "private"),
    ("100.64.0.1", "carrier-grade NAT, a common Pod range"),
    ("127.0.0.1", "loopback"),
    ("169.254.169.254", "most clouds' metadata"),
    ("169.254.170.23", "EKS Pod Identity"),
    ("169.254.20.10", "the name server, on another port"),
    ("100.100.100.200", "Alibaba's metadata"),
    ("192.0.0.192", "Oracle's metadata"),
    ("168.63.129.16", "Azure's host agent"),
    ("198.18.0.1", "benchmarking, a Pod range too"),
    ("224.0.0.1", "multicast"),
    ("240.0.0.1", "reserved, a Pod range too"),
    ("255.255.255.255", "broadcast"),
    ("34.118.224.1", "a listed cluster range"),
    ("2600:1f14:abc:de01::5", "a listed cluster range"),
    ("::1", "loopback"),
    ("fe80::1", "link-local"),
    ("fd00:ec2::254", "EC2's metadata"),
    ("ff02::1", "multicast"),
    ("::ffff:10.0.0.1", "a mapped private address"),
    ("64:ff9b::a9fe:a9fe", "metadata through NAT64"),
    ("2002:a00:1::1", "a private address through 6to4"),
    ("2001::1", "Teredo"),
];

#[test]
fn by_default_only_public_addresses_are_allowed() {
    let policy = build_policy_spec(json!({}));
    for protocol in ["TCP", "UDP"] {
        for address in PUBLIC_ADDRESSES {
            assert!(is_allowed(&policy, Address(address), 443, protocol), "{address}");
        }
        for (address, description) in NON_PUBLIC_ADDRESSES {
            assert!(!is_allowed(&policy, Address(address), 443, protocol), "{address}: {description}");
        }
    }
    for pod in [Pod(POLICY_NAMESPACE, (label::ENVIRONMENT_ID, "env_1")), Pod("sandbox-operator", ("app", "operator"))] {
        assert!(!is_allowed(&policy, pod, 8081, "TCP"), "{pod:?}");
    }
}

#[test]
fn the_restricted_mode_allows_no_address() {
    let policy = build_policy_spec(json!({"egress": "Restricted"}));
    for address in PUBLIC_ADDRESSES.into_iter().chain(NON_PUBLIC_ADDRESSES.map(|(address, _)| address)) {
        assert!(!is_allowed(&policy, Address(address), 443, "TCP"), "{address}");
    }
    assert!(!is_allowed(&policy, Address(PUBLIC_ADDRESSES[0]), 53, "UDP"));
}

#[test]
fn every_mode_allows_dns_and_the_listed_peers_and_no_ingress() {
    let allow = json!([
        {"cidr": "10.1.2.3/24", "ports": [{"port": 5432}]},
        {"podSelector": {"matchLabels": {"app": "proxy"}}, "ports": [{"port": 3128}]},
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "stats"}}, "ports": [{"port": 8125, "protocol": "UDP"}]},
    ]);
    let cases = [
        (Pod("kube-system", ("k8s-app", "kube-dns")), 53, "UDP", true),
        (Pod("kube-system", ("k8s-app", "kube-dns")), 53, "TCP", true),
        (Pod("kube-system", ("k8s-app", "kube-dns")), 9153, "TCP", false),
        (Pod("kube-system", ("k8s-app", "node-local-dns")), 53, "UDP", true),
        (Pod("kube-system", ("k8s-app", "other")), 53, "UDP", false),
        (Pod(POLICY_NAMESPACE, ("k8s-app", "kube-dns")), 53, "UDP", false),
        (Address("169.254.20.10"), 53, "UDP", true),
        (Address("10.0.0.2"), 53, "UDP", false),
        (Address("10.1.2.200"), 5432, "TCP", true),
        (Address("10.1.2.200"), 5432, "UDP", false),
        (Address("10.1.2.200"), 22, "TCP", false),
        (Address("10.1.3.1"), 5432, "TCP", false),
        (Pod(POLICY_NAMESPACE, ("app", "proxy")), 3128, "TCP", true),
        (Pod(POLICY_NAMESPACE, ("app", "proxy")), 5432, "TCP", false),
        (Pod("other", ("app", "proxy")), 3128, "TCP", false),
        (Pod("stats", ("app", "any")), 8125, "UDP", true),
        (Pod("stats", ("app", "any")), 8125, "TCP", false),
    ];
    for egress in ["Public", "Restricted"] {
        let policy = build_policy_spec(json!({"egress": egress, "allow": allow}));
        for (destination, port, protocol, expected) in cases {
            assert_eq!(
                is_allowed(&policy, destination, port, protocol),
                expected,
                "{egress}: {destination:?} {protocol} {port}"
            );
        }
        assert_eq!(json!(policy.policy_types), json!(["Ingress", "Egress"]));
        assert_eq!(policy.ingress, None);
        assert_eq!(json!(policy.pod_selector), json!({"matchLabels": {label::ENVIRONMENT_ID: "env_1"}}));
    }
}

/// No CRD schema validates `environmentDefaults`, and a rule without peers or ports would match all of them.
#[test]
fn a_peer_without_a_destination_or_a_port_allows_nothing() {
    let allow = json!([
        {"cidr": "10.0.0.1", "ports": [{"port": 80}]},
        {"ports": [{"port": 80}]},
        {"cidr": "10.0.0.0/8", "ports": []},
    ]);
    assert_eq!(build_policy_spec(json!({"allow": allow})), build_policy_spec(json!({})));
}

#[test]
fn every_mode_allows_only_the_control_port_of_the_operator() {
    let operator = Pod("sandbox-operator", ("app", "operator"));
    for egress in ["Public", "Restricted"] {
        let policy = build_policy_spec(json!({"egress": egress}));
        let allowed_ports = Vec::from_iter((8080..8090).filter(|&port| is_allowed(&policy, operator, port, "TCP")));
        assert_eq!(allowed_ports, [8083]);
        assert!(!is_allowed(&policy, Pod("sandbox-operator", ("app", "other")), 8083, "TCP"));
        assert!(!is_allowed(&policy, Pod(POLICY_NAMESPACE, ("app", "operator")), 8083, "TCP"));
    }
}

#[test]
fn dns_peers_replace_the_default_ones() {
    let peer = json!({"podSelector": {"matchLabels": {"app": "dns"}}, "ports": [{"port": 1053, "protocol": "UDP"}]});
    let policy = build_policy_spec(json!({"dnsPeers": [peer]}));
    assert!(is_allowed(&policy, Pod(POLICY_NAMESPACE, ("app", "dns")), 1053, "UDP"));
    assert!(!is_allowed(&policy, Pod("kube-system", ("k8s-app", "kube-dns")), 53, "UDP"));
    assert!(!is_allowed(&policy, Address("169.254.20.10"), 53, "UDP"));
}

#[test]
fn the_name_servers_of_the_pod_template_are_allowed_on_the_dns_port() {
    let spec = json!({
        "environmentId": "env_1", "environmentKeySecretRef": {"name": "key"},
        "podTemplate": {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["10.0.0.2"]}},
    });
    let policy = build_network_policy(&serde_json::from_value(spec).unwrap(), &build_config(), &[]).spec.unwrap();
    assert!(is_allowed(&policy, Address("10.0.0.2"), 53, "UDP"));
    assert!(!is_allowed(&policy, Address("10.0.0.2"), 80, "TCP"));
}

#[test]
fn a_cluster_without_ipv6_gets_no_ipv6_block() {
    let spec = json!({
        "environmentId": "env_1", "environmentKeySecretRef": {"name": "key"},
        "network": {"allow": [{"cidr": "fd00::/64", "ports": [{"port": 5432}]}]},
    });
    let config = Config { has_ipv6: false, ..build_config() };
    let name_servers = ["fd00::a".parse().unwrap()];
    let policy = build_network_policy(&serde_json::from_value(spec).unwrap(), &config, &name_servers).spec.unwrap();
    assert!(!json!(policy).to_string().contains("::"));
    assert!(is_allowed(&policy, Address(PUBLIC_ADDRESSES[0]), 443, "TCP"));
    assert!(!is_allowed(&policy, Address("10.0.0.1"), 5432, "TCP"));
}
