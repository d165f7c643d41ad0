// The native part of ferrule/torch/_replays.py, whose docstrings have the contract. A call with a
// known signature comes back to Python only to allocate its results.
#include <nanobind/stl/vector.h>

#include <bit>

#include "bindings/torch_device.h"
#include "core/api/borrowing_tape.h"

namespace ferrule::python {
namespace {

constexpr size_t kMaxSignatures = 32;
constexpr uint64_t kAlignmentOfSignature = 16;  // no op asks for more

// What one call was given.
struct TorchArguments {
  TorchArguments(const TorchDevice& torch, const nb::tuple& args);
  void add_number(nb::handle item);

  std::vector<int64_t> signature;
  std::vector<Place> places;
  std::vector<PyObject*> tensors;  // null for a number

  // The first word of each argument in `signature`. A tensor's is not negative.
  enum Tag : int64_t { kFloat = -1, kInt = -2, kBool = -3 };
};

TorchArguments::TorchArguments(const TorchDevice& torch, const nb::tuple& args) {
  signature.reserve(8 * args.size());
  places.reserve(args.size());
  tensors.reserve(args.size());
  for (const nb::handle item : args) {
    if (!torch.is_tensor(item)) {
      add_number(item);
      continue;
    }
    const auto [place, dtype, shape, strides] = torch.read(item, places.size());
    signature.push_back(shape.size() << 16 | size_t(dtype) << 8 |
                        place.begin % kAlignmentOfSignature);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      signature.push_back(shape[axis]);
      signature.push_back(strides[axis]);
    }
    places.push_back(place);
    tensors.push_back(item.ptr());
  }
}

void TorchArguments::add_number(nb::handle item) {
  if (PyFloat_Check(item.ptr())) {
    signature.insert(signature.end(),
                     {kFloat, std::bit_cast<int64_t>(PyFloat_AsDouble(item.ptr()))});
  } else if (PyLong_Check(item.ptr())) {
    int overflow;
    const int64_t value = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
    if (overflow) fail(Errc::Bind, "argument ", places.size(), " is an integer beyond int64");
    signature.insert(signature.end(), {PyBool_Check(item.ptr()) ? kBool : kInt, value});
  } else {
    refuse_type(concat("argument ", places.size()).c_str(), "a tensor or a number", item);
  }
  places.emplace_back();
  tensors.push_back(nullptr);
}

// A written argument whose bounding range meets another argument's, which starts `distance` bytes
// further on. A tape is scheduled for one list of these.
struct Overlap {
  size_t written, other;
  uint64_t distance;

  bool operator==(const Overlap&) const = default;
};

// A `_Work` of _replays.py, and its tape.
struct TorchWork {
  explicit TorchWork(nb::object made)
      : python(std::move(made)),
        writes(nb::cast<std::vector<size_t>>(python.attr("writes"))),
        arena_bytes(nb::cast<size_t>(python.attr("arena_bytes"))) {}

  bool is_written(size_t n) const { return std::ranges::binary_search(writes, n); }
  std::vector<Overlap> overlaps_among(const std::vector<Place>& places);

