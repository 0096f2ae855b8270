; Runs the steps of a program on several threads. This is LLVM IR so that the JIT needs no C
; compiler; exported libraries link the same code. pool.py and export/runtime.h mirror %step and
; %plan. x86_64.ll or aarch64.ll adds @relax, the CPU's hint that a thread is spinning, and access
; to the floating-point mode: how to round, and whether to flush subnormal numbers to zero.
;
; A watch is null, or begins with a function `i1 (ptr watch)` that says whether to stop the call.
; Only the caller's thread asks it, and once it has said yes it keeps saying so.

%step = type { ptr, i64, i64, i64 }            ; function, tasks, threads, most tasks in a claim
%plan = type { ptr, i64, ptr, i64, i64, i64 }  ; steps, their count, dimensions, count of statuses,
                                               ; offset of the scratches, size of one
%openmp = type { ptr, ptr }                    ; GOMP_parallel, omp_get_thread_num
%share = type { i64, i64, [6 x i64] }          ; next task, end; a cache line to itself
%job = type { ptr, ptr, ptr, ptr, ptr, ptr,    ; step, plan, buffers, arena, shares, openmp,
              ptr, i64 }                       ; watch, the caller's floating-point mode

; Only the caller that has set @taken writes the next five.
@taken = internal global i64 0, align 64
@workers = internal global i64 0
@handles = internal global [1024 x ptr] zeroinitializer
@closing = internal global i64 0, align 64
@job = internal global ptr null
@epoch = internal global i64 0                 ; advances whenever there is news for the workers
@visitors = internal global i64 0, align 64    ; workers that may be looking at @job
@sleepers = internal global i64 0, align 64
@mutex = internal global [8 x i64] zeroinitializer
@news = internal global [8 x i64] zeroinitializer
@place = internal global ptr null

; Optimising this code would save a step nanoseconds, and cost every process twenty milliseconds.
attributes #0 = { nounwind noinline optnone }

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

; Runs `plan`. The arena begins with the statuses. Returns 0, or one more than the position of the
; first status that a step has set, in which case no later step has run.
define hidden i64 @opkiln_pool_run(ptr %plan, ptr %buffers, ptr %arena, ptr %openmp) #0 {
  %result = call i64 @run(ptr %plan, ptr %buffers, ptr %arena, ptr %openmp, ptr null)
  ret i64 %result
}

define internal i64 @run(ptr %plan, ptr %buffers, ptr %arena, ptr %openmp, ptr %watch) #0 {
entry:
  %p = load %plan, ptr %plan
  %steps = extractvalue %plan %p, 0
  %count = extractvalue %plan %p, 1
  %statuses = extractvalue %plan %p, 3
  br label %clear
clear:
  %c = phi i64 [ 0, %entry ], [ %c.next, %clear.one ]
  %cleared = icmp eq i64 %c, %statuses
  br i1 %cleared, label %next, label %clear.one
clear.one:
  %c.at = getelementptr i64, ptr %arena, i64 %c
  store i64 u0x8000000000000000, ptr %c.at     ; NO_FAULT
  %c.next = add i64 %c, 1
  br label %clear
next:
  %i = phi i64 [ 0, %clear ], [ %i.next, %check ]
  %finished = icmp eq i64 %i, %count
  br i1 %finished, label %done, label %ask
ask:
  %stop = call i1 @is_stopped(ptr %watch)
  br i1 %stop, label %done, label %run
run:
  %step = getelementptr %step, ptr %steps, i64 %i
  call void @run_step(ptr %step, ptr %plan, ptr %buffers, ptr %arena, ptr %openmp, ptr %watch)
  %i.next = add i64 %i, 1
  br label %check
check:
  %s = phi i64 [ 0, %run ], [ %s.next, %check.one ]
  %checked = icmp eq i64 %s, %statuses
  br i1 %checked, label %next, label %check.one
check.one:
  %s.at = getelementptr i64, ptr %arena, i64 %s
  %status = load i64, ptr %s.at
  %s.next = add i64 %s, 1
  %passed = icmp eq i64 %status, u0x8000000000000000
  br i1 %passed, label %check, label %done
done:
  %result = phi i64 [ 0, %next ], [ 0, %ask ], [ %s.next, %check.one ]
  ret i64 %result
}

; Readies the pool: once before any other call, and again in the child of a fork, which has the
; parent's counts but none of its workers. `place` is null, or is called with each new worker's
; pthread_t to set its affinity.
define hidden void @opkiln_pool_reset(ptr %place) #0 {
  store ptr %place, ptr @place
  store i64 0, ptr @taken
  store i64 0, ptr @workers
  store ptr null, ptr @job
  store i64 0, ptr @visitors
  store i64 0, ptr @sleepers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @news, ptr null)
  ret void
}

