; What pool.ll needs of an x86-64 CPU.

define internal void @relax() nounwind {
  call void asm sideeffect "pause", ""()
  ret void
}

; The mode is MXCSR without its exception flags, and above it the x87 control word, which libm reads.
define hidden i64 @opkiln_float_mode() #0 {
  %mode = alloca i64
  store i64 0, ptr %mode
  call void asm sideeffect "stmxcsr ($0); fnstcw 4($0)", "r,~{memory}"(ptr %mode)
  %all = load i64, ptr %mode
  %controls = and i64 %all, -64
  ret i64 %controls
}

define internal void @set_float_mode(i64 %controls) #0 {
  %mode = alloca i64
  store i64 %controls, ptr %mode
  call void asm sideeffect "ldmxcsr ($0); fldcw 4($0)", "r,~{memory}"(ptr %mode)
  ret void
}
