// What an op has planned for one kind of call. ferrule/ops/_plans.py builds it.
//
// A plan refers to a call's operands by number: they are the op's positional arguments in order,
// with two numbers for a QuantTensor's planes. The scratch memory has the number after the last.
#pragma once

#include "bindings/arguments.h"

namespace ferrule::python {

class ScratchLedger;

struct Operand {
  nb::object object;
  const View* view;  // null for anything but a tensor
  // Both are set by `OpPlan::read_numbers`.
  Number number = {};
  Expression bounded_param = {};
};

// It holds no memory and no device. Its pipelines are valid for as long as their device is.
class OpPlan {
 public:
  explicit OpPlan(OpCall call) : call_(std::make_shared<const OpCall>(std::move(call))) {}

  // Building

  // `output` must share no byte with `other`. With `in_place`, the two have one layout, and may
  // also start at one address.
  void keep_apart(size_t output, size_t other, bool in_place);
  // The operand must be from `least` to `most`, and an integer if those are.
  void bound(size_t operand, std::string name, nb::handle least, nb::handle most);
  // The operand is a Param, and a replay must refuse a value outside `range`.
  void bound_param(size_t operand, Expression::Range range);
  // Every dispatch that writes the scratch memory waits for each of `sources`, directly or not. The
  // last that reads it writes `result`.
  void need_scratch(size_t nbytes, size_t budget, std::vector<size_t> sources, size_t result);
  // Compiles `kernel` for `args` if need be. `origins` has an item for each argument: None for a
  // constant, the number of an operand, or (number, byte offset) for another view of that operand.
  // `work` is `GroupDispatch.work`.
  void add_dispatch(nb::handle device, nb::handle kernel, const nb::tuple& args,
                    const nb::tuple& origins, Grid grid, std::vector<uint64_t> shared, double work);

  // Using. The operands must be of the kind that the plan was made for.

  // May run Python code.
  void read_numbers(std::span<Operand> operands) const;
  // Whether the operands keep the rules of `keep_apart` and `bound`.
  bool accepts(std::span<const Operand> operands) const;
  void record(nb::handle commands, std::span<const Operand> operands);

 private:
  struct Apart {
    size_t output, other;
    bool in_place;
  };
  struct Bound {
    size_t operand;
    std::string name;
    Number least, most;
  };
  struct Scratch {
    size_t nbytes, budget;
    std::vector<size_t> sources;
    size_t result;
  };
  // An argument that each call gives.
  struct Patch {
    size_t slot, operand;
    // If the argument is not the operand itself: its layout, and its distance from the operand's
    // start. The view has a buffer only while the dispatch is being recorded.
    std::optional<View> view = {};
    size_t offset = 0;
  };
  struct Dispatch {
    const Pipeline* pipeline;
    Grid grid;
    std::vector<uint64_t> shared;
    std::vector<Argument> arguments = {};  // only the constants are valid between calls
    std::vector<Patch> patches = {};

    void record(Recorder& recorder, std::span<const Operand> operands, const Span& scratch);
  };

  // Notes the op's dependencies in the command buffer's ledger, and takes the memory that it needs.
  Span take_scratch(nb::handle commands, ScratchLedger* ledger,
                    std::span<const Operand> operands) const;

  std::shared_ptr<const OpCall> call_;
  std::vector<Apart> apart_;  // with the pairs of one output together
  std::vector<Bound> bounds_;
  std::vector<std::pair<size_t, std::shared_ptr<const Expression::Range>>> param_bounds_;
  std::optional<Scratch> scratch_;
  std::vector<Dispatch> dispatches_;
};

}  // namespace ferrule::python
