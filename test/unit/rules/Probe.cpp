// hp-rule-probe: shows the numeric tests in test/python/rules what the rules make of a call.
//
// With --targets it prints the table's targets, and whether each is pointwise. Otherwise it reads
// one call in JSON from each line, and answers on one line with null if there is no rule, or with
// the ways to run the call: the strategies on 2 and on 3 ranks, and pairs of them on two axes.

#include "passes/sharding/rules/Rule.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <iostream>
#include <random>

namespace hp::rules {
namespace {

using Json = nlohmann::json;

Argument readArgument(const Json &json) {
  if (json.is_boolean())
    return {json.get<bool>()};
  if (json.is_number_integer())
    return {json.get<int64_t>()};
  if (json.is_number())
    return {json.get<double>()};
  if (json.is_string())
    return {json.get<std::string>()};
  if (json.is_object())
    return {Operand{json.at("operand").get<size_t>()}};
  if (json.is_null())
    return {};
  Argument::List list;
  for (const Json &entry : json)
    list.push_back(readArgument(entry));
  return {std::move(list)};
}

std::vector<TensorInfo> readTensors(const Json &json) {
  std::vector<TensorInfo> tensors;
  for (const Json &tensor : json)
    tensors.push_back({tensor.at("shape").get<Shape>(), tensor.at("kind").get<ElementKind>()});
  return tensors;
}

Call readCall(const Json &json) {
  Call call{
      json.at("target"), {}, readTensors(json.at("operands")), readTensors(json.at("results"))};
  for (const auto &[name, value] : json.at("arguments").items())
    call.arguments[name] = readArgument(value);
  return call;
}

/// Chunks, strides of whole blocks and with a short last one, and two segments with either or both
/// of them divided.
std::vector<Split> splitsOf(int64_t dim, int64_t size, int64_t ranks) {
  std::vector<Split> splits;
  if (size > 0)
    splits.push_back(Split::inChunks(dim, size, ranks));
  for (int64_t block = 1; block < size; ++block)
    if (size % block == 0 || block <= 3)
      splits.push_back({dim, {{size, block}}});
  if (int64_t first = size * 2 / 3; first > 0) {
    Stripe head = Split::inChunks(dim, first, ranks).stripes[0];
    Stripe tail = Split::inChunks(dim, size - first, ranks).stripes[0];
    splits.push_back({dim, {head, tail}});
    splits.push_back({dim, {head, {tail.size, 0}}});
    splits.push_back({dim, {{head.size, 0}, tail}});
  }
  return splits;
}

std::vector<Strategy> strategiesOf(const Call &call, const Rule &rule, const Axis &axis) {
  std::vector<Strategy> found;
  auto add = [&](std::optional<Strategy> strategy) {
    if (strategy && std::ranges::find(found, *strategy) == found.end())
      found.push_back(std::move(*strategy));
  };
  auto followEach = [&](const std::vector<TensorInfo> &tensors, auto follow) {
    for (size_t i = 0; i < tensors.size(); ++i)
      for (int64_t dim = 0; dim < std::ssize(tensors[i].shape); ++dim)
        for (const Split &split : splitsOf(dim, tensors[i].shape[dim], axis.size))
          add(follow(rule, i, split, axis));
  };
  for (size_t factor = 0; factor < rule.factors.size(); ++factor)
    add(splitFactor(rule, factor, axis));
  followEach(call.operands, followOperand);
  followEach(call.results, followResult);
  for (size_t group = 0; group < rule.linearIn.size(); ++group)
    add(passPartial(rule, group));
  return found;
}

/// A call with a strategy along each of its axes.
struct Way {
  explicit Way(const Call &call) {
    for (const TensorInfo &operand : call.operands)
      operands.emplace_back(operand.shape);
    for (const TensorInfo &result : call.results)
      results.emplace_back(result.shape);
  }

  /// False if the strategy does not nest with those already here.
  bool add(const Axis &axis, const Strategy &strategy) {
    mesh.axes.push_back(axis);
    auto apply = [&](std::vector<Placement> &placements, const std::vector<AxisState> &states) {
      for (size_t i = 0; i < placements.size(); ++i) {
        std::optional<Placement> placement = placements[i].with(axis, states[i]);
        if (!placement)
          return false;
        placements[i] = std::move(*placement);
      }
      return true;
    };
    return apply(operands, strategy.operands) && apply(results, strategy.results);
  }

