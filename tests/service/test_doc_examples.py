"""Run every `bash` and `python` code block in the docs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from examples.demo import create_example_files
from swishpress import SwishpressError
from tests.helpers.documentation import DOC_PAGES

# Maps a test id to the block's language and code.
CODE_BLOCKS = {
    f"{page.name}-{index}": block
    for page in DOC_PAGES
    for index, block in enumerate(re.findall(r"```(bash|python)\n(.*?)```", page.read_text(), re.DOTALL))
}
# For curl, the CLI and the Python client: an argument in the examples, and the options to insert before it.
INFEASIBLE_OPTIONS_BY_MARKER = {
    "-F dataset=": "-F rank_ratio=0.01 -F step_budget=0 ",
    "--dataset ": "--rank-ratio=0.01 --step-budget=0 ",
    "metadata={": "rank_ratio=0.01, step_budget=0, ",
}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with the input files that `make demo` writes to demo-output/."""
    directory = tmp_path_factory.mktemp("docs")
    (directory / "demo-output").mkdir()
    create_example_files(directory / "demo-output")
    return directory


def run_code_block(language, code, service, directory, *bash_flags):
    code = code.replace("localhost:8000", f"localhost:{service.http.base_url.port}")
    for previous_output in directory.glob("*.onnx"):
        previous_output.unlink()
    if language == "python":
        exec(code, {})
        return
    if not (shutil.which("curl") and shutil.which("jq")):
        pytest.skip("requires curl and jq")
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", *bash_flags, "-c", code], env=os.environ | {"PATH": search_path}, check=True)


def insert_infeasible_options(code):
    marker = next(marker for marker in INFEASIBLE_OPTIONS_BY_MARKER if marker in code)
    code = code.replace(marker, INFEASIBLE_OPTIONS_BY_MARKER[marker] + marker, 1)
    # The options differ from those of the unmodified example, so the idempotency key must differ too.
    return code.replace("build-1042", "build-1043")


@pytest.mark.parametrize("block_id", [key for key, (_, code) in CODE_BLOCKS.items() if "localhost:8000" in code])
def test_release_gate_example_fails_when_job_fails(service, working_directory, monkeypatch, block_id):
    """Run without bash flags, as a user would paste it. A failed job has a report too, which must not pass the gate."""
    language, code = CODE_BLOCKS[block_id]
    monkeypatch.chdir(working_directory)
    with pytest.raises((subprocess.CalledProcessError, SwishpressError)):
        run_code_block(language, insert_infeasible_options(code), service, working_directory)
    assert service.http.get("/jobs").json()["items"][0]["error"]["code"] == "tolerance_not_met"
    assert not list(working_directory.glob("*.onnx"))


@pytest.mark.parametrize("block_id", CODE_BLOCKS)
def test_code_block_runs_and_writes_its_outputs(service, working_directory, monkeypatch, block_id):
    language, code = CODE_BLOCKS[block_id]
    monkeypatch.chdir(working_directory)
    run_code_block(language, code, service, working_directory, "-euo", "pipefail")
    expected_outputs = re.findall(r"(?:small|release|net)\.onnx", code)
    assert all((working_directory / name).stat().st_size for name in expected_outputs)