; Ends the workers, unless a call is under way. Later calls stay on their callers' threads.
define hidden void @opkiln_pool_close() #0 {
entry:
  %was = atomicrmw xchg ptr @taken, i64 1 acquire
  %idle = icmp eq i64 %was, 0
  br i1 %idle, label %close, label %done
close:
  store atomic i64 1, ptr @closing seq_cst, align 8
  call void @announce()
  %count = load i64, ptr @workers
  br label %next
next:
  %i = phi i64 [ 0, %close ], [ %i.next, %join ]
  %joined = icmp eq i64 %i, %count
  br i1 %joined, label %done, label %join
join:
  %at = getelementptr ptr, ptr @handles, i64 %i
  %handle = load ptr, ptr %at
  call i32 @pthread_join(ptr %handle, ptr null)
  %i.next = add i64 %i, 1
  br label %next
done:
  ret void
}

; Runs all the tasks of one step: alone, on OpenMP's threads, or with the workers. A caller that
; finds the workers taken by another runs alone, as the cores are busy anyway.
define internal void @run_step(ptr %step, ptr %plan, ptr %buffers, ptr %arena, ptr %openmp,
                               ptr %watch) #0 {
entry:
  %job = alloca %job
  %s = load %step, ptr %step
  %tasks = extractvalue %step %s, 1
  %threads = extractvalue %step %s, 2
  %most = extractvalue %step %s, 3
  %shares = alloca %share, i64 %threads, align 64
  %j.0 = insertvalue %job poison, ptr %step, 0
  %j.1 = insertvalue %job %j.0, ptr %plan, 1
  %j.2 = insertvalue %job %j.1, ptr %buffers, 2
  %j.3 = insertvalue %job %j.2, ptr %arena, 3
  %j.4 = insertvalue %job %j.3, ptr %shares, 4
  %j.5 = insertvalue %job %j.4, ptr %openmp, 5
  %j.6 = insertvalue %job %j.5, ptr %watch, 6
  store %job %j.6, ptr %job
  %small = icmp eq i64 %threads, 1
  br i1 %small, label %alone, label %divide
divide:
  %mode = call i64 @opkiln_float_mode()
  %mode.at = getelementptr %job, ptr %job, i64 0, i32 7
  store i64 %mode, ptr %mode.at
  call void @divide(ptr %shares, i64 %tasks, i64 %threads)
  %own = icmp eq ptr %openmp, null
  br i1 %own, label %take, label %borrow
borrow:
  ; The team keeps its default size: libgomp ends the threads that a smaller team leaves out.
  %parallel = load ptr, ptr %openmp
  call void %parallel(ptr @work_in_team, ptr %job, i32 0, i32 0)
  ret void
take:
  %was = atomicrmw xchg ptr @taken, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %lead, label %alone
lead:
  call void @hire(i64 %threads)
  store atomic ptr %job, ptr @job seq_cst, align 8
  call void @announce()
  call void @work(ptr %job, i64 0)
  ; Every task is now claimed, so workers that have not come yet need not be waited for.
  store atomic ptr null, ptr @job seq_cst, align 8
  br label %wait
wait:
  ; A caller that yields may lose its core for a whole time slice, so it is slow to.
  %spins = phi i64 [ -16384, %lead ], [ %spins.next, %spin ]
  %visitors = load atomic i64, ptr @visitors seq_cst, align 8
  %left = icmp eq i64 %visitors, 0
  br i1 %left, label %release, label %spin
spin:
  %spins.next = call i64 @spin(i64 %spins)
  br label %wait
release:
  store atomic i64 0, ptr @taken release, align 8
  ret void
alone:
  %begin = phi i64 [ 0, %entry ], [ 0, %take ], [ %end, %ask ]
  %reach = add i64 %begin, %most
  %end = call i64 @llvm.smin.i64(i64 %reach, i64 %tasks)
  call void @run_tasks(ptr %job, i64 0, i64 %begin, i64 %end)
  %finished = icmp eq i64 %end, %tasks
  br i1 %finished, label %done, label %ask
ask:
  %stop = call i1 @is_stopped(ptr %watch)
  br i1 %stop, label %done, label %alone
done:
  ret void
}

define internal i1 @is_stopped(ptr %watch) #0 {
entry:
  %unwatched = icmp eq ptr %watch, null
  br i1 %unwatched, label %no, label %ask
ask:
  %function = load ptr, ptr %watch
  %answer = call i1 %function(ptr %watch)
  ret i1 %answer
no:
  ret i1 false
}

