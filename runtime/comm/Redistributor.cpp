// Every step moves the elements that a source's part and a result's part have in common. A local
// step copies them. A direct collective finds them lying in blocks already. Any other packs them
// into equal blocks in scratch memory, and unpacks the blocks that arrive:
//
//   all-gather      [own block among all members' blocks]
//   reduce-scatter  [a block for each member][own reduced block]
//   all-to-all      [a block for each member][a block from each member]

#include "runtime/comm/Redistributor.h"

#include "runtime/Error.h"
#include "runtime/comm/Arithmetic.h"
#include "runtime/comm/Parts.h"

#include <algorithm>
#include <array>

namespace hp {

/// A local step, in one micro-batch.
class LocalStep {
public:
  LocalStep(const Step &step, const Coordinates &at)
      : sourceShape(step.from.localShape(at)), resultShape(step.to.localShape(at)),
        reduction(step.to.reduction()), kept(partAt(step.from, at), partAt(step.to, at)),
        everything(partAt(step.to, at), partAt(step.to, at)) {
    if (step.kind == StepKind::MakePartial)
      chooseContributions(step, at);
  }

  void run(const at::Tensor &source, const at::Tensor &result) const {
    c10::ScalarType dtype = source.scalar_type();
    requireLocalTensor(source, sourceShape, dtype, source.device());
    requireLocalTensor(result, resultShape, dtype, source.device());
    if (kept.elements() < everything.elements() || !contributes)
      fillIdentity(everything, result);
    if (!contributes)
      return;
    copyOverlap(kept, memoryOf(source), memoryOf(result), dtype, source.device());
    for (const Overlap &duplicate : duplicates)
      fillIdentity(duplicate, result);
    if (factor != 1) {
      requireReducible(dtype, reduction);
      result.detach().mul_(factor);
    }
  }

private:
  /// Of the members that hold the same element, all may contribute it to a maximum, a minimum or an
  /// average, but only one to a sum.
  void chooseContributions(const Step &step, const Coordinates &at) {
    bool adds = reduction == Reduction::Sum || reduction == Reduction::Average;
    for (const Axis &axis : step.axes) {
      AxisState state = step.from.along(axis.name);
      const auto *split = std::get_if<Split>(&state);
      // The one term of an average that is not zero has to make up for the others.
      if (split && reduction == Reduction::Average)
        factor *= axis.size;
      if (!adds || coordinateOn(axis.name, at) == 0)
        continue;
      if (split)
        findDuplicates(*split, partAt(step.to, at));
      else if (reduction == Reduction::Sum)
        contributes = false;
    }
  }

  void findDuplicates(const Split &split, const Part &result) {
    Part whole = result;
    whole[split.dim].clear();
    int64_t start = 0;
    for (const Stripe &stripe : split.stripes) {
      if (stripe.block == 0)
        whole[split.dim].push_back({start, stripe.size});
      start += stripe.size;
    }
    duplicates.emplace_back(whole, result);
  }

  void fillIdentity(const Overlap &where, const at::Tensor &result) const {
    alignas(16) std::array<std::byte, 16> identity{};
    writeIdentity(identity.data(), result.scalar_type(), reduction);
    if (&where == &everything && identity == decltype(identity){} && result.numel() > 0 &&
        result.is_non_overlapping_and_dense())
      fillBytes(result.data_ptr(), 0, static_cast<int64_t>(result.nbytes()), result.device());
    else
      fillOverlap(where, identity.data(), result);
  }

  Shape sourceShape, resultShape;
  Reduction reduction;
  Overlap kept, everything;
  /// Stripes that an axis left whole, and that another member contributes.
  std::vector<Overlap> duplicates;
  bool contributes = true;
  int64_t factor = 1;
};

/// A copy between a local tensor and one of the blocks in scratch memory.
struct BlockCopy {
  BlockCopy(Overlap overlap, int64_t block)
      : overlap(std::move(overlap)), strides(rowMajorStrides(this->overlap.shape())), block(block) {
  }

  Overlap overlap;
  Shape strides;
  int64_t block;
};

class CollectiveStep {
public:
  CollectiveStep(const Step &step, Communicator &group, const Coordinates &at)
      : kind(step.kind), reduction(step.from.reduction()), group(group),
        sourceShape(step.from.localShape(at)), resultShape(step.to.localShape(at)),
        sourceStrides(rowMajorStrides(sourceShape)), resultStrides(rowMajorStrides(resultShape)),
        isDirect(step.isDirect()) {
    if (isDirect) {
      bool sendsBlocks = kind == StepKind::ReduceScatter || kind == StepKind::AllToAll;
      count = step.from.localElements(at) / (sendsBlocks ? group.size() : 1);
      return;
    }
    count = step.blockElements();
    int64_t members = group.size();
    Part source = partAt(step.from, at);
    Part result = partAt(step.to, at);
    if (kind == StepKind::AllGather)
      packs.emplace_back(Overlap(source, source), group.index());
    if (kind == StepKind::ReduceScatter)
      unpacks.emplace_back(Overlap(result, result), members);
    Mesh along{step.axes};
    for (int64_t member = 0; member < members; ++member) {
      Coordinates theirs = along.coordinatesOf(member);
      theirs.insert(at.begin(), at.end());
      if (kind != StepKind::AllGather)
        packs.emplace_back(Overlap(source, partAt(step.to, theirs)).packing(), member);
      if (kind != StepKind::ReduceScatter)
        unpacks.emplace_back(Overlap(partAt(step.from, theirs), result).unpacking(),
                             kind == StepKind::AllGather ? member : members + member);
    }
  }

