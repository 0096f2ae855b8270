"""Check the program of one seed, built with a random policy and a random config."""

import traceback
from dataclasses import dataclass, replace
from random import Random
from unittest import mock

import opkiln
from opkiln.schedules.cpu import plan as cpu_planner
from opkiln.schedules.cuda import plan as cuda_planner
from opkiln.schedules.interface.choices import dump
from opkiln.tools.check import checker
from opkiln.tools.compile.request import Request
from opkiln.tools.runtime.kernel import program_of
from tests.dsl.programs.generator import program_for


@dataclass(frozen=True)
class Outcome:
    verdict: str  # that of the report, or "ERROR" or "CRASHED"
    rules: frozenset = frozenset()  # of the forward and the backward kernel
    details: str = ""

    @property
    def is_failure(self):
        return self.verdict not in ("passed", "INCONCLUSIVE")


def rules_for(target):
    if not target.startswith("cuda"):
        return cpu_planner.RULE_NAMES
    names = cuda_planner.RULE_NAMES
    return names if target.endswith("sm_90") else tuple(n for n in names if n != "warpgroups")


def describe_failure(seed, target, outcome):
    command = f"python -m tests.dsl.programs --target {target} {seed}"
    return (
        f"seed {seed}: {outcome.verdict}\n{program_for(seed)!r}\n{outcome.details}\n"
        f"To reproduce: {command}"
    )


def try_seed(seed, target):
    program, random, kernels = program_for(seed), Random(f"config {seed}"), []
    is_special, (kind, _, arch) = program.is_special, target.partition(":")

    def build(fn, shapes, dtypes, *, attrs, target):
        # Winograd's algorithm spreads a NaN over its tile.
        policy = _random_policy(random, winograd=not is_special)
        try:
            config = random_config(random, fn, shapes, dtypes, attrs, None, target, policy)
        except opkiln.Error as error:
            if "workspace_limit is" not in str(error):
                raise
            policy, config = replace(policy, workspace_limit=None), None
        options = {"attrs": attrs, "target": target, "policy": policy, "config": config}
        kernels.append(opkiln.build(fn, shapes, dtypes, **options))
        return kernels[-1]

    try:
        with mock.patch.object(checker, "build", build):
            report = opkiln.check(
                program.function(),
                program.shapes(),
                inputs=program.arrays(),
                wrt=() if is_special else None,  # finite differences say nothing there
                target={"kind": kind, "arch": arch} if arch else kind,
            )
    except Exception:
        return Outcome("ERROR", details=traceback.format_exc())
    findings = [f"{f.subject}: {f.status}, {f.detail}" for f in report.findings]
    configs = [f"config: {kernel.config.to_json()}" for kernel in kernels]
    rules = frozenset().union(*(program_of(kernel).rules for kernel in kernels))
    return Outcome(report.verdict, rules, "\n".join([*findings, *configs]))


def _random_policy(random, winograd):
    strategy = random.choice([opkiln.Strategy.HEURISTIC, opkiln.Strategy.REPRODUCIBLE])
    limit = 0 if random.random() < 1 / 16 else None
    return opkiln.Policy(strategy, workspace_limit=limit, winograd=winograd)


def random_config(random, *order):
    """Return a config from the plan's space, the decisions that its changes bring up included."""
    request = Request.of(*order)
    plan, settings = request.schedule(None), {}
    share = random.choice([0, 1 / 2, 1, 1])  # of the settings that are drawn
    while fresh := [decision for decision in plan.space if decision not in settings]:
        for decision in fresh:
            legal = plan.space[decision].items()
            settings[decision] = {f: random.choice(v) for f, v in legal if random.random() < share}
        if any(settings[decision] for decision in fresh):
            plan = request.schedule(dump(settings), strict=False)
    return plan.config
