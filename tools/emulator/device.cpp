#include "machine/device.h"

fmha::Target emulator::emulated_target() { return fmha::Target::EMULATED_TARGET; }
