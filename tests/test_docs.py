import importlib.util
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import wgvk

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


# The other lines in shell blocks install things, or are what test_examples.py and CI run.
COMMANDS = re.compile(r"(?m)^wgvk ([^#\n]*)")


def blocks(page, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(page, tmp_path, request):
    code = "\n".join(blocks(page))
    if "translate_glsl" in code:
        request.getfixturevalue("shader_tools")
    if "import VulkanPartitioner" in code and not importlib.util.find_spec("executorch"):
        pytest.skip("executorch is not installed")
    if re.search(
        "from_pretrained|HuggingFaceTB", code
    ) and "not network" in request.config.getoption("-m"):
        pytest.skip("it downloads a model")
    (tmp_path / "page.py").write_text(code)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for arguments in COMMANDS.findall("".join(blocks(page, "sh"))):
        command = [sys.executable, "-m", "wgvk", *arguments.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 or "no timestamp" in done.stderr, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", ["operator_table.py", "api_reference.py"])
def test_a_generated_page_is_current(name):
    script = runpy.run_path(str(ROOT / "scripts" / name))
    assert script["PAGE"].read_text() == script["render"](), f"run scripts/{name}"


def test_every_public_name_has_a_docstring():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    owners = [wgvk, *script["classes"]()]
    named = [(f"{x.__name__}.{name}", y) for x in owners for name, y in script["members"](x)]
    named += [(x.__name__, x) for x in owners]
    assert [name for name, thing in named if not script["summary"](thing)] == []


def test_the_names_in_the_table_of_ports_exist():
    rows = re.findall(
        r"(?m)^\| [^|]*`[^|]*\| ([^|]*)\|", (ROOT / "docs" / "cpp-names.md").read_text()
    )
    names = [name for row in rows for name in re.findall(r"`(\w+)", row)]
    owners = (wgvk, wgvk.ComputeGraph(), wgvk.vTensor([1]))
    assert len(names) > 40
    assert [name for name in names if not any(hasattr(owner, name) for owner in owners)] == []
