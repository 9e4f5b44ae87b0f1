// Random operands for the mHC kernels, and places for their results.

#pragma once

#include "kernels/mhc/Boundary.h"

#include <gtest/gtest.h>

#include <map>
#include <string>
#include <vector>

namespace hp::kernels::mhc {

/// Dense elements that are aligned to their type and no further. They start as NaN, and so does a
/// margin on each side.
class Array {
public:
  Array(Dtype dtype, int64_t size);

  Dtype dtype() const { return type; }
  int64_t size() const { return count; }
  void *data();
  double operator[](int64_t index) const;
  void set(int64_t index, double value);
  /// Repeats the pattern through all of the array.
  void fill(const std::vector<double> &pattern);
  bool marginsAreIntact() const;
  bool operator==(const Array &) const = default;

private:
  Dtype type;
  int64_t count;
  std::vector<unsigned char> bytes;
};

/// Whether the error's norm is at most `tolerance` times that of `expected`. A bfloat16 element may
/// be off by one step besides.
testing::AssertionResult isClose(const Array &actual, const Array &expected, double tolerance);

using Names = std::vector<std::string>;
inline const Names kInputs = {"y", "x", "pre", "post", "mix", "phi", "alpha", "bias", "gain"};
inline const Names kOutputs = {"new_x", "next_pre", "next_post", "next_mix", "block_input"};
inline const Names kCache = {"projection", "inv_rms", "rstd"};
/// The classic form's `post` and `mix` take the places of the next ones.
inline const Names kCollapseInputs = {"x", "phi", "alpha", "bias"};
inline const Names kCollapseOutputs = {"next_post", "next_mix", "collapsed"};

Names gradientsOf(Names names);

/// Every array of both forms, by its name in the ops' schemas. The inputs and the outputs'
/// gradients are random, and the same for the same shape. An array that is erased is absent.
template <typename Real>
struct Problem {
  explicit Problem(const Shape &shape);

  Array &operator[](const std::string &name) { return arrays.at(name); }

  Forward<Real> forward();
  Backward<Real> backward();
  Collapse<Real> collapse();
  CollapseBackward<Real> collapseBackward();

  Shape shape;
  /// Large and unlike, so that one in the wrong place shows.
  Real hcEps = 1e-3, normEps = 1e-2;
  /// Of the classic form.
  int rounds = 3;
  std::map<std::string, Array> arrays;

private:
  template <typename T = void>
  T *data(const std::string &name);
  template <typename T>
  Coefficients<T> coefficients(const std::string &prefix);
  template <typename T>
  Mapping<T> mapping(const std::string &prefix = "");
  template <typename T>
  Cache<T> cache();
  Inputs<Real> inputs();
};

/// Expects those arrays to be close, and that nothing was written beside them.
void expectClose(Problem<float> &actual, Problem<float> &expected, const Names &names,
                 double tolerance);

std::string describe(const Shape &shape);

} // namespace hp::kernels::mhc
