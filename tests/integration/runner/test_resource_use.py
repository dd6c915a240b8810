"""The runner's memory, CPU time and request rate stay bounded."""

import os
from pathlib import Path

from harness import faults, wait_until
from harness.media import build_pdf
from harness.script import bash, pause, read, start, threads
from harness.simulator import Simulator

# The default memory limit of a Pod's runner container.
MEMORY_LIMIT_KIB = 256 << 10


def read_peak_memory_kib(worker):
    return int(Path(f"/proc/{worker.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def read_cpu_seconds(worker):
    fields = Path(f"/proc/{worker.process.pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_large_results_are_delivered_within_the_memory_limit_while_posts_are_rate_limited(workers):
    # Five results exceed the limit if they are in memory together. An end-to-end test sends twelve through a Pod.
    pdf_bytes = 20_000_000
    (workers.workdir / "large.pdf").write_bytes(build_pdf(pdf_bytes))
    # A separate simulator, because it keeps every result in memory.
    with Simulator.start() as simulator:
        env = simulator.create_environment(thread_results_visible=True)
        session = env.session()
        session.fault(faults.status(429, retry_after=1), "send", count=4)
        session.send(threads(**{name: [read("large.pdf")] for name in "abcde"}))
        worker = workers.run(env.claim())

        wait_until(lambda: session.get_snapshot().turns[0].ended_at, "the turn to end", timeout=300, interval=0.5)

        accepted_posts = [request for request in session.requests("send") if request.status == 200]
        assert sum(request.body_bytes > pdf_bytes for request in accepted_posts) == 5
        assert read_peak_memory_kib(worker) < MEMORY_LIMIT_KIB
        worker.terminate()


def test_the_cpu_time_of_a_call_does_not_depend_on_the_number_of_open_calls(env, workers):
    (workers.workdir / "file").write_text("text")

    def measure_cpu_seconds_per_call(call_count):
        session = env.session()
        # During the pause no idle event lists the open calls, so each call's events have a constant size.
        session.send(*[start(read("file"))] * call_count, pause(600))
        worker = workers.run(env.claim())
        wait_until(lambda: worker.read_output().count("tool call") == call_count, "every result", 300, interval=0.5)
        cpu_seconds = read_cpu_seconds(worker)
        worker.terminate()
        return cpu_seconds / call_count

    assert measure_cpu_seconds_per_call(5000) < 2 * measure_cpu_seconds_per_call(500)


def test_a_stream_whose_pings_are_slower_than_the_timeout_is_not_reopened_repeatedly(env, workers):
    env.set(ping_seconds=30)
    session = env.session()
    workers.run(env.claim())
    session.wait_stream()
    # The pause lasts for more than two default timeouts of 25 s.
    assert session.run_turn(pause(53), bash("echo hi"), timeout=120)[0].text == "hi"
    assert len(session.requests("stream")) <= 2
