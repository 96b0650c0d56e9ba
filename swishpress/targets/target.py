"""The interface to the runtime and the hardware on which a result is served."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import onnxruntime

from swishpress.api.errors import Code, translate_errors
from swishpress.api.report import Latency
from swishpress.files import ModelFile
from swishpress.graph.signature import Inputs, Signature
from swishpress.targets import latency
from swishpress.targets.cost_model import CostModel, FormatCost
from swishpress.targets.quantization_spec import (
    BLOCKWISE_OPSET,
    FLOAT16,
    INT4_BLOCKWISE,
    INT4_WEIGHT_ONLY,
    INT8_BLOCKWISE,
    INT8_DYNAMIC,
    INT8_SINGLE_SCALE,
    INT8_SYMMETRIC,
    INT8_WEIGHT_ONLY,
    UNQUANTIZED,
    QuantizationSpec,
)
from swishpress.targets.sessions import Provider, open_session

# The first opset with the operators of each format. The other formats need none that is newer than Cast and Mul.
_MIN_OPSETS = {
    INT4_WEIGHT_ONLY: 11,
    INT8_DYNAMIC: 11,
    INT8_SYMMETRIC: 11,
    INT8_BLOCKWISE: BLOCKWISE_OPSET,
    INT4_BLOCKWISE: BLOCKWISE_OPSET,
}
# In bytes: an output has a bias, a product has its nodes, and a selected input has an index. A scale has 2 bytes.
_BYTE_COSTS = CostModel(
    output_cost=4,
    product_cost=100,
    gather_cost=8,
    formats=(
        FormatCost(UNQUANTIZED, 4),
        FormatCost(FLOAT16, 2, fixed_cost=60),
        FormatCost(INT8_WEIGHT_ONLY, 1, output_cost=2, fixed_cost=230),
        FormatCost(INT8_SINGLE_SCALE, 1, fixed_cost=230),
        FormatCost(INT4_BLOCKWISE, 0.5 + 2 / 32, output_cost=1, fixed_cost=450),
    ),
    lookup_formats=(
        FormatCost(UNQUANTIZED, 4),
        FormatCost(FLOAT16, 2, fixed_cost=60),
        FormatCost(INT8_WEIGHT_ONLY, 1, output_cost=2, fixed_cost=300),
        FormatCost(INT8_SINGLE_SCALE, 1, fixed_cost=200),
        FormatCost(INT4_WEIGHT_ONLY, 0.5, output_cost=2, fixed_cost=700),
    ),
    counts_uses=False,
)


@dataclass(frozen=True)
class ServingTarget(ABC):
    """A runtime on a device, with `threads` threads for each call.

    With `sequence_length`, the rows of a timed call are cut or repeated to that number of tokens.
    """

    threads: int = 1
    sequence_length: int | None = None

    # Every format that the target runs. These need only operators that any target has.
    quantization_specs: ClassVar[tuple[QuantizationSpec, ...]] = (
        UNQUANTIZED,
        FLOAT16,
        INT8_WEIGHT_ONLY,
        INT8_SINGLE_SCALE,
        INT4_WEIGHT_ONLY,
        INT4_BLOCKWISE,
    )
    # The latency of gathering one input, in multiplications. 0 if it has not been measured.
    gather_latency: ClassVar[float] = 0

    @property
    @abstractmethod
    def provider(self) -> Provider:
        """The onnxruntime execution provider on which candidates are evaluated and timed."""

    def create_session(self, file: bytes | ModelFile) -> onnxruntime.InferenceSession:
        """Raises `SwishpressError` if the target cannot load `file`."""
        return open_session(file, self.threads, self.provider)

    def list_quantization_specs(self, opset: int) -> list[QuantizationSpec]:
        """Return the formats that a file with this `opset` can have."""
        return [spec for spec in self.quantization_specs if _MIN_OPSETS.get(spec, 0) <= opset]

    def create_latency_cost_model(self, vector_count: int, specs: Collection[QuantizationSpec]) -> CostModel:
        """Model the latency of calls with `vector_count` vectors, in each of `specs`.

        A target whose kernels have not been measured counts multiplications.
        """
        return CostModel()

    def create_multiplication_cost_model(self, original_multiplications: float) -> CostModel:
        return CostModel(gather_latency=self.gather_latency, original_cost=original_multiplications)

    def create_byte_cost_model(self, original_multiplications: float, specs: Collection[QuantizationSpec]) -> CostModel:
        cost_model = replace(_BYTE_COSTS, gather_latency=self.gather_latency, original_cost=original_multiplications)
        return cost_model.select_formats(specs)

    def validate_sequence_length(self, original: ModelFile, signature: Signature, rows: Inputs) -> None:
        """Raise `SwishpressError` if `original` does not run at `sequence_length`."""
        if self.sequence_length is None:
            return
        feed = latency.build_feed(signature, rows, signature.get_served_batch_size(1), self.sequence_length)
        session = self.create_session(original)
        message = f"The original does not run at sequence_length={self.sequence_length}. Set a length that it accepts."
        with translate_errors(Code.INVALID_REQUEST, message):
            session.run(None, feed)

    def measure_latency(
        self, files: Sequence[bytes | ModelFile], signature: Signature, rows: Inputs, batch_size: int
    ) -> list[float]:
        """Return each file's median seconds for one call with `batch_size` of the `rows`."""
        feed = latency.build_feed(signature, rows, batch_size, self.sequence_length)

        def measure_together(group: Sequence[bytes | ModelFile]) -> list[float]:
            return latency.measure_median_seconds([self.create_session(file) for file in group], feed)

        if len(files) <= 2 or sum(map(len, files)) <= latency.CONFIG.max_open_bytes:
            return measure_together(files)
        # Each session holds a copy of its weights, so each file is timed against the first file alone.
        pairs = [measure_together([files[0], file]) for file in files[1:]]
        reference_seconds = float(np.median([first for first, _ in pairs]))
        return [reference_seconds, *(reference_seconds * second / first for first, second in pairs)]

    def compare_latency(
        self,
        original: bytes | ModelFile,
        compressed: bytes | ModelFile,
        signature: Signature,
        rows: Inputs,
        batch_sizes: Iterable[int],
    ) -> tuple[list[Latency], list[Latency]]:
        """Return the latency of `original` and of `compressed` at each batch size that `signature` accepts."""
        sessions = [self.create_session(original), self.create_session(compressed)]
        pairs = [
            latency.compare_sessions(
                sessions, latency.build_feed(signature, rows, size, self.sequence_length), size, self.threads
            )
            for size in sorted(set(map(signature.get_served_batch_size, batch_sizes)))
        ]
        return [first for first, _ in pairs], [second for _, second in pairs]
