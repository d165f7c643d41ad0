#include "core/record/recorder.h"

#include <cstring>

#include "core/record/kept_recording.h"

namespace ferrule {
namespace {

using Kind = Command::Kind;

template <class Args>
auto words_of(const Args& args) {
  return std::bit_cast<std::array<Word, sizeof(Args) / sizeof(Word)>>(args);
}

// The uses of Params that belong to one command.
template <class ParamUse>
auto uses_in(const std::vector<ParamUse>& uses, uint32_t command) {
  return std::ranges::equal_range(uses, command, {}, &ParamUse::command);
}

}  // namespace

Recorder::Recorder(Workspace& workspace, Barriers mode, OpenRanges::List* bound)
    : workspace_(workspace), bound_(bound), recording_(workspace.recordings->take()) {
  set_mode(mode);
}

void Recorder::set_mode(Barriers mode) {
  mode_ = mode;
  usual_order_ = mode == Barriers::Always     ? Command::kFenced
                 : mode == Barriers::Explicit ? Command::kManual
                                              : 0;
  next_order_ = usual_order_ | (mode == Barriers::Explicit ? Command::kOpens : 0);
}

// Adding one command

[[gnu::noinline]] uint32_t Recorder::add_range(const Use& use) {
  std::vector<Range>& ranges = recording_->ranges;
  ranges.push_back({{*use.buffer, use.offset, use.nbytes}});
  index_.add_last(ranges);
  if (bound_) bound_->add(ranges.back());
  return uint32_t(ranges.size() - 1);
}

inline void Recorder::push(Command command, std::span<const Use> uses) {
  Recording& to = *recording_;
  if (taken_commands_ + to.commands.size() >= kMaxCommands) {
    fail(Errc::Dispatch, "a command buffer or tape holds at most ", kMaxCommands,
         " commands, and this is one more; commit it and go on in another");
  }
  command.first_binding = uint32_t(to.bindings.size());
  command.order = next_order_;
  for (const Use& use : uses) {
    const uint32_t found = index_.find(to.ranges, use);
    to.bindings.push_back({found == RangeIndex::kNone ? add_range(use) : found, use.writes});
  }
  to.commands.push_back(command);
  next_order_ = usual_order_;
}

inline void Recorder::add(Kind kind, const Pipeline* pipeline, bool varies,
                          std::span<const Word> block, std::span<const Use> uses) {
  std::vector<Word>& words = varies ? recording_->values : recording_->words;
  const uint32_t first = uint32_t(words.size());
  words.insert(words.end(), block.begin(), block.end());
  push({pipeline, first, 0, 0, uint8_t(uses.size()), kind, varies, 0}, uses);
}

[[gnu::noinline]] void Recorder::add_names(const Expression& expression) {
  if (!expression) return;
  expression.for_each_name([&](const std::string& name) { recording_->names.add(name); });
}

// The hot path is compiled as one function, less the rare steps that are marked noinline.
[[gnu::flatten]] void Recorder::dispatch(const Pipeline& pipeline,
                                         std::span<const Argument> arguments, const Grid& grid,
                                         std::span<const uint64_t> shared) {
  const Signature& signature = pipeline.signature;
  check_pipeline(pipeline, workspace_.device);
  // In this order, the launch's narrow stores have landed before the copy's wide loads need them.
  const Launch launch = plan_launch(pipeline, workspace_.limits, grid, grid.extents);
  Marshalled call(pipeline, arguments, workspace_.arena);
  std::memcpy(call.block, &launch, sizeof launch);
  if (signature.dynamic_shared) {
    check_threadgroup_memory(pipeline, workspace_.limits, shared);
    std::copy_n(shared.begin(), signature.dynamic_shared, call.block + signature.shared_word);
  }

  const bool varies = call.has_params || grid.varies(), runs = grid.varies() || !launch.empty();
  const uint32_t index = uint32_t(recording_->commands.size());
  if (runs) {
    add(Kind::Dispatch, &pipeline, varies, {call.block, signature.words},
        {call.uses, call.use_count});
  }
  if (!varies) return;
  for (uint32_t slot = 0; slot < arguments.size(); ++slot) {
    if (arguments[slot].kind != Argument::Kind::Param) continue;
    add_names(*arguments[slot].param);
    if (runs) recording_->scalars.push_back({index, slot, *arguments[slot].param});
  }
  for (const Expression& extent : grid.params) add_names(extent);
  if (grid.varies()) recording_->grids.push_back({index, grid});
}

void Recorder::check_owner(const View& view, const char* role, bool writes) const {
  if (view.buffer->device != workspace_.device) {
    fail(Errc::Bind, role, " belongs to another device; copy it to this one first");
  }
  if (writes && view.buffer->read_only) {
    fail(Errc::Bind, role, " is read-only memory; pass a tensor that may be written");
  }
}

void Recorder::copy_bytes(const Span& source, const Span& destination) {
  if (source.nbytes == 0 || source.begin() == destination.begin()) return;
  if (source.overlaps(destination)) {
    const Span between{workspace_.pool->allocate(source.nbytes, Placement::Device), 0,
                       source.nbytes};
    copy_bytes(source, between);
    return copy_bytes(between, destination);
  }
  add(Kind::Copy, nullptr, false,
      words_of(CopyArgs{source.address(), destination.address(), source.nbytes}),
      std::array{Use::of(source, false), Use::of(destination, true)});
}

void Recorder::copy(const View& source, const View& destination) {
  check_owner(source, "the copy's source", false);
  check_owner(destination, "the copy's destination", true);
  if (source.dtype && destination.dtype && source.dtype != destination.dtype) {
    fail(Errc::Bind, "a copy does not convert ", info(*source.dtype).name, " to ",
         info(*destination.dtype).name, "; use ops.cast, or view() to reinterpret the bytes");
  }
  if (source.nbytes != destination.nbytes) {
    fail(Errc::Bind, "the copy's source has ", source.nbytes, " bytes and its destination ",
         destination.nbytes, "; slice them to the same size");
  }
  atomically([&] { copy_bytes(source, destination); });
}

void Recorder::fill(const View& destination, const Number& value) {
  check_owner(destination, "the fill's destination", true);
  const DType dtype = destination.dtype.value_or(DType::U8);
  const std::optional<Word> bits = value.encode(dtype);
  if (!bits) fail(Errc::Bind, "the fill value ", value, " does not fit ", describe_range(dtype));
  if (destination.nbytes == 0) return;
  const auto low = [](Word word, uint64_t nbytes) { return word & ~Word{0} >> (64 - 8 * nbytes); };
  uint64_t width = info(dtype).size;
  while (width > 1 && low(*bits, width / 2) == low(*bits >> 4 * width, width / 2)) width /= 2;
  add(Kind::Fill, nullptr, false,
      words_of(FillArgs{destination.address(), destination.nbytes, low(*bits, width), width}),
      std::array{Use::of(destination, true)});
}

void Recorder::indirect(Submission range) {
  std::vector<Use> uses;
  for (const Range& used : range.batch->ranges) uses.push_back(Use::of(used, used.written));
  atomically([&] {
    const uint32_t place = uint32_t(recording_->indirect.size());
    recording_->indirect.push_back(std::move(range));
    fence_if_manual();
    push({nullptr, place, 0, 0, 0, Kind::Indirect, false, 0}, uses);
    fence_if_manual();
  });
}

// Adding another recording's

void Recorder::append_command(const Recording& source, uint32_t index, const Mapping& mapping) {
  const Command& command = source.commands[index];
  if (command.kind == Kind::Indirect) {
    const Batch& inner = *source.indirect[command.first_word].batch;
    return append_tracked(static_cast<const Recording&>(inner), mapping);
  }
  Word block[kMaxBlockWords];
  const size_t size = std::ranges::copy(source.block(command), block).out - block;
  Use uses[kMaxSlots];
  size_t count = 0;
  const std::span<const Binding> bindings = source.bindings_of(command);
  for (const auto [id, writes] : bindings) uses[count++] = Use::of(source.ranges[id], writes);

  const auto range = [&](size_t n) -> const Span& { return source.ranges[bindings[n].range]; };
  if (mapping.moved && command.kind == Kind::Copy) {
    return copy_bytes(range(0), range(1));
  } else if (mapping.moved && command.kind == Kind::Fill) {
    block[0] = range(0).address();
  } else if (mapping.moved) {
    size_t next = 0;
    for (const Parameter& parameter : command.pipeline->signature.parameters) {
      if (parameter.is_array()) block[parameter.word] = range(next++).address();
    }
  }
  if (!command.varies)
    return add(command.kind, command.pipeline, false, {block, size}, {uses, count});

  const Pipeline& pipeline = *command.pipeline;
  Recording& to = *recording_;
  const uint32_t place = uint32_t(to.commands.size());
  const size_t scalars_before = to.scalars.size();
  const auto mapped = [&](const Expression& old) {
    return mapping.param ? old.substitute(mapping.param) : old;
  };
  for (const auto& [_, slot, old] : uses_in(source.scalars, index)) {
    const Expression value = mapped(old);
    if (const Number* known = value.constant()) {
      block[pipeline.signature.parameters[slot].word] = encode_scalar(pipeline, slot, *known, &old);
    } else {
      to.scalars.push_back({place, slot, value});
    }
  }
  bool varies = to.scalars.size() > scalars_before;
  for (const Recording::GridUse& use : uses_in(source.grids, index)) {
    Grid grid = use.grid;
    for (size_t axis = 0; axis < 3; ++axis) {
      if (const Expression& old = use.grid.params[axis]) grid.set(axis, mapped(old), &old);
    }
    const Launch launch = plan_launch(pipeline, workspace_.limits, grid, grid.extents);
    std::memcpy(block, &launch, sizeof launch);
    if (grid.varies()) {
      to.grids.push_back({place, grid});
      varies = true;
    } else if (launch.empty()) {
      return to.scalars.resize(scalars_before);
    }
  }
  add(Kind::Dispatch, &pipeline, varies, {block, size}, {uses, count});
}

// They stay in recorded order, and the scheduler finds the barriers between them: a rebind may
// make any two of them conflict.
void Recorder::append_tracked(const Recording& source, const Mapping& mapping) {
  for (uint32_t index = 0; index < source.commands.size(); ++index) {
    if (usual_order_ & Command::kManual) next_order_ |= Command::kTracked;
    append_command(source, index, mapping);
  }
  next_order_ &= ~Command::kTracked;
}

void Recorder::append_in_order(const Recording& source) {
  atomically([&] {
    for (const std::string& name : source.names) recording_->names.add(name);
    fence_if_manual();
    append_tracked(source, {});
    fence_if_manual();
  });
}

void Recorder::append(const Recording& source, const Mapping& mapping) {
  atomically([&] {
    for (const std::string& name : source.names) {
      mapping.param ? add_names(mapping.param(name)) : recording_->names.add(name);
    }
    const uint8_t own = usual_order_;
    for (uint32_t index = 0; index < source.commands.size(); ++index) {
      // What a command that now does nothing asked for passes to the next one.
      const uint8_t order = source.commands[index].order, manual = order & Command::kManual;
      const uint8_t owed = next_order_ & (manual ? ~Command::kTracked : Command::kFenced);
      usual_order_ = manual ? manual : own;
      next_order_ = owed | order | usual_order_;
      append_command(source, index, mapping);
    }
    next_order_ = usual_order_ = own;
  });
}

// Undoing and finishing

template <class Add>
void Recorder::atomically(Add add) {
  const Mark before = mark();
  const uint8_t usual = usual_order_, next = next_order_;
  try {
    add();
  } catch (...) {
    roll_back(before);
    usual_order_ = usual;
    next_order_ = next;
    throw;
  }
}

Recorder::Mark Recorder::mark() const {
  const Recording& r = *recording_;
  return {r.commands.size(),          r.words.size(),  r.values.size(),
          r.bindings.size(),          r.ranges.size(), r.indirect.size(),
          r.scalars.size(),           r.grids.size(),  r.names.size(),
          bound_ ? bound_->size() : 0};
}

void Recorder::roll_back(const Mark& mark) {
  Recording& r = *recording_;
  if (scheduler_.seen() > mark.commands) {
    scheduler_ = {};
    r.levels = r.dispatches = r.fenced = false;
  }
  r.commands.resize(mark.commands);
  r.words.resize(mark.words);
  r.values.resize(mark.values);
  r.bindings.resize(mark.bindings);
  r.indirect.resize(mark.indirect);
  r.scalars.resize(mark.scalars);
  r.grids.resize(mark.grids);
  r.names.truncate(mark.names);
  if (bound_) bound_->truncate(mark.bound);
  for (; r.ranges.size() > mark.ranges; r.ranges.pop_back()) index_.remove_last(r.ranges);
}

uint32_t Recorder::barriers() {
  scheduler_.advance(*recording_);
  return recording_->barriers;
}

std::shared_ptr<const Recording> Recorder::take() {
  Recording& r = *recording_;
  scheduler_.finish(r, workspace_.shuffle_seed);
  for (const auto [id, writes] : r.bindings) r.ranges[id].written |= writes;
  taken_commands_ += r.commands.size();
  return std::move(recording_);
}

std::shared_ptr<const Recording> Recorder::take_to_keep() {
  fit_for_keeping(*recording_, *workspace_.pool);
  return take();
}

void Recorder::restart() {
  auto fresh = workspace_.recordings->take();
  discard();
  recording_ = std::move(fresh);
}

void Recorder::discard() {
  recording_.reset();
  index_ = {};
  scheduler_ = {};
}

std::shared_ptr<const Recording> flatten(Workspace& workspace,
                                         std::shared_ptr<const Recording> recording) {
  if (recording->indirect.empty()) return recording;
  Recorder recorder(workspace, Barriers::Auto);
  recorder.append(*recording, {});
  return recorder.take();
}

}  // namespace ferrule