; Gives each thread a contiguous share of the tasks. A thread gets the same part of every step, so
; it tends to read what it wrote.
define internal void @divide(ptr %shares, i64 %tasks, i64 %threads) #0 {
entry:
  br label %next
next:
  %t = phi i64 [ 0, %entry ], [ %t.next, %next ]
  %begin = phi i64 [ 0, %entry ], [ %end, %next ]
  %tasks.left = sub i64 %tasks, %begin
  %threads.left = sub i64 %threads, %t
  %size = udiv i64 %tasks.left, %threads.left
  %end = add i64 %begin, %size
  %next.at = getelementptr %share, ptr %shares, i64 %t, i32 0
  %end.at = getelementptr %share, ptr %shares, i64 %t, i32 1
  store i64 %begin, ptr %next.at
  store i64 %end, ptr %end.at
  %t.next = add i64 %t, 1
  %more = icmp ult i64 %t.next, %threads
  br i1 %more, label %next, label %done
done:
  ret void
}

; Empties the thread's own share, then the others'. Each claim is half of what is left of a share,
; down to a sixteenth of the whole: few calls, and little to wait for at the end. To stop a call,
; the caller claims all that is left and does not run it.
define internal void @work(ptr %job, i64 %thread) #0 {
entry:
  %j = load %job, ptr %job
  %step = extractvalue %job %j, 0
  %shares = extractvalue %job %j, 4
  %s = load %step, ptr %step
  %tasks = extractvalue %step %s, 1
  %threads = extractvalue %step %s, 2
  %most = extractvalue %step %s, 3
  %watch = extractvalue %job %j, 6
  %is_caller = icmp eq i64 %thread, 0
  %own_watch = select i1 %is_caller, ptr %watch, ptr null
  %pieces = mul i64 %threads, 16
  %piece = udiv i64 %tasks, %pieces
  %least = call i64 @llvm.smax.i64(i64 %piece, i64 1)
  %needed = icmp ult i64 %thread, %threads
  br i1 %needed, label %visit, label %done
visit:
  %visited = phi i64 [ 0, %entry ], [ %visited.next, %emptied ]
  %turn = add i64 %thread, %visited
  %owner = urem i64 %turn, %threads
  %next.at = getelementptr %share, ptr %shares, i64 %owner, i32 0
  %end.at = getelementptr %share, ptr %shares, i64 %owner, i32 1
  %limit = load i64, ptr %end.at
  br label %look
look:
  %begin = load atomic i64, ptr %next.at monotonic, align 8
  %left = sub i64 %limit, %begin
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %emptied
claim:
  %stop = call i1 @is_stopped(ptr %own_watch)
  br i1 %stop, label %drop, label %take
drop:
  store atomic i64 %limit, ptr %next.at monotonic, align 8
  br label %emptied
take:
  %half = lshr i64 %left, 1
  %wanted = call i64 @llvm.smax.i64(i64 %half, i64 %least)
  %allowed = call i64 @llvm.smin.i64(i64 %wanted, i64 %most)
  %size = call i64 @llvm.smin.i64(i64 %allowed, i64 %left)
  %end = add i64 %begin, %size
  %swap = cmpxchg ptr %next.at, i64 %begin, i64 %end monotonic monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  call void @run_tasks(ptr %job, i64 %thread, i64 %begin, i64 %end)
  br label %look
emptied:
  %visited.next = add i64 %visited, 1
  %more = icmp ult i64 %visited.next, %threads
  br i1 %more, label %visit, label %done
done:
  ret void
}

; Works in the caller's floating-point mode, so that a result does not depend on who computed it.
define internal void @help(ptr %job, i64 %thread) #0 {
entry:
  %mode.at = getelementptr %job, ptr %job, i64 0, i32 7
  %mode = load i64, ptr %mode.at
  %own = call i64 @opkiln_float_mode()
  %same = icmp eq i64 %mode, %own
  br i1 %same, label %keep, label %switch
keep:
  call void @work(ptr %job, i64 %thread)
  ret void
switch:
  call void @set_float_mode(i64 %mode)
  call void @work(ptr %job, i64 %thread)
  call void @set_float_mode(i64 %own)
  ret void
}

define internal void @work_in_team(ptr %job) #0 {
  %openmp.at = getelementptr %job, ptr %job, i64 0, i32 5
  %openmp = load ptr, ptr %openmp.at
  %ask.at = getelementptr %openmp, ptr %openmp, i64 0, i32 1
  %ask = load ptr, ptr %ask.at
  %number = call i32 %ask()
  %thread = zext i32 %number to i64
  call void @help(ptr %job, i64 %thread)
  ret void
}

