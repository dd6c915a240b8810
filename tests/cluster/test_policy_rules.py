"""The test cluster's translation of NetworkPolicies. tests/e2e/test_security_network.py sends real traffic."""

import pytest

from cluster.backends.local.policy_rules import (
    IGNORE_IPV6_POLICIES_ANNOTATION,
    UNFILTERED_FAMILY_ANNOTATION,
    ClusterState,
    build_ruleset,
    matches_selector,
)


def build_pod(namespace, app, *addresses, phase="Running"):
    status = {"phase": phase, "podIPs": [{"ip": address} for address in addresses]}
    return {"metadata": {"namespace": namespace, "labels": {"app": app}}, "spec": {}, "status": status}


def translate_rules(*egress_rules, annotations=None):
    """Returns the lines of the ruleset for one policy, which selects a dual-stack Pod."""
    namespaces = {
        name: {"metadata": {"labels": {"name": name}, "annotations": annotations or {}}} for name in ("agents", "other")
    }
    pods = [
        build_pod("agents", "sandbox", "10.244.0.2", "fd00::2"),
        build_pod("agents", "web", "10.244.0.3"),
        build_pod("agents", "web", "10.244.0.4", phase="Failed"),
        build_pod("other", "web", "10.244.0.5"),
        build_pod("other", "sandbox", "10.244.0.6"),
    ]
    spec = {"podSelector": {"matchLabels": {"app": "sandbox"}}, "policyTypes": ["Ingress", "Egress"]}
    policy = {"metadata": {"namespace": "agents"}, "spec": {**spec, "egress": egress_rules}}
    return build_ruleset(ClusterState(namespaces, pods, [policy]), pods).splitlines()


def get_chain(lines, name):
    start = lines.index(f"chain {name} {{") + 1
    return lines[start : lines.index("}", start)]


def list_jumps(lines):
    return [line for line in get_chain(lines, "all_pods") if "jump" in line]


def test_only_selected_pods_are_isolated_in_both_directions():
    lines = translate_rules()
    assert list_jumps(lines) == [
        "ip saddr == 10.244.0.2 jump egress_0",
        "ip6 saddr == fd00::2 jump egress_0",
        "ip daddr == 10.244.0.2 jump ingress_0",
        "ip6 daddr == fd00::2 jump ingress_0",
    ]
    assert get_chain(lines, "egress_0") == get_chain(lines, "ingress_0") == ["drop"]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({}, ["return"]),
        ({"to": [{"podSelector": {"matchLabels": {"app": "web"}}}]}, ["ip daddr == 10.244.0.3 return"]),
        ({"to": [{"podSelector": {"matchLabels": {"app": "absent"}}}]}, []),
        (
            {"to": [{"namespaceSelector": {"matchLabels": {"name": "other"}}}], "ports": [{"port": 80}]},
            ["ip daddr == 10.244.0.5 tcp dport 80 return", "ip daddr == 10.244.0.6 tcp dport 80 return"],
        ),
        (
            {"to": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}}]},
            ["ip daddr == 10.0.0.0/8 ip daddr != 10.1.0.0/16 return"],
        ),
        ({"ports": [{"protocol": "UDP", "port": 53, "endPort": 54}]}, ["udp dport 53-54 return"]),
        ({"ports": [{"port": "named"}]}, []),
    ],
)
def test_rule_allows_its_peers_and_ports(rule, expected):
    assert get_chain(translate_rules(rule), "egress_0") == [*expected, "drop"]


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        ("In", [True, False, False]),
        ("NotIn", [False, True, True]),
        ("Exists", [True, True, False]),
        ("DoesNotExist", [False, False, True]),
    ],
)
def test_selector_expressions(operator, expected):
    selector = {"matchExpressions": [{"key": "app", "operator": operator, "values": ["a"]}]}
    resources = [{"metadata": {"labels": labels}} for labels in ({"app": "a"}, {"app": "b"}, {})]
    assert [matches_selector(selector, resource) for resource in resources] == expected


def test_annotations_reproduce_the_limits_of_other_plugins():
    jumps = list_jumps(translate_rules(annotations={UNFILTERED_FAMILY_ANNOTATION: "IPv6"}))
    assert [jump.split()[0] for jump in jumps] == ["ip", "ip"]
    annotations = {IGNORE_IPV6_POLICIES_ANNOTATION: ""}
    assert list_jumps(translate_rules({"to": [{"ipBlock": {"cidr": "2000::/3"}}]}, annotations=annotations)) == []
    assert list_jumps(translate_rules({"to": [{"ipBlock": {"cidr": "0.0.0.0/0"}}]}, annotations=annotations))
