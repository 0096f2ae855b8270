; What pool.ll needs of an AArch64 CPU.

define internal void @relax() nounwind {
  call void asm sideeffect "isb", ""()
  ret void
}

define hidden i64 @opkiln_float_mode() #0 {
  %controls = call i64 asm sideeffect "mrs $0, fpcr", "=r"()
  ret i64 %controls
}

define internal void @set_float_mode(i64 %controls) #0 {
  call void asm sideeffect "msr fpcr, $0", "r"(i64 %controls)
  ret void
}
