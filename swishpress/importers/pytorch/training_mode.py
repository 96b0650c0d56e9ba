"""Detect files that were traced or exported in training mode.

A trace or an export holds only the branch of `if self.training` that it took, so its evaluation behaviour is lost.
"""

import re
from typing import Any

from swishpress.api.errors import Code, SwishpressError, format_names

# In these layers of torch.nn, the mode changes nothing but an operator's training flag, which can be cleared.
_STANDARD_LAYER = re.compile(
    r"torch\.nn\.modules\.(container|linear|activation|dropout|flatten|sparse|normalization|batchnorm|conv|pooling"
    r"|padding|rnn)\.(?!.*MultiheadAttention)"
)
_DROPOUTS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout", "native_dropout")
# The index of the training flag among each operator's positional arguments.
TRAINING_FLAG_INDEX = {
    **dict.fromkeys(_DROPOUTS, 2),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], 6),
    "batch_norm": 5,
    "rrelu": 3,
}
_TRAINING_FLAG_NAMES = ("train", "training")
# What BatchNorm decomposes to in training mode.
_TRAINING_OPERATORS = ("_native_batch_norm_legit_functional", "_batch_norm_with_update_functional")


def is_standard_layer(class_name: str) -> bool:
    return _STANDARD_LAYER.match(class_name.removeprefix("__torch__.")) is not None


def create_training_mode_error(evidence: str) -> SwishpressError:
    return SwishpressError(
        Code.UNSUPPORTED_MODEL,
        f"The model was saved in training mode: {evidence}. The file does not hold its evaluation behaviour. "
        "Call .eval() before tracing or exporting, on the outermost module.",
    )


def convert_to_evaluation(
    name: str, args: list[Any], kwargs: dict[str, Any], *, can_clear_flags: bool
) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments of the ATen operator `name` in evaluation mode.

    A training flag that is set is cleared if `can_clear_flags`. Otherwise the model is refused, as it is for any other
    call that occurs only in training mode.
    """
    evaluation_args = list(args)
    evaluation_kwargs = dict(kwargs)
    has_training_flag = False
    if (flag_index := TRAINING_FLAG_INDEX.get(name)) is not None:
        if flag_index < len(args):
            has_training_flag = bool(args[flag_index])
            evaluation_args[flag_index] = False
        for keyword in kwargs.keys() & _TRAINING_FLAG_NAMES:
            has_training_flag = bool(kwargs[keyword])
            evaluation_kwargs[keyword] = False
    if (has_training_flag and not can_clear_flags) or _is_training_only_call(name, args, kwargs):
        error = create_training_mode_error(f"it calls {format_names([name])} as in training")
        if name in _DROPOUTS:
            raise SwishpressError(error.code, f"{error.detail} A call of F.dropout also needs training=self.training.")
        raise error
    return evaluation_args, evaluation_kwargs


def _is_training_only_call(name: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    if name == "scaled_dot_product_attention":
        dropout_probability = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)
        return bool(dropout_probability)
    if name == "instance_norm":
        running_mean, _, uses_input_statistics = args[3:6]
        return running_mean is not None and bool(uses_input_statistics)
    return name in _TRAINING_OPERATORS
