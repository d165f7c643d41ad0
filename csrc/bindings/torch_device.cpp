// TorchDevice, and its one dispatch of a kernel on torch's tensors.
#include "bindings/torch_device.h"

#include "bindings/pipelines.h"

namespace ferrule::python {
namespace {

constexpr std::optional<DType> dtype_of(dlpack::DLDataType type) {
  constexpr auto key = [](unsigned code, unsigned bits) { return code << 8 | bits; };
  if (type.lanes != 1) return std::nullopt;
  switch (key(type.code, type.bits)) {
    case key(dlpack::kDLFloat, 32): return DType::F32;
    case key(dlpack::kDLFloat, 16): return DType::F16;
    case key(dlpack::kDLBfloat, 16): return DType::BF16;
    case key(dlpack::kDLInt, 8): return DType::I8;
    case key(dlpack::kDLInt, 16): return DType::I16;
    case key(dlpack::kDLInt, 32): return DType::I32;
    case key(dlpack::kDLInt, 64): return DType::I64;
    case key(dlpack::kDLUInt, 8): return DType::U8;
    case key(dlpack::kDLUInt, 16): return DType::U16;
    case key(dlpack::kDLUInt, 32): return DType::U32;
    case key(dlpack::kDLUInt, 64): return DType::U64;
    case key(dlpack::kDLBool, 8): return DType::Bool;
    default: return std::nullopt;
  }
}

// `tensor` must have been read since Python code last ran.
View view_of(const TorchTensor& tensor, Guest& guest, Waiter& waiter) {
  std::vector<uint64_t> shape(tensor.shape.begin(), tensor.shape.end()), strides;
  for (const int64_t stride : tensor.strides) strides.push_back(stride * info(tensor.dtype).size);
  const size_t nbytes = tensor.place.nbytes;
  const Span memory = nbytes ? Span{guest.borrow(tensor.place.shared(), nbytes, false), 0, nbytes}
                             : guest.device().allocate(0, false, waiter);
  return View::strided(memory, 0, tensor.dtype, std::move(shape), strides);
}

// `args` has a tensor or a number for each of the kernel's parameters.
void dispatch_on_torch(const TorchDevice& self, nb::handle kernel, const nb::tuple& args,
                       nb::handle threads) {
  const Grid grid = to_grid(Grid::Unit::Threads, threads, nb::none());
  Guest guest = self.begin();
  PythonWaiter waiter;
  std::vector<View> views;
  std::vector<Argument> arguments;
  views.reserve(args.size());  // `arguments` points into it
  arguments.reserve(args.size());
  for (const nb::handle item : args) {
    if (self.is_tensor(item)) {
      views.push_back(view_of(self.read(item, arguments.size()), guest, waiter));
      arguments.push_back(Argument::of(views.back()));
    } else {
      arguments.push_back(Argument::of(to_number(item, "a scalar")));
    }
  }
  const Pipeline& pipeline = find_pipeline(self.device(), kernel, arguments);
  Recorder recorder(guest.device().workspace(), Barriers::Auto);
  recorder.dispatch(pipeline, arguments, grid, {});
  guest.run({.work = {guest.is_captured() ? recorder.take_to_keep() : recorder.take(), {}, {}}},
            waiter);
}

}  // namespace

TorchDevice::TorchDevice(nb::handle device, nb::handle torch, nb::handle explain, int type,
                         int index)
    : device_(nb::borrow(device)),
      explain_(nb::borrow(explain)),
      tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("nn").attr("Parameter")),
      is_neg_(tensor_type_.attr("is_neg")),
      api_(exchange_api(nb::getattr(tensor_type_, "__dlpack_c_exchange_api__", nb::none()))),
      place_{type, index} {
  if (!nb::isinstance<PyDevice>(device)) refuse_type("device", "a Device", device);
  if (api_ && api_->dltensor_from_py_object_no_sync) return;
  fail(Errc::Unavailable, "PyTorch ", nb::str(torch.attr("__version__")).c_str(),
       " lacks DLPack's C exchange API, which ferrule.torch needs; upgrade to 2.11 or later");
}

Guest TorchDevice::begin() const {
  refuse_if_forked();
  std::optional<uintptr_t> stream = 0;
  if (place_.device_type == dlpack::kDLCUDA) stream = current_stream(*api_, place_);
  if (!stream) throw nb::python_error();
  return {nb::inst_ptr<PyDevice>(device_)->core, place_.device_type == dlpack::kDLCPU, *stream};
}

void TorchDevice::refuse(nb::handle tensor, size_t number) const {
  PyErr_Clear();
  fail(Errc::Bind, "argument ", number, " ", to_utf8(call(explain_, tensor)));
}

TorchTensor TorchDevice::read(nb::handle tensor, size_t number) const {
  // Some versions of torch add the offset to the MTLBuffer's pointer, and others do not. The sum of
  // pointer and offset is the same in both.
  const bool is_metal = place_.device_type == dlpack::kDLMetal;
  const uint64_t skipped = is_metal ? nb::cast<uint64_t>(call(tensor.attr("storage_offset"))) : 0;

  dlpack::DLTensor found;
  if (api_->dltensor_from_py_object_no_sync(tensor.ptr(), &found)) refuse(tensor, number);
  const std::optional<DType> dtype = dtype_of(found.dtype);
  const bool is_here =
      found.device.device_type == place_.device_type &&
      (place_.device_type != dlpack::kDLCUDA || found.device.device_id == place_.device_id);
  if (!dtype || !is_here) refuse(tensor, number);

  const size_t rank = found.ndim, size = info(*dtype).size;
  TorchTensor result{{}, *dtype, {found.shape, rank}, {found.strides, rank}};
  uint64_t last = 0;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (found.shape[axis] == 0) return result;
    last += uint64_t(found.shape[axis] - 1) * found.strides[axis];
  }
  const uint64_t address = reinterpret_cast<uintptr_t>(found.data) + found.byte_offset;
  if (!found.data) refuse(tensor, number);
  result.place = {nullptr, address, (last + 1) * size};
  if (is_metal) {
    result.place.begin = skipped * size;
    result.place.buffer = reinterpret_cast<void*>(address - result.place.begin);
  }
  return result;
}

void TorchDevice::refuse_negated(nb::handle tensor, size_t number) const {
  if (!call(is_neg_, tensor).is(Py_False)) refuse(tensor, number);
}

void bind_torch_device(nb::module_& module) {
  nb::class_<TorchDevice>(module, "TorchDevice")
      .def(nb::init<nb::handle, nb::handle, nb::handle, int, int>(), "device"_a, "torch"_a,
           "explain"_a, "type"_a, "index"_a)
      .def("dispatch", dispatch_on_torch, "kernel"_a, "args"_a, "threads"_a.none(),
           nb::sig("def dispatch(self, kernel: object, args: tuple[object, ...], threads: object) "
                   "-> None"));
}

}  // namespace ferrule::python
