#include "instances/attention.h"

template void fmha::launch_attention<fmha::DType::f16, 128>(const AttentionLaunch&);
