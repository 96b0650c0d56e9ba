"""The original model of a job: its analyzed graph, and the runner whose outputs are the baseline."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.options import Options
from swishpress.data.branches import skip_failing_branches
from swishpress.data.dataset import Dataset
from swishpress.execution.runner import OnnxRunner, Outputs
from swishpress.files import ModelFile
from swishpress.graph.analysis.stored_size import count_multiplications, count_parameters
from swishpress.graph.heads import find_output_heads
from swishpress.graph.loading import analyze_model
from swishpress.graph.model import ModelGraph
from swishpress.graph.serialization import serialize_model
from swishpress.graph.signature import Array, Inputs, Signature
from swishpress.layer_selection import create_rank_plan, select_layers
from swishpress.methods.ranks import RankPlan

# The relative difference up to which a dynamic batch gives the same outputs as the fixed one.
_BATCH_ROUNDING_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Original:
    """The original model.

    Attributes:
        sent_file: The graph, serialized before the analysis rewrote it.
        runner_file: The file that `runner` runs.
        macs_per_vector: The multiplications for one row, or one token. It is an estimate if they cannot be counted.
    """

    model: ModelGraph
    rank_plan: RankPlan
    sent_file: ModelFile
    runner_file: ModelFile
    runner: OnnxRunner
    macs_per_vector: int

    @classmethod
    def prepare_compression(cls, graph: ir.Model, options: Options, sent_graph: ir.Model | None) -> "Original":
        """Candidates are derived from the analyzed graph, so they can be compared on its inner values too."""
        sent_file = serialize_model(sent_graph or graph)
        return cls._from_model(select_layers(analyze_model(graph), options), options, sent_file)

    @classmethod
    def _from_model(cls, model: ModelGraph, options: Options, sent_file: ModelFile) -> "Original":
        rank_plan = create_rank_plan(model, options)
        if not model.heads:
            raise SwishpressError(
                Code.UNSUPPORTED_MODEL, "No output depends on the dense layers. Export the model again."
            )
        analyzed_file = serialize_model(model.onnx)
        runner = _create_runner(model, analyzed_file)
        return cls(model, rank_plan, sent_file, analyzed_file, runner, model.multiplications)

    @classmethod
    def prepare_verification(cls, graph: ir.Model, options: Options, sent_graph: ir.Model | None) -> "Original":
        """The file is run as it was sent, and compared only on its outputs."""
        sent_file = serialize_model(sent_graph or graph)
        model = analyze_model(graph)
        heads, decisions = find_output_heads(model.onnx.graph, model.types)
        if not heads and not decisions:
            raise SwishpressError(Code.UNSUPPORTED_MODEL, "No output depends on the inputs. Export the model again.")
        model = replace(model, heads=heads, decisions=decisions)
        macs_per_vector = count_multiplications(model.onnx) or count_parameters(model.onnx) or 1
        return cls(model, (), sent_file, sent_file, _create_runner(model, sent_file), macs_per_vector)

    def skip_failing_branches(self, dataset: Dataset, options: Options) -> "Original":
        """For a compression job, fix the layers of each branch that `dataset` cannot evaluate."""
        model = skip_failing_branches(self.model, dataset)
        return self if model is self.model else self._from_model(model, options, self.sent_file)

    def replace_signature(self, signature: Signature) -> "Original":
        """The runner is changed in place, so that its session is reused."""
        self.runner.signature = signature
        return replace(self, model=replace(self.model, signature=signature))

    def try_dynamic_batch(self, inputs: Inputs, expected: Outputs) -> "Original":
        """Drop the fixed batch size for the duration of the job, if the model then gives the `expected` outputs."""
        model = replace(self.model, signature=self.model.signature.with_dynamic_batch)
        try:
            runner = _create_runner(model, self.runner_file)
            actual = runner(inputs, expected)
        except SwishpressError:
            return self
        is_equivalent = all(_is_equal_to_rounding(actual[name], expected[name]) for name in expected)
        return replace(self, model=model, runner=runner) if is_equivalent else self


def _create_runner(model: ModelGraph, file: ModelFile) -> OnnxRunner:
    return OnnxRunner(file, model.signature, model.evaluated_names, masks=model.masks_with_infinity)


def _is_equal_to_rounding(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return bool((np.abs(actual - expected) <= _BATCH_ROUNDING_TOLERANCE * np.abs(expected).max(0)).all())
