// Gives a program its DeviceMesh, however the program was started.

#pragma once

#include "runtime/dtensor/DeviceMesh.h"
#include "runtime/launch/Launcher.h"

namespace hp::dtensor {

struct LaunchOptions {
  /// Bounds each wait for another rank.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// For each rank. By default, its share of the machine's cores.
  std::optional<int> threads;
  /// Settings that the ranks compare before they start: {"--lr", "0.001"}.
  std::map<std::string, std::string> terms;
  /// With CUDA, each rank takes the GPU of its number on its machine.
  c10::DeviceType device = c10::kCPU;
};

/// What each rank does.
using RankBody = std::function<void(const DeviceMesh &)>;

/// Under torchrun or srun, runs `body` as the one rank that this process is; if it throws, prints
/// the message and exits with status 1. Otherwise forks a process for each rank of `mesh`, and if
/// one fails, ends them all and throws hp::Error.
///
/// A forked process has no threads, so call it before libtorch has computed anything.
void launch(const Mesh &mesh, const RankBody &body, const LaunchOptions &options = {});

/// One rank of `launch`, for a program that starts its ranks itself.
void runRank(const Mesh &mesh, const RankBody &body, const LaunchOptions &options, const Seat &seat,
             const Abort &abort);

} // namespace hp::dtensor
