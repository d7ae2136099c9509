// Statuses as they cross the wire, with their typed details.
#pragma once

#include "base/status.h"
#include "shardattn/v1/common.pb.h"

namespace shardattn::wire {

v1::Status ToProto(const Status& status);

// Never OK: a status is only sent for a failure.
Status FromProto(const v1::Status& status);

}  // namespace shardattn::wire
