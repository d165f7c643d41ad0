// Reads Python's description of a compiled kernel, and adds the kernel to a device as a Pipeline.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/objects.h"

namespace ferrule::python {
namespace {

template <class T>
T field(nb::handle record, const char* name) {
  return nb::cast<T>(record.attr(name));
}

// str(value), or "" for None.
std::string to_text(nb::handle value) {
  return value.is_none() ? "" : to_utf8(call(reinterpret_cast<PyObject*>(&PyUnicode_Type), value));
}

// The functions below read `Description` of ferrule/_compile/compiler.py, and the `Parameter` and
// `Site` of ferrule/ir/_descriptor.py that it holds. tests/unit/test_mirrored_numbers.py checks the
// enums that they convert by number.

Parameter::Kind to_parameter_kind(nb::handle parameter) {
  if (field<bool>(parameter, "is_tensor")) return Parameter::Kind::Tensor;
  const nb::object access = parameter.attr("access");
  if (access.is_none()) return Parameter::Kind::Scalar;
  const auto name = field<std::string>(access, "_name_");  // `name` would run Python code
  if (name == "READ_ONLY") return Parameter::Kind::In;
  if (name == "WRITE_ONLY") return Parameter::Kind::Out;
  return Parameter::Kind::InOut;
}

Parameter to_parameter(nb::handle parameter) {
  return {.name = to_text(parameter.attr("name")),
          .kind = to_parameter_kind(parameter),
          .dtype = DType(field<uint8_t>(parameter.attr("dtype"), "_tag")),
          .rank = field<uint8_t>(parameter, "rank"),
          .packing = Packing(field<uint8_t>(parameter, "packing")),
          .strides = field<uint8_t>(parameter, "strides"),
          .contiguous_rows = field<bool>(parameter, "contiguous_rows"),
          .alignment = field<uint8_t>(parameter, "alignment"),
          .read_early = field<bool>(parameter, "read_early"),
          .box_rows = field<uint16_t>(parameter, "box_rows")};
}

Predicate to_predicate(nb::handle condition) {
  Predicate predicate{.tests = {}, .text = field<std::string>(condition, "text")};
  for (nb::handle test : condition.attr("tests")) {
    predicate.tests.push_back({.modulus = field<uint64_t>(test, "modulus"),
                               .low = field<uint64_t>(test, "low"),
                               .high = field<uint64_t>(test, "high"),
                               .if_true = field<uint64_t>(test, "if_true"),
                               .if_false = field<uint64_t>(test, "if_false")});
  }
  return predicate;
}

Site to_site(nb::handle site) {
  return {.array = to_text(site.attr("array")),
          .location = to_text(site.attr("location")),
          .is_signed = field<bool>(site, "is_signed"),
          .index_bits = field<uint32_t>(site, "index_bits"),
          .width = field<uint32_t>(site, "width"),
          .kind = Site::Kind(field<uint8_t>(site, "kind")),
          .message = to_text(site.attr("message"))};
}

PrintFormat to_format(nb::handle format) {
  PrintFormat converted{to_text(format.attr("text")), {}};
  for (nb::handle dtype : format.attr("dtypes")) {
    converted.dtypes.push_back(DType(field<uint8_t>(dtype, "_tag")));
  }
  return converted;
}

// These three read the records of ferrule/_compile/emit/debug/tables.py.

DebugArray to_debug_array(nb::handle array) {
  DebugArray converted{.name = to_text(array.attr("name")),
                       .space = DebugArray::Space(field<uint8_t>(array, "space")),
                       .itemsize = field<uint32_t>(array, "itemsize"),
                       .is_written = field<bool>(array, "is_written"),
                       .slot = field<uint32_t>(array, "slot"),
                       .word = field<uint32_t>(array, "word"),
                       .extents = {}};
  for (nb::handle extent : array.attr("extents")) {
    converted.extents.push_back(nb::cast<uint64_t>(extent));
  }
  return converted;
}

DebugSite to_debug_site(nb::handle site) {
  return {.kind = DebugSite::Kind(field<uint8_t>(site, "kind")),
          .location = to_text(site.attr("location")),
          .array = field<uint32_t>(site, "array"),
          .width = field<uint32_t>(site, "width"),
          .dtype = DType(field<uint8_t>(site.attr("dtype"), "_tag")),
          .variable = to_text(site.attr("variable"))};
}

std::shared_ptr<const DebugInfo> to_debug_info(nb::handle info) {
  if (info.is_none()) return nullptr;
  auto converted = std::make_shared<DebugInfo>();
  for (nb::handle array : info.attr("arrays")) converted->arrays.push_back(to_debug_array(array));
  for (nb::handle site : info.attr("sites")) converted->sites.push_back(to_debug_site(site));
  converted->saved_words = field<uint32_t>(info, "saved_words");
  return converted;
}

std::shared_ptr<const LoopCounts> to_loop_counts(nb::handle counts) {
  if (counts.is_none()) return nullptr;
  auto converted = std::make_shared<LoopCounts>();
  for (nb::handle step : counts.attr("instructions")) {
    auto operands = field<std::vector<uint64_t>>(step, "operands");
    operands.resize(3);
    converted->instructions.push_back({LoopCounts::op_named(field<std::string>(step, "op")),
                                       field<uint8_t>(step, "bits"),
                                       field<bool>(step, "is_signed"),
                                       {operands[0], operands[1], operands[2]}});
  }
  for (nb::handle loop : counts.attr("loops")) {
    converted->loops.push_back({field<size_t>(loop, "parent"), field<int>(loop, "trips"),
                                field<double>(loop, "most_trips"), field<double>(loop, "cost")});
  }
  return converted;
}

Signature to_signature(nb::handle description, Origin origin) {
  Signature signature{.parameters = {},
                      .workgroup_size = field<Dim3>(description, "workgroup_size"),
                      .origin = origin,
                      .native = field<bool>(description, "native"),
                      .cooperative = field<bool>(description, "cooperative"),
                      .awaits = field<bool>(description, "awaits"),
                      .takes_launch = field<bool>(description, "takes_launch"),
                      .wide_index = field<bool>(description, "wide_index"),
                      .wide_offsets = field<bool>(description, "wide_offsets"),
                      .shared_bytes = field<uint32_t>(description, "shared_bytes"),
                      .dynamic_shared = field<uint32_t>(description, "dynamic_shared"),
                      .cost = uint32_t(std::min(field<double>(description, "cost"), 4e9)),
                      .debug = to_debug_info(description.attr("debug")),
                      .loop_counts = to_loop_counts(description.attr("loop_counts"))};
  for (nb::handle parameter : description.attr("parameters")) {
    signature.parameters.push_back(to_parameter(parameter));
  }
  for (nb::handle format : description.attr("formats"))
    signature.formats.push_back(to_format(format));
  for (nb::handle condition : description.attr("length_conditions")) {
    signature.parameters.at(field<size_t>(condition, "slot")).predicate = to_predicate(condition);
  }
  if (signature.dynamic_shared > kMaxSlots) {
    fail(Errc::Dispatch, "the kernel has ", signature.dynamic_shared,
         " dynamic shared arrays, and the limit is ", kMaxSlots, "; merge some");
  }
  return signature;
}

// Adds a pipeline to the device and returns its id. `image` is loaded, without the GIL, unless the
// device has an executable with the description's key already.
uint32_t install(PyDevice& self, nb::handle name, nb::handle description, uint8_t origin,
                 const nb::bytes& image) {
  const nb::bytes key_bytes(description.attr("key"));
  const std::string key(key_bytes.c_str(), key_bytes.size());
  const Signature signature = to_signature(description, Origin(origin));
  std::vector<Site> sites;
  for (nb::handle site : description.attr("sites")) sites.push_back(to_site(site));

  Device& device = *self.core;
  if (!device.has_executable(key)) {
    PythonWaiter waiter;
    device.load(key, {image.c_str(), image.size()}, field<std::string>(description, "entry"),
                signature, field<bool>(description, "fast_math"), waiter);
  }
  return device.add_pipeline(key, to_text(name), signature, std::move(sites)).id;
}

}  // namespace

void bind_descriptions(nb::class_<PyDevice>& device) {
  device.def("_install", install, "name"_a, "description"_a, "origin"_a, "image"_a);
}

}  // namespace ferrule::python
