#include "core/seam/loop_counts.h"

#include <algorithm>

#include "core/base/error.h"

namespace ferrule {

// clang-format off
enum class LoopCounts::Op : uint8_t {
  Constant, Word, GlobalId, LocalId, GroupId, GroupCount, GroupSize, LaneId,
  Counter, Add, Sub, Mul, Neg, Div, Rem, And, Or, Xor, Not, Shl, Shr,
  Eq, Ne, Lt, Le, Gt, Ge, Select, Copy, Convert,
};
constexpr std::string_view kLoopOpNames[] = {
  "constant", "word", "global_id", "local_id", "group_id", "group_count", "group_size", "lane_id",
  "counter", "add", "sub", "mul", "neg", "div", "rem", "and", "or", "xor", "not", "shl", "shr",
  "eq", "ne", "lt", "le", "gt", "ge", "select", "copy", "convert",
};
// clang-format on

LoopCounts::Op LoopCounts::op_named(std::string_view name) {
  const auto found = std::ranges::find(kLoopOpNames, name);
  if (found == std::end(kLoopOpNames)) fail(Errc::Compile, "a loop's count has the step ", name);
  return Op(found - kLoopOpNames);
}

namespace {

uint64_t read_input(const LoopCounts::Instruction& step, const Word* block, bool is_last) {
  using enum LoopCounts::Op;
  const Launch& launch = *reinterpret_cast<const Launch*>(block);
  const uint64_t n = step.operands[0];
  switch (step.op) {
    case Word: return block[n];
    case GlobalId: return is_last * (launch.threads[n] - 1);
    case LocalId: return is_last * (launch.group[n] - 1);
    case GroupId: return is_last * (launch.groups[n] - 1);
    case GroupCount: return launch.groups[n];
    case GroupSize: return launch.group[n];
    case LaneId: return is_last * 31;
    default: return n;
  }
}

// Every value is held as an i64, so a u64 from 2^63 on is taken as negative.
uint64_t compute(LoopCounts::Op op, int64_t a, int64_t b, int64_t c, bool is_last) {
  using enum LoopCounts::Op;
  const uint64_t x = a, y = b;
  const bool divides = b != 0 && !(b == -1 && a == INT64_MIN);
  switch (op) {
    case Counter: return is_last && a > 0 ? a - 1 : 0;
    case Add: return x + y;
    case Sub: return x - y;
    case Mul: return x * y;
    case Neg: return -x;
    case Div: return divides ? a / b : 0;
    case Rem: return divides ? a % b : 0;
    case And: return x & y;
    case Or: return x | y;
    case Xor: return x ^ y;
    case Not: return ~x;
    case Shl: return x << (y & 63);
    case Shr: return a >> (y & 63);
    case Eq: return a == b;
    case Ne: return a != b;
    case Lt: return a < b;
    case Le: return a <= b;
    case Gt: return a > b;
    case Ge: return a >= b;
    case Select: return a ? b : c;
    default: return x;
  }
}

}  // namespace

double LoopCounts::cost_of_thread(const Word* block) const {
  thread_local std::vector<int64_t> values;
  thread_local std::vector<double> runs;  // how often each loop's body runs
  values.resize(instructions.size());
  runs.resize(loops.size());
  double most = 0;
  for (const bool is_last : {false, true}) {
    for (size_t n = 0; n < instructions.size(); ++n) {
      const Instruction& step = instructions[n];
      const auto [a, b, c] = step.operands;
      const uint64_t wide = step.op < Op::Counter
                                ? read_input(step, block, is_last)
                                : compute(step.op, values[a], values[b], values[c], is_last);
      const int spare = 64 - step.bits;
      values[n] = step.is_signed ? int64_t(wide << spare) >> spare : wide << spare >> spare;
    }
    double cost = 0;
    for (size_t n = 0; n < loops.size(); ++n) {
      const Loop& loop = loops[n];
      const double count = loop.trips < 0 ? loop.most_trips : double(uint64_t(values[loop.trips]));
      // The cap keeps any product of counts finite.
      runs[n] = std::min((n ? runs[loop.parent] : 1) * std::min(count, loop.most_trips), 0x1p64);
      cost += runs[n] * loop.cost;
    }
    most = std::max(most, cost);
  }
  return most;
}

}  // namespace ferrule
