"""Find the branches of a model that the dataset's rows cannot evaluate, and keep what they depend on unchanged."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swishpress.api.errors import SwishpressError
from swishpress.data.dataset import Dataset
from swishpress.data.feeding import bind_dataset_inputs
from swishpress.execution.batches import create_subgraph_runner
from swishpress.graph.branches import BRANCH_ATTRIBUTES, find_selectors, get_branch_id, get_branch_results
from swishpress.graph.dependencies import find_ancestor_nodes
from swishpress.graph.model import ModelGraph
from swishpress.graph.signature import Inputs, select_rows

# The rows on which each branch is run, as far as they fit in one call.
_PROBE_ROW_COUNT = 64


def skip_failing_branches(model: ModelGraph, dataset: Dataset) -> ModelGraph:
    """Return `model` itself if every branch runs on the dataset's rows, whether or not they take it.

    A branch may need other inputs, such as audio at another sample rate. Nothing could then show that it is still
    correct, so the layers that it depends on are fixed.
    """
    selectors = find_selectors(model.onnx.graph)
    if not selectors or model.signature.merged_decoder:
        return model
    probed_model = replace(model, signature=bind_dataset_inputs(model.signature, dataset))
    rows = select_rows(dataset.inputs, slice(_PROBE_ROW_COUNT))
    failing_results = {}
    for selector in selectors:
        for attribute_name in BRANCH_ATTRIBUTES:
            results = get_branch_results(selector, attribute_name)
            if not _can_compute(probed_model, results, rows):
                failing_results[get_branch_id(selector, attribute_name)] = results
    if not failing_results:
        return model
    nodes = find_ancestor_nodes(value for results in failing_results.values() for value in results)
    keys = {layer.key for layer in model.layers if nodes.isdisjoint(use.nodes[-1] for use in layer.uses)}
    signature = replace(model.signature, skipped_branches=tuple(failing_results))
    return replace(model, signature=signature).freeze_layers_except(keys)


def _can_compute(model: ModelGraph, values: list[ir.Value], rows: Inputs) -> bool:
    try:
        outputs = create_subgraph_runner(model, list(dict.fromkeys(values))).run_first_feed(rows)
    except SwishpressError:
        return False
    return not any(output.dtype.kind == "f" and np.isnan(output).any() for output in outputs)
