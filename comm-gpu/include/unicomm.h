// Communication from inside a kernel, for CUDA and HIP. It needs C++17 and no other header.
// The manual is docs/gpu-kernels.md. Names in `unicomm::detail` may change.

#ifndef UNICOMM_H
#define UNICOMM_H

// Each part builds on those above it.
#include "unicomm/platform.h"
#include "unicomm/state.h"
#include "unicomm/arithmetic.h"
#include "unicomm/groups.h"
#include "unicomm/updates.h"
#include "unicomm/requests.h"
#include "unicomm/waiting.h"
#include "unicomm/one_sided.h"
#include "unicomm/transfers.h"
#include "unicomm/conditions.h"
#include "unicomm/collectives.h"

#endif
