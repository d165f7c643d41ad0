#include "core/record/param.h"

#include <cmath>

#include "core/base/error.h"

namespace ferrule {
namespace {

using Op = Expression::Op;

constexpr uint32_t kMaxTerms = 256;

const char* symbol(Op op) {
  return op == Op::Add ? "+" : op == Op::Subtract ? "-" : op == Op::Multiply ? "*" : "//";
}

Number apply(Op op, const Number& a, const Number& b) {
  if (op == Op::FloorDivide && b.as_real() == 0) {
    fail(Errc::Bind, "a Param expression computes ", a, " // 0; give a divisor other than 0");
  }
  if (a.was_rounded || b.was_rounded) {
    fail(Errc::Bind, "a Param expression computes ", a, " ", symbol(op), " ", b,
         ", and its integers must fit 64 bits; use smaller values");
  }
  const double x = a.as_real(), y = b.as_real();
  const double real = op == Op::Add        ? x + y
                      : op == Op::Subtract ? x - y
                      : op == Op::Multiply ? x * y
                                           : std::floor(x / y);
  if (!a.is_integer || !b.is_integer) return Number::of(real);
  if (std::abs(real) >= 0x1p126) {
    fail(Errc::Bind, "a Param expression computes ", a, " ", symbol(op), " ", b,
         ", which is beyond 126 bits; use smaller values");
  }
  const Wide i = a.integer, j = b.integer;
  if (op == Op::FloorDivide) return Number::of(i / j - (i % j != 0 && (i < 0) != (j < 0)));
  return Number::of(op == Op::Add ? i + j : op == Op::Subtract ? i - j : i * j);
}

Number within(const Expression::Range& range, const Number& value) {
  if (range.least.as_real() <= value.as_real() && value.as_real() <= range.most.as_real()) {
    return value;
  }
  fail(Errc::Bind, range.subject, " is ", value, "; it must be ", range.rule);
}

}  // namespace

struct Expression::Node {
  Op op;
  uint32_t terms;
  Number constant;
  std::string name;
  Expression left, right;
  std::shared_ptr<const Range> range = {};
};

Expression::Expression(Number constant)
    : node_(std::make_shared<Node>(Node{Op::Constant, 1, constant, {}, {}, {}})) {}

Expression::Expression(std::string name)
    : node_(std::make_shared<Node>(Node{Op::Name, 1, {}, std::move(name), {}, {}})) {}

Expression::Expression(Op op, const Expression& left, const Expression& right) {
  if (left.constant() && right.constant()) {
    *this = Expression(apply(op, *left.constant(), *right.constant()));
    return;
  }
  const uint32_t terms = left.node_->terms + right.node_->terms;
  if (terms > kMaxTerms) {
    fail(Errc::Bind, "a Param expression has ", terms, " terms, and the limit is ", kMaxTerms,
         "; add up its constants first");
  }
  node_ = std::make_shared<Node>(Node{op, terms, {}, {}, left, right});
}

Expression::Expression(const Expression& checked, std::shared_ptr<const Range> range) {
  if (checked.constant()) {
    *this = Expression(within(*range, *checked.constant()));
    return;
  }
  node_ = std::make_shared<Node>(
      Node{Op::Within, checked.node_->terms, {}, {}, checked, {}, std::move(range)});
}

const Number* Expression::constant() const {
  return node_->op == Op::Constant ? &node_->constant : nullptr;
}

Expression Expression::substitute(const ExpressionForName& lookup) const {
  if (node_->op == Op::Constant) return *this;
  if (node_->op == Op::Name) return lookup(node_->name);
  if (node_->op == Op::Within) return {node_->left.substitute(lookup), node_->range};
  return {node_->op, node_->left.substitute(lookup), node_->right.substitute(lookup)};
}

Number Expression::evaluate(const NumberForName& lookup) const {
  if (node_->op == Op::Constant) return node_->constant;
  if (node_->op == Op::Name) return lookup(node_->name);
  if (node_->op == Op::Within) return within(*node_->range, node_->left.evaluate(lookup));
  return apply(node_->op, node_->left.evaluate(lookup), node_->right.evaluate(lookup));
}

void Expression::for_each_name(const std::function<void(const std::string&)>& visit) const {
  if (node_->op == Op::Name) visit(node_->name);
  if (node_->left) node_->left.for_each_name(visit);
  if (node_->right) node_->right.for_each_name(visit);
}

std::string Expression::text() const {
  if (node_->op == Op::Constant) return concat(node_->constant);
  if (node_->op == Op::Name) return concat("Param('", node_->name, "')");
  if (node_->op == Op::Within) return node_->left.text();
  return concat("(", node_->left.text(), " ", symbol(node_->op), " ", node_->right.text(), ")");
}

}  // namespace ferrule
