"""Translates NetworkPolicies into an nftables ruleset. It does no I/O, and supports everything but named ports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

JsonObject = dict[str, Any]

# Annotations of a namespace that make the enforcer behave like a faulty or limited CNI for that namespace's Pods.
# The seconds between a Pod's IP address becoming known and its policies being applied.
DELAY_ANNOTATION = "test.sandbox-operator.dev/policy-delay-seconds"
# `IPv4` or `IPv6`: no policy applies to this family.
UNFILTERED_FAMILY_ANNOTATION = "test.sandbox-operator.dev/unfiltered-family"
# If present, a policy that has an IPv6 block is ignored as a whole, as by Azure NPM.
IGNORE_IPV6_POLICIES_ANNOTATION = "test.sandbox-operator.dev/ignore-ipv6-policies"

TABLE = "inet network_policy"


@dataclass(frozen=True)
class Direction:
    policy_type: str
    peers_key: str
    pod_field: str
    peer_field: str

    def list_rules(self, policy: JsonObject) -> list[JsonObject]:
        return [*policy["spec"].get(self.policy_type.lower(), [])]


DIRECTIONS = (Direction("Egress", "to", "saddr", "daddr"), Direction("Ingress", "from", "daddr", "saddr"))


@dataclass(frozen=True)
class ClusterState:
    namespaces: Mapping[str, JsonObject]
    pods: Sequence[JsonObject]
    policies: Sequence[JsonObject]

    def get_annotations(self, pod: JsonObject) -> JsonObject:
        """Returns the annotations of the namespace of `pod`."""
        return {**self.get_namespace(pod)["metadata"].get("annotations", {})}

    def get_namespace(self, pod: JsonObject) -> JsonObject:
        return self.namespaces.get(pod["metadata"]["namespace"], {"metadata": {}})


def list_addresses(pod: JsonObject) -> list[str]:
    """Returns the addresses that `pod` holds. Those of a Pod that has ended can be reused."""
    status = pod.get("status", {})
    if pod["spec"].get("hostNetwork") or status.get("phase") in ("Succeeded", "Failed"):
        return []
    return [item["ip"] for item in status.get("podIPs", [])]


def get_family(address: str) -> str:
    return "IPv6" if ":" in address else "IPv4"


def build_address_match(field: str, address: str, operator: str = "==") -> str:
    return f"{'ip6' if get_family(address) == 'IPv6' else 'ip'} {field} {operator} {address}"


def matches_selector(selector: JsonObject, resource: JsonObject) -> bool:
    labels = resource["metadata"].get("labels", {})

    def matches_expression(expression: JsonObject) -> bool:
        key, operator = expression["key"], expression["operator"]
        is_member = labels.get(key) in expression["values"] if operator in ("In", "NotIn") else key in labels
        return is_member == (operator in ("In", "Exists"))

    has_labels = all(labels.get(key) == value for key, value in selector.get("matchLabels", {}).items())
    return has_labels and all(map(matches_expression, selector.get("matchExpressions", [])))


def build_peer_matches(state: ClusterState, policy: JsonObject, peer: JsonObject, field: str) -> Iterator[str]:
    if block := peer.get("ipBlock"):
        exceptions = [build_address_match(field, cidr, "!=") for cidr in block.get("except", [])]
        yield " ".join([build_address_match(field, block["cidr"]), *exceptions])
        return
    for pod in state.pods:
        if "namespaceSelector" in peer:
            is_in_namespace = matches_selector(peer["namespaceSelector"], state.get_namespace(pod))
        else:
            is_in_namespace = pod["metadata"]["namespace"] == policy["metadata"]["namespace"]
        if is_in_namespace and matches_selector(peer.get("podSelector", {}), pod):
            yield from (build_address_match(field, address) for address in list_addresses(pod))


def build_port_matches(ports: Sequence[JsonObject]) -> Iterator[str]:
    for port in ports:
        protocol, number = port.get("protocol", "TCP").lower(), port.get("port")
        if number is None:
            yield f"meta l4proto {protocol}"
        elif isinstance(number, int):
            yield f"{protocol} dport {number}" + (f"-{port['endPort']}" if port.get("endPort", 0) > number else "")


def build_allow_statements(state: ClusterState, policy: JsonObject, direction: Direction) -> list[str]:
    """An absent or empty list of peers or ports matches everything."""
    statements = []
    for rule in direction.list_rules(policy):
        peer_matches = [""]
        if peers := rule.get(direction.peers_key):
            field = direction.peer_field
            peer_matches = [match for peer in peers for match in build_peer_matches(state, policy, peer, field)]
        port_matches = [*build_port_matches(rule["ports"])] if rule.get("ports") else [""]
        statements += [" ".join(filter(None, [peer, port, "return"])) for peer in peer_matches for port in port_matches]
    return statements


def has_ipv6_block(policy: JsonObject) -> bool:
    return any(
        get_family(peer.get("ipBlock", {}).get("cidr", "")) == "IPv6"
        for direction in DIRECTIONS
        for rule in direction.list_rules(policy)
        for peer in rule.get(direction.peers_key, [])
    )


def find_selecting_policies(state: ClusterState, pod: JsonObject, direction: Direction) -> dict[int, JsonObject]:
    """Returns the policies that isolate `pod`, by their index in `state.policies`."""
    ignores_ipv6_policies = IGNORE_IPV6_POLICIES_ANNOTATION in state.get_annotations(pod)
    return {
        index: policy
        for index, policy in enumerate(state.policies)
        if policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
        and direction.policy_type in policy["spec"]["policyTypes"]
        and matches_selector(policy["spec"].get("podSelector", {}), pod)
        and not (ignores_ipv6_policies and has_ipv6_block(policy))
    }


def build_ruleset(state: ClusterState, enforced_pods: Sequence[JsonObject]) -> str:
    """Returns a script for `nft --file` that atomically replaces the table, and isolates `enforced_pods`.

    The hooks see a packet after a Service's address translation. Traffic from the node to a Pod passes neither.
    """
    chains: dict[str, list[str]] = {}
    jumps = []
    for direction in DIRECTIONS:
        for pod in enforced_pods:
            if not (policies := find_selecting_policies(state, pod, direction)):
                continue
            # Pods with the same policies share a chain.
            name = "_".join([direction.policy_type.lower(), *map(str, policies)])
            if name not in chains:
                statements = [
                    line for policy in policies.values() for line in build_allow_statements(state, policy, direction)
                ]
                chains[name] = [*statements, "drop"]
            unfiltered_family = state.get_annotations(pod).get(UNFILTERED_FAMILY_ANNOTATION)
            addresses = [address for address in list_addresses(pod) if get_family(address) != unfiltered_family]
            jumps += [f"{build_address_match(direction.pod_field, address)} jump {name}" for address in addresses]
    chains["all_pods"] = [
        "ct state established,related accept",
        "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept",
        *jumps,
    ]
    for hook in ("forward", "input"):
        chains[f"on_{hook}"] = [f"type filter hook {hook} priority -10; policy accept;", "jump all_pods"]
    lines = [line for name, statements in chains.items() for line in (f"chain {name} {{", *statements, "}")]
    return "\n".join([f"add table {TABLE}", f"delete table {TABLE}", f"table {TABLE} {{", *lines, "}", ""])
