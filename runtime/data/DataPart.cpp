#include "runtime/data/DataPart.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/plan/LoadedPlan.h"

#include <algorithm>
#include <array>
#include <format>
#include <numeric>

namespace hp {
namespace {

using plan::Role;

TensorInfo batchOf(const plan::InputT &input) {
  return {input.name, toScalarType(input.dtype), input.shape};
}

bool fits(const StoredTensor &stored, const TensorInfo &batch) {
  return !batch.shape.empty() && stored.shape.size() == batch.shape.size() &&
         std::equal(batch.shape.begin() + 1, batch.shape.end(), stored.shape.begin() + 1) &&
         feeds(stored, batch.dtype);
}

bool isLabels(const plan::InputT &input) {
  return input.role >= Role::Labels && input.role <= Role::ContinuationLabels;
}

} // namespace

DataFitter::DataFitter(const plan::PlanT &plan, TokenOptions options) : options(options) {
  for (const auto &input : plan.inputs) {
    if (isTally(*input))
      continue;
    inputs.push_back(input.get());
    batchSize = std::gcd(batchSize, input->shape.empty() ? 0 : input->shape[0]);
  }
}

bool DataFitter::namesColumn(const std::string &name) const {
  return std::ranges::any_of(inputs, [&](const plan::InputT *input) {
    return input->name == name && input->role != Role::Tokens;
  });
}

int64_t DataFitter::vocabulary() const {
  int64_t largest = 0;
  for (const plan::InputT *input : inputs)
    if (input->role == Role::Tokens)
      for (const plan::Vocabulary &known : input->vocabularies)
        largest = std::max(largest, known.size());
  return largest;
}

Column DataFitter::columnFor(const plan::InputT &input, StoredTensor stored) const {
  Column column{batchOf(input), input.vocabularies};
  if (input.shape[0] != 0) {
    column.rowElements = column.batch.elements() / input.shape[0];
    column.sampleElements = column.batch.elements() / batchSize;
  }
  column.stored = std::move(stored);
  column.stride = column.sampleElements;
  return column;
}

DataPart DataFitter::fitTensors(StoredTensors tensors, const std::string &origin) {
  DataPart part;
  std::vector<std::string> flaws, spare;
  for (const plan::InputT *input : inputs) {
    const TensorInfo batch = batchOf(*input);
    auto entry = tensors.extract(input->name);
    if (!entry)
      flaws.push_back(std::format("'{}' is missing; a batch of it is {}", batch.name, batch.str()));
    else if (!fits(entry.mapped(), batch))
      flaws.push_back(std::format("'{}' is {}, but a batch of it is {}", batch.name,
                                  entry.mapped().str(), batch.str()));
    else
      part.columns.emplace(input->name, columnFor(*input, std::move(entry.mapped())));
  }
  for (const auto &[name, tensor] : tensors)
    spare.push_back(name);
  if (!flaws.empty()) {
    if (!spare.empty())
      flaws.push_back(std::format("(it also holds '{}')", formatList(spare, "', '")));
    throw Error(std::format("the data in {} does not fit the plan:\n  {}\n"
                            "each input needs a tensor that differs from a batch only in its "
                            "number of rows, or in the width of its numbers",
                            origin, formatList(flaws, "\n  ")));
  }
  unused.insert(spare.begin(), spare.end());
  part.samples = countSamples(part, origin);
  return part;
}

int64_t DataFitter::countSamples(const DataPart &part, const std::string &origin) const {
  // Nothing bounds the samples of a plan that reads no data.
  int64_t samples = 1;
  std::vector<std::string> counts;
  bool agree = true;
  for (const auto &[name, column] : part.columns) {
    if (column.batch.shape[0] == 0)
      continue;
    const int64_t rows = column.stored.shape[0], rowsPerSample = column.batch.shape[0] / batchSize;
    if (counts.empty())
      samples = rows / rowsPerSample;
    agree = agree && rows != 0 && rows % rowsPerSample == 0 && rows / rowsPerSample == samples;
    counts.push_back(std::format("'{}' is {}, and a batch of it is {}", name, column.stored.str(),
                                 column.batch.str()));
  }
  if (!agree)
    throw Error(std::format("the inputs in {} must have the same number of samples, at least one:"
                            "\n  {}",
                            origin, formatList(counts, "\n  ")));
  return samples;
}

const plan::InputT &DataFitter::tokenInput(const std::string &path) const {
  auto tokens = std::ranges::find(inputs, Role::Tokens, &plan::InputT::role);
  auto canBeMade = [&](const plan::InputT *input) {
    const c10::ScalarType dtype = toScalarType(input->dtype);
    return input->shape == (*tokens)->shape &&
           (input->role == Role::AttentionMask
                ? !c10::isComplexType(dtype)
                : (input == *tokens || isLabels(*input)) && c10::isIntegralType(dtype, false));
  };
  if (tokens != inputs.end() && (*tokens)->shape.size() == 2 && batchOf(**tokens).elements() > 0 &&
      std::ranges::all_of(inputs, canBeMade))
    return **tokens;
  std::vector<std::string> names(inputs.size());
  std::ranges::transform(inputs, names.begin(), [](const plan::InputT *input) {
    return std::format("'{}' ({})", input->name, batchOf(*input).str());
  });
  throw Error(std::format("{} holds one array, which can give a language model its tokens, its "
                          "labels and an attention_mask, but the plan takes {}; give safetensors "
                          "with a tensor for each input, or a .npy file named after each",
                          path, names.empty() ? "nothing" : formatList(names)));
}

LabelKind DataFitter::kindOf(const plan::InputT &labels, const std::string &path) const {
  if (options.labels)
    return *options.labels;
  switch (labels.role) {
  case Role::SameLabels:
    return LabelKind::Same;
  case Role::NextLabels:
    return LabelKind::Next;
  case Role::ContinuationLabels:
    return LabelKind::Continuation;
  case Role::MaskedLabels:
    throw Error(std::format("the model predicts masked tokens, and {} holds only plain ones; make "
                            "its data with hp-tokenize",
                            path));
  default:
    throw Error(std::format("{} holds only tokens, and the plan does not show what the model "
                            "expects in '{}'; give --labels same (it shifts them itself), next "
                            "(each token's successor) or continuation (the row that follows)",
                            path, labels.name));
  }
}

DataPart DataFitter::fitTokens(const StoredTensor &tokens) {
  const std::string path = tokens.file->path();
  const int64_t length = tokenInput(path).shape[1];
  if (!c10::isIntegralType(tokens.dtype, false) || tokens.shape.empty() || tokens.shape.size() > 2)
    throw Error(std::format("{} is {}, but tokens are integers in one or two dimensions", path,
                            tokens.str()));
  DataPart part;
  int64_t window = length;
  for (const plan::InputT *input : inputs) {
    Column column = columnFor(*input, input->role == Role::AttentionMask ? StoredTensor() : tokens);
    if (isLabels(*input)) {
      constexpr std::array kMeanings = {"the tokens themselves, for the model to shift",
                                        "each token's successor", "the tokens that follow the row"};
      const auto kind = static_cast<size_t>(kindOf(*input, path));
      column.first = std::array<int64_t, 3>{0, 1, length}.at(kind);
      window = std::max(window, column.first + length);
      remarks.insert(std::format("from token files, '{}' gets {}; --labels changes that",
                                 input->name, kMeanings.at(kind)));
    }
    part.columns.emplace(input->name, std::move(column));
  }

  const bool isStream = tokens.shape.size() == 1;
  if (!isStream && tokens.shape[1] != window)
    throw Error(std::format("{} has rows of {} tokens, but the plan needs {} for {} inputs and "
                            "their labels; export the model for such rows, or save "
                            "array.reshape(-1) to have them cut anew",
                            path, tokens.shape[1], window, length));
  for (auto &[name, column] : part.columns) {
    column.stride = isStream ? length : window;
    column.isTokenStream = isStream;
  }
  if (tokens.elements() >= window)
    part.samples = isStream ? (tokens.shape[0] - window) / length + 1 : tokens.shape[0];
  else
    tooShort.insert(
        std::format("{} has {} tokens, and one row needs {}", path, tokens.elements(), window));
  return part;
}

std::vector<std::string> DataFitter::notes() const {
  std::vector<std::string> all;
  if (!tooShort.empty())
    all.push_back(formatList({tooShort.begin(), tooShort.end()}, "; "));
  if (!unused.empty())
    all.push_back(std::format("--data holds '{}', which the plan does not take as an input",
                              formatList({unused.begin(), unused.end()}, "', '")));
  all.insert(all.end(), remarks.begin(), remarks.end());
  return all;
}

} // namespace hp
