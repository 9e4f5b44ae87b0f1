// Results with equally many elements are written by one loop over their memory. That loop is
// factored and cut until every element that it needs has an affine position.

#include "passes/fusion/Group.h"

#include "passes/fusion/NestBuilder.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace hp::fusion {

static constexpr size_t kMostNests = 16;
/// How often an element may be computed. Rotary embeddings need each at two positions.
static constexpr int64_t kMostRepeats = 2;

namespace {
/// A box of points, and where each lies in some of the results.
struct Domain {
  std::vector<int64_t> sizes;
  bool hasRows = false;
  SmallVector<std::pair<unsigned, Affine>> stores;
};

/// A nest whose stores are still apart from its other nodes.
struct Draft {
  Nest nest;
  bool hasRows = false;
  std::vector<Node> stores;
};
} // namespace

Group Group::of(FusedOp op) {
  Group group;
  for (Operation &call : op.getBody()->without_terminator())
    if (!isView(&call))
      group.calls.push_back(&call);
  llvm::append_range(group.operands, op.getBody()->getArguments());
  llvm::append_range(group.results, op.getBody()->back().getOperands());
  return group;
}

static std::vector<Domain> domainsOf(const Group &group, const Layouts &layouts) {
  int64_t rows = 0, length = 0;
  for (Operation *call : group.calls) {
    if (rowCallOf(call, layouts)) {
      length = layouts[call->getOperand(0)].shape.back();
      rows = elementsOf(call->getOperand(0), layouts) / length;
    }
  }
  llvm::MapVector<int64_t, Domain> domains;
  for (auto [number, result] : llvm::enumerate(group.results)) {
    const int64_t elements = elementsOf(result, layouts);
    const bool hasRows = elements == rows || elements == rows * length;
    Domain &domain = domains[hasRows ? rows : elements];
    domain.hasRows = hasRows;
    domain.sizes = hasRows ? Shape{rows, length} : Shape{elements};
    const Shape inRows = elements == rows ? Shape{1, 0} : Shape{length, 1};
    domain.stores.emplace_back(number, Affine{0, hasRows ? inRows : Shape{1}});
  }
  auto values = llvm::make_second_range(domains);
  return {values.begin(), values.end()};
}

/// Appends what takes the domain's place, if anything can. The last is taken up first.
static LogicalResult refine(Domain domain, Obstacle obstacle, std::vector<Domain> &open) {
  const auto [remedy, dim, at] = obstacle;
  if (remedy == Obstacle::Remedy::None || (domain.hasRows && dim + 1 == domain.sizes.size()))
    return failure();
  if (remedy == Obstacle::Remedy::Factor) {
    const auto outer = static_cast<ptrdiff_t>(dim);
    domain.sizes.insert(domain.sizes.begin() + outer, domain.sizes[dim] / at);
    for (Affine &position : llvm::make_second_range(domain.stores))
      position.strides.insert(position.strides.begin() + outer, position.strides[dim] * at);
    domain.sizes[dim + 1] = at;
  } else {
    Domain &rest = open.emplace_back(domain);
    rest.sizes[dim] -= at;
    for (Affine &position : llvm::make_second_range(rest.stores))
      position.offset += at * position.strides[dim];
    domain.sizes[dim] = at;
  }
  open.push_back(std::move(domain));
  return success();
}

/// Domains of equal sizes share a nest, so that the halves of a row are read once, and together.
static void addTo(std::vector<Draft> &drafts, const Domain &domain, std::vector<Node> nodes,
                  std::vector<Node> stores) {
  auto draft = llvm::find_if(drafts, [&](const Draft &other) {
    return other.nest.sizes == domain.sizes && other.hasRows == domain.hasRows;
  });
  if (draft == drafts.end())
    draft = drafts.insert(draft, {{domain.sizes, {}}, domain.hasRows, {}});
  std::vector<unsigned> moved;
  for (Node &node : llvm::concat<Node>(nodes, stores)) {
    for (unsigned &input : node.inputs)
      input = moved[input];
    if (node.kind == Node::Kind::Store)
      draft->stores.push_back(std::move(node));
    else
      moved.push_back(intern(draft->nest.nodes, std::move(node)));
  }
}