  nb::object python;
  const std::vector<size_t> writes;  // sorted
  const size_t arena_bytes;
  std::vector<Place> apart = {};  // the last places that had no Overlap
  std::shared_ptr<BorrowingTape> tape = {};
  std::vector<Overlap> overlaps_of_tape = {};
};

std::vector<Overlap> TorchWork::overlaps_among(const std::vector<Place>& places) {
  if (writes.empty()) return {};
  // Only an argument that has moved can have a new overlap.
  bool may_overlap = apart.empty();
  for (size_t n = 0; !may_overlap && n < places.size(); ++n) {
    if (places[n] == apart[n]) continue;
    if (is_written(n)) {
      const auto meets = [&](const Place& other) { return other.overlaps(places[n]); };
      may_overlap = std::ranges::count_if(places, meets) > 1;
    } else {
      const auto meets = [&](size_t written) { return places[written].overlaps(places[n]); };
      may_overlap = std::ranges::any_of(writes, meets);
    }
  }
  std::vector<Overlap> found;
  for (const size_t written : may_overlap ? std::span(writes) : std::span<const size_t>()) {
    for (size_t n = 0; n < places.size(); ++n) {
      if (n == written || !places[n].overlaps(places[written])) continue;
      found.push_back({written, n, places[n].begin - places[written].begin});
    }
  }
  if (found.empty()) apart = places;
  return found;
}

// What is kept for one signature.
struct TorchSignature {
  std::vector<int64_t> words;
  // The last call's Parameters, which are not negated, and their addresses. Never dereferenced.
  std::vector<std::pair<PyObject*, uint64_t>> parameters;
  std::shared_ptr<TorchWork> by_aliased[2] = {};
};

// A device's arena, which lives for as long as some TorchReplays does. Guarded by the GIL.
std::shared_ptr<BufferRef> arena_of(const Device& device) {
  static auto& arenas = *new std::unordered_map<uint64_t, std::weak_ptr<BufferRef>>;
  std::shared_ptr<BufferRef> arena = arenas[device.id()].lock();
  if (!arena) arenas[device.id()] = arena = std::make_shared<BufferRef>();
  return arena;
}

// Guarded by the GIL, which any call of Python may release. So a call holds what it uses by
// shared_ptr, and another thread may evict that meanwhile.
class TorchReplays {
 public:
  TorchReplays(const TorchDevice& torch, nb::handle plan)
      : torch_(torch),
        plan_(nb::borrow(plan)),
        arena_(arena_of(*nb::inst_ptr<PyDevice>(torch.device())->core)) {}

  nb::object run(const nb::tuple& args);
  // A recipe may refer to the Replays that holds it, so the garbage collector must see them all.
  static int traverse(PyObject* self, visitproc visit, void* arg);

 private:
  std::shared_ptr<TorchSignature> find(TorchArguments& given) const;
  void make_most_recent(const std::shared_ptr<TorchSignature>& signature);
  void refuse_negated(TorchSignature& signature, const TorchArguments& given) const;
  std::shared_ptr<TorchWork> work_for(TorchSignature& signature, const nb::tuple& args,
                                      bool aliased) const;
  std::shared_ptr<BorrowingTape> record(const TorchWork& work, const nb::tuple& args,
                                        const std::vector<Place>& places, const BufferRef& arena,
                                        Guest& guest) const;

