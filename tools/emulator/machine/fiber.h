// A stack for each lane, and a switch between them that makes no system call.
#pragma once

namespace emulator {

// The stack pointer of a fiber that is not running.
using Context = void*;

// A context that will call `entry`, which must never return, on stack number `index`.
Context start_fiber(int index, void (*entry)());

extern "C" void switch_fiber(Context* save, Context resume);

}  // namespace emulator
