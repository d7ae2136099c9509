// Statuses as they cross the wire, with their typed details.
#pragma once

#include "base/status.h"
#include "shardattn/v1/common.pb.h"

namespace shardattn::wire {

// To stay within about `max_bytes`, the message and the list of missing tokens are cut short.
v1::Status ToProto(const Status& status, size_t max_bytes = size_t{1} << 20);

// Never OK: a status is only sent for a failure.
Status FromProto(const v1::Status& status);

}  // namespace shardattn::wire
