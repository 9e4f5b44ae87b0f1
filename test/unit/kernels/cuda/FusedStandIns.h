// Stand-ins for libtorch's fused attention kernels. They demand the layouts that those need, and
// give results in theirs, as libtorch's source has them. The arithmetic is the reference's.

#pragma once

#include "kernels/Ops.h"

#include <ATen/SDPBackend.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <gtest/gtest.h>
#include <torch/library.h>

#include <cmath>
#include <vector>

namespace hp::kernels {

class FusedStandIns {
public:
  /// libtorch's choice is `preferred`, unless that is FlashAttention and cannot take the call.
  explicit FusedStandIns(at::SDPBackend preferred)
      // This key comes before CUDA's, where the emulator has a choice of its own.
      : library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__) {
    FusedStandIns::preferred = preferred;
    calls.clear();
    add<choose>("_fused_sdp_choice");
    add<forward<kCudnn>>("_scaled_dot_product_cudnn_attention");
    add<forward<kFlash>>("_scaled_dot_product_flash_attention");
    add<forward<kEfficient>>("_scaled_dot_product_efficient_attention");
    add<backward<kCudnn>>("_scaled_dot_product_cudnn_attention_backward");
    add<backward<kFlash>>("_scaled_dot_product_flash_attention_backward");
    add<backward<kEfficient>>("_scaled_dot_product_efficient_attention_backward");
  }

  static inline std::vector<at::SDPBackend> calls;

private:
  static constexpr auto kCudnn = at::SDPBackend::cudnn_attention,
                        kFlash = at::SDPBackend::flash_attention,
                        kEfficient = at::SDPBackend::efficient_attention;

  /// A call's arguments, by name.
  class Call {
  public:
    Call(const c10::OperatorHandle &op, torch::jit::Stack &stack)
        : schema(op.schema()), values(torch::jit::pop(stack, schema.arguments().size())) {}

    c10::IValue operator[](const char *name) const {
      std::optional<int> index = schema.argumentIndexWithName(name);
      return index ? values[*index] : c10::IValue();
    }
    Tensor tensor(const char *name) const {
      return (*this)[name].isTensor() ? (*this)[name].toTensor() : Tensor();
    }
    /// A float64 copy on the CPU.
    Tensor exact(const char *name) const {
      Tensor operand = tensor(name);
      if (!operand.defined())
        return operand;
      EXPECT_EQ(reinterpret_cast<uintptr_t>(operand.const_data_ptr()) % 16, 0) << name;
      EXPECT_EQ(operand.stride(3), 1) << name;
      for (int d = 0; d < 3; ++d)
        EXPECT_TRUE(operand.size(d) == 1 || operand.stride(d) % 8 == 0) << name;
      return operand.cpu().to(at::kDouble);
    }

  private:
    const c10::FunctionSchema &schema;
    std::vector<c10::IValue> values;
  };

  template <c10::BoxedKernel::BoxedKernelFunction *kernel>
  void add(const char *name) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
  }

  /// FlashAttention takes no bias, and would align a causal mask at the bottom right.
  static bool isSquareAndPlain(const Call &call, const char *bias) {
    return !call.tensor(bias).defined() &&
           (!call["is_causal"].toBool() ||
            call.tensor("query").size(2) == call.tensor("key").size(2));
  }

  static void choose(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    Call call(op, *stack);
    EXPECT_TRUE(call.tensor("query").requires_grad() && c10::GradMode::is_enabled());
    bool declines = preferred == kFlash && !isSquareAndPlain(call, "attn_mask");
    stack->emplace_back(static_cast<int64_t>(declines ? kEfficient : preferred));
  }

  static void checkInputs(at::SDPBackend backend, const Call &call) {
    calls.push_back(backend);
    Tensor query = call.tensor("query"), key = call.tensor("key"), bias = call.tensor("attn_bias");
    EXPECT_EQ(query.size(3) % 8, 0);
    EXPECT_EQ(call["dropout_p"].toDouble(), 0);
    EXPECT_TRUE(backend == kEfficient ? key.size(1) == query.size(1)
                                      : isSquareAndPlain(call, "attn_bias"));
    EXPECT_TRUE(!bias.defined() || bias.sizes() == at::IntArrayRef({query.size(0), query.size(1),
                                                                    query.size(2), key.size(2)}));
  }

  static Tensor statisticsOf(at::SDPBackend backend, const Tensor &logSumExp) {
    const int64_t queries = logSumExp.size(2), padding = backend == kEfficient ? -queries & 31 : 0;
    Tensor padded = logSumExp.new_full({logSumExp.size(0), logSumExp.size(1), queries + padding},
                                       HUGE_VAL, at::kFloat);
    padded.slice(2, 0, queries).copy_(logSumExp);
    return backend == kCudnn ? padded.unsqueeze(3) : padded;
  }

  static void giveBack(const c10::OperatorHandle &op, torch::jit::Stack &stack,
                       const std::vector<Tensor> &results) {
    stack.insert(stack.end(), results.begin(), results.end());
    for (const c10::Argument &rest : c10::ArrayRef(op.schema().returns()).slice(results.size()))
      stack.push_back(rest.type()->kind() == c10::TensorType::Kind ? c10::IValue(Tensor())
                                                                   : c10::IValue(0));
  }

  template <at::SDPBackend backend>
  static void forward(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    Call call(op, *stack);
    checkInputs(backend, call);
    EXPECT_TRUE(backend == kFlash || call["compute_log_sumexp"].toBool());
    auto [output, logSumExp] =
        attention(call.exact("query"), call.exact("key"), call.exact("value"),
                  call.exact("attn_bias"), call["is_causal"].toBool(), call["scale"].toDouble());
    const Tensor query = call.tensor("query");
    giveBack(op, *stack,
             {output.to(query.options()), statisticsOf(backend, logSumExp).to(query.device())});
  }

  template <at::SDPBackend backend>
  static void backward(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    Call call(op, *stack);
    checkInputs(backend, call);
    const char *grad = backend == kEfficient ? "grad_out_" : "grad_out";
    EXPECT_TRUE(call.tensor(grad).transpose(1, 2).is_contiguous());
    EXPECT_TRUE(call.tensor("out").transpose(1, 2).is_contiguous());
    const Tensor query = call.tensor("query"), statistics = call.tensor("logsumexp");
    Tensor logSumExp = statistics.cpu().flatten(2).slice(2, 0, query.size(2));
    EXPECT_TRUE(statistics.is_contiguous() &&
                statistics.cpu().equal(statisticsOf(backend, logSumExp)));
    auto [dq, dk, dv] = attentionBackward(call.exact(grad), call.exact("query"), call.exact("key"),
                                          call.exact("value"), call.exact("out"),
                                          logSumExp.to(at::kDouble), call.exact("attn_bias"),
                                          call["is_causal"].toBool(), call["scale"].toDouble());
    giveBack(op, *stack, {dq.to(query.options()), dk.to(query.options()), dv.to(query.options())});
  }

  static inline at::SDPBackend preferred;
  torch::Library library;
};

} // namespace hp::kernels
