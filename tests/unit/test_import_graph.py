import graphlib

import grimp


def test_import_graph_of_all_modules_is_acyclic():
    """import-linter checks siblings. This also covers a cycle between a package's `__init__` and its modules."""
    graph = grimp.build_graph("swishpress", "swishpress_service", "swishpress_worker", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "swishpress.api.report" in graphlib.TopologicalSorter(imports).static_order()