/// Drops dimensions of size 1, and merges neighbours that every access runs through in order.
static Nest finish(Draft draft) {
  Nest nest = std::move(draft.nest);
  llvm::append_range(nest.nodes, draft.stores);
  auto accesses = llvm::make_filter_range(nest.nodes, [](Node &node) {
    return node.kind == Node::Kind::Load || node.kind == Node::Kind::Store;
  });
  for (size_t dim = nest.sizes.size(); dim-- > 0 && nest.sizes.size() > 1;) {
    const size_t inner = dim + 1;
    auto continues = [&](const Node &node) {
      return node.strides[dim] == node.strides[inner] * nest.sizes[inner];
    };
    if (nest.sizes[dim] > 1) {
      if (inner + (draft.hasRows ? 1 : 0) >= nest.sizes.size() ||
          !llvm::all_of(accesses, continues))
        continue;
      nest.sizes[inner] *= nest.sizes[dim];
    }
    nest.sizes.erase(nest.sizes.begin() + static_cast<ptrdiff_t>(dim));
    for (Node &node : accesses)
      node.strides.erase(node.strides.begin() + static_cast<ptrdiff_t>(dim));
  }
  return nest;
}

/// Adds up how many elements of each value are computed, and says if that is still few enough.
static bool addWork(DenseMap<Value, int64_t> &work, const NestBuilder &builder,
                    const Domain &domain, const Layouts &layouts) {
  const int64_t points = ShapedType::getNumElements(domain.sizes);
  return llvm::all_of(builder.computed, [&](const NestBuilder::Computed &computed) {
    if (builder.nodes[computed.node].inputs.empty()) // A fill or a plain copy costs nothing.
      return true;
    const bool isOncePerRow = domain.hasRows && computed.position.strides.back() == 0;
    work[computed.value] += isOncePerRow ? points / domain.sizes.back() : points;
    return work[computed.value] <= kMostRepeats * elementsOf(computed.value, layouts);
  });
}

std::optional<Kernel> describe(const Group &group, const Layouts &layouts) {
  std::vector<Domain> open = domainsOf(group, layouts);
  std::vector<Draft> drafts;
  DenseMap<Value, int64_t> work;
  for (size_t done = 0; !open.empty();) {
    if (done + open.size() > kMostNests)
      return std::nullopt;
    Domain domain = std::move(open.back());
    open.pop_back();
    NestBuilder builder(group, layouts, domain.sizes, domain.hasRows);
    std::vector<Node> stores;
    for (const auto &[number, position] : domain.stores)
      stores.push_back({.kind = Node::Kind::Store,
                        .type = elementOf(group.results[number]),
                        .inputs = {builder.compute(group.results[number], position)},
                        .operand = static_cast<unsigned>(group.operands.size() + number),
                        .offset = position.offset,
                        .strides = position.strides});
    if (builder.obstacle) {
      if (failed(refine(std::move(domain), *builder.obstacle, open)))
        return std::nullopt;
      continue;
    }
    if (!addWork(work, builder, domain, layouts))
      return std::nullopt;
    addTo(drafts, domain, std::move(builder.nodes), std::move(stores));
    ++done;
  }
  Kernel kernel;
  for (Value value : llvm::concat<const Value>(group.operands, group.results))
    kernel.operands.push_back(elementOf(value));
  for (Draft &draft : drafts)
    kernel.nests.push_back(finish(std::move(draft)));
  return kernel;
}

/// Whether each point loads only such elements of one parameter as it stores of the other.
static bool loadsWhatItStores(const Kernel &kernel, unsigned loaded, unsigned stored) {
  return llvm::all_of(kernel.nests, [&](const Nest &nest) {
    return llvm::all_of(nest.nodes, [&](const Node &load) {
      auto matches = [&](const Node &store) {
        return store.kind == Node::Kind::Store && store.operand == stored &&
               store.offset == load.offset && store.strides == load.strides &&
               !llvm::is_contained(store.strides, 0);
      };
      return load.kind != Node::Kind::Load || load.operand != loaded ||
             llvm::any_of(nest.nodes, matches);
    });
  });
}

SmallVector<int64_t> overwritesOf(const Group &group, const Kernel &kernel,
                                  const Layouts &layouts) {
  SmallVector<int64_t> pairs;
  for (auto [resultNumber, result] : llvm::enumerate(group.results))
    for (auto [number, operand] : llvm::enumerate(group.operands))
      if (elementOf(operand) == elementOf(result) && layouts[operand].matches(layouts[result]) &&
          loadsWhatItStores(kernel, number, group.operands.size() + resultNumber))
        pairs.append({static_cast<int64_t>(resultNumber), static_cast<int64_t>(number)});
  return pairs;
}

} // namespace hp::fusion
