"""Each kind of report, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import bars, cyca, load, write
from jobs import JOBS, lay_out

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "<img src=x onerror=alert(1)>"
PROBE = """<script>onload = () => { document.title = JSON.stringify({
  images: [...document.images].map(image => image.naturalWidth),
  scripts: document.scripts.length,
  fetched: performance.getEntriesByType("resource").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  text: document.body.innerText,
})}</script>"""
COMMANDS = {
    "model": (JOBS["train model"], HOSTILE),
    "classifier": (JOBS["adapt"], HOSTILE),
    "segmenter": (JOBS["adapt"].replace("src src --tgt tgt", "src scenes --tgt hazy/images"), HOSTILE),
    "translator": (JOBS["train translator"], "Samples"),
}


@pytest.mark.skipif(not BROWSER and "CI" not in os.environ, reason="needs Chromium")
@pytest.mark.parametrize("kind", COMMANDS)
def test_a_report_shows_whole_with_names_as_text(kind):
    lay_out()
    bars("src", 20, ("across", "down", HOSTILE)), write("scenes/classes.txt", f"ground\nbox\n{HOSTILE}\n")
    command, shown = COMMANDS[kind]
    report = Path(json.loads(cyca(*command.split(), "--json").stdout)["report"])
    page = write("page.html", report.read_text() + PROBE)
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    options = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet), "--user-data-dir=profile"]
    options += ["--no-sandbox"] * (os.geteuid() == 0) + [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--window-size=1100,2400",
    ]
    browse = [BROWSER, *options, "--screenshot=page.png", "--dump-dom", page.absolute().as_uri()]
    document = subprocess.run(browse, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", document)[1]))
    assert seen["images"] and all(seen["images"]) and (seen["scripts"], seen["fetched"]) == (1, 0)
    assert shown in seen["text"] and not seen["overflows"] and load("page.png").std() > 5
