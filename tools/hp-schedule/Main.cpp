// hp-schedule: shows a pipeline schedule without a model.

#include "Version.h"
#include "runtime/io/File.h"
#include "tools/flags/Flags.h"
#include "tools/hp-schedule/Formats.h"

#include <CLI/CLI.hpp>

#include <charconv>
#include <csignal>
#include <format>
#include <iostream>
#include <numeric>

namespace {

using namespace hp::schedule;

/// Times have no unit. These bounds keep their sums and ratios finite.
constexpr double kShortest = 1e-12, kLongest = 1e12;

struct Options {
  Request request;
  std::string times, blockTimes, output;
  std::optional<Sharing> sharing;
  std::optional<BlockBackward> backward;
  bool keepsBlock = false;
  double span = 0;
};

CLI::Validator countUpTo(int64_t most) {
  auto check = [=](const std::string &text) {
    int64_t count = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
    const bool fits = error == std::errc() && *end == '\0' && count >= 1 && count <= most;
    return fits ? std::string()
                : std::format("must be a whole number from 1 to {}, but is '{}'", most, text);
  };
  return {check, ""};
}

/// From `least` to four numbers, padded with zeros.
std::vector<double> parseTimes(std::string_view flag, const std::string &text, size_t least,
                               std::string_view form) {
  std::vector<double> times;
  std::istringstream words(text + ',');
  for (std::string word; std::getline(words, word, ',');) {
    char *end = nullptr;
    const double time = times.emplace_back(std::strtod(word.c_str(), &end));
    if (end == word.c_str() || *end != '\0' ||
        !(time == 0 || (time >= kShortest && time <= kLongest)))
      throw std::invalid_argument(
          std::format("{} has '{}', but a time must be 0, or from {} to {}; write {}", flag, word,
                      kShortest, kLongest, form));
  }
  if (times.size() < least || times.size() > 4)
    throw std::invalid_argument(std::format("{} has {} {}; write {}", flag, times.size(),
                                            times.size() == 1 ? "number" : "numbers", form));
  times.resize(4);
  return times;
}

/// A model of equal segments, which any number of chunks that may be chosen divides.
Request makeRequest(const Options &options) {
  Request request = options.request;
  const std::vector<double> times =
      parseTimes("--times", options.times, 4, "F,B,W,C, as in 1,1,1,0.1");
  if (times[0] + times[1] + times[2] == 0)
    throw std::invalid_argument("--times gives the ranks no work; make F, B or W more than 0");
  int64_t anyChunks = 1;
  for (int64_t chunks = 2; chunks <= kMostChunks; ++chunks)
    anyChunks = std::lcm(anyChunks, chunks);
  const int64_t parts = request.chunks.value_or(usualChunks(request.schedule).value_or(anyChunks));
  const auto count = static_cast<double>(parts);
  request.segments.assign(request.ranks * parts,
                          {times[0] / count, times[1] / count, times[2] / count, 1, times[3]});
  request.cutsEvenly = true;
  if (options.blockTimes.empty())
    return request;
  const std::vector<double> block =
      parseTimes("--transpose-times", options.blockTimes, 1, "F[,B[,C[,S]]], as in 2,4,0.1");
  request.block = Block{.forward = block[0],
                        .backward = block[1],
                        .transfer = block[2],
                        .broadcast = block[3],
                        .isTrained = block[1] > 0,
                        .sharing = options.sharing,
                        .backwardBy = options.backward};
  return options.keepsBlock ? withoutTransposing(request) : request;
}

void addPipelineFlags(CLI::App &app, Options &options) {
  Request &request = options.request;
  app.add_option("--ranks", request.ranks, "The pipeline's ranks")
      ->required()
      ->check(countUpTo(1024))
      ->type_name("P");
  app.add_option("--microbatches", request.microbatches, "Micro-batches in a step")
      ->required()
      ->check(countUpTo(1 << 20))
      ->type_name("M");
  app.add_option("--times", options.times,
                 "A rank's forward, input-gradient and weight-gradient times for one micro-batch, "
                 "and the delay between ranks")
      ->required()
      ->type_name("F,B,W,C");
  app.add_option("--schedule", request.schedule, "The order of the pipeline's work")
      ->capture_default_str()
      ->type_name("gpipe|1f1b|interleaved|zb-h1|zbv|auto");
  app.add_option("--chunks", request.chunks, "Stages for each rank; each takes 1/V of its times")
      ->check(countUpTo(64))
      ->type_name("V");
  app.add_option("--activation-limit", request.activationLimit,
                 "The micro-batches whose activations a rank may hold; for auto, P by default")
      ->check(countUpTo(1 << 20))
      ->type_name("N");
  app.add_option("-o,--output", options.output, "FILE.json, FILE.svg, or - to print the JSON")
      ->required()
      ->type_name("FILE");
  app.add_option("--span", options.span, "Draw the time axis up to here, to compare pictures")
      ->type_name("TIME");
}

template <typename Choice>
CLI::Option *addChoice(CLI::App &app, const std::string &flag, std::optional<Choice> &choice,
                       Choice one, Choice other, const std::string &help) {
  auto choose = [=, &choice](const std::string &name) {
    choice = name == nameOf(one) ? one : other;
  };
  return app.add_option_function<std::string>(flag, choose, help + "; by default the quicker")
      ->type_name(std::format("{}|{}", nameOf(one), nameOf(other)));
}

void addBlockFlags(CLI::App &app, Options &options) {
  app.option_defaults()->group("MPipe Transpose");
  CLI::Option *block =
      app.add_option(
             "--transpose-times", options.blockTimes,
             "A block before stage 0: its forward, its backward (0 if frozen), the delay of "
             "its output, and the time to send its parameters to one rank")
          ->type_name("F[,B[,C[,S]]]");
  addChoice(app, "--transpose-share", options.sharing, Sharing::All, Sharing::First,
            "Which micro-batches are spread over the ranks")
      ->needs(block);
  addChoice(app, "--transpose-backward", options.backward, BlockBackward::Recompute,
            BlockBackward::Owner, "How the block's backward runs")
      ->needs(block);
  app.add_flag("--no-transpose", options.keepsBlock, "Make the block a part of stage 0 instead")
      ->needs(block);
}

void write(const std::string &path, const std::string &text) {
  if (path == "-") {
    if (!(std::cout << text << std::flush))
      hp::throwSystemError("write to standard output");
    return;
  }
  hp::AtomicFile file(path);
  file.write(text.data(), text.size());
  file.commit();
}

void printSummary(const Pipeline &pipeline) {
  std::cerr << std::format("{}: makespan {:.6g}, bubble {:.4f}\n", pipeline.schedule,
                           pipeline.timeline.makespan(), pipeline.timeline.bubble());
  if (!pipeline.block)
    return;
  const double gain = 100 * (1 - pipeline.seconds / pipeline.untransposedSeconds);
  std::cerr << std::format("transposing makes the step {:.1f}% {}: {:.6g} instead of {:.6g}\n",
                           std::abs(gain), gain < 0 ? "longer" : "shorter", pipeline.seconds,
                           pipeline.untransposedSeconds);
}

void run(int argc, char **argv) {
  CLI::App app("Simulates a pipeline schedule without a model, and writes it as JSON or draws it.",
               "hp-schedule");
  app.footer("Example: hp-schedule --ranks 4 --microbatches 8 --times 1,1,1,0.1 --schedule zbv "
             "-o zbv.svg");
  app.set_version_flag("--version", std::format("hp-schedule {}", hp::kVersion));
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  Options options;
  addPipelineFlags(app, options);
  addBlockFlags(app, options);
  try {
    hp::flags::parse(app, argc, argv);
  } catch (const CLI::Success &request) {
    app.exit(request);
    return;
  } catch (const CLI::ParseError &mistake) {
    throw std::invalid_argument(std::format("{}; see hp-schedule --help", mistake.what()));
  }
  const bool isPicture = options.output.ends_with(".svg");
  if (!isPicture && !options.output.ends_with(".json") && options.output != "-")
    throw std::invalid_argument(
        std::format("cannot tell the format of '{}'; end it in .json or .svg", options.output));
  if (!(options.span >= 0 && options.span <= kLongest))
    throw std::invalid_argument(
        std::format("--span must be from 0 to {}, but is {}", kLongest, options.span));

  const Pipeline pipeline = planPipeline(makeRequest(options));
  write(options.output, isPicture ? toSvg(pipeline, options.span) : toJson(pipeline));
  printSummary(pipeline);
}

} // namespace

int main(int argc, char **argv) {
  // A closed pipe then becomes an error with a message.
  std::signal(SIGPIPE, SIG_IGN);
  try {
    run(argc, argv);
    return 0;
  } catch (const std::exception &failure) {
    std::cerr << "hp-schedule: error: " << failure.what() << '\n';
    return 1;
  }
}