  void start(const at::Tensor &source, const at::Tensor &result, void *scratchMemory,
             c10::Stream stream) {
    dtype = source.scalar_type();
    requireLocalTensor(source, sourceShape, dtype, stream.device());
    requireLocalTensor(result, resultShape, dtype, stream.device());
    if (!source.is_contiguous() || !result.is_contiguous())
      throw Error(std::string(nameOf(kind)) + " needs row-major tensors");
    elementBytes = source.element_size();
    scratch = static_cast<std::byte *>(scratchMemory);
    destination = memoryOf(result).data;
    if (isDirect) {
      request = send(source.data_ptr(), destination, stream);
      return;
    }
    for (const BlockCopy &pack : packs) {
      copyOverlap(pack.overlap, {memoryOf(source).data, sourceStrides},
                  {blockAt(pack.block), pack.strides}, dtype, stream.device());
      // The padding is reduced with the rest and then dropped. Stale bits could be slow to add.
      int64_t used = pack.overlap.elements();
      fillBytes(blockAt(pack.block) + used * elementBytes, 0, (count - used) * elementBytes,
                stream.device());
    }
    request = kind == StepKind::AllGather ? send(blockAt(group.index()), scratch, stream)
                                          : send(scratch, blockAt(group.size()), stream);
  }

  void finish(c10::Stream stream) {
    group.wait(request, stream);
    for (const BlockCopy &unpack : unpacks)
      copyOverlap(unpack.overlap, {blockAt(unpack.block), unpack.strides},
                  {destination, resultStrides}, dtype, stream.device());
  }

private:
  std::byte *blockAt(int64_t block) const { return scratch + block * count * elementBytes; }

  Request send(const void *from, void *to, c10::Stream stream) {
    if (kind == StepKind::AllGather)
      return group.allGather(from, to, count, dtype, stream);
    if (kind == StepKind::AllToAll)
      return group.allToAll(from, to, count, dtype, stream);
    if (kind == StepKind::ReduceScatter)
      return group.reduceScatter(from, to, count, dtype, reduction, stream);
    return group.allReduce(from, to, count, dtype, reduction, stream);
  }

  StepKind kind;
  Reduction reduction;
  Communicator &group;
  Shape sourceShape, resultShape, sourceStrides, resultStrides;
  bool isDirect;
  /// The elements of a block.
  int64_t count = 0;
  std::vector<BlockCopy> packs, unpacks;

  // Of the call under way.
  Request request;
  std::byte *scratch = nullptr;
  std::byte *destination = nullptr;
  c10::ScalarType dtype = c10::kFloat;
  int64_t elementBytes = 0;
};

/// One of the lists has an entry for each micro-batch, or a single one for all.
struct Redistributor::State {
  std::vector<LocalStep> local;
  std::vector<CollectiveStep> collective;
  CollectiveStep *underWay = nullptr;
};

Redistributor::Redistributor(const Step &step, Coordinates at, Communicator *group)
    : state(std::make_unique<State>()) {
  if (std::optional<std::string> problem = step.check())
    throw Error(*problem);
  int64_t microbatches = 1;
  for (const std::vector<Axis> &axes : {step.axes, step.from.splitAxes()})
    if (auto time = std::ranges::find_if(axes, &Axis::runsInTime); time != axes.end())
      microbatches = time->size;
  for (int64_t microbatch = 0; microbatch < microbatches; ++microbatch) {
    at[std::string(kTimeAxis)] = microbatch;
    if (communicates(step.kind))
      state->collective.emplace_back(step, *group, at);
    else
      state->local.emplace_back(step, at);
  }
}

Redistributor::~Redistributor() = default;
Redistributor::Redistributor(Redistributor &&) noexcept = default;
Redistributor &Redistributor::operator=(Redistributor &&) noexcept = default;

void Redistributor::start(const at::Tensor &source, const at::Tensor &result, void *scratch,
                          int64_t microbatch, c10::Stream stream) {
  auto current = [&](auto &steps) -> auto & { return steps.at(steps.size() > 1 ? microbatch : 0); };
  if (!state->local.empty())
    return current(state->local).run(source, result);
  wait(stream);
  CollectiveStep &step = current(state->collective);
  step.start(source, result, scratch, stream);
  state->underWay = &step;
}

void Redistributor::wait(c10::Stream stream) {
  if (CollectiveStep *step = std::exchange(state->underWay, nullptr))
    step->finish(stream);
}

} // namespace hp
