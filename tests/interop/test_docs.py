"""The tutorial and the clients' lines, run as they are written, on free ports; and the manual's references."""

import os
import re
import shlex
import sys
from importlib.resources import files

import duckdb
import pytest
from rig.deploy import ROOT, tool
from rig.process import Process, free_port
from rig.proxy import BINARY
from rig.s3 import Client

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CLIENTS = (ROOT / "docs/clients.md").read_text()
PREAMBLE, *SECTIONS = CLIENTS.split("\n## ")
RUN = {section.partition("\n")[0]: section for section in SECTIONS if "```properties" not in section}


def blocks(text, ports):
    """Language and text of each fenced block."""
    text = re.sub("9800|9801", lambda port: str(ports[port[0]]), text)
    return re.findall(r"^```(\w+)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def free_ports():
    return {"9800": free_port(), "9801": free_port()}


def test_the_tutorial(tmp_path):
    ports = free_ports()
    steps = blocks((ROOT / "docs/tutorial.md").read_text(), ports)
    env = {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "NEARSIDE_SERVER__LISTEN": f"127.0.0.1:{ports['9800']}",
        "NEARSIDE_SERVER__ADMIN_LISTEN": f"127.0.0.1:{ports['9801']}",
    }
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nearside").symlink_to(BINARY)
    script = f"cd {shlex.quote(str(tmp_path))}\n" + "".join(text for language, text in steps if language == "sh")
    shell = Process(["bash", "-ec", f"trap 'kill $! 2>/dev/null || true' EXIT\n{script}"], tmp_path / "output", env)
    try:
        status = shell.child.wait(120)
    finally:
        shell.kill_tree()
    output = shell.log.read_text()
    promised = "".join(text for language, text in steps if language == "text").splitlines()
    assert status == 0, output
    assert [line for line in output.splitlines() if line.startswith(("X-Cache", "total:"))] == promised


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_every_page_that_the_code_names_exists():
    folders = [ROOT / name for name in ("src", "tests", "config", "deploy", "grafana")]
    named = set(tool("grep", "-rIohE", r"docs/[a-z]+\.md", *folders).split())
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_manual_names_every_command_and_flag():
    manual = (ROOT / "docs/configuration.md").read_text()
    commands = set(re.findall(r"^  ([a-z]+)  ", tool(BINARY, "--help"), re.MULTILINE)) - {"help"}
    flags = {
        flag for name in commands for flag in re.findall(r"^ +(--[a-z-]+)", tool(BINARY, name, "--help"), re.MULTILINE)
    }
    assert "serve" in commands and "--upstream" in flags
    assert {word for word in commands | flags if not re.search(rf"[`\[ ]{word}[`\] ]", manual)} == set()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    ports = free_ports()
    listeners = "--listen", f"127.0.0.1:{ports['9800']}", "--admin-listen", f"127.0.0.1:{ports['9801']}"
    process = Process([BINARY, "demo", *listeners], tmp_path_factory.mktemp("demo") / "log")
    process.wait_for(lambda: "Ctrl-C" in process.log.read_text(), "demo")
    yield ports
    process.kill()


@pytest.mark.parametrize("client", RUN)
def test_the_lines_for(client, demo, tmp_path):
    def served():
        text = Client(demo["9801"]).get("/metrics").body.decode()
        return sum(map(float, re.findall(r"^nearside_served_bytes_total\S+ (\S+)$", text, re.MULTILINE)))

    ((_, variables),), ((language, text),) = blocks(PREAMBLE, demo), blocks(RUN[client], demo)
    if language == "sql":
        httpfs = files("duckdb_extension_httpfs") / f"extensions/v{duckdb.__version__}/httpfs.duckdb_extension"
        setup = f"SET autoinstall_known_extensions = false; LOAD '{httpfs}';"
        language, text = "python", f"import duckdb; print(duckdb.sql({setup + text!r}))"
    # pyarrow's threads can abort an interpreter that shuts down right after a scan.
    at_once = "\nimport os, sys; sys.stdout.flush(); os._exit(0)"
    command = shlex.join([sys.executable, "-c", text + at_once]) if language == "python" else text
    before = served()
    assert tool("bash", "-ec", f"cd ~\n{variables}{command}", env={"HOME": str(tmp_path)})
    assert served() > before
