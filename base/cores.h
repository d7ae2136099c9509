#pragma once

#include <sched.h>

namespace shardattn {

// How many cores this process may run on.
inline int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

}  // namespace shardattn
