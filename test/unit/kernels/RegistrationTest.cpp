#include "kernels/Registration.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace hp::kernels {
namespace {

using Stack = std::vector<c10::IValue>;

/// Calls both overloads as a plan does. Returns the results, which must agree.
Stack callBoth(const std::string &name, const Stack &arguments) {
  auto call = [&](const char *overload, Stack stack) {
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(("hyperplan::" + name).c_str(), overload)
        .callBoxed(stack);
    return stack;
  };
  Stack results = call("", arguments), withOutputs = arguments;
  for (const c10::IValue &result : results)
    withOutputs.emplace_back(result.toTensor().add(1));
  call("out", withOutputs);
  for (size_t i = 0; i < results.size(); ++i)
    EXPECT_TRUE(withOutputs[arguments.size() + i].toTensor().equal(results[i].toTensor())) << name;
  return results;
}

TEST(Registration, ServesEveryOpThroughTheDispatcher) {
  registerOps();
  registerOps();
  at::Tensor pair = at::arange(2), row = pair.add(0.5), matrix = at::arange(4.0).view({2, 2});
  at::Tensor heads = matrix.view({1, 1, 2, 2});
  std::vector<at::Tensor> positions = {pair};
  std::vector<int64_t> shape = {2};
  c10::IValue none;

  Stack saved = callBoth("attention", {heads, heads, heads, none, true, 0.5, pair});
  callBoth("attention_backward",
           {heads, heads, heads, heads, saved[0], saved[1], none, true, 0.5, pair});
  saved = callBoth("cross_entropy", {matrix, pair, -100});
  callBoth("cross_entropy_backward", {row, matrix, saved[1], pair, -100, none, none});
  callBoth("cross_entropy_backward", {row, matrix, saved[1], pair, -100, pair, 2});
  saved = callBoth("row_maximum", {matrix});
  callBoth("cross_entropy_sums", {matrix, saved[0], pair, -100, pair, 2});
  callBoth("embedding", {matrix, pair, pair, 2});
  callBoth("embedding_backward", {matrix, pair, pair, 2, -1});
  at::Tensor tokens = matrix.unsqueeze(2), marks = matrix.eq(1).logical_or(matrix.eq(2));
  callBoth("scatter_rows", {tokens, marks, row.view({2, 1, 1}), 2});
  callBoth("scatter_rows_backward", {tokens, marks, 1, 2});
  saved = callBoth("rms_norm", {matrix, row, 1e-6});
  callBoth("rms_norm_backward", {matrix, matrix, row, saved[1]});
  callBoth("uniform", {positions, shape, pair, 0});
  callBoth("dropout", {row, positions, shape, 0.5, pair, 0});
}

} // namespace
} // namespace hp::kernels
