// A second opinion, by brute force. It shares no code with the verifier.

#pragma once

#include "runtime/plan/Schema.h"

#include <random>

namespace hp::sketch {

/// Runs every rank, an instruction at a time and in a random order, and follows every byte. It
/// knows calls, collectives and transfers, on values that are no views. In a CUDA plan, starts
/// block.
bool runsCleanly(const plan::PlanT &plan, std::mt19937 &random);

} // namespace hp::sketch
