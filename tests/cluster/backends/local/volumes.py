"""Provides the local cluster's two StorageClasses.

`volumes.py pool HOST` provides the default class, whose volumes are directories. It keeps unbound ones available,
because a pre-created volume binds immediately, whereas provisioning on demand costs the Pod a scheduling retry. It also
deletes the released volumes of both classes.

`volumes.py sized HOST` provisions an ext4 file system of the requested size for each PVC of the class `sized`.

Both run in the cluster's state directory and mount namespace, and are restarted whenever their watch ends.
"""

import http.client
import json
import math
import secrets
import shutil
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

# Exceeds the largest burst of new sessions in any test.
UNBOUND_VOLUME_COUNT = 64
DEFAULT_CLASS_NAME, SIZED_CLASS_NAME = "local", "sized"
STORAGE_CLASSES_PATH = "/apis/storage.k8s.io/v1/storageclasses"
VOLUMES_PATH = "/api/v1/persistentvolumes"
VOLUMES_DIRECTORY = Path("volumes").resolve()

DEFAULT_CLASS = {
    "metadata": {"name": DEFAULT_CLASS_NAME, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": "kubernetes.io/no-provisioner",
}
SIZED_CLASS = {"metadata": {"name": SIZED_CLASS_NAME}, "provisioner": "example.com/loop-device"}

QUANTITY_SUFFIXES: dict[str, int] = {
    **{f"{prefix}i": 1024**exponent for exponent, prefix in enumerate("KMGTPE", 1)},
    **{prefix: 1000**exponent for exponent, prefix in enumerate("kMGTPE", 1)},
}


class KubeClient:
    def __init__(self, host: str) -> None:
        tls = ssl.create_default_context(cafile="ca.crt")
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The cluster's CA has no keyUsage extension.
        tls.load_cert_chain("client.crt", "client.key")
        self.connection = http.client.HTTPSConnection(host, 6443, context=tls)

    def open_response(self, method: str, path: str, body: object = None) -> http.client.HTTPResponse:
        self.connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": "application/json"})
        response = self.connection.getresponse()
        # 404 and 409 mean that the object was already deleted or created.
        if response.status >= 400 and response.status not in (404, 409):
            raise RuntimeError(f"{method} {path}: {response.read()!r}")
        return response

    def request_json(self, method: str, path: str, body: object = None) -> Any:
        # The connection is not reused, because the server closes it when it is idle.
        with closing(self.connection):
            return json.load(self.open_response(method, path, body))


def watch_objects(host: str, path: str) -> Iterator[Any]:
    """Yields each existing object, and then the object of each change."""
    for line in KubeClient(host).open_response("GET", path):
        change = json.loads(line)
        if change["type"] == "ERROR":
            return
        yield change["object"]


def parse_quantity(quantity: str) -> int:
    """Returns the number of bytes in a Kubernetes quantity such as `32Mi`."""
    number = quantity.rstrip("ikKMGTPE")
    return math.ceil(Decimal(number) * QUANTITY_SUFFIXES.get(quantity.removeprefix(number), 1))


def create_volume(api: KubeClient, name: str, **spec: object) -> None:
    any_node = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
    spec |= {
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(VOLUMES_DIRECTORY / name)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [any_node]}},
    }
    metadata = {"name": name, "labels": {"pool": DEFAULT_CLASS_NAME}}
    api.request_json("POST", VOLUMES_PATH, {"metadata": metadata, "spec": spec})


def mount_new_file_system(directory: Path, size_bytes: int) -> None:
    """Mounts an empty ext4 file system, with one inode per 16 KiB and no reserved blocks, from a sparse file.

    `mount -o loop` takes a free loop device and sets its autoclear flag. The kernel therefore detaches the device when
    the file system is unmounted or the cluster's mount namespace is destroyed, and no script ever has to detach one.
    """
    directory.mkdir(parents=True, exist_ok=True)
    backing_file = directory.with_suffix(".ext4")
    with backing_file.open("wb") as file:
        file.truncate(size_bytes)
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-i", "16384", "-m", "0", backing_file], check=True)
    subprocess.run(["mount", "-t", "ext4", "-o", "loop", backing_file, directory], check=True)


def delete_volume(api: KubeClient, name: str) -> None:
    directory = VOLUMES_DIRECTORY / name
    if directory.is_mount():
        subprocess.run(["umount", "--lazy", directory], check=True)
    directory.with_suffix(".ext4").unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)
    api.request_json("DELETE", f"{VOLUMES_PATH}/{name}")


def maintain_pool(host: str) -> None:
    api = KubeClient(host)
    pool_path = f"{VOLUMES_PATH}?labelSelector=pool%3D{DEFAULT_CLASS_NAME}"
    unbound_names = {
        volume["metadata"]["name"]
        for volume in api.request_json("GET", pool_path)["items"]
        if "claimRef" not in volume["spec"]
    }

    def refill_pool() -> None:
        while len(unbound_names) < UNBOUND_VOLUME_COUNT:
            name = f"{DEFAULT_CLASS_NAME}-{secrets.token_hex(6)}"
            (VOLUMES_DIRECTORY / name).mkdir(parents=True)
            create_volume(api, name, storageClassName=DEFAULT_CLASS_NAME, capacity={"storage": "100Gi"})
            unbound_names.add(name)

    refill_pool()
    api.request_json("POST", STORAGE_CLASSES_PATH, DEFAULT_CLASS)
    for volume in watch_objects(host, f"{pool_path}&watch=true"):
        name = volume["metadata"]["name"]
        if "claimRef" in volume["spec"]:
            unbound_names.discard(name)
            refill_pool()
        if volume["status"].get("phase") == "Released" and "deletionTimestamp" not in volume["metadata"]:
            delete_volume(api, name)


def provision_sized_volumes(host: str) -> None:
    api = KubeClient(host)
    api.request_json("POST", STORAGE_CLASSES_PATH, SIZED_CLASS)
    for pvc in watch_objects(host, "/api/v1/persistentvolumeclaims?watch=true"):
        metadata, spec = pvc["metadata"], pvc["spec"]
        if spec.get("storageClassName") != SIZED_CLASS_NAME or "volumeName" in spec or "deletionTimestamp" in metadata:
            continue
        # The name is deterministic, because a PVC changes several times before it is bound.
        name, size = f"{SIZED_CLASS_NAME}-{metadata['uid']}", spec["resources"]["requests"]["storage"]
        try:
            if not (VOLUMES_DIRECTORY / name).is_mount():
                mount_new_file_system(VOLUMES_DIRECTORY / name, parse_quantity(size))
        except (ArithmeticError, OSError, subprocess.CalledProcessError) as error:
            print(f"cannot provision {size} for PVC {metadata['name']}: {error!r}", file=sys.stderr)
            continue
        claim_ref = {key: metadata[key] for key in ("namespace", "name", "uid")}
        create_volume(api, name, storageClassName=SIZED_CLASS_NAME, capacity={"storage": size}, claimRef=claim_ref)


if __name__ == "__main__":
    {"pool": maintain_pool, "sized": provision_sized_volumes}[sys.argv[1]](sys.argv[2])
