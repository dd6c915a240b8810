"""The `read`, `write` and `edit` tools, and the path rules that all file tools share."""

import os

from differential.fixture import NO_OUTPUT, Matches, error_matching, format_media
from harness.media import GIF, JPEG, WEBP, build_pdf, build_png
from harness.script import bash, call, edit, glob, grep, read, write

PNG, PDF = build_png(), build_pdf()
MAX_TEXT_BYTES, MAX_IMAGE_BYTES, MAX_PDF_BYTES, OFFICIAL_MAX_EDIT_BYTES = 110_000, 3_932_160, 20 << 20, 256 << 10


def test_read_handles_ranges_encodings_media_and_size_limits(comparison):
    max_size_image = PNG.ljust(MAX_IMAGE_BYTES, b"\0")
    comparison.write_files(
        {
            "lines": "one\ntwo\nthree\nfour\n",
            "windows": "\ufeffone\r\ntwo\r\n",
            "empty": "",
            "latin1": b"caf\xe9",
            "fits": "x" * MAX_TEXT_BYTES,
            "one-long-line": "x" * (MAX_TEXT_BYTES + 1),
            "long": "123456789\n" * 20_000,
            **{"a.png": PNG, "a.JPG": JPEG, "a.gif": GIF, "a.webp": WEBP, "a.pdf": PDF},
            **{"really-jpeg.png": JPEG, "really-text.png": "text", "png.dat": PNG},
            **{
                "biggest.png": max_size_image,
                "big.png": max_size_image + b"\0",
                "big.pdf": PDF.ljust(MAX_PDF_BYTES + 1),
                "half.pdf": PDF[:-100],
            },
        }
    )
    comparison.assert_results(
        (read("lines"), "one\ntwo\nthree\nfour\n"),
        (read(comparison.workdir / "lines", view_range=[]), "one\ntwo\nthree\nfour\n"),
        (read("windows"), "\ufeffone\r\ntwo\r\n"),
        (read("empty"), NO_OUTPUT),
        (read("lines", view_range=[2, 3]), "two\nthree"),
        (read("lines", view_range=[-5, 1]), "one"),
        (read("lines", view_range=[3, 0]), "three\nfour\n"),
        (read("lines", view_range=[3, -1]), "three\nfour\n"),
        (read("lines", view_range=[4, 99]), "four\n"),
        (read("lines", view_range=[9, 10]), NO_OUTPUT),
        (read("lines", view_range=[3, 2]), NO_OUTPUT),
        (read("lines", view_range=[1]), error_matching("view_range")),
        (read("lines", view_range=[1, 2, 3]), error_matching("view_range")),
        (read("latin1"), comparison.differs("text-encodings", ours="café", official=error_matching("(?i:utf-8)"))),
        (read("missing"), error_matching("no such file or directory")),
        (call("read"), error_matching()),
        (read("fits"), "x" * MAX_TEXT_BYTES),
        (read("one-long-line"), error_matching()),
        (read("one-long-line", view_range=[1, 1]), error_matching()),
        (read("long"), error_matching("200000.*view_range")),
        (read("long", view_range=[19_999, 20_000]), "123456789\n123456789"),
        (read("long", view_range=[1, 15_000]), error_matching()),
        (read("a.png"), format_media("image/png", PNG)),
        (read("a.JPG"), format_media("image/jpeg", JPEG)),
        (read("a.gif"), format_media("image/gif", GIF)),
        (read("a.webp"), format_media("image/webp", WEBP)),
        (read("a.pdf"), format_media("application/pdf", PDF)),
        (read("really-jpeg.png"), format_media("image/jpeg", JPEG)),
        (read("really-text.png"), "text"),
        (read("png.dat"), error_matching("(?i:utf-8)")),
        (read("a.png", view_range=[1, 2]), error_matching("view_range")),
        (read("biggest.png"), format_media("image/png", max_size_image)),
        (read("big.png"), comparison.differs("media-checks", ours=Matches("image/png .*"), official=error_matching())),
        (
            read("half.pdf"),
            comparison.differs(
                "media-checks", ours=error_matching("incomplete"), official=format_media("application/pdf", PDF[:-100])
            ),
        ),
        (read("big.pdf"), error_matching()),
    )


