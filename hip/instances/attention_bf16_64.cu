#include "instances/attention.h"

template void fmha::launch_attention<fmha::DType::bf16, 64>(const AttentionLaunch&);
