#include "instances/attention.h"

template void fmha::launch_attention<fmha::DType::f16, 64>(const AttentionLaunch&);
