// Runs a test's body on local ranks, and works out by brute force what each should hold.

#pragma once

#include "runtime/Error.h"
#include "runtime/dtensor/DTensor.h"
#include "runtime/dtensor/Launch.h"
#include "test/unit/placement/RandomPlacements.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include <sstream>

namespace at {
inline void PrintTo(const Tensor &tensor, std::ostream *out) { *out << tensor; }
} // namespace at

namespace hp::dtensor {

inline const Placement kWhole = Placement::replicate(), kRows = Placement::shard(0);

/// Ranks are forked, so a test computes with libtorch only inside `body`.
inline void onMesh(const Mesh &grid, const RankBody &body) {
  launch(grid,
         [&](const DeviceMesh &mesh) {
           body(mesh);
           mesh.barrier();
           if (testing::Test::HasFailure())
             throw Error("an expectation failed");
         },
         {.timeout = std::chrono::seconds(60), .threads = 1});
}

/// The message of the hp::Error that `work` throws.
inline std::string messageOf(const std::function<void()> &work) {
  try {
    work();
  } catch (const Error &refusal) {
    return refusal.what();
  }
  return "(accepted)";
}

/// 1, 2, 3 and so on.
inline at::Tensor counting(const Shape &shape, c10::ScalarType dtype = c10::kFloat) {
  return at::arange(1, c10::multiply_integers(shape) + 1, dtype).view(shape);
}

inline at::Tensor partOf(const at::Tensor &whole, const Layout &layout, const Coordinates &at) {
  return whole.take(at::tensor(test::elementsAt(layout, at), c10::kLong))
      .view(layout.localShape(at));
}

MATCHER_P(holds, expected, "") { return arg.dtype() == expected.dtype() && arg.equal(expected); }

} // namespace hp::dtensor
