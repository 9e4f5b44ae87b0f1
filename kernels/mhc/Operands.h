#pragma once

#include "kernels/mhc/Boundary.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/util/SmallVector.h>

#include <string_view>

namespace hp::kernels::mhc {

/// The arguments and results of one call of an mHC op, by their names in its schema.
///
/// The streams `x` imply the shape, dtype and device of every other tensor, and a tensor's name
/// says which it is. A wrong one throws a c10::Error that names it.
class Operands {
public:
  /// Checks the arguments on the stack, and allocates the results unless they are among them.
  Operands(const c10::FunctionSchema &schema, torch::jit::Stack &stack);

  Shape shape() const;
  const at::Tensor &streams() const { return x; }
  const c10::IValue &argument(std::string_view name) const;

  /// Dense memory with a tensor's elements. It is null for a gradient that is absent, and for a
  /// tensor that this op does not have.
  template <typename T = void>
  T *data(std::string_view name) const {
    const Entry *entry = find(name);
    if (!entry)
      return nullptr;
    if constexpr (std::is_const_v<T>)
      return static_cast<T *>(entry->dense.const_data_ptr());
    else
      return static_cast<T *>(entry->dense.mutable_data_ptr());
  }

  /// Replaces the arguments on the stack with the results, which the kernel has written.
  void finish();

  /// The op's name for a message.
  std::string op() const;

private:
  struct Entry {
    std::string_view name;
    at::Tensor given, dense;
  };
  struct Type {
    at::DimVector shape;
    at::ScalarType dtype;
  };

  const Entry *find(std::string_view name) const;
  const c10::IValue &argument(size_t index) const;
  Type typeOf(std::string_view name) const;
  void check(std::string_view name, const at::Tensor &tensor) const;

  const c10::FunctionSchema &schema;
  torch::jit::Stack &stack;
  at::Tensor x;
  at::ScalarType realDtype, gainDtype;
  /// The results come last.
  c10::SmallVector<Entry, 32> entries;
};

} // namespace hp::kernels::mhc
