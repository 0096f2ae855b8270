; Runs a plan of pool.ll for Python's main thread, and lets Python handle signals between tasks.

%python_watch = type { ptr, ptr, i64, i1 }     ; @should_stop, thread state, when to look next,
                                               ; whether a handler has raised

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare i32 @clock_gettime(i32, ptr)

; Is entered with the GIL, and returns with it and with any exception that a handler has raised.
define internal i64 @opkiln_pool_run_watched(ptr %plan, ptr %buffers, ptr %arena, ptr %openmp) #0 {
  %watch = alloca %python_watch
  %state = call ptr @PyEval_SaveThread()
  %tick = call i64 @tick()
  %due = add i64 %tick, 2
  %w.0 = insertvalue %python_watch zeroinitializer, ptr @should_stop, 0
  %w.1 = insertvalue %python_watch %w.0, ptr %state, 1
  %w.2 = insertvalue %python_watch %w.1, i64 %due, 2
  store %python_watch %w.2, ptr %watch
  %result = call i64 @run(ptr %plan, ptr %buffers, ptr %arena, ptr %openmp, ptr %watch)
  call void @PyEval_RestoreThread(ptr %state)
  ret i64 %result
}

; Looks only every other tick, since taking the GIL from a busy thread costs 5 ms.
define internal i1 @should_stop(ptr %watch) #0 {
entry:
  %w = load %python_watch, ptr %watch
  %state = extractvalue %python_watch %w, 1
  %due = extractvalue %python_watch %w, 2
  %stopped = extractvalue %python_watch %w, 3
  %tick = call i64 @tick()
  %early = icmp slt i64 %tick, %due
  %known = or i1 %early, %stopped
  br i1 %known, label %done, label %look
look:
  call void @PyEval_RestoreThread(ptr %state)
  %code = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %raised = icmp ne i32 %code, 0
  %due.next = add i64 %tick, 2
  %w.0 = insertvalue %python_watch %w, i64 %due.next, 2
  %w.1 = insertvalue %python_watch %w.0, i1 %raised, 3
  store %python_watch %w.1, ptr %watch
  ret i1 %raised
done:
  ret i1 %stopped
}

; Returns the monotonic time in sixteenths of a second.
define internal i64 @tick() #0 {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time)    ; CLOCK_MONOTONIC
  %t = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %t, 0
  %nanoseconds = extractvalue { i64, i64 } %t, 1
  %whole = mul i64 %seconds, 16
  %part = udiv i64 %nanoseconds, 62500000
  %tick = add i64 %whole, %part
  ret i64 %tick
}
