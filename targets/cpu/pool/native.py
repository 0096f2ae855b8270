"""The thread pool, which runs the steps of a program in this process and in exported libraries.

Python never calls these functions: `translator.py` turns them into machine code, and says what they
may contain.
"""

import ctypes

from opkiln.schedules.interface.program import NO_FAULT
from opkiln.targets.cpu.cores import MAX_THREADS
from opkiln.targets.cpu.pool.translator import (
    C_INT,
    C,
    Static,
    Word,
    assembly,
    atomic_add,
    atomic_load,
    atomic_swap,
    atomic_swap_if,
    record,
    stack,
)

# The translator finds a field by its name alone, so no two records may share one.
# ../export/runtime.h mirrors the first two. `claim` is the most tasks that a thread takes at once.
Step = record("function tasks threads table_start claim")
Plan = record("steps step_count dimensions status_count scratch_offset scratch_bytes")
Job = record("step plan buffers arena shares openmp watch caller_mode")
Share = record("next_task end_task")  # of one thread's tasks
OpenMP = record("parallel thread_number")  # GOMP_parallel and omp_get_thread_num
Watch = record("should_stop python_thread next_look has_raised")
Leader = record("taken workers place")
News = record("closing job epoch")  # the epoch advances whenever there is news for the workers

STEP_BYTES = ctypes.sizeof(Step)
LINE_WORDS, LINE_BYTES = 8, 64  # a cache line, which holds any one record
CLOCK_MONOTONIC = 1

# Only the caller that has set `leader.taken` writes these three.
leader: Word = Static(LINE_WORDS)
news: Word = Static(LINE_WORDS)
handles: Word = Static(MAX_THREADS)
visitors: Word = Static(1)  # the count of workers that may be looking at `news.job`
sleepers: Word = Static(1)
mutex: Word = Static(LINE_WORDS)
condition: Word = Static(LINE_WORDS)

relax = assembly(x86_64="pause", aarch64="isb")  # the hint that a thread is spinning
# On x86 the mode is MXCSR without its exception flags, then the x87 control word, which libm reads.
save_mode = assembly(
    x86_64="stmxcsr ($0); fnstcw 4($0); andq $$-64, ($0)", aarch64="mrs x9, fpcr; str x9, [$0]"
)
load_mode = assembly(x86_64="ldmxcsr ($0); fldcw 4($0)", aarch64="ldr x9, [$0]; msr fpcr, x9")


def pool_reset(place: Word) -> None:
    """Ready the pool: before any other call, and again in a fork, which has none of the workers.

    `place` is null, or is called with each new worker's pthread_t to set its affinity.
    """
    leader.place = place
    leader.taken = leader.workers = news.job = visitors[0] = sleepers[0] = 0
    C.pthread_mutex_init(mutex, 0)
    C.pthread_cond_init(condition, 0)


def pool_close() -> None:
    """End the workers, unless a call is under way. Later calls stay on their callers' threads."""
    if not atomic_swap(leader.taken, 1):
        atomic_swap(news.closing, 1)
        announce()
        for i in range(leader.workers):
            C.pthread_join(handles[i], 0)


def pool_run(plan: Word, buffers: Word, arena: Word, openmp: Word) -> Word:
    return run(plan, buffers, arena, openmp, 0)


def pool_run_watched(plan: Word, buffers: Word, arena: Word, openmp: Word) -> Word:
    """Run a plan for Python's main thread, and let Python handle signals between tasks.

    It is entered with the GIL, and returns with it and with any exception that a handler raised.
    """
    watch = stack(LINE_WORDS)
    watch.should_stop = check_signals
    watch.python_thread = C.PyEval_SaveThread()
    watch.next_look = tick() + 2
    watch.has_raised = 0
    result = run(plan, buffers, arena, openmp, watch)
    C.PyEval_RestoreThread(watch.python_thread)
    return result


def run(plan: Word, buffers: Word, arena: Word, openmp: Word, watch: Word) -> Word:
    """Run the steps until one sets a status. Return 0, or one more than that status's position.

    The arena begins with the statuses. `watch` is null, or says whether to stop the call.
    """
    job = stack(LINE_WORDS)
    job.plan = plan
    job.buffers = buffers
    job.arena = arena
    job.openmp = openmp
    job.watch = watch
    for status in range(plan.status_count):
        arena[status] = NO_FAULT
    for i in range(plan.step_count):
        if is_stopped(watch):
            return 0
        job.step = plan.steps + i * STEP_BYTES
        run_step(job)
        for status in range(plan.status_count):
            if arena[status] != NO_FAULT:
                return status + 1
    return 0


def run_step(job: Word) -> None:
    """Run all the tasks of one step: alone, on OpenMP's threads, or with the workers."""
    threads = job.step.threads
    if threads == 1:
        run_alone(job)
        return
    job.caller_mode = float_mode()
    job.shares = stack(threads * LINE_WORDS)
    divide(job.shares, job.step.tasks, threads)
    if job.openmp:
        # The team keeps its default size: libgomp ends the threads that a smaller team leaves out.
        job.openmp.parallel(work_in_team, job, 0, 0)
    elif atomic_swap(leader.taken, 1):
        run_alone(job)  # another caller has the workers, so the cores are busy anyway
    else:
        lead(job)
        atomic_swap(leader.taken, 0)


def run_alone(job: Word) -> None:
    begin = 0
    while True:
        end = min(begin + job.step.claim, job.step.tasks)
        run_tasks(job, 0, begin, end)
        if end == job.step.tasks or is_stopped(job.watch):
            return
        begin = end


