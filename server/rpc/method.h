// What a service is to the code that carries its calls: names and handlers. Handlers know no gRPC.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/context.h"
#include "base/task.h"
#include "model/tensor.h"
#include "proto/wire/frame.h"

namespace shardattn::rpc {

// A handler's way to its caller.
class Replier {
 public:
  virtual ~Replier() = default;

  // Returns when the transport has taken the frame, so a slow reader slows the handler down.
  // A handler that succeeds sends exactly one frame without `more`, last.
  virtual Task<Status> Send(wire::Frame frame, bool more) = 0;

  // Says how large the reply may be. Called before the handler first waits, it keeps the stream from taking
  // on more calls than it has memory to answer.
  virtual void Expect(size_t /*bytes*/) {}

  // Shared memory for the reply's tensors, if the caller gave any.
  virtual Room room() const { return {}; }

  // Cancelled when the server starts to stop.
  virtual Cancellation& draining() = 0;
};

using Handler = std::function<Task<Status>(Context, wire::Frame, Replier&)>;

struct Method {
  enum class Kind : uint8_t {
    kOneRequest,
    kCallStream,  // Many calls at once, each with a header.
  };

  std::string name;
  Handler handler;
  Kind kind = Kind::kOneRequest;
  bool takes_gpu_tensors = false;
};

struct Service {
  std::string name;
  std::vector<Method> methods;
};

// A method without tensors. `answer(context, request)` returns a Task<StatusOr<a message>>.
template <class Request, class Answer>
Method Unary(std::string name, Answer answer) {
  return {std::move(name), [answer](Context context, wire::Frame frame, Replier& replier) -> Task<Status> {
            CO_RETURN_IF_ERROR(wire::CheckFieldCount(frame.fields, *Request::GetDescriptor()));
            CO_ASSIGN_OR_RETURN(const Request request, wire::Parse<Request>(frame.fields));
            CO_ASSIGN_OR_RETURN(const auto response, co_await answer(context, request));
            co_return co_await replier.Send(wire::ToFrame(response), /*more=*/false);
          }};
}

}  // namespace shardattn::rpc
