"""The import check of ``make lint``, on small crates and packages."""

import subprocess
import sys

import pytest

from harness.paths import ROOT

pytestmark = pytest.mark.quick

CASES = {
    "two modules": (
        {"a.rs": "use crate::b::B;", "b.rs": "use super::{a::{self, A}};"},
        "import cycle: a -> b -> a",
    ),
    "three folders, one by a path in the code": (
        {
            "a/deep.rs": "use crate::b::B;",
            "a/mod.rs": "mod deep;",
            "b.rs": "fn f() { crate::c::g() }",
            "c.rs": "use crate::a::A;",
        },
        "import cycle: a -> b -> c -> a",
    ),
    "through the parent's re-export": (
        {
            "p/mod.rs": "pub use self::a::A;\npub use b::B as Renamed;",
            "p/a.rs": "use super::Renamed;",
            "p/b.rs": "use crate::p::A;",
        },
        "import cycle: p::a -> p::b -> p::a",
    ),
    "a service that imports another": (
        {
            "services/mod.rs": "",
            "services/jobs/mod.rs": "use super::stores::Store;",
            "services/stores/mod.rs": "",
        },
        "services::jobs imports the service stores",
    ),
    "Python modules": (
        {
            "__init__.py": "from src.a import A",
            "a.py": "def f():\n    from . import b",
            "b.py": "from src import A",
        },
        "import cycle: a -> b -> a",
    ),
    "no sources": ({}, "has no source files"),
    "a child that uses its parent": (
        {"p/mod.rs": "use self::a::A;\nstruct P;", "p/a.rs": "use super::P;"},
        None,
    ),
    "a service that uses the framework": (
        {
            "services/mod.rs": "use self::jobs::Jobs;",
            "services/jobs.rs": "use super::framework::Service;",
            "services/framework.rs": "",
        },
        None,
    ),
    "comments, strings and tests": (
        {
            "lib.rs": "#[cfg(test)]\nmod mocks;",
            "mocks.rs": "use crate::a::A;",
            "a.rs": "use crate::b::B;\nuse crate::mocks::M;",
            "b.rs": '// crate::a\nconst T: &str = "crate::a";\n'
            "#[cfg(test)]\nmod tests {\n    use crate::a::A;\n}\n",
        },
        None,
    ),
}


@pytest.mark.parametrize(("files", "error"), CASES.values(), ids=list(CASES))
def test_imports(tmp_path, files, error):
    src = tmp_path / "src"
    for name, text in files.items():
        (src / name).parent.mkdir(parents=True, exist_ok=True)
        (src / name).write_text(text)
    command = [sys.executable, ROOT / "tests/lint/imports.py", src]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    if error is None:
        assert (ran.returncode, ran.stderr) == (0, "")
    else:
        assert ran.returncode == 1
        assert error in ran.stderr
