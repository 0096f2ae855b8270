// Included after opkiln_emulator.h in a build that counts. It slows every loop down.
#pragma once

extern "C" {
unsigned long *opkiln_turns();
unsigned long opkiln_mixed(unsigned long hash, unsigned long value);
void opkiln_count_multiply_add();
}

#define fma(...) (opkiln_count_multiply_add(), fma(__VA_ARGS__))
#define fmaf(...) (opkiln_count_multiply_add(), fmaf(__VA_ARGS__))

// Tells the runtime which turn of a loop a thread is in, as threads may skip an access in some.
struct opkiln_loop {
  unsigned long *turns, outer;
  OPKILN_UNCHECKED opkiln_loop() : turns(opkiln_turns()), outer(*turns) { *turns = opkiln_mixed(outer, 2); }
  OPKILN_UNCHECKED ~opkiln_loop() { *turns = outer; }
  OPKILN_UNCHECKED bool next() { return *turns = opkiln_mixed(*turns, 1), false; }
};
#define for(...) if (opkiln_loop loop; false) {} else for (__VA_ARGS__) if (loop.next()) {} else
