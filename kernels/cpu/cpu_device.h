#pragma once

#include <memory>

#include "kernels/device.h"

namespace shardattn::cpu {

std::unique_ptr<Device> OpenDevice(const DeviceOptions& options);

}  // namespace shardattn::cpu
