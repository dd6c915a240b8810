"""The test cluster's `sized` StorageClass enforces a volume's size and inode count."""

from harness.cluster import PVC_KIND
from harness.cluster_api import wait_until
from harness.cluster_node import run_on_node
from harness.turns import run_command

# Each command frees the space again, so the runner itself never has to write to a full volume.
EXHAUST_BLOCKS = "head --bytes=32M /dev/zero 2>&1 >large; stat --format=%s large; rm large"
EXHAUST_INODES = "mkdir many; touch many/{1..2048} 2>&1 | tail --lines=1; ls many | wc --lines; rm -r many"


def test_sized_volume_runs_out_of_blocks_and_inodes_and_releases_its_loop_device(
    namespace, create_environment, sized_storage_class
):
    env = create_environment(workspace={"storageClassName": sized_storage_class, "size": "32Mi"})
    session = env.session()

    # The note about the limit follows the output, in brackets.
    error, *_, byte_count = run_command(session, EXHAUST_BLOCKS).partition("[")[0].strip().splitlines()
    assert error.endswith("No space left on device")
    assert 20 << 20 < int(byte_count) < 32 << 20
    error, file_count = run_command(session, EXHAUST_INODES).partition("[")[0].strip().splitlines()
    assert error.endswith("No space left on device")
    assert 1900 < int(file_count) < 2048

    [pvc] = env.list_objects(PVC_KIND)

    def has_loop_device():
        return pvc["spec"]["volumeName"] in run_on_node("losetup", "--list", "--output=BACK-FILE")

    assert has_loop_device()
    namespace.delete_namespace()
    wait_until(lambda: not has_loop_device(), "the loop device to be detached")
