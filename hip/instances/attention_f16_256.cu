#include "instances/attention.h"

template void fmha::launch_attention<fmha::DType::f16, 256>(const AttentionLaunch&);
