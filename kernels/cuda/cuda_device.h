#pragma once

#include <memory>

#include "kernels/device.h"

struct CUstream_st;

namespace shardattn::cuda {

StatusOr<std::unique_ptr<Device>> OpenDevice(int index, const DeviceOptions& options);

// The stream of a device opened above, for code that orders, captures or times its own work beside it.
CUstream_st* StreamOf(Device& device);

}  // namespace shardattn::cuda