  Mesh mesh;
  std::vector<Placement> operands, results;
};

/// For each rank, the indices that it holds of each dimension that is split, and the ranks that
/// hold the other terms of its values.
Json describe(const Placement &placement, const Mesh &mesh) {
  Json shards = Json::array();
  for (int64_t rank = 0; rank < mesh.worldSize(); ++rank) {
    Json indices = Json::object();
    for (size_t dim = 0; dim < placement.dims().size(); ++dim) {
      if (placement.dims()[dim].isWhole())
        continue;
      Shape held;
      for (const Run &run : placement.dims()[dim].runs(mesh.coordinatesOf(rank)))
        for (int64_t i = 0; i < run.length; ++i)
          held.push_back(run.start + i);
      indices[std::to_string(dim)] = held;
    }
    shards.push_back(
        {{"indices", indices}, {"group", mesh.groupOf(rank, placement.partialAxes())}});
  }
  return {{"text", placement.str()},
          {"reduction", std::string(nameOf(placement.reduction()))},
          {"shards", shards}};
}

/// For each rank, its size arguments. Null if localSizes does not recognise the placements.
Json describeSizes(const Rule &rule, const Way &way) {
  auto sizes = localSizes(rule, way.operands, way.results);
  if (!sizes)
    return nullptr;
  Json ranks = Json::array();
  for (int64_t rank = 0; rank < way.mesh.worldSize(); ++rank) {
    Json arguments = Json::object();
    for (size_t i = 0; i < rule.sizes.size(); ++i) {
      Shape local;
      for (const Dimension &entry : (*sizes)[i])
        local.push_back(entry.localSize(way.mesh.coordinatesOf(rank)));
      arguments[rule.sizes[i].name] = rule.sizes[i].isList ? Json(local) : Json(local[0]);
    }
    ranks.push_back(arguments);
  }
  return ranks;
}

Json describe(const Rule &rule, const Way &way) {
  Json json = {{"operands", Json::array()}, {"results", Json::array()}};
  for (const Placement &operand : way.operands)
    json["operands"].push_back(describe(operand, way.mesh));
  for (const Placement &result : way.results)
    json["results"].push_back(describe(result, way.mesh));
  json["sizes"] = describeSizes(rule, way);
  return json;
}

/// `request` is a call, and how many ways to give at most on "one_axis" and on "two_axes".
Json answer(const Json &request) {
  Call call = readCall(request);
  std::optional<Rule> rule = findRule(call);
  if (!rule)
    return nullptr;

  std::vector<std::pair<int64_t, Strategy>> all;
  for (int64_t ranks : {2, 3})
    for (Strategy &strategy : strategiesOf(call, *rule, {"a", ranks}))
      all.emplace_back(ranks, std::move(strategy));

  Json ways = Json::array();
  for (size_t i = 0; i < std::min<size_t>(all.size(), request.at("one_axis")); ++i) {
    Way way(call);
    if (!way.add({"a", all[i].first}, all[i].second))
      throw std::logic_error(call.target + " has a strategy that does not fit its tensors");
    ways.push_back(describe(*rule, way));
  }

  std::seed_seq seed(call.target.begin(), call.target.end());
  std::mt19937 random(seed);
  for (size_t left = all.empty() ? 0 : request.at("two_axes").get<size_t>(); left > 0; --left) {
    const auto &[outerRanks, outer] = all[random() % all.size()];
    const auto &[innerRanks, inner] = all[random() % all.size()];
    Way way(call);
    if (way.add({"a", outerRanks}, outer) && way.add({"b", innerRanks}, inner))
      ways.push_back(describe(*rule, way));
  }
  return ways;
}

void printTargets() {
  Json targets;
  for (const std::string &target : targetsWithRules())
    targets[target] = isPointwise(target);
  std::cout << targets << '\n';
}

} // namespace
} // namespace hp::rules

int main(int argc, char **argv) try {
  if (argc > 1 && std::string_view(argv[1]) == "--targets") {
    hp::rules::printTargets();
    return 0;
  }
  for (std::string line; std::getline(std::cin, line);)
    std::cout << hp::rules::answer(nlohmann::json::parse(line)).dump() << '\n' << std::flush;
  return 0;
} catch (const std::exception &error) {
  std::cerr << "hp-rule-probe: " << error.what() << '\n';
  return 1;
}
