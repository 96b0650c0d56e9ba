"""Errors for PyTorch files that cannot be converted. Each tells the user how to export the model as ONNX."""

from swishpress.api.errors import Code, SwishpressError, format_names

EXPORT_COMMAND = (
    'torch.onnx.export(model.eval(), (example_batch,), "model.onnx", '
    'dynamic_shapes=({0: "batch"},), external_data=False, optimize=False)'
)


def create_unsupported_model_error(cause: str, code: Code = Code.UNSUPPORTED_MODEL) -> SwishpressError:
    """Return an error whose detail is `cause`, followed by the export command."""
    return SwishpressError(code, f"{cause} Send it as ONNX instead: {EXPORT_COMMAND}")


def create_unsupported_operation_error(name: str) -> SwishpressError:
    return create_unsupported_model_error(
        f"The model uses the operation {format_names([name])}, which is not supported in PyTorch files."
    )


def get_root_cause(error: BaseException) -> BaseException:
    """Return the innermost cause, since torch's exporter wraps errors in generic advice."""
    while error.__cause__:
        error = error.__cause__
    return error
