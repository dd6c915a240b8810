"""Which servers receive a credential: private CAs, proxies and redirects."""

import base64
import select
import socket

import pytest

from harness import faults
from harness.script import bash, read
from integration.runner.network import PrivateNetwork, issue_certificates


@pytest.fixture
def network(sim, tmp_path):
    with PrivateNetwork(sim.url, tmp_path) as private_network:
        yield private_network


@pytest.mark.parametrize("variable", ["SANDBOX_EXTRA_CA_FILE", "SSL_CERT_FILE"])
def test_configured_private_ca_is_trusted(env, workers, network, variable):
    turn = env.session().send(bash("echo served"))
    workers.poll(env, "--base-url", network.url, env={variable: str(network.ca_path)})
    assert turn.wait()[0].text == "served"
    assert network.handshake_count and not network.connect_requests


def test_ca_bundle_with_a_bom_and_crlf_is_accepted(env, workers, network, tmp_path):
    (tmp_path / "other").mkdir()
    bundle_pem = (
        f"\ufeff{issue_certificates(tmp_path / 'other')[0].read_text()}\n# ours\n{network.ca_path.read_text().strip()}"
    )
    (tmp_path / "bundle.pem").write_text(bundle_pem, newline="\r\n")
    variables = {"SANDBOX_EXTRA_CA_FILE": str(tmp_path / "bundle.pem")}
    assert workers.poll(env, "--base-url", network.url, "--drain", "--block-ms", 0, env=variables).wait() == 0


@pytest.mark.parametrize("mismatch", ["authority", "name"])
def test_server_with_an_invalid_certificate_receives_no_request(env, workers, network, mismatch):
    url = network.url.replace("localhost", "127.0.0.1") if mismatch == "name" else network.url
    variables = {"SANDBOX_EXTRA_CA_FILE": str(network.ca_path) if mismatch == "name" else None}
    workers.poll(env, "--base-url", url, env=variables).wait_output("invalid peer certificate")
    assert not env.requests("poll")


def test_whole_session_uses_the_proxy_and_no_credential_is_logged(sim, env, workers, network, tmp_path):
    store = sim.store({"/a.md": "remembered"})
    session = env.session(memory=[store.at(tmp_path / "notes")], skills=[sim.skill("greet", {"SKILL.md": "hello"})])
    turn = session.send(read(tmp_path / "notes/a.md"), read("skills/greet/SKILL.md"))
    variables = {
        "HTTPS_PROXY": f"http://runner:proxy-password@127.0.0.1:{network.proxy_port}",
        "SANDBOX_EXTRA_CA_FILE": str(network.ca_path),
        "RUST_LOG": "trace",
    }
    worker = workers.poll(env, "--base-url", network.url, "--drain", "--max-idle", "50ms", env=variables)
    assert [call.text for call in turn.wait()] == ["remembered", "hello"]
    assert worker.wait() == 0

    basic_credentials = base64.b64encode(b"runner:proxy-password").decode()
    assert len(network.connect_requests) >= network.handshake_count > 0
    for connect_request in network.connect_requests:
        assert (
            connect_request.startswith(f"CONNECT {network.url.removeprefix('https://')} ")
            and basic_credentials in connect_request
        )
        assert "sk-ant-" not in connect_request
    assert not [secret for secret in ("sk-ant-", "proxy-password", basic_credentials) if secret in worker.read_output()]


def test_no_proxy_bypasses_the_proxy(env, workers, network):
    variables = {
        "https_proxy": f"http://127.0.0.1:{network.proxy_port}",
        "no_proxy": "other.test,localhost",
        "SANDBOX_EXTRA_CA_FILE": str(network.ca_path),
    }
    assert workers.poll(env, "--base-url", network.url, "--drain", "--block-ms", 0, env=variables).wait() == 0
    assert network.handshake_count and not network.connect_requests


@pytest.mark.parametrize("route", ["poll", "heartbeat", "stream", "send", "skill_content", "memory_list"])
def test_redirect_is_reported_and_not_followed(sim, env, workers, tmp_path, route):
    session = env.session(memory=[sim.store().at(tmp_path / "notes")], skills=[sim.skill("greet", {"SKILL.md": ""})])
    session.send(bash("true"))
    with socket.create_server(("127.0.0.1", 0)) as redirect_target:
        env.fault(faults.redirect(f"http://127.0.0.1:{redirect_target.getsockname()[1]}/"), route)
        workers.poll(env).wait_output("307: a redirect, which is not followed")
        assert not select.select([redirect_target], [], [], 0)[0]


def test_key_echoed_by_an_error_page_is_redacted_from_the_log(env, workers):
    env.fault(faults.status(400, body=f"<pre>Authorization: Bearer {env.key}</pre>"), "poll")
    worker = workers.poll(env)
    assert worker.wait() == 1
    assert "Bearer [redacted]" in worker.read_output() and env.key not in worker.read_output()