def lead(job: Word) -> None:
    """Offer the job to the workers, work on it too, and wait for those that have joined in."""
    start_workers(job.step.threads)
    atomic_swap(news.job, job)
    announce()
    work(job, 0)
    # Every task is now claimed, so workers that have not come yet need not be waited for.
    atomic_swap(news.job, 0)
    spins = -16384  # a caller is slow to yield, as it may lose its core for a whole time slice
    while atomic_load(visitors[0]):
        spins = spin(spins)


def divide(shares: Word, tasks: Word, threads: Word) -> None:
    """Give each thread the same contiguous part of every step, so that it reads what it wrote."""
    begin = 0
    for thread in range(threads):
        share = shares + thread * LINE_BYTES
        share.next_task = begin
        begin += (tasks - begin) // (threads - thread)
        share.end_task = begin


def work(job: Word, thread: Word) -> None:
    """Empty the thread's own share, and then steal from the others'."""
    threads = job.step.threads
    if thread < threads:
        for visited in range(threads):
            empty_share(job, thread, job.shares + (thread + visited) % threads * LINE_BYTES)


def empty_share(job: Word, thread: Word, share: Word) -> None:
    """Claim half of what is left, down to a sixteenth: few calls, and little to wait for."""
    begin = atomic_load(share.next_task)
    while begin < share.end_task:
        if thread == 0 and is_stopped(job.watch):
            atomic_swap(share.next_task, share.end_task)  # claims the rest, and does not run it
            return
        step = job.step
        left = share.end_task - begin
        least = max(step.tasks // (step.threads * 16), 1)
        end = begin + min(min(max(left >> 1, least), step.claim), left)
        if atomic_swap_if(share.next_task, begin, end) == begin:
            run_tasks(job, thread, begin, end)
        begin = atomic_load(share.next_task)


def run_tasks(job: Word, thread: Word, begin: Word, end: Word) -> None:
    plan = job.plan
    scratch = job.arena + plan.scratch_offset + thread * plan.scratch_bytes
    job.step.function(job.buffers + 8 * job.step.table_start, plan.dimensions, scratch, begin, end)


def assist(job: Word, thread: Word) -> None:
    """Work in the caller's floating-point mode, so that no result depends on who computed it."""
    own_mode = float_mode()
    if own_mode == job.caller_mode:
        work(job, thread)
    else:
        set_float_mode(job.caller_mode)
        work(job, thread)
        set_float_mode(own_mode)


def work_in_team(job: Word) -> None:
    assist(job, job.openmp.thread_number() & C_INT)


def start_workers(threads: Word) -> None:
    """Start workers until they and the caller are `threads`. A refused one's share is stolen."""
    while leader.workers + 1 < threads:
        if C.pthread_create(handles + 8 * leader.workers, 0, serve, leader.workers + 1) & C_INT:
            return
        if leader.place:
            leader.place(handles[leader.workers])
        leader.workers += 1


def serve(thread: Word) -> None:
    """Help with each job that is announced, until the pool closes."""
    while True:
        epoch = atomic_load(news.epoch)
        if atomic_load(news.closing):
            return
        atomic_add(visitors[0], 1)
        job = atomic_load(news.job)
        if job:
            assist(job, thread)
        atomic_add(visitors[0], -1)
        wait_for_news(epoch)


def wait_for_news(seen: Word) -> None:
    """Return once the epoch has moved on from `seen`.

    It spins for up to a millisecond while a step is under way, as another may follow, but soon
    sleeps once the caller has left: whatever runs next may have threads of its own, and Linux gives
    a core to a thread that wakes sooner than to one that spins.
    """
    spins = idle = 0
    while spins < 32768 and idle < 2048:
        if atomic_load(news.epoch) != seen:
            return
        if atomic_load(leader.taken):
            spins = spin(spins)
        else:
            relax(0)
            idle += 1
    C.pthread_mutex_lock(mutex)
    atomic_add(sleepers[0], 1)
    while atomic_load(news.epoch) == seen:
        C.pthread_cond_wait(condition, mutex)
    atomic_add(sleepers[0], -1)
    C.pthread_mutex_unlock(mutex)


def announce() -> None:
    atomic_add(news.epoch, 1)
    if atomic_load(sleepers[0]):
        # A worker holds the mutex from its last look at the epoch until it sleeps.
        C.pthread_mutex_lock(mutex)
        C.pthread_mutex_unlock(mutex)
        C.pthread_cond_broadcast(condition)


def spin(spins: Word) -> Word:
    """Make one turn of a busy wait, and return the new count of turns."""
    spins += 1
    if spins >= 0 and spins & 1023 == 0:
        C.sched_yield()  # the thread that is waited for may be queued on this core
    else:
        relax(0)
    return spins


def float_mode() -> Word:
    """Return this thread's floating-point mode: how it rounds, and whether it flushes to zero."""
    mode = stack(1)
    mode[0] = 0
    save_mode(mode)
    return mode[0]


def set_float_mode(value: Word) -> None:
    mode = stack(1)
    mode[0] = value
    load_mode(mode)


def is_stopped(watch: Word) -> Word:
    """Return whether to stop the call. Only the caller's thread asks, and a yes is final."""
    if watch:
        return watch.should_stop(watch)
    return 0


def check_signals(watch: Word) -> Word:
    """Run Python's handlers, but only every other tick: taking the GIL can cost 5 ms."""
    now = tick()
    if now >= watch.next_look and not watch.has_raised:
        C.PyEval_RestoreThread(watch.python_thread)
        watch.has_raised = C.PyErr_CheckSignals() & C_INT
        C.PyEval_SaveThread()
        watch.next_look = now + 2
    return watch.has_raised


def tick() -> Word:
    """Return the monotonic time in sixteenths of a second."""
    time = stack(2)
    C.clock_gettime(CLOCK_MONOTONIC, time)
    return time[0] * 16 + time[1] // 62_500_000
