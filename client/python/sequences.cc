// The calls about whole sequences, and reading their tokens back.
#include <nanobind/stl/string.h>

#include "client/python/arguments.h"
#include "client/python/array.h"
#include "client/python/handles.h"
#include "client/python/records.h"
#include "model/validate.h"
#include "model/validate_tensors.h"

namespace shardattn::python {
namespace {

SequenceHandle NewSequence(const CacheHandle& self, nb::handle label, nb::handle lease) {
  Check(CheckProcess());
  const Duration time = As<std::optional<Lease>>("lease", lease).value_or(Lease()).time;
  return {self, self.cache.NewSequence(As<std::string>("label", label), time)};
}

SequenceHandle OpenSequence(const CacheHandle& self, nb::handle state) {
  const auto text = As<std::string>("state", state);
  return {self, Blocking([&] { return self.cache.Open(text); })};
}

nb::list ListSequences(const CacheHandle& self) {
  return ToList(Blocking([&] { return self.cache.ListSequences(); }));
}

void Release(const CacheHandle& self, nb::handle list) {
  const nb::object items = Items("sequences", list);
  if (nb::len(items) > 0 && nb::isinstance<nb::str>(items[0])) {
    const auto ids = As<std::vector<std::string>>("an id among sequences", items);
    Blocking([&] { return self.cache.Release(ids); });
  } else {
    const std::vector<Sequence> sequences = ToSequences(items);
    Blocking([&] { return self.cache.Release(sequences); });
  }
}

SequenceHandle Fork(const SequenceHandle& self, nb::handle label, nb::handle lease) {
  const auto text = As<std::string>("label", label);
  const auto time = lease.is_none() ? std::nullopt : std::optional(As<Lease>("lease", lease).time);
  return {self.owner, Blocking([&] { return self.sequence.Fork(text, time); })};
}

void Truncate(const SequenceHandle& self, nb::handle length) {
  const auto tokens = As<int32_t>("length", length);
  Blocking([&] { return self.sequence.Truncate(tokens); });
}

void Move(const SequenceHandle& self, nb::handle shard, nb::handle timeout) {
  const auto name = As<std::optional<std::string>>("shard", shard);
  const auto time = As<std::optional<Duration>>("timeout", timeout);
  Blocking([&] { return self.sequence.Move(name.value_or(""), time); });
}

nb::object Describe(const SequenceHandle& self) {
  return ToPython(Blocking([&] { return self.sequence.Describe(); }));
}

nb::list Missing(const SequenceHandle& self) {
  return ToList(Blocking([&] { return self.sequence.Missing(); }));
}

void Repair(const SequenceHandle& self, nb::handle layer, nb::handle position, nb::handle k, nb::handle v,
            const nb::kwargs& given) {
  Keywords keywords("repair", given);
  CallOptions options;
  ReadStoreOptions(keywords, options);
  keywords.RefuseOthers();
  const auto index = As<int32_t>("layer", layer);
  const auto first = As<int32_t>("position", position);
  const auto [stored_k, stored_v] = self.owner.cache.spec().FetchShapes(Fetch::kAsStored, 0);
  Array keys = Array::Input("k", k);
  keys.Download();
  const TensorView k_view = ViewOf(keys, &stored_k);
  std::optional<Array> values;
  std::optional<TensorView> v_view;
  if (!v.is_none()) {
    values.emplace(Array::Input("v", v)).Download();
    v_view = ViewOf(*values, &stored_v);
  }
  Blocking([&] { return self.sequence.Repair(index, first, k_view, v_view, options); });
}

int32_t LayerOf(const SequenceHandle& self, nb::handle layer) {
  const auto index = As<int32_t>("layer", layer);
  Check(ValidateLayer(index, self.owner.cache.spec()));
  return index;
}

nb::tuple Read(const SequenceHandle& self, nb::handle layer, nb::handle position, nb::handle tokens,
               const nb::kwargs& given) {
  Keywords keywords("read", given);
  nb::handle like;
  bool as_stored = false;
  std::optional<Duration> timeout;
  keywords.Read("like", like);
  keywords.Read("as_stored", as_stored);
  keywords.Read("timeout", timeout);
  keywords.RefuseOthers();

  const int32_t index = LayerOf(self, layer);
  const auto first = As<int32_t>("position", position);
  const int32_t length = self.sequence.length(index);
  // Checked here too, since the arrays are made before the call.
  Check(CheckBetween("position", first, 0, length));
  const int32_t count = As<std::optional<int32_t>>("tokens", tokens).value_or(length - first);
  Check(CheckBetween("tokens", count, 0, length - first));

  const auto [k_shape, v_shape] =
      self.owner.cache.spec().FetchShapes(as_stored ? Fetch::kAsStored : Fetch::k16Bit, count);
  const Array model = Array::Model(like);
  Array k = NewTensor("k", model, k_shape);
  k.WriteOnHost();
  std::optional<Array> v;
  std::optional<MutableTensorView> values;
  if (v_shape.dim > 0) {
    v = NewTensor("v", model, v_shape);
    v->WriteOnHost();
    values = {v_shape, v->data()};
  }
  const MutableTensorView keys{k_shape, k.data()};
  Blocking([&] { return self.sequence.Read(index, first, keys, values, timeout); });
  return nb::make_tuple(k.Finish(), v ? v->Finish() : nb::none());
}

}  // namespace

std::vector<Sequence> ToSequences(nb::handle list) {
  std::vector<Sequence> sequences;
  const nb::object items = Items("sequences", list);
  sequences.reserve(nb::len(items));
  for (const nb::handle item : items) {
    if (!nb::isinstance<SequenceHandle>(item))
      RaiseWrongType(absl::StrCat("sequences[", sequences.size(), "]").c_str(), item, "a shardattn.Sequence");
    sequences.push_back(nb::cast<const SequenceHandle&>(item).sequence);
  }
  return sequences;
}

void BindSequences(Classes& classes) {
  classes.cache
      .def("sequence", &NewSequence, Argument("label") = "", nb::kw_only(), Argument("lease") = nb::none())
      .def("open", &OpenSequence, Argument("state"))
      .def("list_sequences", &ListSequences)
      .def("release", &Release, Argument("sequences"));
  classes.sequence.def_prop_ro("id", [](const SequenceHandle& self) { return Text(self.sequence.id()); })
      .def_prop_ro("cache", [](const SequenceHandle& self) { return self.owner; })
      .def(
          "length",
          [](const SequenceHandle& self, nb::handle layer) {
            return self.sequence.length(LayerOf(self, layer));
          },
          Argument("layer") = 0)
      .def("read", &Read, Argument("layer"), Argument("position") = 0, Argument("tokens") = nb::none(),
           nb::arg("options"))
      .def("state", [](const SequenceHandle& self) { return Text(self.sequence.Save()); })
      .def("fork", &Fork, Argument("label") = "", nb::kw_only(), Argument("lease") = nb::none())
      .def("truncate", &Truncate, Argument("length"))
      .def("move", &Move, Argument("shard") = nb::none(), nb::kw_only(), Argument("timeout") = nb::none())
      .def("describe", &Describe)
      .def("missing", &Missing)
      .def("repair", &Repair, Argument("layer"), Argument("position"), Argument("k"),
           Argument("v") = nb::none(), nb::arg("options"))
      .def("release", [](const SequenceHandle& self) { Blocking([&] { return self.sequence.Release(); }); })
      .def("__repr__", [](const SequenceHandle& self) {
        return "<shardattn.Sequence " + Quoted(self.sequence.id()) + ">";
      });
}

}  // namespace shardattn::python
