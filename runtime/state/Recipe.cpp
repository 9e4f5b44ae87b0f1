#include "runtime/state/Recipe.h"

#include "runtime/Error.h"

#include <ATen/Parallel.h>
#include <ATen/native/Math.h>
#include <ATen/ops/from_blob.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <format>
#include <numbers>

namespace hp {
namespace {

constexpr int64_t kRecipeChunk = 1 << 13;

struct RecipeOpInfo {
  std::string_view name;
  Recipe::Op op;
  size_t arguments;
};

constexpr RecipeOpInfo kRecipeOps[] = {
    {"fill", Recipe::Op::Fill, 1},     {"uniform", Recipe::Op::Uniform, 2},
    {"normal", Recipe::Op::Normal, 2}, {"values", Recipe::Op::Values, 0},
    {"add", Recipe::Op::Add, 1},       {"mul", Recipe::Op::Mul, 1},
    {"clamp", Recipe::Op::Clamp, 2},   {"erfinv", Recipe::Op::Erfinv, 0},
    {"log", Recipe::Op::Log, 0},       {"exp", Recipe::Op::Exp, 0},
};

/// JSON has no infinities, so they come as text.
double parseArgument(const nlohmann::json &item) {
  if (item == "inf" || item == "-inf")
    return item == "inf" ? HUGE_VAL : -HUGE_VAL;
  return item == "nan" ? std::nan("") : item.get<double>();
}

Recipe::Region parseRegion(const nlohmann::json &entry, int64_t elements) {
  auto require = [&](bool holds) {
    if (!holds)
      throw Error(std::format("a region overlaps itself, or leaves the {} elements", elements));
  };
  auto sizeOf = [&](const nlohmann::json &item) {
    require(item.is_number_unsigned() && item.get<uint64_t>() <= static_cast<uint64_t>(elements));
    return item.get<int64_t>();
  };
  Recipe::Region region;
  region.first = region.last = sizeOf(entry.at("first"));
  for (const nlohmann::json &count : entry.at("counts"))
    region.counts.push_back(sizeOf(count));
  for (const nlohmann::json &stride : entry.at("strides"))
    region.strides.push_back(sizeOf(stride));
  require(region.first < elements && region.counts.size() == region.strides.size());
  for (size_t dim = region.counts.size(); dim-- > 0;) {
    const int64_t count = region.counts[dim], stride = region.strides[dim];
    require(count > 0 && stride > region.last - region.first &&
            count - 1 <= (elements - 1 - region.last) / stride);
    region.last += (count - 1) * stride;
    region.elements *= count;
  }
  return region;
}

/// The name's 64-bit FNV-1a hash takes the place of the step and the op.
kernels::RandomStream streamNamed(const std::string &name, uint64_t seed) {
  uint64_t hash = 0xCBF29CE484222325;
  for (char letter : name)
    hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001B3;
  return {seed, static_cast<uint32_t>(hash), static_cast<uint32_t>(hash >> 32)};
}

Recipe::Step parseRecipeStep(const nlohmann::json &entry, int64_t elements,
                             const StoredTensors &values, uint64_t seed) {
  const auto name = entry.at("op").get<std::string>();
  const auto *info = std::ranges::find(kRecipeOps, name, &RecipeOpInfo::name);
  if (info == std::end(kRecipeOps))
    throw Error(std::format("there is no op '{}'", name));
  const nlohmann::json args = entry.value("args", nlohmann::json::array());
  if (args.size() != info->arguments)
    throw Error(std::format("'{}' takes {} numbers, not {}", name, info->arguments, args.size()));

  Recipe::Step step;
  step.op = info->op;
  std::transform(args.begin(), args.end(), step.args.begin(), parseArgument);
  step.region = entry.contains("region")
                    ? parseRegion(entry.at("region"), elements)
                    : Recipe::Region{0, elements - 1, elements, {elements}, {1}};
  if (step.op == Recipe::Op::Uniform || step.op == Recipe::Op::Normal)
    step.stream = streamNamed(entry.at("stream").get<std::string>(), seed);
  if (step.op == Recipe::Op::Values) {
    const auto tensor = entry.at("tensor").get<std::string>();
    auto found = values.find(tensor);
    if (found == values.end() || found->second.elements() != step.region.elements)
      throw Error(std::format("the stored values lack a tensor '{}' of {} elements", tensor,
                              step.region.elements));
    step.values = found->second;
  }
  return step;
}

/// Numbers in (0, 1), by index. They keep all 32 bits, which let a normal one reach 6.3 deviations.
class UnitDraws {
public:
  explicit UnitDraws(kernels::RandomStream stream) : stream(stream) {}

