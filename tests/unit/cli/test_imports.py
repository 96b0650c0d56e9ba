import os
import subprocess
import sys


def test_importing_cli_and_client_disables_telemetry_and_skips_torch():
    script = "import os, sys, swishpress.cli, swishpress.client\n"
    script += "print(os.environ['ORT_DISABLE_TELEMETRY'], 'torch' in sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == ["1", "False"]