  const TorchDevice torch_;
  const nb::object plan_;
  const std::shared_ptr<BufferRef> arena_;
  std::vector<std::shared_ptr<TorchSignature>> signatures_;  // the most recently used first
};

std::shared_ptr<TorchSignature> TorchReplays::find(TorchArguments& given) const {
  for (const auto& known : signatures_) {
    if (known->words == given.signature) return known;
  }
  const auto made = std::make_shared<TorchSignature>();
  made->words = std::move(given.signature);
  made->parameters.resize(given.places.size());
  return made;
}

void TorchReplays::make_most_recent(const std::shared_ptr<TorchSignature>& signature) {
  auto at = std::ranges::find(signatures_, signature);
  if (at == signatures_.end()) at = signatures_.insert(at, signature);
  std::rotate(signatures_.begin(), at, at + 1);
  if (signatures_.size() <= kMaxSignatures) return;
  const auto evicted = std::move(signatures_.back());  // destroyed last: that may run Python code
  signatures_.pop_back();
}

// Asking torch costs as much as reading the tensor did, so a Parameter is asked only once.
void TorchReplays::refuse_negated(TorchSignature& signature, const TorchArguments& given) const {
  for (size_t n = 0; n < given.tensors.size(); ++n) {
    const std::pair seen(given.tensors[n], given.places[n].begin);
    if (!seen.first || (seen == signature.parameters[n] && torch_.is_parameter(seen.first))) {
      continue;
    }
    torch_.refuse_negated(seen.first, n);
    if (torch_.is_parameter(seen.first)) signature.parameters[n] = seen;
  }
}

std::shared_ptr<TorchWork> TorchReplays::work_for(TorchSignature& signature, const nb::tuple& args,
                                                  bool aliased) const {
  std::shared_ptr<TorchWork>& work = signature.by_aliased[aliased];
  if (work) return work;
  const auto made = std::make_shared<TorchWork>(call(plan_, args, nb::bool_(aliased)));
  if (!work) work = made;
  return work;
}

// `places` has the arguments and then the results.
std::shared_ptr<BorrowingTape> TorchReplays::record(const TorchWork& work, const nb::tuple& args,
                                                    const std::vector<Place>& places,
                                                    const BufferRef& arena, Guest& guest) const {
  nb::list memories;
  const auto add_memory = [&](const BufferRef& buffer, size_t nbytes) {
    memories.append(nbytes ? nb::cast(PyView({{buffer, 0, nbytes}, {}, {}})) : nb::none());
  };
  std::vector<BufferRef> operands(places.size());
  for (size_t n = 0; n < places.size(); ++n) {
    const bool read_only = n < args.size() && !work.is_written(n);
    const size_t nbytes = places[n].nbytes;
    if (nbytes) operands[n] = guest.borrow(places[n].shared(), nbytes, read_only);
    add_memory(operands[n], nbytes);
  }
  add_memory(arena, work.arena_bytes);
  const nb::object commands = call(work.python.attr("record"), args, memories);
  const auto recording = nb::cast<PyCommandBuffer&>(commands).core.capture()->recording();
  recording->names.match({});  // refuses a Param, which no call could give a value
  return std::make_shared<BorrowingTape>(guest.device(), *recording, operands, arena);
}

nb::object TorchReplays::run(const nb::tuple& args) {
  static PyObject* const allocate = PyUnicode_InternFromString("allocate");
  static PyObject* const mark_written = PyUnicode_InternFromString("mark_written");
  Guest guest = torch_.begin();
  PythonWaiter waiter;
  TorchArguments given(torch_, args);
  const std::shared_ptr<TorchSignature> signature = find(given);
  refuse_negated(*signature, given);

  std::shared_ptr<TorchWork> work = work_for(*signature, args, false);
  std::vector<Overlap> overlaps = work->overlaps_among(given.places);
  if (!overlaps.empty()) {
    work = work_for(*signature, args, true);
    overlaps = work->overlaps_among(given.places);
  }

  const nb::object results = call(nb::getattr(work->python, allocate));
  std::vector<Place>& places = given.places;
  for (const nb::handle result : results)
    places.push_back(torch_.read(result, places.size()).place);

  // A captured graph may run beside our own work, so it shares neither the arena nor a tape.
  // Its arena comes from the graph's own pool in torch.
  const bool is_captured = guest.is_captured();
  BufferRef arena = work->arena_bytes ? *arena_ : nullptr;
  nb::object arena_in_graph;
  if (is_captured && work->arena_bytes) {
    arena_in_graph = call(work->python.attr("allocate_arena"));
    arena = guest.borrow(torch_.read(arena_in_graph, 0).place.shared(), work->arena_bytes, false);
  } else if (work->arena_bytes > (arena ? arena->nbytes : 0)) {
    arena = guest.device().allocate(work->arena_bytes, false, waiter).buffer;
  }

  std::shared_ptr<BorrowingTape> tape = work->tape;
  if (!tape || is_captured || overlaps != work->overlaps_of_tape) {
    tape = record(*work, args, places, arena, guest);
  }
  if (!is_captured) {
    work->tape = tape;
    work->overlaps_of_tape = std::move(overlaps);
    if (arena && (!*arena_ || arena->nbytes > (*arena_)->nbytes)) *arena_ = arena;
  }
  make_most_recent(signature);

  std::vector<Shared> shared(places.size());
  std::ranges::transform(places, shared.begin(), &Place::shared);
  tape->replay(guest, shared, arena, waiter);
  if (!work->writes.empty()) call(nb::getattr(work->python, mark_written), args);
  return results;
}

int TorchReplays::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const TorchReplays& replays = *nb::inst_ptr<TorchReplays>(self);
  Py_VISIT(replays.plan_.ptr());
  for (const auto& signature : replays.signatures_) {
    for (const auto& work : signature->by_aliased) {
      if (work) Py_VISIT(work->python.ptr());
    }
  }
  return 0;
}

}  // namespace

void bind_torch_replays(nb::module_& module) {
  static const PyType_Slot slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(TorchReplays::traverse)}, {}};
  nb::class_<TorchReplays>(module, "TorchReplays", nb::type_slots(slots))
      .def(nb::init<const TorchDevice&, nb::handle>(), "device"_a, "plan"_a)
      .def("run", &TorchReplays::run, "args"_a,
           nb::sig("def run(self, args: tuple[object, ...]) -> list[typing.Any]"));
}

}  // namespace ferrule::python
