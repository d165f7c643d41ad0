#include "bindings/op_plan.h"

#include <cmath>

#include "bindings/op_scratch.h"
#include "bindings/pipelines.h"

namespace ferrule::python {

// Building

void OpPlan::keep_apart(size_t output, size_t other, bool in_place) {
  apart_.push_back({output, other, in_place});
}

void OpPlan::bound(size_t operand, std::string name, nb::handle least, nb::handle most) {
  bounds_.push_back({operand, std::move(name), to_number(least, "least"), to_number(most, "most")});
}

void OpPlan::bound_param(size_t operand, Expression::Range range) {
  param_bounds_.emplace_back(operand, std::make_shared<const Expression::Range>(std::move(range)));
}

void OpPlan::need_scratch(size_t nbytes, size_t budget, std::vector<size_t> sources,
                          size_t result) {
  scratch_ = Scratch{nbytes, budget, std::move(sources), result};
}

void OpPlan::add_dispatch(nb::handle device, nb::handle kernel, const nb::tuple& args,
                          const nb::tuple& origins, Grid grid, std::vector<uint64_t> shared,
                          double work) {
  const Arguments converted(args);
  const std::span<const Argument> given = converted;
  Dispatch planned{&find_pipeline(device, kernel, given), std::move(grid), std::move(shared)};
  for (size_t axis = 0; axis < 3; ++axis) {
    const uint64_t groups = std::max<uint64_t>(planned.grid.extents[axis], 1);
    work /= double(groups) * double(planned.pipeline->signature.workgroup_size[axis]);
  }
  planned.grid.cost = uint32_t(std::min(std::ceil(work), 4e9));
  for (size_t slot = 0; slot < given.size(); ++slot) {
    const nb::handle origin = origins[slot];
    planned.arguments.push_back(Argument::of(given[slot].scalar));
    if (origin.is_none()) continue;
    if (PyLong_Check(origin.ptr())) {
      planned.patches.push_back({slot, nb::cast<size_t>(origin)});
      continue;
    }
    View layout = to_view(args[slot], "a view of an operand");
    layout.buffer = nullptr;
    planned.patches.push_back(
        {slot, nb::cast<size_t>(origin[0]), std::move(layout), nb::cast<size_t>(origin[1])});
  }
  dispatches_.push_back(std::move(planned));
}

// Using

void OpPlan::read_numbers(std::span<Operand> operands) const {
  for (const Bound& bound : bounds_) {
    Operand& operand = operands[bound.operand];
    operand.number = to_number(operand.object, bound.name.c_str());
  }
  for (const auto& [number, range] : param_bounds_) {
    operands[number].bounded_param = {*as<Expression>(operands[number].object), range};
  }
}

bool OpPlan::accepts(std::span<const Operand> operands) const {
  const auto is_apart = [&](const Apart& pair) {
    const View &output = *operands[pair.output].view, &other = *operands[pair.other].view;
    return (pair.in_place && output.address() == other.address()) || !output.shares_a_byte(other);
  };
  const auto is_within = [&](const Bound& bound) {
    const auto& [operand, _, least, most] = bound;
    const Number& value = operands[operand].number;
    if (!most.is_integer) return least.as_real() <= value.as_real() && value.as_real() <= most.real;
    return value.is_integer && least.integer <= value.integer && value.integer <= most.integer;
  };
  return std::ranges::all_of(apart_, is_apart) && std::ranges::all_of(bounds_, is_within);
}

Span OpPlan::take_scratch(nb::handle commands, ScratchLedger* ledger,
                          std::span<const Operand> operands) const {
  if (!ledger) return {};
  if (scratch_ && ledger->lent.nbytes >= scratch_->nbytes) return ledger->lent;
  size_t noted = SIZE_MAX;  // an output inherits the spare of its first input that has one
  for (const auto [output, other, _] : apart_) {
    if (output == noted) continue;
    if (ledger->note_dependency(*operands[other].view, *operands[output].view)) noted = output;
  }
  if (!scratch_) return {};
  const View& result = *operands[scratch_->result].view;
  for (const size_t source : scratch_->sources) {
    Span reused = ledger->reuse(*operands[source].view, result, scratch_->nbytes);
    if (reused.buffer) return reused;
  }
  Device& device = nb::inst_ptr<PyCommandBuffer>(commands)->core.device();
  return ledger->take(device, result, scratch_->nbytes, scratch_->budget);
}

// This changes the plan, and so must not release the GIL.
void OpPlan::Dispatch::record(Recorder& recorder, std::span<const Operand> operands,
                              const Span& scratch) {
  struct DropsBuffers {
    std::vector<Patch>& patches;
    ~DropsBuffers() {
      for (Patch& patch : patches) {
        if (patch.view) patch.view->buffer = nullptr;
      }
    }
  } const on_exit{patches};

  for (auto& [slot, number, view, offset] : patches) {
    if (view) {
      const Span& whole = number < operands.size() ? *operands[number].view : scratch;
      view->buffer = whole.buffer;
      view->offset = whole.offset + offset;
      arguments[slot] = Argument::of(*view);
    } else if (const Operand& operand = operands[number]; operand.view) {
      arguments[slot] = Argument::of(*operand.view);
    } else if (operand.bounded_param) {
      arguments[slot] = Argument::of(operand.bounded_param);
    } else {
      const Expression* param = as<Expression>(operand.object);
      arguments[slot] = param ? Argument::of(*param) : Argument::of(operand.number);
    }
  }
  recorder.dispatch(*pipeline, arguments, grid, shared);
}

void OpPlan::record(nb::handle commands, std::span<const Operand> operands) {
  PyCommandBuffer& into = *nb::inst_ptr<PyCommandBuffer>(commands);
  into.check_open();
  ScratchLedger* ledger = scratch_ ? &ScratchLedger::of(commands) : ScratchLedger::find(commands);
  if (ledger && ledger->measured) {
    if (scratch_) ledger->measured = std::max(*ledger->measured, scratch_->nbytes);
    return;
  }
  const Span scratch = take_scratch(commands, ledger, operands);
  Recorder& recorder = into.core.recorder();  // another thread may have closed it meanwhile
  recorder.record_op(call_, [&] {
    for (Dispatch& planned : dispatches_) planned.record(recorder, operands, scratch);
  });
}

}  // namespace ferrule::python
