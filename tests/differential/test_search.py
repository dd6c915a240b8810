"""The `glob` and `grep` tools."""

import os

from differential.fixture import Matches, error_matching
from harness.script import call, glob, grep


class UnorderedLines:
    """Compares equal to a result that consists of `lines` in any order."""

    def __init__(self, *lines):
        self.lines = sorted(lines)

    def __eq__(self, other):
        return isinstance(other, str) and sorted(other.splitlines()) == self.lines

    def __repr__(self):
        return f"UnorderedLines{self.lines}"


def set_modification_order(comparison, names):
    """Sets the modification times of the files `names` in descending order, so the first is the newest."""
    for index, name in enumerate(names):
        os.utime(comparison.workdir / name, (1e9 - index, 1e9 - index))


def test_glob_matches_sorts_and_truncates(comparison):
    names = ["b.rs", "a.rs", "src/c.rs", "src/deep/d.rs", "a.md", ".hidden.txt", ".git/e.cfg", "node_modules/f.cfg"]
    names += ["node_modules/g.js", "[id]/h.js"]
    log_names = [f"many/{index}.log" for index in range(250)]
    comparison.write_files(dict.fromkeys(names + log_names, "") | {".gitignore": "*.md"})
    set_modification_order(comparison, names + log_names)
    (comparison.workdir / "link").symlink_to("src")
    newest_paths = "\n".join(f"~/{name}" for name in log_names[:200])
    comparison.assert_results(
        (glob("*.rs"), "~/b.rs\n~/a.rs"),
        (glob("**/*.rs"), "~/b.rs\n~/a.rs\n~/src/c.rs\n~/src/deep/d.rs"),
        (glob("*/*.rs"), "~/src/c.rs"),
        (glob("src/**/d.rs"), "~/src/deep/d.rs"),
        (glob("./src/*.rs"), "~/src/c.rs"),
        (glob("?.md"), "~/a.md"),
        (glob("[!b].rs"), "~/a.rs"),
        (glob("[a-b].rs"), "~/b.rs\n~/a.rs"),
        (glob("a.rs"), "~/a.rs"),
        (glob("*.rs", path="src"), "~/src/c.rs"),
        (glob("*.rs", path=str(comparison.workdir / "src/deep")), "~/src/deep/d.rs"),
        (glob("*.txt"), "~/.hidden.txt"),
        (glob("**/*.cfg"), "~/.git/e.cfg\n~/node_modules/f.cfg"),
        (glob("src/*"), UnorderedLines("~/src/c.rs", "~/src/deep")),
        (glob("li*"), "~/link"),
        (glob("link/*.rs"), Matches("~/(link|src)/c.rs")),
        (glob("*.RS"), "no matches"),
        (
            glob("**/*.js"),
            comparison.differs(
                "glob-order", ours="~/[id]/h.js\n~/node_modules/g.js", official="~/node_modules/g.js\n~/[id]/h.js"
            ),
        ),
        (glob("[id]/*.js"), comparison.differs("glob-brackets", ours="~/[id]/h.js", official="no matches")),
        (
            glob("*", path="missing"),
            comparison.differs("glob-missing-path", ours="no matches", official=error_matching("no such")),
        ),
        (glob("missing/*"), "no matches"),
        (
            glob(f"{comparison.workdir}/*.rs"),
            comparison.differs("glob-absolute", ours="~/b.rs\n~/a.rs", official=error_matching()),
        ),
        (glob("../*"), error_matching()),
        (call("glob"), error_matching()),
        (glob("a.{rs,md}"), comparison.differs("glob-braces", ours="~/a.rs\n~/a.md", official="no matches")),
        (
            glob("many/*"),
            comparison.differs(
                "glob-truncation", ours=Matches(f"{newest_paths}\n[^~]*250[^~]*"), official=newest_paths
            ),
        ),
    )


def test_grep_matches_filters_and_truncates(comparison):
    comparison.write_files(
        {
            "a.txt": "alpha\nneedle one\n-dash\n",
            "src/b.txt": "Needle two\r\nnéedle\nlast needle",
            "latin1.txt": b"caf\xe9 latte\n",
            "binary": b"\0needle\n",
            ".hidden": "needle\n",
            ".git/HEAD": "needle\n",
            ".gitignore": "ignored\n",
            "ignored": "needle\n",
            "flood/lines": "flood of text\n" * 20_000,
        }
    )
    (comparison.workdir / "link").symlink_to("src")
    os.mkfifo(comparison.workdir / "fifo")

    def build_single_file_result(name, line):
        return UnorderedLines(comparison.differs("grep-one-file", ours=f"~/{name}:{line}", official=line))

    comparison.assert_results(
        (
            grep("needle"),
            UnorderedLines(
                "~/a.txt:2:needle one",
                "~/src/b.txt:3:last needle",
                *comparison.differs("grep-dot-files", ours=["~/.hidden:1:needle"], official=[]),
            ),
        ),
        (grep("(?i)^needle t"), UnorderedLines("~/src/b.txt:1:Needle two")),
        (grep(r"^n\wedle$", path="src"), UnorderedLines("~/src/b.txt:2:néedle")),
        (grep("alpha|-dash"), UnorderedLines("~/a.txt:1:alpha", "~/a.txt:3:-dash")),
        (grep("-dash"), UnorderedLines("~/a.txt:3:-dash")),
        (grep("latte"), UnorderedLines("~/latin1.txt:1:caf\ufffd latte")),
        (grep("needle", path="a.txt"), build_single_file_result("a.txt", "2:needle one")),
        (grep("needle", path="ignored"), build_single_file_result("ignored", "1:needle")),
        (grep("needle", path=".hidden"), build_single_file_result(".hidden", "1:needle")),
        (
            grep("absent"),
            comparison.differs("error-hints", ours=Matches("no matches\n.1 ignored path.*"), official="no matches"),
        ),
        (grep("alpha\\nneedle"), error_matching()),
        (grep("(unclosed"), error_matching()),
        (grep("needle", path="missing"), error_matching()),
        *comparison.differs("grep-fifo", ours=[(grep("needle", path="fifo"), error_matching())], official=[]),
        (call("grep"), error_matching()),
        (grep("flood"), Matches(r"~/flood/lines:1:flood of text\n.{10000,102400}\[output truncated at 102400 bytes\]")),
    )
