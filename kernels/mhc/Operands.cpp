#include "kernels/mhc/Operands.h"

#include <algorithm>

namespace hp::kernels::mhc {
namespace {

Dtype dtypeOf(at::ScalarType type) {
  if (type == at::kBFloat16)
    return Dtype::BFloat16;
  return type == at::kFloat ? Dtype::Float32 : Dtype::Float64;
}

/// A gradient is like its operand, and so is the operand's next value.
std::string_view withoutPrefixes(std::string_view name) {
  for (std::string_view prefix : {"grad_", "next_", "new_"})
    if (name.starts_with(prefix))
      name.remove_prefix(prefix.size());
  return name;
}

} // namespace

Operands::Operands(const c10::FunctionSchema &schema, torch::jit::Stack &stack)
    : schema(schema), stack(stack), x(argument("x").toTensor()) {
  TORCH_CHECK(x.dim() >= 2 && x.size(-2) == kStreams && x.size(-1) > 0, op(),
              ": 'x' has the shape ", x.sizes(), ", but must be [..., ", kStreams,
              ", H] with H at least 1");
  at::ScalarType dtype = x.scalar_type();
  TORCH_CHECK(dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kDouble, op(),
              ": 'x' is ", dtype, ", but must be bfloat16, float32 or float64");
  realDtype = gainDtype = dtype == at::kDouble ? at::kDouble : at::kFloat;
  if (schema.argumentIndexWithName("gain") && argument("gain").toTensor().scalar_type() == dtype)
    gainDtype = dtype;

  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    if (!argument(i).isTensor() || !argument(i).toTensor().defined())
      continue;
    const c10::Argument &formal = schema.arguments()[i];
    const at::Tensor &tensor = argument(i).toTensor();
    check(formal.name(), tensor);
    bool needsPlace = formal.is_out() && !tensor.is_contiguous();
    entries.push_back({formal.name(), tensor,
                       needsPlace ? tensor.new_empty(tensor.sizes()) : tensor.contiguous()});
  }
  if (schema.is_mutable())
    return;
  for (const c10::Argument &result : schema.returns()) {
    Type type = typeOf(result.name());
    at::Tensor tensor = x.new_empty(type.shape, type.dtype);
    entries.push_back({result.name(), tensor, tensor});
  }
}

Shape Operands::shape() const {
  return {x.numel() / (kStreams * x.size(-1)), x.size(-1), dtypeOf(x.scalar_type()),
          dtypeOf(gainDtype)};
}

std::string Operands::op() const {
  return "hyperplan." + schema.name().substr(schema.name().rfind(':') + 1);
}

const c10::IValue &Operands::argument(size_t index) const {
  return torch::jit::peek(stack, index, schema.arguments().size());
}

const c10::IValue &Operands::argument(std::string_view name) const {
  return argument(schema.argumentIndexWithName(name).value());
}

const Operands::Entry *Operands::find(std::string_view name) const {
  const Entry *entry = std::ranges::find(entries, name, &Entry::name);
  return entry == entries.end() ? nullptr : entry;
}

Operands::Type Operands::typeOf(std::string_view name) const {
  auto perToken = [&](std::initializer_list<int64_t> sizes) {
    at::DimVector shape(x.sizes().begin(), x.sizes().end() - 2);
    shape.append(sizes);
    return shape;
  };
  const int64_t width = x.size(-1);
  name = withoutPrefixes(name);
  if (name == "x")
    return {perToken({kStreams, width}), x.scalar_type()};
  if (name == "y" || name == "block_input" || name == "collapsed")
    return {perToken({width}), x.scalar_type()};
  if (name == "pre" || name == "post")
    return {perToken({kStreams}), realDtype};
  if (name == "mix")
    return {perToken({kStreams, kStreams}), realDtype};
  if (name == "phi")
    return {{kLogits, kStreams * width}, realDtype};
  if (name == "alpha")
    return {{int64_t(kGroups)}, realDtype};
  if (name == "bias")
    return {{int64_t(kLogits)}, realDtype};
  if (name == "gain")
    return {{width}, gainDtype};
  if (name == "projection")
    return {perToken({kLogits}), realDtype};
  TORCH_INTERNAL_ASSERT(name == "inv_rms" || name == "rstd", name);
  return {perToken({}), realDtype};
}

void Operands::check(std::string_view name, const at::Tensor &tensor) const {
  TORCH_CHECK(tensor.device() == x.device(), op(), ": '", name, "' is on ", tensor.device(),
              ", but 'x' is on ", x.device());
  Type type = typeOf(name);
  at::IntArrayRef shape = type.shape;
  TORCH_CHECK(tensor.sizes() == shape && tensor.scalar_type() == type.dtype, op(), ": '", name,
              "' is ", tensor.scalar_type(), tensor.sizes(), ", but must be ", type.dtype, shape,
              ", as 'x' is ", x.scalar_type(), x.sizes());
}

void Operands::finish() {
  torch::jit::drop(stack, schema.arguments().size());
  for (size_t i = entries.size() - schema.returns().size(); i < entries.size(); ++i) {
    Entry &result = entries[i];
    if (!result.dense.is_same(result.given))
      result.given.copy_(result.dense);
    stack.emplace_back(std::move(result.given));
  }
}

} // namespace hp::kernels::mhc
