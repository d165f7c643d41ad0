// Values that a tape is given at each replay, and arithmetic on them.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/base/number.h"

namespace ferrule {

// An immutable expression tree over Params, cheap to copy. FloorDivide is Python's `//`.
class Expression {
 public:
  enum class Op : uint8_t { Constant, Name, Add, Subtract, Multiply, FloorDivide, Within };
  // Both map a Param's name: to the expression that replaces it, or to its value.
  using ExpressionForName = std::function<Expression(const std::string& name)>;
  using NumberForName = std::function<Number(const std::string& name)>;

  // The error for a value outside a Range is "<subject> is <value>; it must be <rule>".
  struct Range {
    Number least, most;
    std::string subject, rule;
  };

  Expression() = default;
  explicit Expression(Number constant);
  explicit Expression(std::string name);
  // Folds constants, and refuses a tree of more than 256 terms.
  Expression(Op op, const Expression& left, const Expression& right);
  // Has the value of `checked`. Finding that value throws Bind if it is outside `range`.
  Expression(const Expression& checked, std::shared_ptr<const Range> range);

  explicit operator bool() const { return node_ != nullptr; }
  // The expression's value, or null if it depends on a Param.
  const Number* constant() const;
  Expression substitute(const ExpressionForName& lookup) const;
  Number evaluate(const NumberForName& lookup) const;
  void for_each_name(const std::function<void(const std::string& name)>& visit) const;
  std::string text() const;

 private:
  struct Node;
  std::shared_ptr<const Node> node_;
};

}  // namespace ferrule
