// This family runs the split-D loop, since that one gathers each key by itself and fits any head size.
#pragma once

#include "kernels/generic/config.h"
#include "kernels/mla_sparse/mainloop.h"
