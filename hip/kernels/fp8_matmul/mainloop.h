// This family runs the double-buffered prefill loop, with MMAs and a loader of its own.
#pragma once

#include "kernels/fp8_matmul/config.h"
#include "kernels/fp8_matmul/loader.h"
#include "kernels/prefill/mainloop.h"
