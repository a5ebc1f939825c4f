import pytest
from planted_faults import FAULTS, plant

from paddle_netop.engine.check.operators.cases import check_case, sample_cases
from paddle_netop.engine.check.operators.operator import Plan
from paddle_netop.kernels import Operator, registry

SLOTS = [
    (name, slot.name)
    for name, declared in registry.registered().items()
    if isinstance(declared, Operator) and declared.grad and name == declared.type
    for slot in declared.inputs
    if slot.has_gradient
]


@pytest.mark.parametrize(("name", "slot"), SLOTS)
def test_every_fault_that_changes_a_gradient_is_blamed_on_its_input(name, slot):
    declared, effective = registry.find(name), []
    for fault in FAULTS:
        changes, blamed = plant(declared, slot, fault), set()
        for case in sample_cases(registry.find(name)):
            [check] = check_case(case, Plan())
            rows = () if check.report is None else check.report.inputs
            blamed = {row.name for row in rows if row.verdict == "fail"}
            if blamed:
                break
        assert blamed <= {slot, f"{slot}0"}, fault
        assert bool(blamed) == bool(changes), fault
        effective += changes
    assert effective or name.startswith("fill_"), "no sample gives this input a gradient"
