#pragma once

#include <array>
#include <format>
#include <string>
#include <vector>

namespace hp::kernels {

/// The schemas of an op and of its `.out` overload, which takes the results as trailing keyword
/// arguments.
inline std::array<std::string, 2> schemasOf(const std::string &name, const std::string &arguments,
                                            const std::vector<std::string> &results) {
  std::string returns, outArguments, outReturns;
  char alias = 'a';
  for (const std::string &result : results) {
    const char *comma = returns.empty() ? "" : ", ";
    returns += std::format("{}Tensor {}", comma, result);
    outArguments += std::format(", Tensor({}!) {}", alias, result);
    outReturns += std::format("{}Tensor({}!)", comma, alias++);
  }
  return {std::format("{}({}) -> ({})", name, arguments, returns),
          std::format("{}.out({}, *{}) -> ({})", name, arguments, outArguments, outReturns)};
}

} // namespace hp::kernels
