// Takes the place of every attention instance but bf16 at head size 64, so a mutant builds in seconds.
#include <stdexcept>

#include "pipeline/dispatch.h"

#define FMHA_LEAVE_OUT(type, bucket)                                               \
  template <>                                                                      \
  void fmha::launch_attention<fmha::DType::type, bucket>(const AttentionLaunch&) { \
    throw std::runtime_error("this build has only bf16 at head sizes up to 64");   \
  }

FMHA_LEAVE_OUT(f16, 64)
FMHA_LEAVE_OUT(f16, 128)
FMHA_LEAVE_OUT(f16, 256)
FMHA_LEAVE_OUT(bf16, 128)
FMHA_LEAVE_OUT(bf16, 256)
