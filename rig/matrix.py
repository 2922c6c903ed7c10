"""Choosing a part of a test's cases that has every pair of values. The others run with `--all-cases`."""

import collections
import dataclasses
import itertools


def _factors(item):
    """A `Setup` counts as its fields, so that each stage meets each precision without every setup being run."""
    for name, value in item.callspec.params.items():
        if type(value).__name__ == "Setup":
            yield from ((f"{name}.{each.name}", repr(getattr(value, each.name))) for each in dataclasses.fields(value))
        else:
            yield name, repr(value)


def _covered_by(item):
    factors = list(_factors(item))
    return {*factors, *itertools.combinations(factors, 2)}


def _covering(cases):
    """Greedily, and alike in every process. Of equally good cases the last is taken, which is usually the hardest."""
    sample = cases[0].get_closest_marker("sample")
    left, chosen = {case: _covered_by(case) for case in reversed(cases)}, []
    while any(left.values()):
        chosen.append(best := max(left, key=lambda case: len(left[case])))
        covered = left.pop(best)
        left = {case: pairs - covered for case, pairs in left.items()}
    if sample is None:
        return chosen or cases
    return chosen[: sample.args[0]] + [case for case in cases if any(part in case.name for part in sample.args[1:])]


def covering(items):
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    chosen = {
        case for cases in tests.values() for case in (_covering(cases) if hasattr(cases[0], "callspec") else cases)
    }
    return [item for item in items if item in chosen]