  double at(int64_t index) {
    if (index / 4 != group) {
      group = index / 4;
      words = kernels::philox({static_cast<uint32_t>(group), static_cast<uint32_t>(group >> 32),
                               stream.step, stream.op},
                              stream.key());
    }
    return (words[index % 4] + 0.5) * 0x1p-32;
  }

private:
  kernels::RandomStream stream;
  int64_t group = -1;
  std::array<uint32_t, 4> words{};
};

/// `chunk` has the elements from `first` on. This is scalar code on purpose: a vectorised function
/// may round an element differently, depending on where the rank's shard begins.
void applyRecipeStep(const Recipe::Step &step, int64_t first, std::span<double> chunk) {
  const Recipe::Region &region = step.region;
  const int64_t begin = std::max(first, region.first);
  const int64_t end = std::min(first + std::ssize(chunk), region.last + 1);
  const bool isDense = region.last - region.first + 1 == region.elements;
  auto update = [&](auto &&function) {
    for (int64_t index = begin; index < end; ++index)
      if (isDense || region.positionOf(index))
        chunk[index - first] = function(chunk[index - first], index);
  };
  const double a = step.args[0], b = step.args[1];
  UnitDraws draws(step.stream);
  switch (step.op) {
  case Recipe::Op::Fill:
    return update([&](double, int64_t) { return a; });
  case Recipe::Op::Uniform:
    return update([&](double, int64_t index) { return a + (b - a) * draws.at(index); });
  case Recipe::Op::Normal:
    return update([&](double, int64_t index) { return a + b * calc_ndtri(draws.at(index)); });
  case Recipe::Op::Add:
    return update([&](double x, int64_t) { return x + a; });
  case Recipe::Op::Mul:
    return update([&](double x, int64_t) { return x * a; });
  case Recipe::Op::Clamp:
    return update([&](double x, int64_t) { return std::min(std::max(x, a), b); });
  case Recipe::Op::Erfinv:
    return update([](double x, int64_t) { return calc_ndtri((x + 1) / 2) / std::numbers::sqrt2; });
  case Recipe::Op::Log:
    return update([](double x, int64_t) { return std::log(x); });
  case Recipe::Op::Exp:
    return update([](double x, int64_t) { return std::exp(x); });
  case Recipe::Op::Values: {
    // The chunk's elements follow each other in the stored tensor.
    std::vector<double> stored;
    size_t next = 0;
    return update([&](double, int64_t index) {
      if (stored.empty()) {
        const int64_t position = *region.positionOf(index);
        stored.resize(std::min(end - index, region.elements - position));
        step.values.read(position, std::ssize(stored), c10::kDouble, stored.data());
      }
      return stored[next++];
    });
  }
  }
}

} // namespace

std::optional<int64_t> Recipe::Region::positionOf(int64_t index) const {
  int64_t rest = index - first, position = 0;
  for (size_t dim = 0; dim < counts.size(); ++dim) {
    if (rest < 0 || rest / strides[dim] >= counts[dim])
      return std::nullopt;
    position = position * counts[dim] + rest / strides[dim];
    rest %= strides[dim];
  }
  return rest == 0 ? std::optional(position) : std::nullopt;
}

Recipe::Recipe(const nlohmann::json &entries, const TensorInfo &weight, const StoredTensors &values,
               uint64_t seed)
    : dtype(weight.dtype), elements(weight.elements()) {
  for (const nlohmann::json &entry : entries)
    steps.push_back(parseRecipeStep(entry, elements, values, seed));
  if (steps.empty() && elements != 0)
    throw Error("it has no steps");
}

void Recipe::make(int64_t first, int64_t count, std::byte *into) const {
  // A double cannot hold every int64, or a complex number.
  if (steps.size() == 1 && steps[0].op == Op::Values && steps[0].region.elements == elements)
    return steps[0].values.read(first, count, dtype, into);
  at::parallel_for(0, count, kRecipeChunk, [&](int64_t begin, int64_t end) {
    std::vector<double> chunk;
    for (int64_t done = begin; done < end; done += kRecipeChunk) {
      chunk.assign(std::min(kRecipeChunk, end - done), std::nan(""));
      for (const Step &step : steps)
        applyRecipeStep(step, first + done, chunk);
      at::from_blob(into + done * c10::elementSize(dtype), {std::ssize(chunk)}, dtype)
          .copy_(at::from_blob(chunk.data(), {std::ssize(chunk)}, c10::kDouble));
    }
  });
}

} // namespace hp
