"""ONNX's own node tests. Their expansions into simpler operators are left to node_cases.py."""

import pytest
from onnx_import.node_cases import DRAWN, MATCHES, MATCHES_FROZEN, REFUSED, accepted_cases, run_case

from paddle_netop.engine.io.onnx.importer import SUPPORTED

WITHOUT_CASES = {kind for kind in SUPPORTED if "Sequence" in kind or kind.startswith("Random")}
WITHOUT_CASES.add("Multinomial")
"""None of their cases takes and gives just tensors. test_operators.py has them."""


@pytest.fixture(scope="module")
def single_nodes():
    return [
        c for c in accepted_cases() if len(c.model.graph.node) == 1 and "_expanded" not in c.name
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(SUPPORTED - WITHOUT_CASES))
def test_each_case_matches_or_is_refused_by_name(kind, single_nodes, tmp_path):
    cases = [case for case in single_nodes if case.model.graph.node[0].op_type == kind]
    results = {case.name: run_case(case, tmp_path) for case in cases}
    for name, result in results.items():
        assert result.outcome in (MATCHES, MATCHES_FROZEN, DRAWN, REFUSED), name
        assert result.outcome != REFUSED or "supported" in result.message, (name, result.message)
    assert any(result.outcome != REFUSED for result in results.values())