def test_write_and_edit_change_only_the_expected_files(comparison):
    unchanged_files = {"twice": "a a", "grows": "a" * 1000}
    comparison.write_files({"big": "a" + "x" * OFFICIAL_MAX_EDIT_BYTES, "latin1": b"caf\xe9 x"})
    comparison.write_files(
        {**unchanged_files, "script": "old", "windows": "\ufeffone\r\ntwo\r\nend", "overlap": "aaa", "blank": "ab"}
    )
    comparison.write_files({"biggest": "a".ljust(OFFICIAL_MAX_EDIT_BYTES, "x")})
    (comparison.workdir / "script").chmod(0o755)
    (comparison.workdir / "home").mkdir()
    directory_mode, file_mode = (f"{(comparison.workdir / name).stat().st_mode & 0o777:o}" for name in ("home", "big"))
    comparison.assert_results(
        (write("new/deep/file", "one\n"), "wrote 4 bytes to new/deep/file"),
        (write(comparison.workdir / "empty", ""), "wrote 0 bytes to ~/empty"),
        (write("script", "new"), "wrote 3 bytes to script"),
        (write("large", "x" * 3_000_000), "wrote 3000000 bytes to large"),
        (write("accent", "é"), f"wrote {comparison.differs('byte-count', ours=2, official=1)} bytes to accent"),
        (write("new", "x"), error_matching()),
        (write("script/below", "x"), error_matching()),
        (call("write", {"file_path": "twice"}), error_matching()),
        (call("write", {"file_path": "twice", "content": None}), error_matching()),
        (edit("script", "new", "$1 \\0 .*"), "edited script (1 replacement(s))"),
        (edit("windows", "two", "2"), "edited windows (1 replacement(s))"),
        (edit("overlap", "aa", "b"), "edited overlap (1 replacement(s))"),
        (edit("biggest", "a", "b"), "edited biggest (1 replacement(s))"),
        (edit("new/deep/file", "one", "a a"), "edited new/deep/file (1 replacement(s))"),
        (edit("new/deep/file", "a", "", replace_all=True), "edited new/deep/file (2 replacement(s))"),
        (edit("twice", "a", "b"), Matches(r"ERROR edit: old_string appears 2 times in twice \(must be unique\).*")),
        (
            edit("twice", "a  a", "b"),
            comparison.differs(
                "error-hints",
                ours=error_matching("old_string not found in twice. The nearest match starts at line 1"),
                official="ERROR edit: old_string not found in twice",
            ),
        ),
        (edit("twice", "a.a", "b"), error_matching("old_string not found in twice")),
        (edit("missing", "a", "b"), error_matching("no such file or directory")),
        (
            edit("big", "a", "b"),
            comparison.differs("edit-size", ours="edited big (1 replacement(s))", official=error_matching()),
        ),
        (edit("grows", "a", "b" * 20_000, replace_all=True), error_matching()),
        (
            edit("latin1", "x", "y"),
            comparison.differs("text-encodings", ours="edited latin1 (1 replacement(s))", official=error_matching()),
        ),
        (call("edit", {"file_path": "twice", "old_string": "a a"}), error_matching()),
        (
            edit("blank", "", "-", replace_all=True),
            comparison.differs(
                "empty-old-string", ours=error_matching("old_string"), official="edited blank (3 replacement(s))"
            ),
        ),
        (
            bash("stat -c %a new new/deep new/deep/file script"),
            comparison.differs(
                "file-modes",
                ours=f"{directory_mode}\n{directory_mode}\n{file_mode}\n755",
                official="700\n700\n600\n755",
            ),
        ),
        (write("~/note", "x"), "wrote 1 bytes to ~/note"),
        (bash("ls -d */note"), comparison.differs("home-directory", ours="home/note", official="~/note")),
        env={"HOME": str(comparison.workdir / "home")},
    )
    expected_files = {**unchanged_files, "script": "$1 \\0 .*", "windows": "\ufeffone\r\n2\r\nend", "overlap": "ba"}
    for name, content in {**expected_files, "new/deep/file": " \n"}.items():
        assert (comparison.workdir / name).read_bytes() == (
            content if isinstance(content, bytes) else content.encode()
        ), name


def test_file_tools_resolve_and_validate_paths(comparison):
    comparison.write_files({"dir/file": "inside", "../outside/file": "outside", "../work-too/file": "outside"})
    symlinks = {
        "relative": "dir/file",
        "to-dir": "dir",
        "absolute": comparison.workdir / "dir/file",
        "out": "../outside",
    }
    symlink_chain = {f"hop{number}": f"hop{number - 1}" if number > 1 else "dir/file" for number in range(1, 9)}
    for name, target in {**symlinks, **symlink_chain, "loop": "loop"}.items():
        (comparison.workdir / name).symlink_to(target)
    os.mkfifo(comparison.workdir / "fifo")
    outside_directory = comparison.workdir.parent / "outside"
    rejected_paths = [
        *(
            "../outside/file",
            "dir/../../outside/file",
            outside_directory / "file",
            f"{comparison.workdir}-too/file",
            "out/file",
        ),
        *("absolute", "loop", "fifo", "dir", "", "bell\a", "nul\0", "new\nline", "flip\u202e"),
        *("x/" * 129 + "x", "/".join(["x" * 200] * 21)),
    ]
    comparison.assert_results(
        (bash("cd dir"), NO_OUTPUT),
        (read("file"), error_matching("no such file or directory")),
        *((read(path), "inside") for path in ("dir/file", "./dir//file", "absent/../dir/file", "../work/dir/file")),
        *((read(path), "inside") for path in ("relative", "to-dir/file", "hop8")),
        (write("to-dir/new", "x"), "wrote 1 bytes to to-dir/new"),
        (edit("relative", "inside", "edited"), "edited relative (1 replacement(s))"),
        (bash("cat file new; test -L ../relative"), "editedx"),
        (write("a b/ü*?.txt", "x"), "wrote 1 bytes to a b/ü*?.txt"),
        (read("fifo"), error_matching("not a regular file")),
        *(
            (step, error_matching())
            for path in rejected_paths
            for step in (read(path), write(path, "x"), edit(path, "side", "x"))
        ),
        *(
            (step, error_matching())
            for path in ("../outside", str(outside_directory))
            for step in (glob("*", path=path), grep("o", path=path))
        ),
        (grep("outside", path="out"), error_matching()),
        (glob("*", path="out"), Matches("ERROR .*|no matches")),
    )
    assert [path.read_text() for path in outside_directory.iterdir()] == ["outside"]
