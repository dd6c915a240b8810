"""Memory stores and skills."""

import hashlib

import pytest

from harness.client import HttpError


def compute_sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture
def store(sim):
    return sim.store({"/a/b.md": "b", "/a/c/d.md": "d", "/a-z.md": "z"}, name="Team  Notes #1")


@pytest.fixture
def memories_path(store):
    return f"/v1/memory_stores/{store.id}/memories"


def test_mount_path_is_derived_from_the_store_name(env, store):
    def get_mount_path(mount):
        return env.api.request_json("GET", env.session(memory=[mount]).path)["resources"][0]["mount_path"]

    mounts = [store.mount(), store.at("/elsewhere"), store.at(None)]
    assert [get_mount_path(mount) for mount in mounts] == ["/mnt/memory/team-notes-1", "/elsewhere", None]


def test_listing_supports_prefix_depth_view_and_limit(sim, store, memories_path):
    def list_memories(**query):
        return [
            (item["path"], item.get("content")) for item in sim.api.iterate_pages(memories_path, {"limit": 1, **query})
        ]

    assert list_memories() == [("/a-z.md", None), ("/a/b.md", None), ("/a/c/d.md", None)]
    assert list_memories(path_prefix="/a/", view="full") == [("/a/b.md", "b"), ("/a/c/d.md", "d")]
    assert list_memories(depth=1) == [("/a-z.md", None), ("/a/", None)]
    store.set_memories({f"/{number}": "" for number in range(150)})
    queries = ["", "?limit=100", "?limit=100&view=full"]
    assert [len(sim.api.request_json("GET", memories_path + query)["data"]) for query in queries] == [20, 100, 20]
    assert sim.api.request("GET", f"{memories_path}?limit=101").status == 400


@pytest.mark.parametrize(
    ("new_path", "conflicting_path"), [("/a/b.md", "/a/b.md"), ("/a", "/a/b.md"), ("/a/b.md/x", "/a/b.md")]
)
def test_path_equal_to_above_or_below_a_memory_conflicts(sim, memories_path, new_path, conflicting_path):
    response = sim.api.request("POST", memories_path, {"path": new_path, "content": ""})
    error = response.json()["error"]
    assert (response.status, error["type"], error["conflicting_path"]) == (
        409,
        "memory_path_conflict_error",
        conflicting_path,
    )


@pytest.mark.parametrize(
    "invalid_path",
    ["x", "/", "/x//y", "/x/..", "/x\n", "/x\u200b", "/x\u2028", "/e\u0301", "/" + "x" * 1024, "/x" * 21],
)
def test_invalid_path_is_rejected(sim, memories_path, invalid_path):
    assert sim.api.request("POST", memories_path, {"path": invalid_path, "content": ""}).status == 400


def test_size_and_count_limits_are_enforced(store):
    store.set_memories({"/\u00e9": "\u00e9" * 51_200, "/x" * 20: "", "/" + "y" * 1023: ""})
    with pytest.raises(HttpError, match="102400"):
        store.set_memories({"/big": "x" * 102_401})
    store.set_memories({f"/{number}": "" for number in range(10_000 - 6)})
    with pytest.raises(HttpError, match="10000"):
        store.set_memories({"/one-more": ""})


def test_preconditions_are_enforced_and_changes_are_journaled(env, store, memories_path):
    session = env.session(memory=[store.mount()])
    client, initial_change_count = env.claim().create_client(), len(store.get_journal())
    created_memory = client.request_json("POST", memories_path, {"path": "/new", "content": "1"})
    memory_path = f"{memories_path}/{created_memory['id']}"

    def update_memory(expected_content, **body):
        precondition = {"type": "content_sha256", "content_sha256": compute_sha256(expected_content)}
        response = client.request("POST", memory_path, {**body, "precondition": precondition})
        return response.json().get("error", {}).get("type", response.status)

    def delete_memory(expected_content):
        return client.request(
            "DELETE", memory_path, query={"expected_content_sha256": compute_sha256(expected_content)}
        ).status

    assert (created_memory["content"], created_memory["content_sha256"]) == (None, compute_sha256("1"))
    assert update_memory("1", content="2") == 200
    assert update_memory("1", content="3") == "memory_precondition_failed_error"
    assert update_memory("1", content="2") == 200
    assert update_memory("2", path="/a-z.md") == "memory_path_conflict_error"
    assert update_memory("2", path="/new/deeper") == 200
    assert [delete_memory("1"), delete_memory("2"), delete_memory("2"), update_memory("2", content="3")] == [
        409,
        200,
        404,
        "not_found_error",
    ]
    changes = store.get_journal()[initial_change_count:]
    assert {change.session for change in changes} == {session.id}
    assert [(change.path, change.content) for change in changes] == [
        *(("/new", "1"), ("/new", "2"), ("/new", None)),
        *(("/new/deeper", "2"), ("/new/deeper", None)),
    ]


def test_archived_store_is_read_only(sim, store, memories_path):
    store.archive()
    assert sim.api.request("POST", memories_path, {"path": "/new", "content": ""}).status == 400
    assert len(list(sim.api.iterate_pages(memories_path))) == 3


def test_only_the_version_route_resolves_latest(sim):
    old_skill = sim.skill("s", b"old")
    new_skill = sim.skill("s", b"new", version_of=old_skill)
    versions_path = f"/v1/skills/{old_skill.id}/versions"
    assert sim.api.request_json("GET", f"{versions_path}/latest")["id"] == new_skill.version_id
    assert sim.api.request("GET", f"{versions_path}/latest/content").status == 404
    assert sim.api.request("GET", f"{versions_path}/{old_skill.version_id}/content").body == b"old"
