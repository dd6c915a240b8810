"""A package mirror for a test Pod. It serves the package `greeting` to pip, npm, Cargo, Go and conda at MIRROR_URL."""

import base64
import hashlib
import io
import json
import os
import tarfile
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

URL = os.environ["MIRROR_URL"]


def publish_file(path: str, content: bytes | str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def build_tar(files: dict[str, str], mode: Literal["w:gz", "w:bz2"] = "w:gz") -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def build_zip(files: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def publish_wheel() -> None:
    files = {
        "greeting.py": "TEXT = 'hello'\ndef main(): print(TEXT)\n",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeting-1.0.dist-info/entry_points.txt": "[console_scripts]\ngreet = greeting:main\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
    publish_file("pypi/greeting/greeting-1.0-py3-none-any.whl", build_zip(files))


def publish_npm_package() -> None:
    manifest = {"name": "greeting", "version": "1.0.0", "bin": {"greet": "greet.js"}}
    files = {
        "package/package.json": json.dumps(manifest),
        "package/index.js": "exports.text = 'hello';\n",
        "package/greet.js": "#!/usr/bin/env node\nconsole.log(require('./index.js').text);\n",
    }
    archive, path = build_tar(files), "npm/greeting-1.0.0.tgz"
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{URL}/{path}", "integrity": integrity}}}
    publish_file(path, archive)
    publish_file(
        "npm/greeting", json.dumps({"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    )


def publish_crate() -> None:
    files = {
        "greeting-1.0.0/Cargo.toml": '[package]\nname = "greeting"\nversion = "1.0.0"\nedition = "2021"\n',
        "greeting-1.0.0/src/lib.rs": 'pub const TEXT: &str = "hello";\n',
    }
    archive = build_tar(files)
    checksum = hashlib.sha256(archive).hexdigest()
    entry = {"name": "greeting", "vers": "1.0.0", "deps": [], "cksum": checksum, "features": {}, "yanked": False}
    publish_file("cargo/greeting-1.0.0.crate", archive)
    publish_file("cargo/config.json", json.dumps({"dl": URL + "/cargo/{crate}-{version}.crate"}))
    publish_file("cargo/gr/ee/greeting", json.dumps(entry) + "\n")


def publish_go_module() -> None:
    module, module_file = "example.com/greeting", "module example.com/greeting\n\ngo 1.21\n"
    files = {
        f"{module}@v1.0.0/go.mod": module_file,
        f"{module}@v1.0.0/greeting.go": 'package greeting\n\nconst Text = "hello"\n',
    }
    publish_file(f"go/{module}/@v/list", "v1.0.0\n")
    publish_file(f"go/{module}/@v/v1.0.0.info", json.dumps({"Version": "v1.0.0"}))
    publish_file(f"go/{module}/@v/v1.0.0.mod", module_file)
    publish_file(f"go/{module}/@v/v1.0.0.zip", build_zip(files))


def publish_conda_package() -> None:
    record = {"name": "greeting", "version": "1.0", "build": "0", "build_number": 0, "depends": []}
    record |= {"noarch": "generic", "subdir": "noarch"}
    program = "#!/bin/sh\necho hello\n"
    checksum = hashlib.sha256(program.encode()).hexdigest()
    path_entry = {"_path": "bin/greet", "path_type": "hardlink", "sha256": checksum, "size_in_bytes": len(program)}
    files = {
        "info/index.json": json.dumps(record),
        "info/files": "bin/greet\n",
        "info/paths.json": json.dumps({"paths": [path_entry], "paths_version": 1}),
        "bin/greet": program,
    }
    archive, name = build_tar(files, "w:bz2"), "greeting-1.0-0.tar.bz2"
    record |= {"size": len(archive), "md5": hashlib.md5(archive).hexdigest()}
    record |= {"sha256": hashlib.sha256(archive).hexdigest()}
    publish_file(f"conda/noarch/{name}", archive)
    for subdirectory, packages in {"noarch": {name: record}, "linux-64": {}, "linux-aarch64": {}}.items():
        index = {"info": {"subdir": subdirectory}, "packages": packages, "packages.conda": {}}
        publish_file(f"conda/{subdirectory}/repodata.json", json.dumps(index))


os.chdir("/tmp")
for publish_package in (publish_wheel, publish_npm_package, publish_crate, publish_go_module, publish_conda_package):
    publish_package()
ThreadingHTTPServer(("", urlsplit(URL).port or 80), SimpleHTTPRequestHandler).serve_forever()
