from click.testing import CliRunner

from swishpress.cli import main


def run_cli(*arguments):
    """Invoke the `swishpress` command in this process, and return click's `Result`."""
    return CliRunner().invoke(main, list(map(str, arguments)))


def run_compress(example, output_path, *flags):
    """Invoke `swishpress compress` on the model and dataset of an `Example` fixture."""
    return run_cli("compress", example.model, "--dataset", example.dataset, "-o", output_path, *flags)
