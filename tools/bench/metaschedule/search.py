"""MetaSchedule's own search, cost model and runner, stopped by the clock."""

import importlib
import importlib.util
import platform
import sys
import tempfile
import time
from typing import Any, NamedTuple

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.builder.local_builder import default_build, default_export

from opkiln.dsl.errors import ExecutionError
from opkiln.targets.cpu.packed import cause_of
from opkiln.tools.measure.worker import Failure, Worker, share_out

_BUILD_SECONDS = 30
_KEPT = 5


class Found(NamedTuple):
    modules: list[Any]  # the best few, best first
    trials: int
    seconds: float


def search(function: Any, target: tvm.target.Target, seconds: float, batch: int) -> Found:
    """Search for `seconds`. The batch of trials that is under way at the end still counts."""
    _load_intrinsics()
    threads, start, trials = int(target.attrs["num-cores"]), time.monotonic(), 0
    is_over = False

    @derived_object
    class ForkingBuilder(ms.builder.PyBuilder):
        """A builder that forks. TVM's own spends more on new interpreters than on its builds."""

        def build(self, inputs: Any) -> list[Any]:
            def build_one(i: int) -> str:
                return default_export(default_build(inputs[i].mod, inputs[i].target, None))

            workers = [Worker(lambda: build_one) for _ in range(threads)]
            done = share_out(workers, range(len(inputs)), _BUILD_SECONDS, float("inf"))
            paths = [path for _, _, path in sorted(done, key=lambda finished: finished[1])]
            for worker in workers:
                worker.close()
            results = [(None, p.cause) if isinstance(p, Failure) else (p, None) for p in paths]
            return [ms.builder.BuilderResult(*result) for result in results]

    @derived_object
    class Clock(ms.measure_callback.PyMeasureCallback):
        def apply(self, scheduler: Any, task: int, candidates: Any, *results: Any) -> None:
            nonlocal trials, is_over
            trials += len(candidates)
            if is_over := time.monotonic() - start >= seconds:
                raise RuntimeError("the time is up")  # the only way to end a search early

    database = ms.database.MemoryDatabase()
    callbacks = [*ms.measure_callback.MeasureCallback.create("default"), Clock()]
    try:
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            ms.tune_tir(
                function,
                target,
                folder,
                max_trials_global=2**30,
                num_trials_per_iter=batch,
                builder=ForkingBuilder(),
                # At the usual batch of 64, these are TVM's defaults.
                strategy=ms.search_strategy.EvolutionarySearch(
                    population_size=8 * batch, init_min_unmeasured=min(50, batch)
                ),
                database=database,
                measure_callbacks=callbacks,
                num_tuning_cores=threads,
                seed=1,
            )
    except RuntimeError as error:
        if not is_over:
            raise ExecutionError(f"MetaSchedule failed: {cause_of(error)}") from error
    elapsed, records = time.monotonic() - start, database.get_all_tuning_records()
    best = database.get_top_k(records[0].workload, _KEPT) if records else []
    return Found([record.as_measure_candidate().sch.mod for record in best], trials, elapsed)


def _load_intrinsics() -> None:
    """Import this CPU's intrinsics alone. MetaSchedule would take a minute over every GPU's."""
    package = "tvm.s_tir.tensor_intrin"
    if package not in sys.modules and (spec := importlib.util.find_spec(package)):
        sys.modules[package] = importlib.util.module_from_spec(spec)
        importlib.import_module(
            f"{package}.{'x86' if platform.machine() == 'x86_64' else 'arm_cpu'}"
        )