define internal void @run_tasks(ptr %job, i64 %thread, i64 %begin, i64 %end) #0 {
  %j = load %job, ptr %job
  %step = extractvalue %job %j, 0
  %plan = extractvalue %job %j, 1
  %buffers = extractvalue %job %j, 2
  %arena = extractvalue %job %j, 3
  %function = load ptr, ptr %step
  %p = load %plan, ptr %plan
  %dimensions = extractvalue %plan %p, 2
  %first = extractvalue %plan %p, 4
  %size = extractvalue %plan %p, 5
  %skipped = mul i64 %thread, %size
  %offset = add i64 %first, %skipped
  %scratch = getelementptr i8, ptr %arena, i64 %offset
  call void %function(ptr %buffers, ptr %dimensions, ptr %scratch, i64 %begin, i64 %end)
  ret void
}

; Starts workers until they and the caller are `threads`. If the system refuses one, its share is
; stolen by the rest.
define internal void @hire(i64 %threads) #0 {
entry:
  br label %next
next:
  %workers = load i64, ptr @workers
  %thread = add i64 %workers, 1
  %short = icmp ult i64 %thread, %threads
  br i1 %short, label %start, label %done
start:
  %handle = getelementptr ptr, ptr @handles, i64 %workers
  %argument = inttoptr i64 %thread to ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @serve, ptr %argument)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %count, label %done
count:
  store i64 %thread, ptr @workers
  %place = load ptr, ptr @place
  %inherits = icmp eq ptr %place, null
  br i1 %inherits, label %next, label %move
move:
  %worker = load ptr, ptr %handle
  call void %place(ptr %worker)
  br label %next
done:
  ret void
}

; The life of a worker.
define internal ptr @serve(ptr %argument) #0 {
entry:
  %thread = ptrtoint ptr %argument to i64
  br label %wake
wake:
  %epoch = load atomic i64, ptr @epoch seq_cst, align 8
  %closing = load atomic i64, ptr @closing seq_cst, align 8
  %open = icmp eq i64 %closing, 0
  br i1 %open, label %visit, label %done
visit:
  atomicrmw add ptr @visitors, i64 1 seq_cst
  %job = load atomic ptr, ptr @job seq_cst, align 8
  %late = icmp eq ptr %job, null
  br i1 %late, label %leave, label %help
help:
  call void @help(ptr %job, i64 %thread)
  br label %leave
leave:
  atomicrmw sub ptr @visitors, i64 1 seq_cst
  call void @await(i64 %epoch)
  br label %wake
done:
  ret ptr null
}

; Returns once @epoch has moved on from `seen`. Spins for up to a millisecond while a step is under
; way, as another may follow, but soon sleeps once the caller has left: whatever runs next may have
; threads of its own, and Linux gives a core to a thread that wakes sooner than to one that spins.
define internal void @await(i64 %seen) #0 {
entry:
  br label %poll
poll:
  %spins = phi i64 [ 0, %entry ], [ %spins.next, %spin ], [ %spins, %linger ]
  %idle = phi i64 [ 0, %entry ], [ %idle, %spin ], [ %idle.next, %linger ]
  %polled = load atomic i64, ptr @epoch seq_cst, align 8
  %quiet = icmp eq i64 %polled, %seen
  br i1 %quiet, label %wait, label %done
wait:
  %taken = load atomic i64, ptr @taken monotonic, align 8
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %linger, label %spin
linger:
  call void @relax()
  %idle.next = add i64 %idle, 1
  %hopeful = icmp ult i64 %idle.next, 2048
  br i1 %hopeful, label %poll, label %retire
spin:
  %spins.next = call i64 @spin(i64 %spins)
  %patient = icmp ult i64 %spins.next, 32768
  br i1 %patient, label %poll, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  br label %check
check:
  %checked = load atomic i64, ptr @epoch seq_cst, align 8
  %same = icmp eq i64 %checked, %seen
  br i1 %same, label %sleep, label %rise
sleep:
  call i32 @pthread_cond_wait(ptr @news, ptr @mutex)
  br label %check
rise:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %done
done:
  ret void
}

define internal void @announce() #0 {
entry:
  atomicrmw add ptr @epoch, i64 1 seq_cst
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %awake = icmp eq i64 %sleepers, 0
  br i1 %awake, label %done, label %wake
wake:
  ; A worker holds the mutex from its last look at @epoch until it sleeps.
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @news)
  br label %done
done:
  ret void
}

; One turn of a busy wait; returns the new count. From zero on, every 1024th turn offers the core to
; others, since the thread that is waited for may be queued on it.
define internal i64 @spin(i64 %spins) #0 {
entry:
  %next = add i64 %spins, 1
  %phase = and i64 %next, u0x80000000000003FF
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret i64 %next
pause:
  call void @relax()
  ret i64 %next
}
